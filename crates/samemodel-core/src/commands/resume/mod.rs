//! The `resume` command: checks that interrupted and uninterrupted training end in the same state.

mod assertion;
mod checkpoint;
mod controls;
mod loading;
mod normalise;
mod options;
mod trial;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use samemodel_base::fault::{Fault, Result};

use self::assertion::Assertion;
use self::trial::Trial;
use super::receipt::{self, Request};
use crate::options::ResumeOptions;
use crate::process::{CommandLine, Runs};
use crate::report::{Proof, Report, Verdict};

/// Trains with `command` from nothing or from the checkpoint `from`, once straight through and once with a
/// restart, and compares the two final checkpoints whole.
/// The command takes the placeholders that docs/resume.md lists.
pub fn resume(from: Option<&Path>, command: &[impl AsRef<OsStr>], options: &ResumeOptions) -> Report {
    let words: Vec<OsString> = command.iter().map(Into::into).collect();
    let (comparison, mut runs) = (options.comparison(), None);
    let request = Request::new(&options.receipt, &options.progress, Ok(serde_json::json!(options)));
    let mut report = receipt::run("resume", Verdict::Identical, comparison.gate(), request, |report, evidence| {
        report.proves([Proof::Weights, Proof::TrainingState]);
        let command = CommandLine::new(&words)?;
        options.validate(command)?;
        comparison.tolerance()?;
        let assertions: Vec<_> = options.assert.iter().map(|text| Assertion::parse(text)).collect::<Result<_>>()?;
        // The command may change its working folder.
        let start = from.map(std::path::absolute).transpose().map_err(|error| Fault::io("--from", &error))?;
        let runs = Runs::new(command, options.timeout, options.work_dir.as_deref(), &options.progress)
            .map(|made| runs.insert(made))?;
        if let Some(start) = &start {
            runs.watch("starting checkpoint", start)?;
            if options.receipt.is_some() {
                receipt::cover_loaded(start, &options.progress, evidence, report)?;
            }
        }
        Trial { runs, options, comparison: &comparison, start: start.as_deref(), command }.hold(
            &assertions,
            report,
            evidence,
        )
    });
    if let Some(runs) = runs {
        runs.finish(&mut report);
    }
    report
}
