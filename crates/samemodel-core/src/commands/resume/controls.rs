//! Control checks that rule out a vacuous pass of `resume`.

use std::time::Duration;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names::{self, counted};
use samemodel_tensor::measure::Tolerance;

use super::ResumeOptions;
use super::checkpoint::Checkpoint;
use super::trial::Trial;
use crate::report::{Entry, StateKind, Status};
use crate::training;

const DETERMINISM: &str = "Seed every generator, call torch.use_deterministic_algorithms(True), fix the number of \
    threads and workers, and on a GPU set CUBLAS_WORKSPACE_CONFIG=:4096:8. Or allow the noise with --atol";

impl Trial<'_> {
    /// A run that saves only at startup, and not at the interruption, would be repeated in full instead of resumed.
    pub fn require_a_new_checkpoint(&self, start: &Checkpoint, interrupted: &Checkpoint) -> Result<()> {
        if !interrupted.has_the_weights_of(start, Tolerance::default(), &self.options.ignore)? {
            return Ok(());
        }
        // A warm-up's first step moves only the counters.
        let has_moved = |entry: &Entry| entry.status == Status::Different && entry.kind != Some(StateKind::Other);
        if self.compare(start, interrupted)?.entries.iter().any(has_moved) {
            return Ok(());
        }
        let message = format!(
            "The weights did not change in the first {}, and nor did any counter, so there is nothing to resume. Make \
             the command train, and save when it stops.",
            counted(self.options.stop_after, "step")
        );
        Err(Fault::error(Code::NoTraining, message))
    }

    /// Weights that do not change after the interruption would match whether or not the state was restored.
    pub fn require_progress(&self, interrupted: &Checkpoint, whole: &Checkpoint) -> Result<()> {
        let ResumeOptions { steps, stop_after, ignore, .. } = self.options;
        if !whole.has_the_weights_of(interrupted, self.comparison.tolerance()?, ignore)? {
            return Ok(());
        }
        let (what, advice) = if whole.has_the_weights_of(interrupted, Tolerance::default(), ignore)? {
            (
                "",
                "Check that the command takes the steps that it is given, at a learning rate above 0, and that \
                 --ignore leaves some weights in",
            )
        } else {
            (" by more than the tolerance", "Train longer, or allow less")
        };
        let message = format!(
            "The weights did not change{what} between step {stop_after} and step {steps} of the run, so it proves \
             nothing about resuming. {advice}."
        );
        Err(Fault::error(Code::NoTraining, message))
    }

    pub fn require_determinism(&self, whole: &Checkpoint) -> Result<()> {
        let repeated = self.train("repeated", self.start, 0..self.options.steps, None)?;
        let noise = self.compare(whole, &repeated)?;
        if noise.verdict.is_pass() {
            return Ok(());
        }
        let differing = noise.entries.iter().filter(|entry| entry.has_failed());
        let (weights, others): (Vec<_>, Vec<_>) =
            differing.partition(|entry| entry.kind == Some(StateKind::Parameters));
        let listed = |entries: &[&Entry]| {
            let names: Vec<_> = entries.iter().map(|entry| entry.name()).collect();
            format!("{} ({})", names::summary(&names), training::extent(entries))
        };
        let detail = match (&weights[..], &others[..]) {
            ([], []) => format!("their files. {}", noise.findings[0].message),
            ([], _) => format!(
                "{}, though not in their weights. Seed what is random; leave timings and the like out with --ignore.",
                listed(&others)
            ),
            _ => format!("their weights: {}. {DETERMINISM}.", listed(&weights)),
        };
        let message = format!(
            "Training is not deterministic, so nothing can be said of resuming: two uninterrupted runs differ in \
             {detail}"
        );
        Err(Fault::error(Code::NotDeterministic, message))
    }

    /// A command could ignore its checkpoint, train from scratch each time and still agree with itself, so it is run
    /// without one. If that fails, it may still read only a config from the checkpoint. So it is also asked to reach
    /// the interruption step from the final checkpoint, which a command that really resumes cannot do.
    pub fn require_checkpoint_matters(
        &self,
        interrupted: &Checkpoint,
        whole: &Checkpoint,
        limit: Duration,
    ) -> Result<()> {
        let empty = self.runs.make_folder("control", "nothing")?;
        let nothing =
            self.start.map(|it| if it.is_dir() { empty } else { empty.join(it.file_name().unwrap_or_default()) });
        // A run from nothing already gives the weights of a command that has no checkpoint to read.
        let first = nothing.as_ref().map(|nothing| ("control", nothing, whole, "with no checkpoint to read"));
        let controls =
            first.into_iter().chain([("second-control", &whole.path, interrupted, "whichever checkpoint it is given")]);
        for (run, from, like, how) in controls {
            // Compare only the weights: such a command may still record which checkpoint it was given.
            match self.train(run, Some(from), 0..like.steps, Some(limit)) {
                Ok(control)
                    if like.has_the_weights_of(&control, self.comparison.tolerance()?, &self.options.ignore)? =>
                {
                    let message = format!(
                        "The command gives the same weights {how}, so it may never resume at all. Make it load \
                     {{checkpoint}}, and fail when that is missing; or start from a checkpoint that has been \
                     trained."
                    );
                    return Err(Fault::error(Code::CheckpointUnused, message));
                }
                Ok(_) => break,
                Err(fault) if matches!(fault.code, Code::CommandFailed | Code::NothingSaved) => {}
                Err(fault) if fault.code == Code::Timeout => {
                    let message = format!(
                        "The {run} run took too long and was stopped, so it is not proved that the command reads its \
                         checkpoint. Make it fail at once when {{checkpoint}} is missing, or lies beyond {{stop}}."
                    );
                    return Err(Fault::error(Code::CheckpointUnused, message));
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }
}

/// A command that saves periodically leaves more checkpoints after a longer run, which is not a resume bug.
pub fn require_one_checkpoint(checkpoints: [&Checkpoint; 2], entries: &[Entry]) -> Result<()> {
    let [whole, resumed] = checkpoints.map(|checkpoint| {
        let root = checkpoint.path.display().to_string();
        checkpoint.package.files.iter().map(|file| file.name().replacen(&root, "{out}", 1)).collect::<Vec<_>>()
    });
    let is_earlier = |file: &&String| {
        !resumed.contains(file) && resumed.iter().any(|it| names::template(it) == names::template(file))
    };
    match whole.iter().find(is_earlier) {
        Some(file) if entries.iter().all(|entry| entry.status != Status::Different) => {
            let message = format!(
                "The uninterrupted run saved more checkpoints than the resumed one, such as {file}. Pick the last \
                 with --saved, as in --saved 'checkpoint-*'."
            );
            Err(Fault::error(Code::SeveralCheckpoints, message))
        }
        _ => Ok(()),
    }
}
