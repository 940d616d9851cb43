//! The arguments of `merge`, and of the parts that it joins.

use std::path::PathBuf;

use clap::Args;
use samemodel_core::{MergeOptions, Report};

use crate::arguments::Gate;

#[derive(Args)]
pub struct MergeArguments {
    /// What `compare --part I/N --json` printed, for every part, in any order
    #[arg(value_name = "PART.json", required = true)]
    parts: Vec<PathBuf>,
    /// Save the rules that would explain the unpaired tensors
    #[arg(long, value_name = "FILE")]
    write_rules: Option<PathBuf>,

    #[command(flatten)]
    gate: Gate,
}

impl MergeArguments {
    pub fn run(self) -> Report {
        let mut options = MergeOptions::default();
        (options.strict, options.require) = self.gate.resolve();
        options.write_rules = self.write_rules;
        samemodel_core::merge(&self.parts, &options)
    }
}

pub fn parse_part(text: &str) -> Result<(u32, u32), &'static str> {
    let numbers = text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
    numbers.ok_or("expected this part's number, from 1, and the number of parts, such as 1/4")
}
