//! The arguments of `resume`.

use std::path::PathBuf;

use clap::Args;
use samemodel_core::{Progress, Report, ResumeOptions};

use crate::arguments::Gate;
use crate::output::Receipt;
use crate::user_command::UserCommand;

const PLACEHOLDERS: &str = "\
Placeholders in COMMAND:
  {checkpoint}  the checkpoint to start from
  {out}         a new, empty folder to save into
  {steps}       how many more steps to train
  {stop}        or: the step at which to stop and save
  {total}       the last step of all runs; build the schedule from it

Example:
  samemodel resume --from ckpt --steps 6 --stop-after 2 -- python train.py {checkpoint} {steps} {out}";

#[derive(Args)]
#[command(after_help = PLACEHOLDERS)]
pub struct ResumeArguments {
    /// The checkpoint that every run starts from
    #[arg(long, value_name = "CKPT")]
    from: PathBuf,
    /// How many steps to train in all
    #[arg(long, value_name = "N")]
    steps: u64,
    /// After how many of them to interrupt
    #[arg(long, value_name = "K")]
    stop_after: u64,
    /// The step of CKPT, from which {stop} and {total} count
    #[arg(long, value_name = "STEP", default_value_t = 0)]
    start_step: u64,
    /// Pick the checkpoint out of {out}; the highest-numbered match is taken
    #[arg(long, value_name = "GLOB")]
    saved: Option<String>,

    /// Require a value in the final checkpoint, such as '*step=203'
    #[arg(long, value_name = "GLOB=VALUE", help_heading = "State")]
    assert: Vec<String>,
    /// Floats pass when |resumed - uninterrupted| <= A + R * |uninterrupted|
    #[arg(long, value_name = "R", help_heading = "State")]
    rtol: Option<f64>,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", help_heading = "State")]
    atol: Option<f64>,
    /// Leave these names out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "State")]
    ignore: Vec<String>,
    /// The resumed run's checkpoint may lack these names
    #[arg(long, value_name = "GLOB", help_heading = "State")]
    allow_missing: Vec<String>,
    /// Do not compare configs or tokenizers
    #[arg(long, help_heading = "State")]
    weights_only: bool,
    /// Leave this setting out
    #[arg(long, value_name = "KEY", help_heading = "State")]
    ignore_setting: Vec<String>,
    /// Always in force; accepted so that the flags of `compare` carry over
    #[arg(long, hide = true)]
    all_files: bool,

    #[command(flatten)]
    gate: Gate,

    #[command(flatten)]
    receipt: Receipt,
    #[command(flatten)]
    command: UserCommand,
}

impl ResumeArguments {
    pub fn run(self, progress: Progress) -> Report {
        let mut options = ResumeOptions::default();
        (options.steps, options.stop_after, options.start_step) = (self.steps, self.stop_after, self.start_step);
        (options.saved, options.assert) = (self.saved, self.assert);
        (options.rtol, options.atol) = (self.rtol.unwrap_or_default(), self.atol.unwrap_or_default());
        (options.ignore, options.allow_missing) = (self.ignore, self.allow_missing);
        (options.weights_only, options.ignore_setting) = (self.weights_only, self.ignore_setting);
        (options.timeout, options.work_dir) = (self.command.timeout, self.command.work_dir);
        (options.strict, options.require) = self.gate.resolve();
        (options.receipt, options.progress) = (self.receipt.path, progress);
        samemodel_core::resume(&self.from, &self.command.words, &options)
    }
}
