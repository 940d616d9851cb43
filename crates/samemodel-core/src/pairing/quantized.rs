//! Dequantises weights with their scale tensors before names are paired.
//!
//! Two models that both store scales are left as they are, so that codes are compared with codes and scales with
//! scales.

use std::sync::Arc;

use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Meter, Survey};
use samemodel_tensor::model::{Dtype, Item, Model, Quantization, Value};

use super::onnx;
use super::slot::Side;
use crate::loaders::quantized;
pub use crate::loaders::quantized::Decoded;
use crate::report::{Finding, Verdict};

/// `is_allowed` is `--allow-quantized`.
pub fn decode(mut models: [&mut Model; 2], is_allowed: bool, meter: &Meter) -> Result<Vec<Finding>> {
    let decoded = |model: &Model| match model.graph {
        Some(_) => onnx::decode_quantized(model, meter),
        None => Ok(quantized::decode(model)),
    };
    let found = [decoded(models[Side::Source])?, decoded(models[Side::Export])?];
    let mut findings = Vec::new();
    if let Some((side, decoded)) = match found {
        [Some(decoded), None] => Some((Side::Source, decoded)),
        [None, Some(decoded)] => Some((Side::Export, decoded)),
        _ => None,
    } && !holds_codes_like(models[side.other()], &decoded.model)
    {
        findings.extend(of_activations(side, &decoded.activation_scales, is_allowed, meter)?);
        *models[side] = decoded.model;
    }
    note_importance(models[Side::Export]);
    Ok(findings)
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
