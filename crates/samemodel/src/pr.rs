//! The arguments of `pr`: those of `compare` that leave the loader's view of a model alone.

use clap::Args;
use samemodel_core::{CompareOptions, Progress, Report};

use crate::arguments::Gate;
use crate::output::Receipt;

#[derive(Args)]
pub struct PrArguments {
    /// owner/name, or the address of the pull request
    repository: String,
    /// The number of the pull request, unless the address holds it
    number: Option<u64>,

    /// Floats pass when |export - source| <= A + R * |source|
    #[arg(long, value_name = "R", default_value_t, hide_default_value = true, help_heading = "Values")]
    rtol: f64,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", default_value_t, hide_default_value = true, help_heading = "Values")]
    atol: f64,
    /// Pass a float of another dtype that is exactly the source rounded to nearest even
    #[arg(long, help_heading = "Values")]
    allow_cast: bool,

    /// Leave these names out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    ignore: Vec<String>,
    /// The export may lack these names; any that it holds is compared
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    allow_missing: Vec<String>,

    #[command(flatten)]
    gate: Gate,
    #[command(flatten)]
    receipt: Receipt,
}

impl PrArguments {
    pub fn run(self, progress: Progress) -> Report {
        let mut options = CompareOptions::default();
        (options.rtol, options.atol, options.allow_cast) = (self.rtol, self.atol, self.allow_cast);
        (options.ignore, options.allow_missing) = (self.ignore, self.allow_missing);
        (options.strict, options.require) = self.gate.resolve();
        options.receipt = self.receipt.path;
        options.progress = progress;
        samemodel_core::pr(&self.repository, self.number, &options)
    }
}
