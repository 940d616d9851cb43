//! The `samemodel` command, as a function that the binary and the Python package both call.
//!
//! Programs use `samemodel-core`; nothing here is a stable API.

mod arguments;
mod caller;
mod merge;
mod output;
mod parity;
mod pr;
mod progress_bar;
mod reload;
mod resume;
mod serve;
mod user_command;
mod verify;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use samemodel_core::{CompareOptions, Progress, Report, check, compare, inspect};

use arguments::{Cli, Command};
use caller::Caller;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
#[doc(hidden)]
pub fn main(words: &[OsString]) -> u8 {
    match Cli::try_parse_from(words) {
        Ok(cli) => execute(cli.command, &mut Caller::Terminal),
        Err(error) => output::wrong_call(&error, words),
    }
}

/// Runs a command line without printing, and returns its report. The error says what is wrong with the words.
#[doc(hidden)]
pub fn report(words: &[OsString], progress: Progress) -> Result<Report, String> {
    let cli = Cli::try_parse_from(words).map_err(|error| error.to_string())?;
    let mut report = None;
    execute(cli.command, &mut Caller::Program { progress, report: &mut report });
    report.ok_or_else(|| "This command gives no report.".to_owned())
}

/// The source, the export and the options in a command line of `compare`.
#[doc(hidden)]
pub fn comparison(words: &[OsString], progress: Progress) -> Result<(PathBuf, PathBuf, CompareOptions), String> {
    match Cli::try_parse_from(words).map_err(|error| error.to_string())?.command {
        Command::Compare { source, export, options, .. } => Ok((source, export, options.resolve(progress))),
        _ => Err("This is no comparison.".to_owned()),
    }
}

fn execute(command: Command, caller: &mut Caller) -> u8 {
    // A model may have more shards than the usual soft limit of open files. If this fails, opening says so.
    rlimit::increase_nofile_limit(1 << 16).ok();
    match command {
        Command::Compare { source, export, options, output } => {
            caller.run("compare", &output, |progress| compare(&source, &export, &options.resolve(progress)))
        }
        Command::Check { model, options, output } => {
            caller.run("check", &output, |progress| check(&model, &options.resolve(progress)))
        }
        Command::Inspect { model, options, output } => {
            caller.run("inspect", &output, |progress| inspect(&model, &options.resolve(progress)))
        }
        Command::Parity { arguments, output } => caller.run("parity", &output, |progress| arguments.run(progress)),
        Command::Pr { arguments, output } => caller.run("pr", &output, |progress| arguments.run(progress)),
        Command::Reload { arguments, output } => {
            caller.supervise("reload", &output, |progress| arguments.run(progress))
        }
        Command::Resume { arguments, output } => {
            caller.supervise("resume", &output, |progress| arguments.run(progress))
        }
        Command::Verify { arguments, output } => caller.run("verify", &output, |progress| arguments.run(progress)),
        Command::Merge { arguments, output } => caller.run("merge", &output, |_| arguments.run()),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "samemodel", &mut script);
            output::print(&script, 0)
        }
    }
}
