//! Finds the stored tensors that make up one quantised weight, and checks that they fit each other.

use foldhash::HashMap;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Item, Packing, Precision, Region, Scaled, Tensor, squeezed};

use super::{contradiction, unsupported};

/// The names of a layer's input and output scales.
const ACTIVATION_SCALES: [&str; 7] =
    ["input_scale", "input_global_scale", "activation_scale", "scale_input", "output_scale", "k_scale", "v_scale"];
/// The largest tensor that is read to learn how to decode another.
const MOST_DESCRIBING_VALUES: u64 = 1 << 20;

pub struct Parts<'a, 'm> {
    pub weight: &'a str,
    /// The weight's module, as the config spells it.
    pub module: &'a str,
    pub codes: &'a Tensor,
    stored: &'a HashMap<&'m str, &'m Item>,
    taken: Vec<&'m Item>,
    pub activation_scales: Vec<&'m Item>,
}

impl<'a, 'm> Parts<'a, 'm> {
    pub fn new(weight: &'a str, module: &'a str, codes: &'a Tensor, stored: &'a HashMap<&'m str, &'m Item>) -> Self {
        Self { weight, module, codes, stored, taken: Vec::new(), activation_scales: Vec::new() }
    }

    /// Takes the tensor that is named as the weight, with `suffix`.
    pub fn suffixed(&mut self, suffix: &str) -> Option<&'m Tensor> {
        self.take(self.weight, suffix)
    }

    /// Takes another tensor of the weight's module.
    pub fn beside(&mut self, key: &str) -> Option<&'m Tensor> {
        self.take(self.weight.strip_suffix("weight")?, key)
    }

    pub fn needs(&mut self, key: &str) -> Result<&'m Tensor> {
        self.beside(key).ok_or_else(|| contradiction(format!("it has no {key} beside it")))
    }

    fn take(&mut self, stem: &str, ending: &str) -> Option<&'m Tensor> {
        let item = *self.stored.get(&*format!("{stem}{ending}"))?;
        self.taken.push(item);
        item.tensor()
    }

    /// Fails if `is_static` and the layer has no scale for its input.
    pub fn take_activation_scales(&mut self, is_static: bool) -> Result<()> {
        let first = self.taken.len();
        for key in ACTIVATION_SCALES {
            self.beside(key);
        }
        if is_static && self.taken.len() == first {
            return Err(contradiction("it has no scale for its input, which the config calls for"));
        }
        // A quantised cache has its scales in the attention module, beside the projections that fill it.
        if let Some(stem) = self.weight.strip_suffix("_proj.weight").filter(|it| it.ends_with(['k', 'v'])) {
            self.take(stem, "_scale");
        }
        self.activation_scales = self.taken[first..].to_vec();
        Ok(())
    }

    /// The names of the tensors that were taken.
    pub fn companions(&self) -> Vec<String> {
        self.taken.iter().map(|item| item.name.clone()).collect()
    }

    /// The decoded weight, which accounts for all that was taken.
    pub fn finish(&self, scaled: Scaled, precision: Precision, extras: Extras) -> Result<Tensor> {
        let terms = [
            ("scales", Some(&scaled.scales)),
            ("zero points", scaled.zeros.as_ref()),
            ("offsets", extras.offsets.as_ref()),
        ];
        for (what, tensor) in terms {
            tensor.map_or(Ok(()), |tensor| one_for_each(what, tensor, &scaled.groups))?;
        }
        if scaled.scales.dtype.float().is_none() {
            return Err(contradiction(format!("its scales are {}, and no floats", scaled.scales.dtype)));
        }
        let tensor = scaled.quantized(precision, Extras { companions: self.companions(), ..extras });
        tensor.ok_or_else(|| unsupported("a weight with such parts"))
    }
}

fn one_for_each(what: &str, tensor: &Tensor, groups: &Groups) -> Result<()> {
    let (shape, grid) = (tensor.shape(), &groups.grid);
    let misfit = || contradiction(format!("its {what} are for {shape:?} groups, where the config makes {grid:?}"));
    (squeezed(shape) == squeezed(grid)).then_some(()).ok_or_else(misfit)
}

/// Quantisers mostly hold a model, and divide by its scales, in bf16.
pub fn precision(codes: Dtype, bits: u32) -> Precision {
    Precision::of(codes, bits, Dtype::Bf16)
}

pub fn matrix(tensor: &Tensor) -> Result<[u64; 2]> {
    tensor.shape().try_into().map_err(|_| unsupported(format_args!("a part of the shape {:?}", tensor.shape())))
}

/// `length` codes along the packed axis of `words`.
pub fn unpacked(what: &str, words: &Tensor, packing: Packing, bits: u32, length: u64) -> Result<Tensor> {
    words.codes(packing, bits, length, Dtype::U8).ok_or_else(|| {
        let (dtype, shape) = (words.dtype, words.shape());
        contradiction(format!("its {what}, {dtype} {shape:?}, do not hold {length} values of {bits} bits in each line"))
    })
}

/// FP4 values, the first in the low half of a byte.
pub fn fp4(words: &Tensor) -> Result<Tensor> {
    let length = words.shape().last().map_or(0, |words_in_row| words_in_row * 2 * words.dtype.width() as u64);
    words.codes(Packing::Rows, 4, length, Dtype::F4).ok_or_else(|| contradiction("its codes are no rows of FP4 values"))
}

/// Scales that are stored as the bytes of an 8-bit float.
pub fn from_bytes(bytes: &Tensor, dtype: Dtype) -> Result<Tensor> {
    let values = bytes.looked_up(|byte| dtype.number(&[byte]).parts().0 as f32);
    let values = values.filter(|_| bytes.dtype == Dtype::U8 || bytes.dtype == dtype);
    values.ok_or_else(|| contradiction(format!("it has a part in {}, where the config calls for {dtype}", bytes.dtype)))
}

/// All of a small tensor.
pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elements() > MOST_DESCRIBING_VALUES {
        return Err(unsupported(format_args!("a description of {} values", tensor.elements())));
    }
    tensor.read_f64(&Region::whole(tensor.shape()))
}

/// Whether a sample of `tensor` holds only `value`.
pub fn seems_all(tensor: &Tensor, value: f64) -> Result<bool> {
    let extent = tensor.shape().iter().map(|&length| length.min(8)).collect();
    Ok(values(&tensor.window(&Region { extent, ..Region::whole(tensor.shape()) }))?.iter().all(|&it| it == value))
}

pub fn times(scales: &Tensor, factor: f64) -> Result<Tensor> {
    let scales = scales.times(&Tensor::filled(&[], factor as f32), None, &Groups::along(scales.shape(), None));
    scales.ok_or_else(|| contradiction("its scales are no real numbers"))
}
