//! The MXFP4 experts of gpt-oss: `NAME_blocks` holds runs of 32 FP4 values, and `NAME_scales` their exponents.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Precision, Scaled, Tensor};
use serde_json::Value as Json;

use super::coverage::{Coverage, SkipList};
use super::parts::{self, Parts};
use super::{QuantScheme, contradiction, settings};

const BLOCK_BYTES: u64 = 16;

struct Scheme(SkipList);

pub fn read(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    Ok(Box::new(Scheme(SkipList::new(settings(&json["modules_to_not_convert"])?)?)))
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, _: &Tensor) -> Option<String> {
        name.strip_suffix("_blocks").map(str::to_owned)
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let words = match *parts.codes.shape() {
            [experts, rows, blocks, BLOCK_BYTES] if parts.codes.dtype == Dtype::U8 => {
                parts.codes.reshaped(&[experts, rows, blocks * BLOCK_BYTES])
            }
            _ => None,
        };
        let codes = parts::fp4(&words.ok_or_else(|| contradiction("its blocks are no runs of 16 bytes"))?)?;
        let scales = parts.suffixed("_scales").ok_or_else(|| contradiction("it has no scales beside it"))?;
        let (scales, groups) =
            (parts::from_bytes(scales, Dtype::F8E8m0)?, Groups::of_runs(codes.shape(), 2 * BLOCK_BYTES));
        let precision = Precision { clips_ends: true, ..parts::precision(Dtype::F4, 4) };
        let tensor = parts.finish(Scaled { codes, scales, zeros: None, groups }, precision, Extras::default())?;
        // In memory, each expert is [inputs, outputs].
        Ok(tensor.transposed_with_scales())
    }

    fn coverage(&self, module: &str) -> Coverage {
        if module.ends_with(".experts") { self.0.coverage(module) } else { Coverage::LeftOut }
    }
}
