//! Who watches a job and gets its report.

use std::panic::{AssertUnwindSafe, catch_unwind};

use samemodel_core::{Code, Progress, Report};

use crate::output::Output;
use crate::{progress_bar, user_command};

pub enum Caller<'a> {
    Terminal,
    /// The Python package, which owns the process, its output and its signals.
    Program {
        progress: Progress,
        report: &'a mut Option<Report>,
    },
}

impl Caller<'_> {
    /// Even a bug ends in a report, so that `--json` always prints one.
    pub fn run(&mut self, command: &str, output: &Output, job: impl FnOnce(Progress) -> Report) -> u8 {
        let bug = |_| Report::failure(command, Code::Bug, "samemodel failed on this input. Please report it.");
        let job = |progress| catch_unwind(AssertUnwindSafe(|| job(progress))).unwrap_or_else(bug);
        match self {
            Self::Terminal => output.emit(progress_bar::show_during(job)),
            Self::Program { progress, report } => report.insert(output.save(job(progress.clone()))).exit_code(),
        }
    }

    /// As `run`, for a job that must clean up on a signal: end the user's command, or remove what it wrote.
    pub fn supervise(&mut self, command: &str, output: &Output, job: impl FnOnce(Progress) -> Report) -> u8 {
        let owns_signals = matches!(self, Self::Terminal);
        self.run(command, output, |progress| {
            if owns_signals {
                user_command::cancel_on_signal(&progress);
            }
            job(progress)
        })
    }
}
