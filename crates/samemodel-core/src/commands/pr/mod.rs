//! The `pr` command: checks whether a Hugging Face conversion pull request is safe to merge.

mod advice;
mod changes;
mod conversion;

use changes::Changes;
use conversion::Conversion;
use foldhash::HashSet;
use samemodel_base::fault::{Code, Fault, Result};

use super::comparer::Comparer;
use super::{CompareOptions, receipt};
use crate::report::{Finding, Proof, Report, Verdict};

/// Compares the safetensors of a pull request with the PyTorch weights on its base branch, and reviews its other files.
///
/// Give `owner/name` and a number, or the pull request's address alone. The last finding has the code `merge` and
/// says what to do. Options that rename, select or leave out files or settings are an error here.
pub fn pr(repository_or_url: &str, number: Option<u64>, options: &CompareOptions) -> Report {
    let mut report = receipt::run("pr", Verdict::Identical, options.gate(), options.request(), |report, evidence| {
        refuse_inapplicable(options)?;
        report.proves([Proof::Weights]);
        let mut comparer = Comparer::new(options)?;
        comparer.same_loader = true;
        let changes = Changes::of(comparer.locator.pull_request(repository_or_url, number)?);
        report.findings.extend(changes.findings());

        let conversions = Conversion::all_in(&changes)?;
        let outcomes: Vec<_> = conversions.iter().map(|conversion| conversion.compare(&comparer, evidence)).collect();
        if let Some(fault) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()).cloned() {
            // Keep the results of the other conversions.
            conversion::gather(
                &conversions,
                outcomes.into_iter().map(|it| it.unwrap_or_else(|_| Report::open("pr"))).collect(),
                report,
            );
            return Err(fault);
        }
        let parts: Vec<_> = outcomes.into_iter().flatten().collect();
        let read: HashSet<_> = parts.iter().flat_map(|part| &part.inputs).flat_map(|input| &input.files).collect();
        report.findings.extend(conversion::account_for_the_rest(&changes, &conversions, &read));
        if conversions.is_empty() {
            let message = "The pull request converts no PyTorch weights to safetensors, so nothing was compared.";
            report.findings.push(Finding::error(Code::NothingConverted, message));
        }
        conversion::gather(&conversions, parts, report);
        Ok(())
    });
    report.findings.push(advice::closing(&report));
    report
}

fn refuse_inapplicable(options: &CompareOptions) -> Result<()> {
    let given = [
        ("rename", !options.rename.is_empty()),
        ("rules", options.rules.is_some()),
        ("write_rules", options.write_rules.is_some()),
        ("source_key", options.source_key.is_some()),
        ("export_key", options.export_key.is_some()),
        ("adapter", options.adapter.is_some()),
        ("variant", options.variant.is_some()),
        ("part", options.part.is_some()),
        ("all_files", options.all_files),
        ("allow_quantized", options.allow_quantized),
        ("weights_only", options.weights_only),
        ("ignore_setting", !options.ignore_setting.is_empty()),
    ];
    match given.iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) => Err(Fault::error(
            Code::Usage,
            format!("`{name}` does not apply: a pull request is checked whole, as a loader reads it."),
        )),
        None => Ok(()),
    }
}
