//! Runs one part of a split comparison. Its report holds results for `merge`, but no verdict on the model.

use std::mem::take;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names::counted;
use serde_json::Value;

use super::CompareOptions;
use super::comparer::Comparer;
use crate::package::Package;
use crate::parts::{Identity, Part, Record, Results};
use crate::report::{Finding, PartRecord, Report};

/// Marks the report as that of a part which has not run to the end.
pub(super) fn begin(options: &CompareOptions, report: &mut Report) -> Result<Option<Part>> {
    let Some((number, count)) = options.part else { return Ok(None) };
    let part = Part::new(number, count)?;
    report.part = Some(PartRecord::of(&Record::new(part, None)));
    if options.write_rules.is_some() {
        return Err(Fault::error(
            Code::Usage,
            "One part cannot tell the rules. Give --write-rules to `merge` instead.",
        ));
    }
    if options.receipt.is_some() {
        return Err(Fault::error(
            Code::Usage,
            "A part is no verdict on the model, so it has no receipt. Leave out --receipt.",
        ));
    }
    Ok(Some(part))
}

pub(super) fn compare(part: Part, comparer: &Comparer, packages: [&Package; 2], report: &mut Report) -> Result<()> {
    let (options, [source, export]) = (comparer.options, packages);
    let [source_files, export_files] = packages.map(|package| Identity::of_package(package, !options.weights_only));
    let files = [source_files?, export_files?];
    let weights = comparer.measure(source, export, part)?;
    let on_opening = take(&mut report.findings);
    if part.is_first() {
        comparer.settings(source, export, report)?;
    }
    let on_settings = take(&mut report.findings);

    let failed = weights.results.iter().filter(|result| result.has_failed()).count();
    let so_far = if failed > 0 { format!(" It found {} at fault.", counted(failed, "tensor")) } else { String::new() };
    let message = format!(
        "This is part {part}, and no verdict on the model.{so_far} Save the --json report of every part, and give them \
         all to `samemodel merge`."
    );
    report.findings.push(Finding::note(Code::Part, message));
    let in_force = options.in_force()?;
    let by_flag = |(name, value): (&String, &Value)| (format!("--{}", name.replace('_', "-")), value.to_string());
    let results = Results {
        options: in_force.as_object().into_iter().flatten().map(by_flag).collect(),
        gate: options.gate(),
        rules: comparer.rules.to_toml(),
        inputs: report.inputs.clone(),
        files,
        on_opening,
        weights,
        on_settings,
        scope: take(&mut report.scope),
    };
    report.part = Some(PartRecord::of(&Record::new(part, Some(results))));
    Ok(())
}
