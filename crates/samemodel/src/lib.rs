//! The `samemodel` command, as a function that the binary and the Python package both call.
//!
//! Programs use `samemodel-core`; nothing here is a stable API.

mod arguments;
mod output;
mod parity;
mod pr;
mod progress_bar;
mod resume;
mod serve;
mod user_command;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use clap::{CommandFactory, Parser};
use samemodel_core::{Progress, Report, check, compare, inspect};

use arguments::{Cli, Command};
use output::Output;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
#[doc(hidden)]
pub fn main(words: &[OsString]) -> u8 {
    let command = match Cli::try_parse_from(words) {
        Ok(cli) => cli.command,
        Err(error) => return output::wrong_call(&error, words),
    };
    // A model may have more shards than the usual soft limit of open files. If this fails, opening says so.
    rlimit::increase_nofile_limit(1 << 16).ok();
    match command {
        Command::Compare { source, export, options, output } => {
            run("compare", &output, |progress| compare(&source, &export, &options.resolve(progress)))
        }
        Command::Check { model, options, output } => {
            run("check", &output, |progress| check(&model, &options.resolve(progress)))
        }
        Command::Inspect { model, options, output } => {
            run("inspect", &output, |progress| inspect(&model, &options.resolve(progress)))
        }
        Command::Parity { arguments, output } => run("parity", &output, |progress| arguments.run(progress)),
        Command::Pr { arguments, output } => run("pr", &output, |progress| arguments.run(progress)),
        Command::Resume { arguments, output } => run("resume", &output, |progress| arguments.run(progress)),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "samemodel", &mut script);
            output::print(&script, 0)
        }
    }
}

/// Even a bug ends in a report, so that `--json` always prints one.
fn run(command: &str, output: &Output, job: impl FnOnce(Progress) -> Report) -> u8 {
    let report = progress_bar::show_during(|progress| catch_unwind(AssertUnwindSafe(|| job(progress))));
    output.emit(
        report.unwrap_or_else(|_| Report::failure(command, "bug", "samemodel failed on this input. Please report it.")),
    )
}
