//! Validates and interprets the options of `resume`.

use samemodel_base::fault::{Code, Fault, Result};

use crate::commands::CompareOptions;
use crate::options::ResumeOptions;
use crate::process::CommandLine;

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

    pub(super) fn validate(&self, command: CommandLine) -> Result<()> {
        let Self { steps, stop_after, .. } = *self;
        if !(1..steps).contains(&stop_after) {
            let message = format!(
                "--stop-after must lie between 0 and --steps, so that both halves train: {stop_after} is not between 0 \
                 and {steps}."
            );
            return Err(Fault::error(Code::Usage, message));
        }
        if self.start_step.checked_add(steps).is_none() {
            return Err(Fault::error(Code::Usage, "--start-step plus --steps is too large."));
        }
        command.require("checkpoint", "the checkpoint to start from")?;
        command.require("out", "the folder to save into")?;
        if command.uses("stop") {
            return Ok(());
        }
        command.require("steps", "how many more steps to train. A trainer that counts from the start takes {stop}")
    }
}
