//! The `compare` command: checks that an export has the same weights and settings as its source.

use std::path::Path;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::Model;

use super::comparer::Comparer;
use super::{Artifact, CompareOptions, graph_outputs, part, receipt};
use crate::package::{Package, Selection};
use crate::pairing::{adapter, quantized};
use crate::receipt::Evidence;
use crate::report::{Finding, Proof, Report, StateKind, Verdict};
use crate::training;

/// Compares two models, each a file, a shard index or a folder. Every failure is in the report.
pub fn compare(source: impl AsRef<Path>, export: impl AsRef<Path>, options: &CompareOptions) -> Report {
    let locations = [source.as_ref(), export.as_ref()];
    let best = if options.part.is_some() { Verdict::Sound } else { Verdict::Identical };
    receipt::run("compare", best, options.gate(), options.request(), |report, evidence| {
        let part = part::begin(options, report)?;
        let mut comparer = Comparer::new(options)?;
        let selection = Selection { variant: options.variant.as_deref(), all_files: options.all_files, recorded: &[] };
        let open = |location| {
            super::open_with(&comparer.locator, &comparer.options.live, location, &selection, &comparer.meter)
        };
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
        if options.adapter.is_none() && options.source_key == options.export_key {
            source.refuse_if_same_as(&export)?;
        }
        evidence.add("source", &source);
        evidence.add("export", &export);
        super::require_variant(selection.variant, &[&source, &export])?;
        comparer.decode_quantized(&mut source, &mut export, report)?;
        if let Some(location) = &options.adapter {
            apply_adapter(location, &mut source, &export.model, &mut comparer, report, evidence)?;
        }
        let (ours, theirs) = (&mut source.model, &mut export.model);
        report.findings.extend(quantized::allow_for_calibration(ours, theirs, &export.loaded, &comparer.meter)?);
        comparer.translate_megatron(&mut source.model, &export, report)?;
        comparer.translate_megatron(&mut export.model, &source, report)?;
        report.findings.extend(source.prepare_for(&export)?);
        report.findings.extend(export.prepare_for(&source)?);
        comparer.outputs_agree = graph_outputs::compare(locations, [&source, &export], &comparer, report)?;
        if let Some(part) = part {
            return part::compare(part, &comparer, [&source, &export], report);
        }
        // Settings are compared in parallel with the weights: a large tokenizer takes 0.2 s on one thread.
        let mut of_settings = Report::open("compare");
        let (weights, settings) = rayon::join(
            || comparer.weights(&source, &export, report),
            || comparer.settings(&source, &export, &mut of_settings),
        );
        report.scope.absorb(&of_settings.scope);
        report.findings.extend(weights.map(|()| of_settings.findings)?);
        settings?;
        // Freeing 100,000 tensors takes as long as pairing them.
        rayon::join(|| drop(source), || drop(export));
        finish_report(report, options.write_rules.as_deref(), || comparer.rules.to_toml())
    })
}

/// The steps that need all entries, and so wait for `merge` when there are parts.
pub(super) fn finish_report(
    report: &mut Report,
    write_rules: Option<&Path>,
    in_force: impl FnOnce() -> String,
) -> Result<()> {
    report.findings.extend(training::notes(&report.entries));
    let has_state = report.entries.iter().any(|entry| entry.kind.is_some_and(|kind| kind != StateKind::Parameters));
    report.proves([Proof::Weights].into_iter().chain(has_state.then_some(Proof::TrainingState)));
    if let Some(path) = write_rules {
        Artifact::Rules.save(path, &report.proposed_rules.clone().unwrap_or_else(in_force))?;
        let message = match report.proposed_rules {
            Some(_) => format!("Rules saved in {}. Read them, then prove the model with --rules.", path.display()),
            None => format!("No new rule was found, so {} holds only those in force.", path.display()),
        };
        report.findings.push(Finding::note(Code::Rules, message));
    }
    Ok(())
}

pub(super) fn apply_adapter(
    location: &Path,
    source: &mut Package,
    export: &Model,
    comparer: &mut Comparer,
    report: &mut Report,
    evidence: &mut Evidence,
) -> Result<()> {
    let adapter =
        super::open_with(&comparer.locator, &comparer.options.live, location, &Selection::default(), &comparer.meter)?;
    super::introduce(&adapter, "adapter", location, report);
    evidence.add("adapter", &adapter);
    let folder = adapter
        .folder()
        .ok_or_else(|| Fault::error(Code::Usage, "--adapter takes the adapter's folder, not a file."))?;
    let vocabulary =
        |model: &Model| model.tensors().find(|(name, _)| names::is_embedding(name)).map(|(_, it)| it.shape().to_vec());
    let before = vocabulary(&source.model);
    let restored = source.loaded.iter().flat_map(|it| &it.loading).flat_map(|it| &it.restored).map(|(name, _)| &**name);
    if adapter::untie(&mut source.model, restored, &adapter.model, export) {
        comparer.ignored_settings.push("tie_word_embeddings".to_owned());
    }
    let cast_to = comparer.options.allow_cast.then_some(export);
    let class = source.loaded.iter().find(|it| it.scope.is_empty()).and_then(|it| Some(&it.loading.as_ref()?.class));
    adapter::merge(&mut source.model, class, &adapter.model, folder, cast_to)?;
    report.findings.extend(adapter.loaded.iter().flat_map(|loaded| loaded.faults(|_| false)));
    if vocabulary(&source.model) != before {
        comparer.ignored_settings.push("vocab_size".to_owned());
    }
    let config = folder.open_if_present("adapter_config.json")?;
    source.files.extend(adapter.files.into_iter().chain(config));
    Ok(())
}
