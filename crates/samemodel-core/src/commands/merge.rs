//! The `merge` command: combines the reports of a comparison that ran in parts.

use std::path::Path;

use itertools::Itertools;

use super::compare;
use crate::options::{MergeOptions, Requirement};
use crate::parts::{self, Results, Stored};
use crate::report::{Finding, Gate, Report, Verdict};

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
        let Results { inputs, on_opening, weights, on_settings, rules, scope, .. } = parts::join(stored)?;
        (report.inputs, report.findings, report.scope) = (inputs, on_opening, scope);
        weights.enter_in(report);
        report.findings.extend(on_settings);
        compare::finish_report(report, options.write_rules.as_deref(), || rules)
    })
}
