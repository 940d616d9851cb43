//! Does the export hold the same weights and settings as the source?

use std::path::Path;

use super::comparer::Comparer;
use super::{CompareOptions, output, receipt};
use crate::fault::{Fault, Result};
use crate::package::{Package, Selection};
use crate::pairing::adapter;
use crate::receipt::Evidence;
use crate::report::{Finding, Report, Verdict};
use crate::training;

/// Compares two models, each a file, a shard index or a folder. Every failure is in the report.
pub fn compare(source: impl AsRef<Path>, export: impl AsRef<Path>, options: &CompareOptions) -> Report {
    let locations = [source.as_ref(), export.as_ref()];
    receipt::run("compare", Verdict::Identical, options.gate(), options.request(), |report, evidence| {
        let mut comparer = Comparer::new(options)?;
        let selection = Selection { variant: options.variant.as_deref(), all_files: options.all_files };
        let open = |location| super::open_with(&comparer.locator, location, &selection, &comparer.meter);
        let (mut source, export) = match rayon::join(|| open(locations[0]), || open(locations[1])) {
            (Ok(source), Ok(export)) => (source, export),
            (Err(first), Err(second)) if first.message != second.message => {
                report.findings.push(first.into());
                return Err(second);
            }
            (Err(fault), _) | (_, Err(fault)) => return Err(fault),
        };
        super::introduce(&source, "source", locations[0], report);
        super::introduce(&export, "export", locations[1], report);
        evidence.add("source", &source);
        evidence.add("export", &export);
        super::require_variant(selection.variant, &[&source, &export])?;
        if let Some(location) = &options.adapter {
            apply_adapter(location, &mut source, &export, &mut comparer, report, evidence)?;
        }
        let rules = comparer.weights(&source, &export, report)?;
        comparer.settings(&source, &export, report)?;
        report.findings.extend(training::notes(&report.entries));
        if let Some(path) = &options.write_rules {
            output::save_rules(path, rules.as_ref().unwrap_or(&comparer.rules))?;
            let message = format!("Rules saved in {}. Read them, then prove the model with --rules.", path.display());
            report.findings.push(Finding::note("rules", message));
        }
        Ok(())
    })
}

fn apply_adapter(
    location: &Path,
    source: &mut Package,
    export: &Package,
    comparer: &mut Comparer,
    report: &mut Report,
    evidence: &mut Evidence,
) -> Result<()> {
    let adapter = super::open_with(&comparer.locator, location, &Selection::default(), &comparer.meter)?;
    super::introduce(&adapter, "adapter", location, report);
    evidence.add("adapter", &adapter);
    let folder =
        adapter.folder().ok_or_else(|| Fault::error("usage", "--adapter takes the adapter's folder, not a file."))?;
    if adapter::untie(&mut source.model, &adapter.model, &export.model) {
        comparer.ignored_settings.push("tie_word_embeddings".to_owned());
    }
    let cast_to = comparer.options.allow_cast.then_some(&export.model);
    adapter::merge(&mut source.model, &adapter.model, folder, cast_to)?;
    source.files.extend(adapter.files);
    Ok(())
}
