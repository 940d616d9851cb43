//! Decodes FP8 and int8 weights that have a scale tensor beside them, and no config.

use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Precision, Scaled, Tensor, squeezed};

use super::{Parts, QuantScheme, contradiction};

/// Suffixes that turn a weight's name into its scale's. Both multiply: `_inv` is the inverse of the quantisation
/// factor.
const SCALES: [&str; 2] = ["_scale", "_scale_inv"];
/// Names that replace `weight` instead, as ComfyUI and DeepSeek write them.
const LAYER_SCALES: [&str; 2] = ["scale_weight", "scale"];
const ZEROS: &str = "_zero_point";
pub const USUAL_BLOCK: u64 = 128;

pub struct ScaleTensors;

pub fn holds_codes(tensor: &Tensor) -> bool {
    use Dtype::*;
    matches!(tensor.dtype, F8E4m3 | F8E4m3Uz | F8E5m2 | F8E5m2Uz | I8)
}

pub fn scales<'m>(parts: &mut Parts<'_, 'm>) -> Result<&'m Tensor> {
    let scales = SCALES.iter().find_map(|suffix| parts.suffixed(suffix));
    let scales = scales.or_else(|| LAYER_SCALES.iter().find_map(|key| parts.beside(key)));
    scales.ok_or_else(|| contradiction("it has no scales beside it"))
}

impl QuantScheme for ScaleTensors {
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String> {
        holds_codes(tensor).then(|| name.to_owned())
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let (codes, scales, zeros) = (parts.codes.clone(), scales(parts)?.clone(), parts.suffixed(ZEROS).cloned());
        parts.take_activation_scales(false)?;
        let groups = groups(codes.shape(), scales.shape()).ok_or_else(|| contradiction("its scales do not fit it"))?;
        let precision = Precision::of(codes.dtype, 8, scales.dtype);
        parts.finish(Scaled { codes, scales, zeros, groups }, precision, Extras::default())
    }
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
