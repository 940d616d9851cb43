//! What is the verdict of a comparison that ran in parts?

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::{Requirement, compare};
use crate::parts::{self, Results, Stored};
use crate::report::{Finding, Gate, Report, Verdict};

/// The options of [`merge`]. All others are given to the parts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// Do not pass with a warning. Also in force if the parts had it.
    pub strict: bool,
    /// Do not pass with a weaker verdict. The stronger of this and the parts' own is in force.
    pub require: Option<Requirement>,
    /// Where to save the rules in force, with those that would explain the unpaired tensors.
    pub write_rules: Option<PathBuf>,
}

/// Joins the JSON reports of all parts of a comparison into the report that one machine would have given. It reads
/// no model. Every failure is in the report.
pub fn merge(parts: &[impl AsRef<Path>], options: &MergeOptions) -> Report {
    let (stored, faults): (Vec<_>, Vec<_>) = parts.iter().map(|path| Stored::read(path.as_ref())).partition_result();
    let asked = Gate { strict: options.strict, require: options.require.map(Requirement::verdict) };
    let gate = stored.iter().fold(asked, |gate, stored| gate.and(stored.results.gate));
    super::run("merge", Verdict::Identical, gate, |report| {
        if !faults.is_empty() {
            report.findings.extend(faults.into_iter().map(Finding::from));
            return Ok(());
        }
        let Results { inputs, on_opening, weights, on_settings, rules, .. } = parts::join(stored)?;
        (report.inputs, report.findings) = (inputs, on_opening);
        weights.enter_in(report);
        report.findings.extend(on_settings);
        compare::round_off(report, options.write_rules.as_deref(), || rules)
    })
}
