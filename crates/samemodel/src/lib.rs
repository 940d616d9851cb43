//! The `samemodel` command, as a function that the binary and the Python package both call.
//!
//! Programs use `samemodel-core`; nothing here is a stable API.

mod arguments;
mod artifacts;
mod caller;
mod output;
mod progress_bar;
#[cfg(feature = "serve")]
mod serve;
mod user_command;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use samemodel_core::live::LiveModels;
use samemodel_core::{
    CompareOptions, Progress, Report, check, compare, convert, inspect, merge, parity, pr, reload, resume, verify,
};

use arguments::{Cli, Command};
use caller::Caller;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
#[doc(hidden)]
pub fn main(words: &[OsString]) -> u8 {
    match parse(words) {
        Ok(cli) => execute(cli.command, LiveModels::default(), &mut Caller::Terminal),
        Err(error) => output::wrong_call(&error, words),
    }
}

/// Runs a command line without printing, and returns its report. The error says what is wrong with the words.
#[doc(hidden)]
pub fn report(words: &[OsString], live: LiveModels, progress: Progress) -> Result<Report, String> {
    let cli = parse(words).map_err(|error| error.to_string())?;
    let mut report = None;
    execute(cli.command, live, &mut Caller::Program { progress, report: &mut report });
    report.ok_or_else(|| "This command gives no report.".to_owned())
}

/// The source, the export and the options in a command line of `compare`.
#[doc(hidden)]
pub fn comparison(words: &[OsString]) -> Result<(PathBuf, PathBuf, CompareOptions), String> {
    match Cli::try_parse_from(words).map_err(|error| error.to_string())?.command {
        Command::Compare { source, export, options, .. } => Ok((source, export, options)),
        _ => Err("This is no comparison.".to_owned()),
    }
}

fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    let parsed = Cli::try_parse_from(words);
    let is_help = parsed.as_ref().is_err_and(|error| !error.use_stderr());
    if !is_help {
        artifacts::withdraw(words).map_err(|refusal| clap::Error::raw(ErrorKind::ArgumentConflict, refusal + "\n"))?;
    }
    parsed
}

fn execute(command: Command, live: LiveModels, caller: &mut Caller) -> u8 {
    // A model may have more shards than the usual soft limit of open files. If this fails, opening says so.
    rlimit::increase_nofile_limit(1 << 16).ok();
    match command {
        Command::Compare { source, export, mut options, output } => caller.run("compare", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            compare(source, export, &options)
        }),
        Command::Convert { source, out, mut options, output } => caller.supervise("convert", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            convert(source, out, &options)
        }),
        Command::Check { model, mut options, output } => caller.run("check", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            check(model, &options)
        }),
        Command::Inspect { model, mut options, output } => caller.run("inspect", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            inspect(model, &options)
        }),
        Command::Parity { reference, model, mut options, output } => caller.supervise("parity", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            parity(reference, model, &options)
        }),
        Command::Pr { repository, number, mut options, output } => caller.run("pr", &output, |progress| {
            options.progress = progress;
            pr(&repository, number, &options)
        }),
        Command::Reload { model, expect, command, mut options, output } => {
            caller.supervise("reload", &output, |progress| {
                options.progress = progress;
                reload(model, expect, &command, &options)
            })
        }
        Command::Resume { from, command, mut options, output, .. } => caller.supervise("resume", &output, |progress| {
            options.progress = progress;
            resume(from.as_deref(), &command, &options)
        }),
        Command::Verify { receipt, model, mut options, output } => caller.run("verify", &output, |progress| {
            (options.progress, options.live) = (progress, live);
            verify(receipt, model.as_deref(), &options)
        }),
        Command::Merge { parts, options, output } => caller.run("merge", &output, |_| merge(&parts, &options)),
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => serve::run(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "samemodel", &mut script);
            output::print(&script, 0)
        }
    }
}
