//! Recovers the scales that AWQ and SmoothQuant move from a norm or a projection into the layers that read it.
//!
//! Any scales leave the model as it was, as long as the same ones are applied at both ends. So they are estimated from
//! samples and applied to the source, and the comparison then checks every element.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};
use rayon::prelude::*;
use samemodel_base::fault::Result;
use samemodel_base::{glob, names};
use samemodel_tensor::model::{Adjustment, Groups, Model, Step, Tensor, Value};

use super::calibration::Counterparts;
use super::scale_estimates::{self as estimates, Factors};
use crate::loaders::quantized::families::{Family, Link};

/// A norm that changed by less was at most cast.
const CAST: f32 = 1.0 / 256.0;
/// How far an unquantised tensor may be off: by three roundings in bf16, or by the error of an estimate.
const ROUNDED: f64 = 3.0 / 256.0;
const ESTIMATED: f64 = 0.06;

/// A source tensor with the scales applied.
pub struct Smoothed {
    at: usize,
    tensor: Tensor,
    /// The share of each value by which the export may differ, unless that is quantised.
    slack: f64,
    /// Added to each value before that share is taken.
    offset: f32,
}

impl Smoothed {
    pub fn put_in(self, source: &mut Model) {
        let item = &mut source.items[self.at];
        let slack = self.tensor.mapped(move |value| (value + f64::from(self.offset)).abs() * self.slack);
        let original = item.tensor().unwrap_or(&self.tensor).clone();
        item.adjustment = Some(Box::new(Adjustment { step: Step::Smooth, slack, original }));
        item.value = Value::Tensor(self.tensor);
    }
}

/// One layer's tensors in the export, by name. `None` where the source has no counterpart.
type Layer<'m> = BTreeMap<&'m str, Option<Counterparts<'m>>>;

/// A link at one place of a model.
struct Site<'m> {
    writer: Counterparts<'m>,
    bias: Option<Counterparts<'m>>,
    readers: Vec<Counterparts<'m>>,
    channels: u64,
}

pub fn recover<'m>(family: &Family, shared: &[Counterparts<'m>], export: &'m Model) -> Result<Vec<Smoothed>> {
    let mut all: Layer = export.tensors().map(|(name, _)| (name, None)).collect();
    all.extend(shared.iter().map(|it| (it.name, Some(*it))));
    let layers = names::group_by(all, |(name, _)| names::layer_numbers(name).next());
    let layers: Vec<_> = layers.into_par_iter().map(|layer| of_layer(family, &layer.into_iter().collect())).collect();
    layers.into_iter().flatten_ok().collect()
}

/// llm-compressor adds the offset to every norm and takes it off again, in the model's own dtype.
pub fn rounded_norms(family: &Family, shared: &[Counterparts]) -> Vec<Smoothed> {
    let (slack, offset) = (ROUNDED / 2.0, family.norm_offset);
    let norms = shared.iter().filter(|it| offset != 0.0 && it.name.ends_with("norm.weight"));
    norms.map(|it| Smoothed { at: it.at, tensor: it.source.clone(), slack, offset }).collect()
}

impl<'m> Site<'m> {
    /// `None` unless every reader can take the scales.
    fn new(link: &Link, writer: Counterparts<'m>, layer: &Layer<'m>) -> Option<Self> {
        let module = writer.name.strip_suffix(".weight")?;
        let parent = module.strip_suffix(&link.from).filter(|it| it.ends_with('.'))?;
        let below = layer.range(parent..).map_while(|(name, it)| Some((name.strip_prefix(parent)?, it)));
        let reads =
            |name: &str| link.to.iter().any(|it| glob::matches(it, name.strip_suffix(".weight").unwrap_or(name)));
        let readers: Vec<_> = below.filter(|(name, _)| reads(name)).map(|(_, it)| *it).collect::<Option<_>>()?;
        let channels = *readers.first()?.export.shape().last()?;
        let fits = matches!(writer.export.shape(), [rows] | [rows, _] if *rows == channels * link.parts.unwrap_or(1))
            && readers.iter().all(|it| matches!(it.export.shape(), [_, columns] if *columns == channels));
        let bias = layer.get(&*format!("{module}.bias")).map_or(Some(None), |it| it.map(Some))?;
        fits.then_some(Self { writer, bias, readers, channels })
    }

    fn is_confirmed(&self, scales: &[f32], factors: &BTreeMap<&str, Factors>) -> Result<bool> {
        let mut gain = 0.0;
        for reader in &self.readers {
            let rows = factors.get(reader.name).and_then(|it| it.rows.as_deref());
            let Some(own) = estimates::gain_of_columns(reader, rows, scales)? else { return Ok(false) };
            gain += own;
        }
        Ok(gain > 0.0)
    }
}

fn of_layer(family: &Family, layer: &Layer) -> Result<Vec<Smoothed>> {
    let sites = family.links.iter().cartesian_product(layer.values().flatten());
    let sites = sites.filter_map(|(link, writer)| Site::new(link, *writer, layer));
    let (of_norms, of_projections): (Vec<_>, Vec<_>) = sites.partition(|site| site.writer.export.shape().len() == 1);
    let (mut factors, mut smoothed) = (BTreeMap::<&str, Factors>::new(), Vec::new());

    // A norm is stored in floats, so it gives its scales exactly. A projection's rows show theirs only beside those.
    let mut norms = Vec::new();
    for site in of_norms.iter().filter(|site| site.bias.is_none()) {
        let (source, export) = (estimates::vector(site.writer.source)?, estimates::vector(site.writer.export)?);
        let ratio = |(source, export): (&f32, &f32)| (source + family.norm_offset) / (export + family.norm_offset);
        let scales = source.iter().zip(&export).map(ratio).map(estimates::or_one).collect_vec();
        if scales.iter().any(|scale| (scale - 1.0).abs() > CAST) {
            site.readers.iter().for_each(|it| factors.entry(it.name).or_default().columns = Some(scales.clone()));
            let expected =
                izip!(source, export, &scales).map(|(ours, theirs, &scale)| if scale == 1.0 { ours } else { theirs });
            norms.push((site, Tensor::of_f32s(&expected.collect_vec()), scales));
        }
    }
    for site in &of_projections {
        let columns = factors.get(site.writer.name).and_then(|it| it.columns.as_deref());
        let rows = estimates::of_last_rows(&site.writer, site.channels, columns)?;
        let scales = rows[rows.len() - site.channels as usize..].iter().map(|it| it.recip()).collect_vec();
        if site.is_confirmed(&scales, &factors)? {
            for reader in &site.readers {
                factors.insert(reader.name, Factors { columns: Some(scales.clone()), rows: None, is_estimated: true });
            }
            for scaled in [site.writer].iter().chain(&site.bias) {
                let own = factors.entry(scaled.name).or_default();
                (own.rows, own.is_estimated) = (Some(rows.clone()), true);
            }
        }
    }
    for (site, tensor, scales) in norms {
        if site.is_confirmed(&scales, &factors)? {
            smoothed.push(Smoothed { at: site.writer.at, tensor, slack: 1e-6, offset: 0.0 });
        } else {
            site.readers.iter().for_each(|it| factors.entry(it.name).or_default().columns = None);
        }
    }
    smoothed.extend(factors.iter().filter_map(|(name, factors)| rescaled(&layer[name]?, factors)));
    Ok(smoothed)
}

fn rescaled(pair: &Counterparts, factors: &Factors) -> Option<Smoothed> {
    let axes = [&factors.rows, &factors.columns].into_iter().enumerate();
    let mut axes = axes.filter_map(|(axis, factors)| Some((axis, factors.as_deref()?))).peekable();
    axes.peek()?;
    let tensor = axes.try_fold(pair.source.clone(), |tensor, (axis, factors)| {
        tensor.times(&Tensor::of_f32s(factors), None, &Groups::along(tensor.shape(), Some(axis)))
    })?;
    Some(Smoothed { at: pair.at, tensor, slack: if factors.is_estimated { ESTIMATED } else { ROUNDED }, offset: 0.0 })
}
