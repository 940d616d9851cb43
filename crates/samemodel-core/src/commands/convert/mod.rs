//! The `convert` command: writes a model as safetensors, and keeps the result only if `compare` passes it.

mod folder;
mod staging;
mod weights;
mod writer;

use std::path::Path;

use samemodel_base::fault::{Code, Result};
use samemodel_tensor::model::{Dtype, HeadTie, Model};
use serde_json::json;

use self::staging::Staging;
use self::writer::Writer;
use super::comparer::Comparer;
use super::receipt::{self, Request};
use super::{CompareOptions, compare};
use crate::options::{ConvertOptions, Float};
use crate::package::Selection;
use crate::receipt::Evidence;
use crate::report::{Finding, Report, Verdict};

/// Writes `source` to `out`: one file if that ends in `.safetensors`, and otherwise a folder with the source's settings.
/// `out` must not exist, and appears only once it has been read back and has passed.
pub fn convert(source: impl AsRef<Path>, out: impl AsRef<Path>, options: &ConvertOptions) -> Report {
    let (source, out, comparison) = (source.as_ref(), out.as_ref(), options.comparison());
    let in_force = comparison.in_force().map(|mut in_force| {
        in_force["dtype"] = json!(options.dtype);
        in_force
    });
    let request = Request::new(&options.receipt, &options.progress, in_force);
    receipt::run("convert", Verdict::Identical, comparison.gate(), request, |report, evidence| {
        let staging = Staging::beside(out, [Some(source), options.adapter.as_deref()].into_iter().flatten())?;
        let mut writer = Writer::new(&staging, options);
        // The comparison opens both sides again, and reports on them.
        let mut opening = Report::open("convert");
        let changed = write(source, &comparison, &mut writer, &mut opening, evidence);
        let changed = changed.inspect_err(|_| report.inputs.append(&mut opening.inputs))?;
        let comparison = CompareOptions { ignore_setting: changed, ..comparison.clone() };
        let (proof, flushed) = rayon::join(|| compare(source, staging.path(), &comparison), || writer.flush());
        let has_passed = proof.passed;
        adopt(proof, &staging, report);
        if !has_passed {
            report.findings.push(Finding::note(Code::Output, format!("{} was not written.", out.display())));
            return Ok(());
        }
        flushed.and(options.progress.check_not_cancelled())?;
        staging.publish()?;
        if options.receipt.is_some() {
            let Comparer { locator, meter, .. } = Comparer::new(&comparison)?;
            evidence.add("export", &super::open_with(&locator, &options.live, out, &Selection::default(), &meter)?);
        }
        Ok(())
    })
}

/// Returns the settings that it had to change.
fn write(
    location: &Path,
    comparison: &CompareOptions,
    writer: &mut Writer,
    report: &mut Report,
    evidence: &mut Evidence,
) -> Result<Vec<String>> {
    let mut comparer = Comparer::new(comparison)?;
    let selection = Selection { variant: comparison.variant.as_deref(), ..Selection::default() };
    let mut source = super::open_with(&comparer.locator, &comparison.live, location, &selection, &comparer.meter)?;
    super::introduce(&source, "source", location, report);
    super::require_variant(selection.variant, &[&source])?;
    evidence.add("source", &source);
    weights::require_intact(&source, comparison.source_key.as_deref(), &comparer.meter)?;
    if !writer.is_one_file() {
        folder::set_side_files_aside(&mut source);
    }
    if let Some(adapter) = &comparison.adapter {
        // The export turns a tie off wherever the adapter needs that.
        let flag = HeadTie { scope: String::new(), tied: false, explicit: true, expects_head: false };
        let untied = Model { head_ties: vec![flag], ..Model::default() };
        compare::apply_adapter(adapter, &mut source, &untied, &mut comparer, report, evidence)?;
    }
    let tensors = weights::choose(&mut source, &comparer, writer.is_one_file())?;
    if writer.is_one_file() {
        writer.write_file("", &tensors, weights::metadata(&source.model, "", &tensors), &comparer.meter)?;
        return Ok(Vec::new());
    }
    folder::write(&source, tensors, &comparer, writer)
}

/// Takes over the comparison's report, with the final path in place of the staged one.
fn adopt(mut proof: Report, staging: &Staging, report: &mut Report) {
    let [staged, out] = [&staging.path(), staging.out].map(|path| path.display().to_string());
    let inputs = proof.inputs.iter_mut().flat_map(|input| input.files.iter_mut().chain([&mut input.location]));
    inputs.chain(proof.findings.iter_mut().map(|it| &mut it.message)).for_each(|it| *it = it.replace(&staged, &out));
    proof.findings.retain(|finding| !finding.is_closing_advice());
    report.scope.absorb(&proof.scope);
    (report.inputs, report.entries, report.findings) = (proof.inputs, proof.entries, proof.findings);
}

impl ConvertOptions {
    fn comparison(&self) -> CompareOptions {
        let Self { rules, source_key, variant, adapter, strict, progress, live, use_token, .. } = self.clone();
        let defaults = CompareOptions { allow_cast: self.dtype.is_some(), ..CompareOptions::default() };
        CompareOptions { rules, source_key, variant, adapter, strict, progress, live, use_token, ..defaults }
    }
}

impl Float {
    fn dtype(self) -> Dtype {
        match self {
            Self::Bf16 => Dtype::Bf16,
            Self::F16 => Dtype::F16,
            Self::F32 => Dtype::F32,
        }
    }
}
