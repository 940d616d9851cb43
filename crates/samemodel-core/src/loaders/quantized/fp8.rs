//! FP8 with a scale for each block, as DeepSeek and Qwen release it, or for each row or tensor.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Scaled, Tensor};
use serde::Deserialize;
use serde_json::Value as Json;

use super::coverage::{Coverage, SkipList};
use super::parts::{self, Parts};
use super::{QuantScheme, contradiction, scale_tensors, settings, unsupported};

#[derive(Deserialize)]
struct Settings {
    weight_block_size: Option<[u64; 2]>,
    activation_scheme: Option<String>,
    modules_to_not_convert: Option<Vec<String>>,
    ignored_layers: Option<Vec<String>>,
    expert_dtype: Option<String>,
}

struct Scheme {
    block: Option<[u64; 2]>,
    is_static: bool,
    skipped: SkipList,
}

pub fn read(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    let own: Settings = settings(json)?;
    if own.expert_dtype.is_some_and(|it| it != "fp8") {
        return Err(unsupported("an expert_dtype other than fp8"));
    }
    Ok(Box::new(Scheme {
        block: own.weight_block_size,
        is_static: own.activation_scheme.is_some_and(|it| it.eq_ignore_ascii_case("static")),
        skipped: SkipList::new(own.modules_to_not_convert.or(own.ignored_layers))?,
    }))
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String> {
        scale_tensors::holds_codes(tensor).then(|| name.to_owned())
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let (codes, scales) = (parts.codes.clone(), scale_tensors::scales(parts)?);
        if codes.dtype != Dtype::F8E4m3 {
            return Err(unsupported(format_args!("a weight in {}", codes.dtype)));
        }
        let scales = if scales.dtype == Dtype::U8 { parts::from_bytes(scales, Dtype::F8E8m0)? } else { scales.clone() };
        let groups = match (self.block, codes.shape().len().checked_sub(2)) {
            (Some(block @ [(1..), (1..)]), Some(outer)) => {
                Groups::of_size(codes.shape(), std::iter::repeat_n(1, outer).chain(block))
            }
            (None, _) if scales.elements() == 1 => Groups::along(codes.shape(), None),
            (None, _) if scales.shape().last() == Some(&1) => Groups::of_runs(codes.shape(), u64::MAX),
            (None, Some(0)) => Groups::of_size(codes.shape(), [scale_tensors::USUAL_BLOCK; 2]),
            _ => return Err(contradiction("weight_block_size gives it no blocks")),
        };
        parts.take_activation_scales(self.is_static && parts.weight.ends_with(".weight"))?;
        parts.finish(
            Scaled { codes, scales, zeros: None, groups },
            parts::precision(Dtype::F8E4m3, 8),
            Extras::default(),
        )
    }

    fn coverage(&self, module: &str) -> Coverage {
        self.skipped.coverage(module)
    }

    fn activations(&self) -> Option<String> {
        Some("float8".to_owned())
    }
}
