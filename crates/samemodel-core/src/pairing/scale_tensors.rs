//! Decodes FP8 and int8 checkpoints that store a scale tensor beside each weight.

use foldhash::{HashMap, HashSet};
use samemodel_tensor::model::{Dtype, Groups, Item, Model, Scaled, Tensor, Value, squeezed};

use super::quantized::Decoded;

/// Suffixes that turn a weight's name into its scale's. Both multiply: `_inv` is the inverse of the quantisation
/// factor.
const SCALES: [&str; 2] = ["_scale", "_scale_inv"];
/// Names that replace `weight` instead, as ComfyUI and DeepSeek write them.
const LAYER_SCALES: [&str; 2] = ["scale_weight", "scale"];
const ZEROS: &str = "_zero_point";
/// The names of a layer's input and output scales.
const ACTIVATION_SCALES: [&str; 6] =
    ["input_scale", "activation_scale", "scale_input", "output_scale", "k_scale", "v_scale"];
const USUAL_BLOCK: u64 = 128;

/// `None` if no weight has a scale that fits it.
pub fn decode(model: &Model) -> Option<Decoded> {
    let mut coded =
        model.items.iter().enumerate().filter(|(_, item)| item.tensor().is_some_and(holds_codes)).peekable();
    coded.peek()?;
    let readable = model.items.iter().filter(|item| item.tensor().is_some_and(Tensor::is_readable));
    let by_name: HashMap<&str, &Item> = readable.map(|item| (&*item.name, item)).collect();
    let weights: Vec<_> = coded.filter_map(|(at, item)| Some((at, weight(item, &by_name)?))).collect();
    if weights.is_empty() {
        return None;
    }
    let (mut decoded, mut taken) =
        (Decoded { model: model.clone(), activation_scales: Vec::new() }, HashSet::default());
    for (at, (tensor, activation_scales)) in weights {
        taken.extend(tensor.scaling()?.companions.iter().cloned());
        decoded.activation_scales.extend(activation_scales.into_iter().cloned());
        decoded.model.items[at].value = Value::Tensor(tensor);
    }
    decoded.model.items.retain(|item| !taken.contains(&item.name));
    Some(decoded)
}

fn holds_codes(tensor: &Tensor) -> bool {
    use Dtype::*;
    matches!(tensor.dtype, F8E4m3 | F8E4m3Uz | F8E5m2 | F8E5m2Uz | I8)
}

/// The values of `item`, and the activation scales of its layer.
fn weight<'m>(item: &Item, by_name: &HashMap<&str, &'m Item>) -> Option<(Tensor, Vec<&'m Item>)> {
    let find = |stem: &str, ending: &str| by_name.get(&*format!("{stem}{ending}")).copied();
    let (zeros, module) = (find(&item.name, ZEROS), item.name.strip_suffix("weight"));
    let scales = SCALES.iter().find_map(|ending| find(&item.name, ending));
    let scales = scales.or_else(|| LAYER_SCALES.iter().find_map(|key| find(module?, key)))?;
    // A quantised cache has its scales in the attention module, beside the projections that fill it.
    let of_cache = |module: &str| find(module.strip_suffix("_proj.").filter(|it| it.ends_with(['k', 'v']))?, "_scale");
    let of_layer = ACTIVATION_SCALES.iter().filter_map(|key| find(module?, key));
    let activation_scales: Vec<_> = of_layer.chain(module.and_then(of_cache)).collect();

    let (codes, factors) = (item.tensor()?, scales.tensor().filter(|it| it.dtype.float().is_some())?);
    let scaled = Scaled {
        codes: codes.clone(),
        scales: factors.clone(),
        zeros: zeros.and_then(Item::tensor).cloned(),
        groups: groups(codes.shape(), factors.shape())?,
    };
    let companions = [scales].into_iter().chain(zeros).chain(activation_scales.iter().copied());
    Some((scaled.into_tensor_with(companions.map(|it| it.name.clone()).collect(), 0.0)?, activation_scales))
}

/// The quantisation groups of a tensor of `shape` whose scales have the shape `grid`. Axes that the scales lack are the
/// last ones.
fn groups(shape: &[u64], grid: &[u64]) -> Option<Groups> {
    if squeezed(grid).is_empty() {
        return Some(Groups::along(shape, None));
    }
    let size = |(&length, &count): (&u64, &u64)| {
        let least = length.div_ceil(count.max(1));
        // The last block may be short, so the counts alone do not determine the block size.
        [USUAL_BLOCK, least.next_power_of_two(), least].into_iter().find(|&size| length.div_ceil(size.max(1)) == count)
    };
    let sizes: Vec<_> = shape.iter().zip(grid.iter().chain([1].iter().cycle())).map(size).collect::<Option<_>>()?;
    (grid.len() <= shape.len()).then(|| Groups::of_size(shape, sizes))
}
