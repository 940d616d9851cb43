//! compressed-tensors, which llm-compressor writes: packed integers, int8, FP8, NVFP4, MXFP4 and MXFP8.

use fancy_regex::Regex;
use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::{Dtype, Extras, Groups, Packing, Precision, Scaled, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value as Json};
use smart_default::SmartDefault;

use super::coverage::{Coverage, from_start};
use super::parts::{self, Parts, matrix, unpacked};
use super::{QuantScheme, contradiction, scale_tensors, settings, unsupported};

/// The scale of an NVFP4 group that is too small for FP8.
const LEAST_FP8_SCALE: f64 = 0.126;

#[derive(Deserialize)]
struct Settings {
    config_groups: Map<String, Json>,
    format: Option<String>,
    ignore: Option<Vec<String>>,
    kv_cache_scheme: Option<Arguments>,
}

#[derive(Deserialize)]
struct Group {
    targets: Vec<String>,
    format: Option<String>,
    weights: Option<Arguments>,
    input_activations: Option<Arguments>,
}

#[derive(Deserialize, SmartDefault)]
#[serde(default)]
struct Arguments {
    #[default = 8]
    num_bits: u32,
    #[serde(rename = "type")]
    #[default = "int"]
    kind: String,
    #[default = true]
    symmetric: bool,
    group_size: Option<i64>,
    strategy: Option<String>,
    block_structure: Option<[u64; 2]>,
    /// `true`, `false` or `"local"`.
    dynamic: Json,
    actorder: Json,
}

/// In the order in which they take precedence.
enum Target {
    /// The name of a module or of its class.
    Name(String),
    Pattern(Regex),
}

impl Target {
    fn new(text: &str) -> Result<Self> {
        text.strip_prefix("re:").map_or(Ok(Self::Name(text.to_owned())), |it| from_start(it).map(Self::Pattern))
    }

    /// How well it matches `module`: by name, by pattern or by class, of which the first is best.
    fn rank(&self, module: &str) -> Option<u8> {
        let class = || if names::is_embedding(&format!("{module}.weight")) { "Embedding" } else { "Linear" };
        match self {
            Self::Name(name) if name == module => Some(0),
            Self::Pattern(regex) => regex.is_match(module).unwrap_or(false).then_some(1),
            Self::Name(name) => (!name.contains('.') && name == class()).then_some(2),
        }
    }
}

struct Scheme {
    settings: Settings,
    groups: Vec<Group>,
    /// Sorted by their text, each with the index of its group.
    targets: Vec<(Target, usize)>,
    ignored: Vec<Target>,
}

pub fn read(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    if json["transform_config"].as_object().is_some_and(|it| !it.is_empty()) {
        return Err(unsupported("a model whose weights were rotated, as transform_config says,"));
    }
    if let Some(format) = json["sparsity_config"]["format"].as_str().filter(|&it| it != "dense") {
        return Err(unsupported(format_args!("the sparse format `{format:.40}`")));
    }
    if json["quantization_status"] != "compressed" {
        return Err(unsupported("a model whose quantization_status is not `compressed`"));
    }
    let own: Settings = settings(json)?;
    let group =
        |it: &Json| if it.is_array() { Err(unsupported("a preset that is given by name")) } else { settings(it) };
    let groups: Vec<Group> = own.config_groups.values().map(group).collect::<Result<_>>()?;
    // Of two groups with one target, the later one wins.
    let targets = groups.iter().enumerate().rev().flat_map(|(at, group)| group.targets.iter().map(move |it| (it, at)));
    let targets = targets.sorted_by_key(|(text, _)| *text).map(|(text, at)| Ok((Target::new(text)?, at)));
    let targets = targets.collect::<Result<_>>()?;
    let ignored = own.ignore.iter().flatten().map(|it| Target::new(it)).collect::<Result<_>>()?;
    Ok(Box::new(Scheme { settings: own, groups, targets, ignored }))
}

impl Scheme {
    fn group_of(&self, module: &str) -> Option<(&Group, &Arguments)> {
        let ranked = self.targets.iter().filter_map(|(target, at)| Some((target.rank(module)?, &self.groups[*at])));
        let (_, group) = ranked.min_by_key(|(rank, _)| *rank)?;
        self.ignored.iter().all(|it| it.rank(module).is_none()).then_some((group, group.weights.as_ref()?))
    }

    fn format_of<'a>(&'a self, group: &'a Group) -> Result<&'a str> {
        let of_model = self.settings.format.as_deref().filter(|&it| it != "mixed-precision");
        match (group.format.as_deref(), of_model) {
            (Some(own), Some(all)) if own != all => {
                Err(contradiction(format!("the config gives it the formats `{own:.40}` and `{all:.40}`")))
            }
            (own, all) => own.or(all).ok_or_else(|| unsupported("a group without a format")),
        }
    }
}

impl Arguments {
    fn groups(&self, shape: &[u64]) -> Result<Groups> {
        match (self.strategy.as_deref(), self.group_size, self.block_structure) {
            (None | Some("tensor"), None, None) => Ok(Groups::along(shape, None)),
            (Some("channel"), None | Some(-1), None) | (None, Some(-1), None) => Ok(Groups::of_runs(shape, u64::MAX)),
            (None | Some("group" | "tensor_group"), Some(size @ 1..), None) => Ok(Groups::of_runs(shape, size as u64)),
            (Some("block"), None, Some(block @ [(1..), (1..)])) => Ok(Groups::of_size(shape, block)),
            _ => Err(contradiction("its strategy, group_size and block_structure do not go together")),
        }
    }

    fn name(&self) -> String {
        format!("{:.8}{}", self.kind, self.num_bits)
    }

    /// The codes and zero points of `pack-quantized`. Both are stored plus half their range.
    fn packed(&self, parts: &mut Parts) -> Result<(Tensor, Option<Tensor>)> {
        let (bits, [rows, _]) = (self.num_bits, matrix(parts.codes)?);
        let codes = match parts::values(parts.needs("weight_shape")?)?[..] {
            [stated, columns] if stated == rows as f64 => {
                unpacked("codes", parts.codes, Packing::Rows, bits, columns as u64)?
            }
            _ => return Err(contradiction("its weight_shape is not that of its codes")),
        };
        let zeros = match self.symmetric {
            true => Tensor::filled(&self.groups(codes.shape())?.grid, f32::from(1u16 << (bits - 1))),
            false if self.groups(codes.shape())?.count() == 1 => return Err(unsupported("one packed zero point")),
            false => {
                unpacked("zero points", parts.needs("weight_zero_point")?, Packing::Columns { added: 0 }, bits, rows)?
            }
        };
        Ok((codes, Some(zeros)))
    }

    /// Codes of one byte each.
    fn plain(&self, parts: &mut Parts) -> Result<(Tensor, Option<Tensor>)> {
        let zeros = (!self.symmetric).then(|| parts.needs("weight_zero_point")).transpose()?;
        Ok((parts.codes.clone(), zeros.cloned()))
    }
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String> {
        let is_plain = name.ends_with(".weight") && scale_tensors::holds_codes(tensor);
        name.strip_suffix("_packed")
            .filter(|it| it.ends_with(".weight"))
            .or(is_plain.then_some(name))
            .map(str::to_owned)
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let (group, weights) = self.group_of(parts.module).ok_or_else(|| contradiction("no group targets it"))?;
        if weights.actorder == true || ["group", "dynamic"].iter().any(|it| weights.actorder == *it) {
            return Err(unsupported("the actorder `group`, which compressed-tensors no longer loads,"));
        }
        matrix(parts.codes)?;
        let (format, stored, bits) = (self.format_of(group)?, parts.codes.dtype, weights.num_bits);
        let (dtype, (codes, zeros)) = match (format, &*weights.kind.to_lowercase(), bits, stored) {
            ("pack-quantized", "int", 1..=8, Dtype::I32) => (Dtype::I8, weights.packed(parts)?),
            ("int-quantized" | "naive-quantized", "int", 1..=8, Dtype::I8)
            | ("float-quantized" | "naive-quantized" | "mxfp8-quantized", "float", 8, Dtype::F8E4m3) => {
                (stored, weights.plain(parts)?)
            }
            ("nvfp4-pack-quantized" | "mxfp4-pack-quantized", "float", 4, Dtype::U8) => {
                (Dtype::F4, (parts::fp4(parts.codes)?, None))
            }
            _ if format.ends_with("-quantized") && !format.starts_with("mxfp6") || format == "dense" => {
                let wanted = weights.name();
                return Err(contradiction(format!(
                    "its codes are in {stored}, which is not {wanted} as `{format:.40}`"
                )));
            }
            _ => return Err(unsupported(format_args!("the format `{format:.40}`"))),
        };
        // Older releases stored zeros for symmetric codes too.
        if weights.symmetric
            && let Some(zeros) = parts.beside("weight_zero_point")
            && !parts::seems_all(zeros, 0.0)?
        {
            return Err(contradiction("it has zero points, which the loader drops since the config says symmetric"));
        }
        let (mut scales, mut granted_scale) = (parts.needs("weight_scale")?.clone(), 0.0);
        if format.starts_with("mx") {
            scales = parts::from_bytes(&scales, Dtype::F8E8m0)?;
        } else if format.starts_with("nv") {
            let [divisor] = parts::values(parts.needs("weight_global_scale")?)?[..] else {
                return Err(contradiction("its weight_global_scale is not one number"));
            };
            scales = parts::from_bytes(&scales, Dtype::F8E4m3)?;
            scales = parts::times(&scales, 1.0 / divisor)?;
            granted_scale = LEAST_FP8_SCALE / divisor;
        }
        let inputs = group.input_activations.as_ref().filter(|it| it.dynamic != true);
        parts.take_activation_scales(inputs.is_some())?;
        if inputs.is_some_and(|it| !it.symmetric) {
            parts.needs("input_zero_point")?;
        }
        let (is_shifted, clips_ends) = (!weights.symmetric, dtype == Dtype::F4);
        let precision = Precision { is_shifted, clips_ends, granted_scale, ..parts::precision(dtype, bits) };
        parts.finish(
            Scaled { groups: weights.groups(codes.shape())?, codes, scales, zeros },
            precision,
            Extras::default(),
        )
    }

    fn coverage(&self, module: &str) -> Coverage {
        if self.group_of(module).is_some() { Coverage::Quantized } else { Coverage::LeftOut }
    }

    fn may_be_calibrated(&self) -> bool {
        true
    }

    fn activations(&self) -> Option<String> {
        let all =
            self.groups.iter().filter_map(|it| it.input_activations.as_ref()).chain(&self.settings.kv_cache_scheme);
        Some(all.map(Arguments::name).unique().join(" and ")).filter(|it| !it.is_empty())
    }
}
