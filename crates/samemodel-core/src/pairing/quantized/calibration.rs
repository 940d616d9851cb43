//! Tells from samples whether an export was rounded to nearest or calibrated, which its config does not say.
//!
//! This only chooses the bounds. Every element is then held to them.

use std::borrow::Cow;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Claim, Comparison, Difference, Meter, Tolerance};
use samemodel_tensor::model::{Model, Region, Scaling, Tensor, Value};

use super::smoothing;
use crate::loaders::Loaded;
use crate::loaders::quantized::{PARITY, families};
use crate::report::Finding;

const TENSORS_SAMPLED: usize = 64;
/// The rows and columns of a sample.
const SAMPLE: [u64; 2] = [32, 256];
/// A method may be applied to attention or to the MLP alone, each of which has more than a third of the weights.
const ONE_IN: usize = 3;
/// Calibration leaves even 2-bit weights more alike than this.
const RELATED_COSINE: f64 = 0.5;

/// A tensor that both models have.
#[derive(Clone, Copy)]
pub struct Counterparts<'m> {
    /// Its name in the export, and its index among the source's items.
    pub name: &'m str,
    pub at: usize,
    pub source: &'m Tensor,
    pub export: &'m Tensor,
}

/// Names are not paired yet, so this knows only of wrappers and of a base model's prefix.
pub fn counterparts<'m>(source: &'m Model, export: &'m Model, scope: &str) -> Vec<Counterparts<'m>> {
    let items = source.items.iter().enumerate();
    let by_name: HashMap<Cow<str>, _> =
        items.filter_map(|(at, item)| Some((names::unwrapped(&item.name), (at, item.tensor()?)))).collect();
    let find = |(name, export): (&'m str, &'m Tensor)| {
        let &(at, source) = by_name.get(name).or_else(|| by_name.get(name.split_once('.')?.1))?;
        source.lines_up_with(export).then_some(Counterparts { name, at, source, export })
    };
    export.tensors().filter(|(name, _)| name.starts_with(scope)).filter_map(find).collect()
}

/// If the weights of `loaded` were calibrated, gives them the bounds for that, and moves into `source` the scales that
/// were moved between its layers.
pub fn recover(source: &mut Model, export: &mut Model, loaded: &Loaded, meter: &Meter) -> Result<Option<Finding>> {
    let family = loaded.config.as_ref().and_then(families::of);
    let rounded = family.map(|it| smoothing::rounded_norms(it, &counterparts(source, export, &loaded.scope)));
    rounded.into_iter().flatten().for_each(|it| it.put_in(source));
    let shared = counterparts(source, export, &loaded.scope);
    let samples = sample(&shared, meter)?;
    let is_common = |test: fn(&Difference) -> bool| {
        !samples.is_empty() && ONE_IN * samples.iter().filter(|it| test(it)).count() >= samples.len()
    };
    if !is_common(|it| it.unexplained.count > 0) {
        return Ok(None);
    }
    let smoothed = match family {
        _ if looks_rotated(&shared, meter)? => {
            return Err(unsettled("its norms were folded away and its weights rotated"));
        }
        Some(family) => smoothing::recover(family, &shared, export)?,
        None if changes_a_norm(&shared, meter)? => {
            return Err(unsettled(
                "scales may have been moved into its norms, and its model_type has no known places for that",
            ));
        }
        None => Vec::new(),
    };
    if smoothed.is_empty() && !is_common(|it| it.unexplained.count > 0 && it.sums.cosine() > RELATED_COSINE) {
        return Ok(None);
    }
    let moved = match smoothed.len() {
        0 => String::new(),
        count => format!(
            " Scales that were moved between {count} tensors, as by AWQ or SmoothQuant, were recovered and cancel."
        ),
    };
    smoothed.into_iter().for_each(|it| it.put_in(source));
    for item in export.items.iter_mut().filter(|item| item.name.starts_with(&loaded.scope)) {
        if let Value::Tensor(tensor) = &mut item.value
            && let Some(scaling) = tensor.scaling().cloned()
        {
            *tensor = tensor.clone().with_scaling(Some(Scaling { is_calibrated: true, ..scaling }));
        }
    }
    let message = format!(
        "The export's weights are not the nearest codes, so they are held to the wider bounds of calibrated methods such as \
         GPTQ. Only `samemodel parity` shows whether the calibration did good.{moved}"
    );
    Ok(Some(Finding::note(Code::QuantizationLimit, message)))
}

/// Compares a corner of some quantised weights under the bounds of rounding.
fn sample(shared: &[Counterparts], meter: &Meter) -> Result<Vec<Difference>> {
    let weights =
        shared.iter().filter(|it| it.export.scaling().is_some() && it.export.shape().len() == 2).collect_vec();
    // A stride could meet the same role in every layer.
    let scattered = weights.iter().sorted_by_cached_key(|it| crc32fast::hash(it.name.as_bytes()));
    let windows = scattered.take(TENSORS_SAMPLED).map(|it| {
        let extent = it.export.shape().iter().zip(SAMPLE).map(|(&length, most)| length.min(most)).collect();
        let corner = Region { extent, ..Region::whole(it.export.shape()) };
        (it.source.window(&corner), it.export.window_with_scales(&corner))
    });
    let windows = windows.collect_vec();
    meter.differences(
        &windows.iter().map(|(ours, theirs)| Comparison::new(ours, theirs, Tolerance::UP_TO_A_CAST)).collect_vec(),
    )
}

fn norms<'a, 'm>(shared: &'a [Counterparts<'m>]) -> impl Iterator<Item = &'a Counterparts<'m>> {
    shared
        .iter()
        .filter(|it| it.export.shape().len() == 1 && it.name.ends_with(".weight") && names::is_in_a_layer(it.name))
}

fn changes_a_norm(shared: &[Counterparts], meter: &Meter) -> Result<bool> {
    let claims = norms(shared).map(|it| Claim::agrees(it.source.clone(), it.export.clone(), Tolerance::UP_TO_A_CAST));
    Ok(meter.prove(&claims.collect_vec())?.contains(&false))
}

/// QuaRot and SpinQuant fold each layer's norms into its weights, and then turn the embedding.
fn looks_rotated(shared: &[Counterparts], meter: &Meter) -> Result<bool> {
    let Some(embedding) = shared.iter().find(|it| names::is_embedding(it.name) && it.export.quantization.is_none())
    else {
        return Ok(false);
    };
    let ones = norms(shared).filter(|it| it.name.contains("layernorm"));
    let ones =
        ones.map(|it| Claim::agrees(Tensor::filled(it.export.shape(), 1.0), it.export.clone(), Tolerance::default()));
    if meter.prove(&ones.collect_vec())?.into_iter().all_equal_value() != Ok(true) {
        return Ok(false);
    }
    let comparison = Comparison::new(embedding.source, embedding.export, Tolerance::default());
    let keeps_its_norm = |it: &Difference| (it.sums.actual_squared / it.sums.expected_squared - 1.0).abs() < 0.05;
    Ok(meter.differences(&[comparison])?.iter().all(|it| it.sums.cosine() < RELATED_COSINE && keeps_its_norm(it)))
}

fn unsettled(why: &str) -> Fault {
    Fault::error(
        Code::Quantization,
        format!("The weights cannot show whether the export is the source: {why}. {PARITY}."),
    )
}
