//! Dequantises weights before names are paired.
//!
//! Two models that are quantised in the same way are left as they are, so that codes are compared with codes and scales
//! with scales.

mod calibration;
mod scale_estimates;
mod smoothing;

use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Meter, Survey};
use samemodel_tensor::model::{Dtype, Item, Model, Quantization, Value};

use super::onnx;
use super::slot::Side;
use crate::loaders::Loaded;
use crate::loaders::quantized::{Release, Weights};
use crate::report::{Finding, Verdict};

/// The ends of names that only a config can explain.
const PACKED_NAMES: [&str; 4] = [".qweight", ".weight_packed", ".weight.absmax", "._weight_qdata"];

/// A model whose quantised weights read as floats.
pub struct Decoded {
    pub model: Model,
    /// The scales of activations, which have no stored tensor.
    pub activation_scales: Vec<Item>,
}

/// What the user asked for.
#[derive(Clone, Copy)]
pub struct Request {
    pub allows_quantized: bool,
    /// An adapter is merged into the source, which needs its values.
    pub has_adapter: bool,
}

type Folders<'a> = Vec<(&'a Loaded, &'a Release)>;

/// Returns whether a folder was decoded as its config says, which accounts for its `quantization_config`.
pub fn decode(
    mut models: [&mut Model; 2],
    loaded: [&[Loaded]; 2],
    request: Request,
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<bool> {
    let folders = Side::BOTH.map(|side| to_decode(loaded[side], (models[side.other()], loaded[side.other()]), request));
    let mut faults = folders.iter().flatten().flat_map(|(_, release)| release.faults.clone()).collect_vec();
    if let Some(last) = faults.pop() {
        findings.extend(faults.into_iter().map(Finding::from));
        return Err(last);
    }
    let decoded = |side: Side| match (&*models[side], &folders[side][..]) {
        (model, []) if model.graph.is_some() => onnx::decode_quantized(model, meter),
        // A loader with a known class reads no scales that its config does not declare.
        (_, []) if loaded[side].iter().any(|it| it.loading.is_some() || it.release.is_some()) => Ok(None),
        (model, []) => without_a_config(side, model, models[side.other()]),
        (model, folders) => {
            Ok(Some(with_weights(model, folders.iter().map(|(it, release)| (&*it.scope, &release.weights)))))
        }
    };
    let (found, by_config) =
        ([decoded(Side::Source)?, decoded(Side::Export)?], folders.iter().any(|it| !it.is_empty()));
    let is_like_the_other = |side: Side| {
        found[side]
            .as_ref()
            .is_some_and(|it| found[side.other()].is_some() || holds_codes_like(models[side.other()], &it.model))
    };
    if by_config || !Side::BOTH.into_iter().any(is_like_the_other) {
        findings.extend(of_methods(&folders, request));
        for (side, decoded) in Side::BOTH.into_iter().zip(found).filter_map(|(side, it)| Some((side, it?))) {
            findings.extend(of_activations(side, &decoded.activation_scales, request.allows_quantized, meter)?);
            *models[side] = decoded.model;
        }
    }
    let [source, export] = models;
    if !folders[Side::Source].is_empty() {
        round_as_in(source, export);
    }
    note_importance(export);
    Ok(by_config)
}

/// The quantised folders of one side that the other does not hold in the same form.
fn to_decode<'a>(loaded: &'a [Loaded], (other, others): (&Model, &[Loaded]), request: Request) -> Folders<'a> {
    let is_alike =
        |ours: &Loaded, release: &Release| match others.iter().find(|it| it.scope == ours.scope && it.config.is_some())
        {
            Some(theirs) => theirs.release.as_ref().is_some_and(|it| it.settings == release.settings),
            None => other.tensors().filter(|(name, _)| ours.stored.contains(*name)).count() == ours.stored.len(),
        };
    let folders = loaded.iter().filter_map(|it| Some((it, it.release.as_deref()?)));
    folders.filter(|(it, release)| request.has_adapter || !is_alike(it, release)).collect()
}

fn with_weights<'a>(model: &Model, folders: impl IntoIterator<Item = (&'a str, &'a Weights)>) -> Decoded {
    let mut decoded = Decoded { model: model.clone(), activation_scales: Vec::new() };
    for (scope, weights) in folders {
        weights.put_in(&mut decoded.model, scope);
        decoded.activation_scales.extend(weights.activation_scales.iter().cloned());
    }
    decoded
}

fn without_a_config(side: Side, model: &Model, other: &Model) -> Result<Option<Decoded>> {
    let packed = |model: &Model| {
        model
            .tensors()
            .map(|(name, _)| name)
            .find(|name| PACKED_NAMES.iter().any(|it| name.ends_with(it)))
            .map(str::to_owned)
    };
    if let Some(name) = packed(model).filter(|_| packed(other).is_none()) {
        let message = format!(
            "The {side} holds packed weights such as {name}, which only its quantization_config explains. Give its folder."
        );
        return Err(Fault::error(Code::Quantization, message));
    }
    Ok(Weights::by_scale_tensors(model).map(|weights| with_weights(model, [("", &weights)])))
}

/// Says how the export is quantised. Between two quantised models the values decide, unless activations differ too.
fn of_methods([source, export]: &[Folders; 2], request: Request) -> Option<Finding> {
    let describe = |folders: &Folders| folders.iter().map(|(_, release)| release.to_string()).unique().join("; ");
    let activations = |folders: &Folders| {
        folders.iter().map(|(it, release)| (it.scope.clone(), release.activations.clone())).collect_vec()
    };
    let lossless =
        |message| Some(Finding { verdict: Some(Verdict::Equivalent), ..Finding::note(Code::Quantization, message) });
    let (of_source, of_export) = (describe(source), describe(export));
    match (source.is_empty(), export.is_empty()) {
        (true, true) => None,
        (false, true) => lossless(format!("The source is quantised ({of_source}), and was decoded.")),
        (false, false) if activations(source) == activations(export) => lossless(format!(
            "The source ({of_source}) and the export ({of_export}) are quantised, and both were decoded."
        )),
        _ if request.allows_quantized => {
            Some(Finding::close(Code::Quantization, format!("The export is quantised ({of_export}).")))
        }
        _ => Some(Finding::different(
            Code::Quantization,
            format!("The export is quantised ({of_export}). If that was meant, pass --allow-quantized."),
        )),
    }
}

/// A library dequantises into the 16-bit dtype that the model runs in.
fn round_as_in(source: &mut Model, export: &Model) {
    let narrow = export.tensors().filter(|(_, tensor)| matches!(tensor.dtype, Dtype::F16 | Dtype::Bf16));
    let dtypes: foldhash::HashMap<_, _> = narrow.map(|(name, tensor)| (name, tensor.dtype)).collect();
    for item in &mut source.items {
        if let Value::Tensor(tensor) = &mut item.value
            && let Some(mut rounded) =
                dtypes.get(&*item.name).filter(|_| tensor.scaling().is_some()).and_then(|&to| tensor.cast(to))
        {
            rounded.encoding = tensor.encoding;
            *tensor = rounded;
        }
    }
}

/// Allows for what calibration did to each decoded folder of the export. `source` must have its final values.
pub fn allow_for_calibration(
    source: &mut Model,
    export: &mut Model,
    loaded: &[Loaded],
    meter: &Meter,
) -> Result<Vec<Finding>> {
    let folders = loaded.iter().filter(|it| it.release.as_ref().is_some_and(|release| release.may_be_calibrated));
    folders.map(|loaded| calibration::recover(source, export, loaded, meter)).flatten_ok().collect()
}

/// Whether `model` holds the quantised values of a tensor of `decoded` under the same name, and so lacks only their
/// scales.
fn holds_codes_like(model: &Model, decoded: &Model) -> bool {
    let codes: foldhash::HashSet<(&str, Dtype)> =
        decoded.tensors().filter_map(|(name, tensor)| Some((name, tensor.scaling()?.codes))).collect();
    model.tensors().any(|(name, tensor)| codes.contains(&(name, tensor.dtype)))
}

/// llama-quantize records the importance matrix that it was given.
fn note_importance(model: &mut Model) {
    if model.metadata.as_ref().is_none_or(|metadata| metadata.get("quantize.imatrix.file").is_none()) {
        return;
    }
    for item in &mut model.items {
        if let Value::Tensor(tensor) = &mut item.value
            && let Some(&Quantization::Blocks { kind, .. }) = tensor.quantization.as_deref()
        {
            tensor.quantization = Some(Arc::new(Quantization::Blocks { kind, is_weighted: true }));
        }
    }
}

/// Activation scales come from calibration inputs, so the other model cannot verify them.
fn of_activations(side: Side, scales: &[Item], is_allowed: bool, meter: &Meter) -> Result<Option<Finding>> {
    let (names, surveys): (Vec<_>, Vec<_>) = scales
        .iter()
        .filter_map(|item| Some((&*item.name, Survey { tensor: item.tensor()?, moments: true, checksum: false })))
        .unzip();
    if names.is_empty() {
        return Ok(None);
    }
    let unusable: Vec<_> = (meter.profiles(&surveys)?.iter().zip(&names))
        .filter(|(profile, _)| profile.nans + profile.infinities > 0 || profile.moments.is_none_or(|it| it.min <= 0.0))
        .map(|(_, name)| *name)
        .collect();
    let message = format!(
        "The {side} also quantises values as it runs, by scales that no weight can confirm: {}.",
        names::summary(&names)
    );
    Ok(Some(match side {
        _ if !unusable.is_empty() => Finding::broken(
            Code::ActivationScales,
            format!("In the {side}, {} must be finite and above zero. Calibrate again.", names::summary(&unusable)),
        ),
        Side::Export if !is_allowed => {
            Finding::different(Code::ActivationScales, format!("{message} If that was meant, pass --allow-quantized."))
        }
        Side::Export => Finding { verdict: Some(Verdict::Close), ..Finding::note(Code::ActivationScales, message) },
        Side::Source => {
            Finding { verdict: Some(Verdict::Equivalent), ..Finding::note(Code::ActivationScales, message) }
        }
    }))
}
