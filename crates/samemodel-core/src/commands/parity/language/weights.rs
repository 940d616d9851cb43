//! Decides whether the export's weights may excuse a gap, and lays them out as the source's.
//!
//! They may only once `compare` has shown them to be the source's, rounded. Exchanged layers would otherwise pass as
//! the cost of quantisation.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dtype, Tensor};

use super::sides::Local;
use crate::commands::{self, comparer::Comparer};
use crate::loaders::llama_cpp::{self, HEAD};
use crate::options::{CompareOptions, ParityOptions};
use crate::package::Package;
use crate::pairing::{self, Expected, Pair, Plan, Work};
use crate::report::{Finding, Report, Severity, Status, Step, Verdict};
use crate::runners::Feed;

pub enum Weights {
    /// They excuse nothing. The findings say how they differ, if they do.
    NoExcuse(Vec<Finding>),
    /// All of the source's tensors with the export's values, and the export's head if it has one of its own.
    Rounded { tensors: Feed, head: Option<Tensor> },
    /// Two GGUF files that differ in nothing but the rounding of their weights.
    RoundedInPlace,
    /// The export is quantised, and the cost of that cannot be told from a fault, for this reason.
    Unproved(String),
    /// A server's cannot be seen.
    Hidden,
}

pub fn examine(sides: [&Local; 2], options: &ParityOptions) -> Result<Weights> {
    let [Some(mut source), Some(mut export)] = sides.map(|side| side.package().cloned()) else {
        return Ok(Weights::Hidden);
    };
    let is_quantized = [&source, &export].into_iter().any(is_quantized);
    let unproved =
        |why: &str| if is_quantized { Weights::Unproved(why.to_owned()) } else { Weights::NoExcuse(Vec::new()) };
    if [&source, &export].into_iter().any(has_adapter) {
        return Ok(unproved("an adapter is applied as the model runs"));
    }
    let progress = options.progress.clone();
    let options = CompareOptions { allow_cast: true, allow_quantized: true, progress, ..CompareOptions::default() };
    let mut comparer = Comparer::new(&options)?;
    let are_gguf = matches!(sides, [Local::Gguf(..), Local::Gguf(..)]);
    let report = commands::run("compare", Verdict::Identical, options.gate(), |report| {
        comparer.decode_quantized(&mut source, &mut export, report)?;
        report.findings.extend(source.prepare_for(&export)?);
        report.findings.extend(export.prepare_for(&source)?);
        comparer.weights(&source, &export, report)?;
        if are_gguf { comparer.settings(&source, &export, report) } else { Ok(()) }
    });
    options.progress.check_not_cancelled()?;
    let errors = report.findings.iter().filter(|it| it.severity == Severity::Error).cloned().collect_vec();
    let has_other_values = report.entries.iter().any(|entry| entry.status == Status::Different);
    Ok(match report.verdict {
        Verdict::Close if are_gguf => Weights::RoundedInPlace,
        Verdict::Close if matches!(sides[0], Local::Folder(..)) => decoded(&comparer, [&source, &export], &report)?
            .unwrap_or_else(|| unproved("its weights cannot all be laid out as the source's")),
        Verdict::Close => unproved("only transformers can run the source with other weights"),
        verdict if verdict.is_pass() => Weights::NoExcuse(errors),
        Verdict::Different if has_other_values || are_gguf || !is_quantized => Weights::NoExcuse(errors),
        _ => {
            let code = errors.first().map_or(Code::Unread, |finding| finding.code);
            unproved(&format!("`samemodel compare --allow-quantized` does not prove its weights ({code})"))
        }
    })
}

/// The settings of the model that a GGUF export states otherwise than its source.
pub fn misstated(sides: [&Local; 2]) -> Result<Vec<Finding>> {
    // These have stages of their own, or change no logit.
    const LEFT_OUT: [&str; 4] = ["tokenizer", "chat_template", "*_token_id", "max_position_embeddings"];
    let [Local::Folder(source, _), Local::Gguf(export, _)] = sides else { return Ok(Vec::new()) };
    let Some((folder, metadata)) = source.folder().zip(export.model.metadata.as_deref()) else { return Ok(Vec::new()) };
    let findings = llama_cpp::compare(folder, metadata, false, &LEFT_OUT.map(String::from))?.into_iter();
    Ok(findings.filter(|it| it.verdict == Some(Verdict::Different)).collect())
}

fn is_quantized(package: &Package) -> bool {
    let nodes = package.model.graph.iter().flat_map(|graph| graph.with_inner()).flat_map(|graph| &graph.nodes);
    let mut operators = nodes.map(|node| &node.op);
    package.config().is_some_and(|config| config.is_quantized())
        || package.model.tensors().any(|(_, it)| it.quantization.is_some() || !it.is_readable())
        || operators.any(|op| ["uantize", "Integer", "NBits", "Bnb4"].iter().any(|part| op.contains(part)))
}

fn has_adapter(package: &Package) -> bool {
    package.loaded.iter().any(|loaded| loaded.loader.is_adapter())
}

/// `None` if a tensor that was rounded cannot be put in its source's place.
fn decoded(comparer: &Comparer, [source, export]: [&Package; 2], report: &Report) -> Result<Option<Weights>> {
    let plan = |[from, to]: [&'_ Package; 2]| {
        pairing::plan([&from.model, &to.model], &comparer.policy([from, to]), &comparer.meter).map(|plan| places(&plan))
    };
    let stored: HashMap<_, _> = source.model.tensors().collect();
    // A graph is traced from its source alone, and any other layout can be undone by pairing the other way.
    let mut replaced = if export.model.graph.is_none() { plan([export, source])?.undone } else { HashMap::default() };
    let Places { simple, head, tied, .. } = plan([source, export])?;
    for (name, tensor) in simple {
        replaced.entry(name).or_insert(tensor);
    }
    let mut replaced: HashMap<_, _> = replaced
        .into_iter()
        .filter_map(|(name, it)| Some((fitted(&it, stored.get(&*name)?)?, name)).map(|(a, b)| (b, a)))
        .collect();
    let rounded = report.entries.iter().filter(|entry| entry.status == Status::Close);
    let mut rounded = rounded.flat_map(|entry| entry.source.iter().chain(&entry.sources));
    if rounded.any(|name| !replaced.contains_key(name) && !tied.contains(name)) {
        return Ok(None);
    }
    let embedding = stored.iter().find(|(name, _)| names::is_embedding(name));
    let head = head.and_then(|head| fitted(&head, embedding?.1));
    let kept = source
        .model
        .tensors()
        .filter(|(name, it)| it.elements() > 0 && !(tied.contains(*name) && names::is_head(name)));
    let tensors = kept.filter_map(|(name, tensor)| {
        let own = || tensor.cast(if tensor.dtype.float().is_some() { Dtype::F32 } else { Dtype::I64 });
        Some((name.to_owned(), replaced.remove(name).or_else(own)?))
    });
    Ok(Some(Weights::Rounded { tensors: tensors.collect(), head }))
}

/// What one plan says of where tensors belong.
#[derive(Default)]
struct Places {
    /// Each tensor of the second model as the first model has it.
    undone: HashMap<String, Tensor>,
    /// Each tensor of the first model that the second has whole, and at most transposed.
    simple: Vec<(String, Tensor)>,
    /// A head that was made from the embedding, and rounded apart from it.
    head: Option<Tensor>,
    tied: HashSet<String>,
}

fn places(plan: &Plan) -> Places {
    let mut places = Places::default();
    for Pair { sources, export, via, work } in &plan.pairs {
        let Work::Compare { expected, actual, .. } = work else {
            places.tied.extend(sources.iter().filter(|_| matches!(work, Work::Tie)).map(|&it| it.to_owned()));
            continue;
        };
        let (Some(export), Some((made, actual))) = (export, expected.value().tensor().zip(actual.tensor())) else {
            continue;
        };
        if matches!(expected, Expected::Reversed(_)) {
            continue;
        }
        places.undone.insert((*export).to_owned(), made.clone());
        let keeps_values = |step: &Step| {
            matches!(step, Step::Prefix | Step::Rename | Step::Tie | Step::Cast | Step::Transpose | Step::Dequantize)
        };
        let ([source], true) = (&sources[..], via.iter().all(keeps_values)) else { continue };
        let is_transposed = via.contains(&Step::Transpose);
        let tensor = if is_transposed { actual.transposed() } else { actual.clone() };
        if names::is_embedding(source) && (is_transposed || *export == HEAD || names::is_head(export)) {
            places.head = Some(tensor.clone());
            places.simple.push(((*source).to_owned(), tensor));
        } else {
            places.simple.insert(0, ((*source).to_owned(), tensor));
        }
    }
    places
}

/// `tensor` as f32, with any rows of `original` that a converter dropped.
fn fitted(tensor: &Tensor, original: &Tensor) -> Option<Tensor> {
    let (tensor, original) = (tensor.cast(Dtype::F32)?, original.cast(Dtype::F32)?);
    match (tensor.shape(), original.shape()) {
        (&[kept, _], &[rows, _]) if kept < rows => {
            Tensor::concatenated(&[tensor.clone(), original.slice(0, kept, rows - kept)], 0)
        }
        (_, shape) => tensor.reshaped(shape),
    }
}
