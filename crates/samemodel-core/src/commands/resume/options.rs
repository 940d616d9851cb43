//! What `resume` is to run, and what it allows.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use crate::commands::{CompareOptions, Requirement};
use crate::fault::{Fault, Result};
use crate::process::CommandLine;
use crate::progress::Progress;

/// The options of [`resume`](super::resume), named after the command's flags. Set `steps` and `stop_after`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// How many steps to train in all.
    pub steps: u64,
    /// After how many of them to interrupt.
    pub stop_after: u64,
    /// The step of the starting checkpoint, from which `{stop}` and `{total}` count.
    pub start_step: u64,
    /// A pattern that picks the checkpoint out of `{out}`. The highest-numbered match is taken.
    pub saved: Option<String>,
    /// `GLOB=VALUE` pairs that the final checkpoint must hold.
    pub assert: Vec<String>,
    /// Floats pass when |resumed − uninterrupted| ≤ `atol` + `rtol` · |uninterrupted|.
    pub rtol: f64,
    /// See `rtol`.
    pub atol: f64,
    /// Patterns of names to leave out on both sides; `*` spans dots.
    pub ignore: Vec<String>,
    /// Patterns of names that the resumed run's checkpoint may lack.
    pub allow_missing: Vec<String>,
    /// Leave out configs and tokenizers.
    pub weights_only: bool,
    /// Keys of settings to leave out.
    pub ignore_setting: Vec<String>,
    /// The longest that one run may take.
    pub timeout: Option<Duration>,
    /// Where to make the work folder, instead of the system's temporary folder.
    pub work_dir: Option<PathBuf>,
    /// Do not pass with a warning.
    pub strict: bool,
    /// Do not pass with a weaker verdict.
    pub require: Option<Requirement>,
    /// Where to save a receipt, which vouches for the starting checkpoint.
    pub receipt: Option<PathBuf>,
    /// Watches or cancels the job.
    pub progress: Progress,
}

impl ResumeOptions {
    pub(super) fn comparison(&self) -> CompareOptions {
        let Self { rtol, atol, ignore, allow_missing, weights_only, ignore_setting, strict, require, progress, .. } =
            self.clone();
        CompareOptions {
            all_files: true,
            rtol,
            atol,
            ignore,
            allow_missing,
            weights_only,
            ignore_setting,
            strict,
            require,
            progress,
            ..CompareOptions::default()
        }
    }

    /// For a receipt. The command is left out, since its words may hold paths and secrets.
    pub(super) fn in_force(&self) -> Result<Value> {
        let (Self { steps, stop_after, start_step, saved, assert, .. }, mut options) =
            (self, self.comparison().in_force()?);
        (options["steps"], options["stop_after"], options["start_step"]) =
            (json!(steps), json!(stop_after), json!(start_step));
        (options["saved"], options["assert"]) = (json!(saved), json!(assert));
        Ok(options)
    }

    pub(super) fn validate(&self, command: CommandLine) -> Result<()> {
        let Self { steps, stop_after, .. } = *self;
        if !(1..steps).contains(&stop_after) {
            let message = format!(
                "--stop-after must lie between 0 and --steps, so that both halves train: {stop_after} is not between 0 \
                 and {steps}."
            );
            return Err(Fault::error("usage", message));
        }
        if self.start_step.checked_add(steps).is_none() {
            return Err(Fault::error("usage", "--start-step plus --steps is too large."));
        }
        command.require("checkpoint", "the checkpoint to start from")?;
        command.require("out", "the folder to save into")?;
        if command.uses("stop") {
            return Ok(());
        }
        command.require("steps", "how many more steps to train. A trainer that counts from the start takes {stop}")
    }
}
