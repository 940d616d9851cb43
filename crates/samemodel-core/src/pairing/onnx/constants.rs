//! Distinguishes a graph's own constants (shapes, axes, scalars, index tables, masks) from learned tensors.
//!
//! When in doubt a tensor counts as learned: that is a false alarm with a clear cure, not a false pass.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Meter, Profile, Survey};
use samemodel_tensor::model::{Item, Region, Tensor, squeezed};

use super::provenance::{is_buffer, is_computed};
use super::wiring::{InitializerUse, Wiring};

/// Masks hide a position with this value or a lower one.
const MASKED: f64 = -100.0;
const LONGEST_SERIES: u64 = 1 << 16;

/// Whether `item`, which is constant number `at` of `wiring`, was written by the model's code rather than by training.
pub fn is_graphs_own(wiring: &Wiring, at: usize, item: &Item, meter: &Meter) -> Result<bool> {
    let constant = &wiring.constants[at];
    let Some(tensor) = item.tensor() else { return Ok(true) };
    let any_use = |test: fn(&InitializerUse) -> bool| wiring.uses_of(at).any(test);
    let is_float = tensor.dtype.component_format().is_some();
    // Dynamo generates a bias under this name for a convolution that has none.
    let is_named = !constant.is_anonymous && !item.name.ends_with("weight_bias");
    if !tensor.is_readable() || constant.is_marked_as_state() {
        return Ok(false);
    }
    if constant.is_marked_as_transient() || is_buffer(&constant.name) || tensor.elements() == 0 {
        return Ok(true);
    }
    if !is_named && !constant.uses.is_empty() && wiring.uses_of(at).all(|usage| is_cell_state(wiring, usage)) {
        let profile = meter.profiles(&[Survey { tensor, moments: false, checksum: false }])?.remove(0);
        if profile.zeros == tensor.elements() {
            return Ok(true);
        }
    }
    if is_float && is_named && (wiring.is_from_torch || constant.name.contains('.')) {
        return Ok(false);
    }
    if constant.lists_origins() && constant.origins().all(is_computed) && !any_use(|usage| usage.is_parameter()) {
        return Ok(true);
    }
    // Rotary frequencies are multiplied by the positions as a matrix of one column.
    if any_use(|usage| usage.is_matrix_operand()) {
        return Ok(wiring.uses_of(at).all(|usage| usage.input == 0) && is_series(tensor)?);
    }
    let is_setting =
        |usage: &InitializerUse| usage.input > 0 && ["Resize", "Upsample", "OneHot"].contains(&&*usage.node.op);
    let is_parameter = any_use(|usage| usage.key().is_some() && !["Add", "Mul", "Gather"].contains(&&*usage.node.op));
    if !is_float && tensor.dtype.width() > 1
        || tensor.elements() == 1 && !is_parameter
        || wiring.uses_of(at).next().is_some() && wiring.uses_of(at).all(is_setting)
    {
        return Ok(true);
    }
    let profile = meter.profiles(&[Survey { tensor, moments: true, checksum: false }])?.remove(0);
    let filling =
        profile.moments.filter(|it| it.min == it.max && profile.nans + profile.infinities == 0).map(|it| it.min);
    if is_parameter {
        let neutral = |usage: &InitializerUse| f64::from(matches!(usage.key(), Some("weight" | "running_var")));
        return Ok(wiring.uses_of(at).all(|usage| filling == Some(neutral(usage))));
    }
    let is_arithmetic = any_use(|usage| ["Add", "Sub", "Mul", "Div", "Gather"].contains(&&*usage.node.op));
    Ok(filling.is_some() && !is_arithmetic
        || is_mask(&profile, tensor.elements())
        || is_series(tensor)?
        || is_sinusoid(tensor, &profile)?)
}

/// Whether a checkpoint's tensor is a mask or a table of sines, which an exporter may fold beyond recognition.
pub fn is_computed_table(tensor: &Tensor, meter: &Meter) -> Result<bool> {
    let profile = meter.profiles(&[Survey { tensor, moments: true, checksum: false }])?.remove(0);
    let is_mixed = (1..tensor.elements()).contains(&profile.zeros);
    Ok(is_mixed && is_mask(&profile, tensor.elements()) || is_series(tensor)? || is_sinusoid(tensor, &profile)?)
}

/// Where LSTMCell and its kin read their hidden state and their cell state.
fn is_cell_state(wiring: &Wiring, usage: &InitializerUse) -> bool {
    usage.module.as_ref().is_some_and(|module| wiring.cells.contains(module))
        && (usage.node.is("Mul") || usage.node.is("Gemm") && usage.input == 0)
}

/// Whether it holds only zeros and one other value: 1, or a masking value.
fn is_mask(profile: &Profile, elements: u64) -> bool {
    let others = elements - profile.zeros;
    others == profile.infinities
        || profile.moments.filter(|_| profile.nans + profile.infinities == 0).is_some_and(|it| {
            let other = if it.min >= 0.0 { it.max } else { it.min };
            let is_all_of_them = (it.mean * elements as f64 / (other * others as f64) - 1.0).abs() < 1e-9;
            is_all_of_them && (other == 1.0 || other <= MASKED && it.max <= 0.0)
        })
}

/// Sines and cosines of positions: all within ±1, and only zeros and ones at the first position.
fn is_sinusoid(tensor: &Tensor, profile: &Profile) -> Result<bool> {
    let is_bounded = profile.moments.is_some_and(|it| it.min >= -1.0 && it.max <= 1.0 && it.min < it.max);
    let Some(rows) = tensor.with_unit_axes(&squeezed(tensor.shape())).filter(|it| is_bounded && it.shape().len() > 1)
    else {
        return Ok(false);
    };
    let &[.., length, width @ 2..=LONGEST_SERIES] = rows.shape() else { return Ok(false) };
    let values =
        rows.flattened().slice(0, 0, width * length.min(2)).read_f64(&Region::whole(&[width * length.min(2)]))?;
    let (first, second) = values.split_at(width as usize);
    // The fastest wave has turned by one radian at the second position.
    let has_turned = |value: &f64| [1f64.sin(), 1f64.cos()].iter().any(|it| (value.abs() - it).abs() < 4e-3);
    Ok(first.iter().all(|&it| it == 0.0 || it == 1.0) && second.iter().any(has_turned))
}

/// Positions counted in whole steps, the frequencies of a rotary embedding, or the slopes of ALiBi.
fn is_series(tensor: &Tensor) -> Result<bool> {
    let Some(format) = tensor.dtype.float().filter(|_| matches!(squeezed(tensor.shape())[..], [2..=LONGEST_SERIES]))
    else {
        return Ok(false);
    };
    let values = tensor.read_f64(&Region::whole(tensor.shape()))?;
    let (first, step, ratio) = (values[0], values[1] - values[0], values[1] / values[0]);
    let neighbours = || values.iter().tuple_windows();
    let counts = first.fract() == 0.0 && step == 1.0 && neighbours().all(|(a, b)| b - a == step);
    let is_in_ratio = |(a, b): (&f64, &f64)| (b / a / ratio - 1.0).abs() <= 64.0 * format.unit_roundoff();
    Ok(counts
        || (first == 1.0 || is_in_ratio((&1.0, &first)))
            && 0.0 < ratio
            && ratio < 0.99
            && neighbours().all(is_in_ratio))
}
