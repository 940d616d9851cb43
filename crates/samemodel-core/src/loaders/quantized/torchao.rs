//! torchao's integer and FP8 tensors, which it flattens into `_weight_qdata` and its kin, and describes in the file's
//! metadata.

use std::collections::BTreeMap;

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_formats::safetensors;
use samemodel_tensor::model::{Dtype, Extras, Groups, Precision, Scaled, Tensor};
use serde::Deserialize;
use serde_json::Value as Json;

use super::parts::{self, Parts};
use super::{QuantScheme, contradiction, scale_tensors, unsupported};

const PLAIN_LAYOUTS: [&str; 3] = ["Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"];
const KNOWN_PARTS: [&str; 3] = ["qdata", "scale", "zero_point"];

#[derive(Deserialize)]
struct Description {
    #[serde(rename = "_type")]
    layout: String,
    #[serde(rename = "_data")]
    attributes: Json,
    #[serde(rename = "_tensor_data_names")]
    parts: Vec<String>,
}

struct Scheme {
    metadata: BTreeMap<String, String>,
}

pub fn read(_: &Json, folder: &Folder) -> Result<Box<dyn QuantScheme>> {
    let mut metadata = BTreeMap::new();
    let files: Vec<_> =
        folder.list()?.iter().map(|it| it.name.clone()).filter(|it| it.ends_with(".safetensors")).collect();
    for name in &files {
        metadata.append(&mut safetensors::read_with_metadata(&folder.open(name)?)?.1);
    }
    if files.is_empty() { Err(unsupported("a pickle of torchao's tensors")) } else { Ok(Box::new(Scheme { metadata })) }
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, _: &Tensor) -> Option<String> {
        name.strip_suffix("._weight_qdata").map(|module| format!("{module}.weight"))
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let description = self.metadata.get(parts.weight).filter(|_| self.metadata.contains_key("tensor_names"));
        let Description { layout, attributes, parts: listed } =
            description.and_then(|text| serde_json::from_str(text).ok()).ok_or_else(|| {
                contradiction("the file's metadata does not describe it, so the loader cannot rebuild it")
            })?;
        let codes = parts.codes.clone();
        let is_plain = PLAIN_LAYOUTS.contains(&&*layout) && scale_tensors::holds_codes(&codes);
        if !is_plain || listed.iter().any(|it| !KNOWN_PARTS.contains(&&**it)) {
            return Err(unsupported(format_args!("a {layout:.40} of {:.80}", listed.join(", "))));
        }
        let block =
            Vec::<u64>::deserialize(&attributes["block_size"]).ok().filter(|it| it.len() == codes.shape().len());
        let groups =
            Groups::of_size(codes.shape(), block.ok_or_else(|| contradiction("its block_size does not fit it"))?);
        let scales = parts.needs("_weight_scale")?.clone();
        let zeros =
            listed.iter().any(|it| it == "zero_point").then(|| parts.needs("_weight_zero_point")).transpose()?;
        let bits = attributes["target_dtype"]["_data"].as_str().and_then(|it| it.strip_prefix("int")?.parse().ok());
        let bits = bits.filter(|bits| (1..=8).contains(bits)).unwrap_or(8);
        let precision =
            Precision { is_shifted: codes.dtype == Dtype::I8 && bits < 8, ..parts::precision(codes.dtype, bits) };
        parts.finish(Scaled { codes, scales, zeros: zeros.cloned(), groups }, precision, Extras::default())
    }

    fn activations(&self) -> Option<String> {
        let quantizes = |text: &String| {
            let attributes = serde_json::from_str::<Description>(text).map(|it| it.attributes).unwrap_or_default();
            ["act_quant_kwargs", "activation_quantization"].iter().any(|key| !attributes[key].is_null())
        };
        self.metadata.values().any(quantizes).then(|| "8 bits".to_owned())
    }
}
