//! Performs the training runs of `resume` and compares their checkpoints.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};

use samemodel_base::fault::{Code, Result};
use samemodel_base::names::{self, counted};

use super::ResumeOptions;
use super::assertion::Assertion;
use super::checkpoint::{self, Checkpoint};
use super::controls::require_one_checkpoint;
use super::normalise;
use crate::commands::CompareOptions;
use crate::commands::comparer::Comparer;
use crate::process::{CommandLine, Runs};
use crate::receipt::Evidence;
use crate::report::{Entry, Finding, Gate, Report, Verdict};
use crate::training;

pub struct Trial<'a> {
    pub runs: &'a Runs<'a>,
    pub options: &'a ResumeOptions,
    pub comparison: &'a CompareOptions,
    /// `None` if training starts from nothing.
    pub start: Option<&'a Path>,
    pub command: CommandLine<'a>,
}

impl Trial<'_> {
    pub fn hold(&self, assertions: &[Assertion], report: &mut Report, evidence: &mut Evidence) -> Result<()> {
        let ResumeOptions { steps, stop_after, .. } = *self.options;
        let began = Instant::now();
        let whole = self.train("uninterrupted", self.start, 0..steps, None)?;
        // Training from scratch to a late step could take days, whereas a command that ignores its checkpoint takes its
        // usual time.
        let limit = (5 * began.elapsed()).max(Duration::from_secs(30));
        whole.require_sound_weights(&self.options.ignore)?;
        let interrupted = self.train("interrupted", self.start, 0..stop_after, None)?;
        // The command may start from any format.
        let start = self.start.and_then(|it| Checkpoint::open(it.to_owned(), Some(it), 0, &self.options.progress).ok());
        start.iter().try_for_each(|start| self.require_a_new_checkpoint(start, &interrupted))?;
        self.require_progress(&interrupted, &whole)?;
        let resumed = self.train("resumed", Some(&interrupted.path), stop_after..steps, None)?;

        let mut outcome = self.compare(&whole, &resumed)?;
        match outcome.verdict {
            Verdict::Different => {
                require_one_checkpoint([&whole, &resumed], &outcome.entries)?;
                self.require_determinism(&whole)?;
                explain(&mut outcome);
            }
            verdict if verdict.is_pass() => {
                if self.command.uses("stop") {
                    self.require_checkpoint_matters(&interrupted, &whole, limit)?;
                }
                report.findings.extend(start.map(|start| self.check_loading(&start, limit)).transpose()?);
            }
            _ => {}
        }
        for (checkpoint, role) in [(&whole, "source"), (&resumed, "export")] {
            crate::commands::introduce(&checkpoint.package, role, &checkpoint.path, report);
            evidence.add_transient_model(role, &checkpoint.package);
        }
        let message = format!(
            "The source trained {} without a break. The export stopped after {stop_after} and went on in a new \
             process.",
            counted(steps, "step")
        );
        report.findings.push(Finding::note(Code::Runs, message));
        report.findings.append(&mut outcome.findings);
        report.entries = outcome.entries;
        for assertion in assertions {
            report.findings.push(assertion.check(&resumed)?);
        }
        Ok(())
    }

    /// `span` counts from the starting checkpoint.
    pub fn train(
        &self,
        run: &str,
        from: Option<&Path>,
        span: std::ops::Range<u64>,
        limit: Option<Duration>,
    ) -> Result<Checkpoint> {
        let ResumeOptions { start_step, steps, .. } = *self.options;
        let [steps, stop, total] =
            [span.end - span.start, start_step + span.end, start_step + steps].map(|number| number.to_string());
        let values: [(&str, &OsStr); 4] = [
            ("checkpoint", from.map(Path::as_os_str).unwrap_or_default()),
            ("steps", steps.as_ref()),
            ("stop", stop.as_ref()),
            ("total", total.as_ref()),
        ];
        let out = self.runs.run_within(limit, run, &values)?;
        let path = checkpoint::find(&out, self.options.saved.as_deref(), run)?;
        Checkpoint::open(path, from, span.end - span.start, &self.options.progress)
    }

    pub fn compare(&self, source: &Checkpoint, export: &Checkpoint) -> Result<Report> {
        let runs = ["uninterrupted", "interrupted", "resumed", "repeated", "loaded"];
        let (packages, bookkeeping) =
            normalise::normalise([source, export], &runs.map(|run| self.runs.folder_name(run)));
        let mut comparer = Comparer::new(self.comparison)?;
        (comparer.same_loader, comparer.is_training_run) = (true, true);
        let mut report = Report::open("resume");
        comparer.weights(&packages[0], &packages[1], &mut report)?;
        comparer.settings(&packages[0], &packages[1], &mut report)?;
        report.findings.extend(training::summary(&report.entries));
        if !bookkeeping.is_empty() {
            let names: Vec<_> = bookkeeping.iter().map(Entry::name).collect();
            let message = format!("The trainer's bookkeeping differs, as expected: {}.", names::summary(&names));
            report.findings.push(Finding::note(Code::Bookkeeping, message));
        }
        report.entries.extend(bookkeeping);
        Ok(report.conclude(Verdict::Identical, Gate::default()))
    }
}

/// Lists the causes first and summarises the drift in one line. Drops advice on tolerances and rules, which cannot fix
/// lost state.
fn explain(outcome: &mut Report) {
    let Some(diagnosis) = training::diagnose(&outcome.entries) else { return };
    outcome.findings.retain(|finding| !matches!(finding.code, Code::Drift | Code::Advice | Code::ProposedRule));
    let causes = diagnosis.causes.into_iter().map(|cause| Finding::different(Code::NotRestored, cause));
    let consequences = diagnosis.consequences.map(|text| Finding::different(Code::Drifted, text));
    outcome.findings.splice(0..0, causes.chain(consequences));
}
