//! The arguments of `reload`.

use std::path::PathBuf;

use clap::Args;
use samemodel_core::{Progress, ReloadOptions, Report};

use crate::arguments::Gate;
use crate::output::Receipt;
use crate::user_command::UserCommand;

#[derive(Args)]
#[command(after_help = "In COMMAND, {model} becomes the model and {out} a new, empty folder for the predictions:\n  \
    samemodel reload --model final --expect saved.csv -- python predict.py {model} {out}/new.csv")]
pub struct ReloadArguments {
    /// The file or folder that the command loads
    #[arg(long, value_name = "PATH")]
    model: PathBuf,
    /// The saved predictions: JSON, JSON Lines, CSV, plain text or tensors
    #[arg(long, value_name = "FILE")]
    expect: PathBuf,

    /// Pair rows by this field [default: id if the rows have it, else their position]
    #[arg(long, value_name = "NAME", help_heading = "Predictions")]
    id_field: Option<String>,
    /// Compare only these fields; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    field: Vec<String>,
    /// Leave these fields out on both sides
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    ignore: Vec<String>,
    /// Numbers pass when |output - expected| <= A + R * |expected|
    #[arg(long, value_name = "R", help_heading = "Predictions")]
    rtol: Option<f64>,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", help_heading = "Predictions")]
    atol: Option<f64>,
    /// The file in {out} that holds them [default: the one named like --expect, or the only one]
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    saved: Option<String>,

    #[command(flatten)]
    gate: Gate,

    #[command(flatten)]
    receipt: Receipt,
    #[command(flatten)]
    command: UserCommand,
}

impl ReloadArguments {
    pub fn run(self, progress: Progress) -> Report {
        let mut options = ReloadOptions::default();
        (options.id_field, options.field, options.ignore) = (self.id_field, self.field, self.ignore);
        (options.rtol, options.atol) = (self.rtol.unwrap_or_default(), self.atol.unwrap_or_default());
        (options.saved, options.timeout, options.work_dir) = (self.saved, self.command.timeout, self.command.work_dir);
        (options.strict, options.require) = self.gate.resolve();
        (options.receipt, options.progress) = (self.receipt.path, progress);
        samemodel_core::reload(&self.model, &self.expect, &self.command.words, &options)
    }
}
