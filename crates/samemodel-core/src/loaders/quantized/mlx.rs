//! MLX: rows of packed codes with `scales`, and with `biases` unless the codes are floats.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Packing, Precision, Scaled, Tensor};
use serde::Deserialize;
use serde_json::Value as Json;

use super::coverage::Coverage;
use super::parts::{self, Parts, unpacked};
use super::{QuantScheme, contradiction, settings, unsupported};

/// The smallest scales of an affine group, and of an NVFP4 one.
const LEAST_SCALE: f64 = 1.1e-7;
const LEAST_FP8_SCALE: f64 = 1.0 / 512.0;

#[derive(Deserialize)]
struct Settings {
    bits: u32,
    group_size: u64,
    mode: Option<String>,
}

/// The model's settings, beside those of single modules under their names.
struct Scheme(Json);

pub fn read(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    settings::<Settings>(json).map_err(|_| unsupported("a quantisation without bits and group_size"))?;
    Ok(Box::new(Scheme(json.clone())))
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String> {
        (tensor.dtype == Dtype::U32 && name.ends_with(".weight")).then(|| name.to_owned())
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let Settings { bits, group_size, mode } =
            settings(self.0.get(parts.module).filter(|it| it.is_object()).unwrap_or(&self.0))?;
        let (words, stored) = (parts.codes, parts.needs("scales")?);
        if parts.beside("global_scale").is_some() {
            return Err(unsupported("a global_scale"));
        }
        let unpack = || {
            let length = words.shape().last().map_or(0, |words| words * 32 / u64::from(bits));
            unpacked("codes", words, Packing::Rows, bits, length)
        };
        let (dtype, codes, scales, granted_scale) = match (mode.as_deref().unwrap_or("affine"), bits, group_size) {
            ("affine", 2..=8, 1..) => (Dtype::U8, unpack()?, stored.clone(), LEAST_SCALE),
            ("mxfp4", 4, 32) => (Dtype::F4, parts::fp4(words)?, parts::from_bytes(stored, Dtype::F8E8m0)?, 0.0),
            ("nvfp4", 4, 16) => {
                (Dtype::F4, parts::fp4(words)?, parts::from_bytes(stored, Dtype::F8E4m3)?, LEAST_FP8_SCALE)
            }
            ("mxfp8", 8, 32) => {
                let codes = parts::from_bytes(&unpack()?, Dtype::F8E4m3)?;
                (Dtype::F8E4m3, codes, parts::from_bytes(stored, Dtype::F8E8m0)?, 0.0)
            }
            (mode @ ("affine" | "mxfp4" | "nvfp4" | "mxfp8"), ..) => {
                return Err(contradiction(format!("the mode {mode} has no {bits} bits in groups of {group_size}")));
            }
            (mode, ..) => return Err(unsupported(format_args!("the mode `{mode:.40}`"))),
        };
        let is_shifted = dtype == Dtype::U8;
        let offsets = is_shifted.then(|| parts.needs("biases")).transpose()?.cloned();
        let precision = Precision { is_shifted, clips_ends: true, granted_scale, ..parts::precision(dtype, bits) };
        let scaled = Scaled { groups: Groups::of_runs(codes.shape(), group_size), codes, scales, zeros: None };
        parts.finish(scaled, precision, Extras { offsets, ..Extras::default() })
    }

    fn coverage(&self, module: &str) -> Coverage {
        match &self.0[module] {
            Json::Bool(false) => Coverage::LeftOut,
            Json::Bool(true) | Json::Object(_) => Coverage::Quantized,
            _ => Coverage::AsStored,
        }
    }

    fn may_be_calibrated(&self) -> bool {
        true
    }
}
