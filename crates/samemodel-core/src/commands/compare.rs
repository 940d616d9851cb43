//! Does the export hold the same weights and settings as the source?

use std::path::Path;

use super::comparer::Comparer;
use super::{CompareOptions, output, part, receipt};
use crate::fault::{Fault, Result};
use crate::package::{Package, Selection};
use crate::pairing::adapter;
use crate::receipt::Evidence;
use crate::report::{Finding, Report, Verdict};
use crate::training;

/// Compares two models, each a file, a shard index or a folder. Every failure is in the report.
pub fn compare(source: impl AsRef<Path>, export: impl AsRef<Path>, options: &CompareOptions) -> Report {
    let locations = [source.as_ref(), export.as_ref()];
    let best = if options.part.is_some() { Verdict::Sound } else { Verdict::Identical };
    receipt::run("compare", best, options.gate(), options.request(), |report, evidence| {
        let part = part::begin(options, report)?;
        let mut comparer = Comparer::new(options)?;
        let selection = Selection { variant: options.variant.as_deref(), all_files: options.all_files };
        let open = |location| super::open_with(&comparer.locator, location, &selection, &comparer.meter);
        let (mut source, mut export) = match rayon::join(|| open(locations[0]), || open(locations[1])) {
            (Ok(source), Ok(export)) => (source, export),
            (Err(first), Err(second)) if first.message != second.message => {
                report.findings.push(first.into());
                return Err(second);
            }
            (Err(fault), _) | (_, Err(fault)) => return Err(fault),
        };
        super::introduce(&source, "source", locations[0], report);
        super::introduce(&export, "export", locations[1], report);
        report.findings.extend(source.warn_if_stood_in_for_by(&export).or(export.warn_if_stood_in_for_by(&source)));
        evidence.add("source", &source);
        evidence.add("export", &export);
        super::require_variant(selection.variant, &[&source, &export])?;
        comparer.decode_quantized(&mut source, &mut export, report)?;
        if let Some(location) = &options.adapter {
            apply_adapter(location, &mut source, &export, &mut comparer, report, evidence)?;
        }
        source.prepare_for(&export).and_then(|()| export.prepare_for(&source))?;
        if let Some(part) = part {
            return part::compare(part, &comparer, [&source, &export], report);
        }
        // A large tokenizer is a fifth of a second's work for one thread.
        let mut of_settings = Report::open("compare");
        let (weights, settings) = rayon::join(
            || comparer.weights(&source, &export, report),
            || comparer.settings(&source, &export, &mut of_settings),
        );
        report.findings.extend(weights.map(|()| of_settings.findings)?);
        settings?;
        round_off(report, options.write_rules.as_deref(), || comparer.rules.to_toml())
    })
}

/// The steps that need all entries, and so wait for `merge` when there are parts.
pub(super) fn round_off(
    report: &mut Report,
    write_rules: Option<&Path>,
    in_force: impl FnOnce() -> String,
) -> Result<()> {
    report.findings.extend(training::notes(&report.entries));
    if let Some(path) = write_rules {
        output::save_rules(path, &report.proposed_rules.clone().unwrap_or_else(in_force))?;
        let message = format!("Rules saved in {}. Read them, then prove the model with --rules.", path.display());
        report.findings.push(Finding::note("rules", message));
    }
    Ok(())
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
    let config = folder.open_if_present("adapter_config.json")?;
    source.files.extend(adapter.files.into_iter().chain(config));
    Ok(())
}
