//! Runs two graphs on seeded inputs, where `compare` cannot show that they are the same computation.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;

use super::comparer::Comparer;
use crate::options::ParityOptions;
use crate::package::Package;
use crate::pairing::onnx;
use crate::report::{Finding, Proof, Report, Severity, Status, Verdict};

const LEAST_COSINE: f64 = 0.99;
const ADVICE: &str = "Run `samemodel parity` with --inputs, or pass --weights-only to compare the weights alone.";

/// Returns whether the graphs were run and gave the same outputs.
pub(super) fn compare(
    locations: [&Path; 2],
    packages: [&Package; 2],
    comparer: &Comparer,
    report: &mut Report,
) -> Result<bool> {
    let [Some(ours), Some(theirs)] = packages.map(|it| it.model.graph.as_deref()) else { return Ok(false) };
    let options = comparer.options;
    if options.weights_only || options.all_files || !onnx::need_a_run([ours, theirs], &comparer.meter)? {
        return Ok(false);
    }
    let [sources, exports] = [0, 1].map(|side| files(locations[side], packages[side]));
    let is_quantized = packages.iter().any(|it| it.model.tensors().any(|(_, tensor)| tensor.quantization.is_some()));
    if !ours.parts.iter().map(|it| &it.name).eq(theirs.parts.iter().map(|it| &it.name)) {
        let message = format!("The graphs are cut into other files, so no run can compare them. {ADVICE}");
        report.findings.push(Finding::error(Code::Graph, message));
        return Ok(false);
    }
    let running =
        ParityOptions { use_token: options.use_token, progress: options.progress.clone(), ..ParityOptions::default() };
    let mut agree = true;
    for (source, export) in sources.iter().zip(&exports) {
        let run = super::parity(source, export, &running);
        if is_quantized && run.counts.different > 0 && run.counts.missing + run.counts.extra == 0 {
            report.findings.push(of_quantized(&run, export, options.allow_quantized));
            agree = false;
            continue;
        }
        let (name, outputs) = (export.display(), names::counted(run.counts.compared, "output"));
        agree &= run.passed;
        report.findings.push(match run.verdict {
            _ if run.passed => Finding::close(
                Code::Runs,
                format!("Both graphs were run on seeded inputs, and {name} agrees in {outputs}."),
            ),
            Verdict::Error => Finding::error(
                Code::Runs,
                format!("The graphs are built otherwise, and a run of {name} gave no verdict. {ADVICE}"),
            ),
            _ => {
                Finding::different(Code::Runs, format!("On seeded inputs, {name} does not give the source's outputs."))
            }
        });
        let is_telling =
            |it: &Finding| it.severity < Severity::Note || [Code::Tolerance, Code::Divergence].contains(&it.code);
        report.findings.extend(run.findings.into_iter().filter(is_telling));
    }
    report.proves([Proof::Outputs]);
    Ok(agree)
}

/// Quantisation moves every output, so only outputs that stay very near show that the graph is the same.
fn of_quantized(run: &Report, export: &Path, is_allowed: bool) -> Finding {
    let moved = run.entries.iter().filter(|entry| entry.status > Status::Close);
    let least = moved.map(|entry| entry.stats.as_ref().and_then(|it| it.cosine).unwrap_or(0.0)).fold(1.0, f64::min);
    let (name, figure) = (export.display(), names::figure(least));
    let found = format!("On seeded inputs, the outputs of {name} have a cosine of {figure} or more with the source's");
    if is_allowed && least >= LEAST_COSINE {
        Finding::close(Code::Runs, format!("{found}, and quantisation explains down to {LEAST_COSINE}."))
    } else {
        Finding::error(Code::Runs, format!("{found}. Quantisation may explain that, or a fault of the graph. {ADVICE}"))
    }
}

/// The ONNX files at a location.
fn files(location: &Path, package: &Package) -> Vec<PathBuf> {
    let Some(layout) = &package.layout else { return vec![location.to_owned()] };
    let chosen =
        layout.components.iter().flat_map(|it| it.chosen.iter().map(|set| format!("{}{}", it.path, set.files[0])));
    chosen.map(|file| location.join(file)).collect_vec()
}
