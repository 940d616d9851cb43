//! Merges LoRA `target_parameters`: one pair of factors for all the experts in a fused parameter.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::{FloatFormat, LowRankUpdate, Model, Tensor};

use super::{Config, target_of};
use crate::mapping;

/// Returns the index in `base` of the parameter that B and A apply to, its merged values, and their rounding allowance.
/// The adapter's names give only the module, which is that of `target`.
pub fn merge(
    base: &Model,
    target: &str,
    [up, down]: [&Tensor; 2],
    adapter: &Model,
    config: &Config,
    cast_to: Option<FloatFormat>,
) -> Result<Option<(usize, (Tensor, Tensor))>> {
    let module = target.trim_end_matches(".weight");
    let targeted = config.json["target_parameters"].as_array().into_iter().flatten().filter_map(|it| it.as_str());
    let parameters = base.items.iter().enumerate().filter(|(_, item)| {
        names::below(&item.name, module).is_some() && targeted.clone().any(|end| names::ends_with(&item.name, end))
    });
    let parameters = parameters.filter_map(|(at, item)| Some((at, item.tensor()?))).collect_vec();
    let (&[outputs, width], &[_, inputs]) = (up.shape(), down.shape()) else { return Ok(None) };
    let fits = |(_, it): &&(usize, &Tensor)| {
        it.shape().ends_with(&[outputs, inputs]) || it.shape().ends_with(&[inputs, outputs])
    };
    let Ok(&(place, weight)) = parameters.iter().filter(fits).exactly_one() else { return Ok(None) };
    let name = &base.items[place].name;
    let experts = match *weight.shape() {
        [experts, _, _] if experts > 0 && width % experts == 0 && down.shape()[0] == width => experts,
        _ => return Err(config.refusal(&format!("{name} is not a stack of experts that fits it"))),
    };
    // All experts of a module share one orientation, which only a non-square parameter reveals.
    let factor = |letter: &str| {
        let own = adapter
            .tensors()
            .filter(move |(name, _)| target_of(name) == target && name.ends_with(&format!("lora_{letter}.weight")));
        own.sorted_by_key(|(name, _)| *name).map(|(_, it)| it.shape().to_vec()).collect_vec()
    };
    let sides = factor("B").into_iter().zip(factor("A")).filter_map(|(up, down)| Some([*up.first()?, *down.last()?]));
    let [rows, columns] = sides.into_iter().find(|[rows, columns]| rows != columns).ok_or_else(|| {
        config.refusal(&format!("the experts in {name} are square, so it is not known which way round they are"))
    })?;
    let is_transposed = !parameters.iter().any(|(_, it)| it.shape().ends_with(&[rows, columns]));

    let (rank, scale) = (width / experts, config.scale(name, width / experts)?);
    let of_expert = |expert: u64| {
        let weight = weight.slice(0, expert, 1).with_unit_axes(&weight.shape()[1..])?;
        // B has each expert's columns interleaved, and A its rows together.
        let columns = (0..rank).map(|column| up.slice(1, column * experts + expert, 1)).collect_vec();
        let (up, down) = (Tensor::concatenated(&columns, 1)?, down.slice(0, expert * rank, rank));
        Some(LowRankUpdate::new(&weight, &up, &down, scale, is_transposed, cast_to)?.into_tensors())
    };
    let Some((merged, slack)) = (0..experts).map(of_expert).collect::<Option<(Vec<_>, Vec<_>)>>() else {
        return Ok(None);
    };
    Ok(mapping::stacked(&merged, 0).ok().zip(mapping::stacked(&slack, 0).ok()).map(|tensors| (place, tensors)))
}
