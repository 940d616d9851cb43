//! The GPTQ and AWQ layouts: `qweight`, `qzeros` and `scales`, each stored as [inputs, outputs].

use std::collections::BTreeMap;

use fancy_regex::Regex;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::{Dtype, Extras, Groups, Packing, Precision, Scaled, Tensor};
use serde::Deserialize;
use serde_json::Value as Json;
use smart_default::SmartDefault;

use super::coverage::{Coverage, SkipList, from_start, is_head};
use super::parts::{self, Parts, matrix, unpacked};
use super::{QuantScheme, contradiction, settings, unsupported};

/// AutoRound gives no group a smaller scale.
const LEAST_SCALE: f64 = 1.1e-5;

#[derive(Deserialize, SmartDefault)]
#[serde(default)]
struct Settings {
    #[default = 4]
    bits: u32,
    #[default = 128]
    group_size: i64,
    sym: Option<bool>,
    desc_act: bool,
    modules_in_block_to_quantize: Option<Vec<Vec<String>>>,
    modules_to_not_convert: Option<Vec<String>>,
    /// AutoRound's settings for single modules.
    extra_config: BTreeMap<String, Override>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Override {
    bits: Option<u32>,
    group_size: Option<i64>,
    sym: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Each zero point is stored less one.
    GptqV1,
    GptqV2,
    Awq,
}

struct Scheme {
    layout: Layout,
    settings: Settings,
    /// Set where the loader quantises all but a list of modules, and not a list of layers.
    skipped: Option<SkipList>,
    /// The keys of `extra_config` that are patterns.
    patterns: Vec<(Regex, Override)>,
}

/// The first of `keys` that is set, in lower case.
fn text(json: &Json, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| json[key].as_str()).map(str::to_lowercase)
}

pub fn of_gptq(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    let mut scheme = match text(json, &["checkpoint_format", "format"]).as_deref() {
        None | Some("gptq") => Scheme::new(Layout::GptqV1, json)?,
        Some("gptq_v2") => Scheme::new(Layout::GptqV2, json)?,
        Some(other) => return Err(unsupported(format_args!("the format `{other:.40}`"))),
    };
    scheme.settings.sym.get_or_insert(true);
    scheme.settings.extra_config.clear();
    scheme.patterns.clear();
    Ok(Box::new(scheme))
}

pub fn of_awq(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    if let Some(other) = text(json, &["version", "format"]).filter(|it| it != "gemm") {
        return Err(unsupported(format_args!("the version `{other:.40}`")));
    }
    let scheme = Scheme::new(Layout::Awq, json)?;
    let skipped = Some(SkipList::new(scheme.settings.modules_to_not_convert.clone())?);
    let sym = Some(json["zero_point"] == false);
    let settings = Settings { sym, extra_config: BTreeMap::new(), ..scheme.settings };
    Ok(Box::new(Scheme { skipped, settings, patterns: Vec::new(), ..scheme }))
}

pub fn of_auto_round(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    if text(json, &["data_type"]).is_some_and(|it| it != "int") || json["act_bits"].as_u64().is_some_and(|it| it < 16) {
        return Err(unsupported("AutoRound with anything but integer weights"));
    }
    let layout = match text(json, &["packing_format"]).as_deref() {
        Some("auto_round:auto_gptq") => Layout::GptqV1,
        Some("auto_round" | "auto_round:gptqmodel") => Layout::GptqV2,
        Some("auto_round:auto_awq") => Layout::Awq,
        other => return Err(unsupported(format_args!("the packing_format `{:.40}`", other.unwrap_or_default()))),
    };
    Ok(Box::new(Scheme::new(layout, json)?))
}

impl Scheme {
    fn new(layout: Layout, json: &Json) -> Result<Self> {
        // Only some loaders honour these, or they change the weights beyond recognition.
        let is_set = |it: &Json| it == true || it.is_string() || it.as_object().is_some_and(|it| !it.is_empty());
        let refused = ["dynamic", "lm_head", "adapter", "rotation", "rotation_config", "is_marlin_format"];
        if let Some(key) = refused.into_iter().find(|key| is_set(&json[key]) || is_set(&json["meta"][key])) {
            return Err(unsupported(format_args!("a model with the setting `{key}`")));
        }
        let settings: Settings = settings(json)?;
        let patterns = settings.extra_config.iter().filter(|(key, _)| key.contains(['*', '\\', '[', '(', '$']));
        let patterns =
            patterns.map(|(key, it)| Ok((from_start(&format!(".*(?:{key})"))?, *it))).collect::<Result<_>>()?;
        Ok(Self { layout, settings, skipped: None, patterns })
    }

    fn override_for(&self, module: &str) -> Option<Override> {
        let by_pattern = || self.patterns.iter().find(|(regex, _)| regex.is_match(module).unwrap_or(false));
        self.settings.extra_config.get(module).copied().or_else(|| Some(by_pattern()?.1))
    }

    /// The codes as [outputs, inputs], and the zero points as [outputs, groups].
    fn unpack(&self, words: &Tensor, zeros: &Tensor, bits: u32, outputs: u64) -> Result<[Tensor; 2]> {
        let ([rows, _], words, zeros) = (matrix(words)?, words.transposed(), zeros.transposed());
        if self.layout == Layout::Awq {
            let unpack = |what, words| unpacked(what, words, Packing::ColumnsInterleaved, bits, outputs);
            return Ok([unpack("codes", &words)?, unpack("zero points", &zeros)?]);
        }
        // The loader adds one to each code of a word at once, which carries; with 3 bits it adds to each by itself.
        let is_less_one = self.layout == Layout::GptqV1;
        let added = if is_less_one && bits != 3 { u32::MAX / ((1 << bits) - 1) } else { 0 };
        let zeros = unpacked("zero points", &zeros, Packing::Columns { added }, bits, outputs)?;
        let zeros = (is_less_one && bits == 3)
            .then(|| zeros.looked_up(|zero| ((zero & 7) + 1) as f32 % 8.0))
            .flatten()
            .unwrap_or(zeros);
        Ok([unpacked("codes", &words, Packing::Rows, bits, rows * 32 / u64::from(bits))?, zeros])
    }

    /// `g_idx`, unless it says what the group size does.
    fn column_groups(&self, parts: &mut Parts, inputs: u64, group_size: u64) -> Result<Option<Tensor>> {
        let stored = if self.settings.desc_act { Some(parts.needs("g_idx")?) } else { parts.beside("g_idx") };
        let Some(stored) = stored else { return Ok(None) };
        let groups = parts::values(stored)?;
        if stored.shape() != [inputs] || !groups.iter().all(|it| (0.0..inputs.div_ceil(group_size) as f64).contains(it))
        {
            return Err(contradiction(format!("its g_idx does not put {inputs} columns in groups of {group_size}")));
        }
        match groups.iter().zip(0..).all(|(&group, column)| group == (column / group_size) as f64) {
            true => Ok(None),
            false if self.settings.desc_act => Ok(Some(stored.clone())),
            false => {
                Err(contradiction("its g_idx reorders the columns, but desc_act is off, so fast kernels ignore it"))
            }
        }
    }
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, _: &Tensor) -> Option<String> {
        name.strip_suffix(".qweight").map(|module| format!("{module}.weight"))
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let own = self.override_for(parts.module).unwrap_or_default();
        let bits = own.bits.unwrap_or(self.settings.bits);
        if ![2, 3, 4, 8].contains(&bits) || parts.codes.dtype != Dtype::I32 {
            return Err(unsupported(format_args!("a packing of {bits} bits in {}", parts.codes.dtype)));
        }
        let (scales, zeros) = (parts.needs("scales")?, parts.needs("qzeros")?);
        let [codes, zeros] = self.unpack(parts.codes, zeros, bits, matrix(scales)?[1])?;
        let [_, inputs] = matrix(&codes)?;
        let group_size = match own.group_size.unwrap_or(self.settings.group_size) {
            -1 => inputs.max(1),
            size @ 1.. => size as u64,
            size => return Err(contradiction(format!("no group has the size {size}"))),
        };
        if own.sym.or(self.settings.sym) == Some(true) && !parts::seems_all(&zeros, f64::from(1 << (bits - 1)))? {
            return Err(contradiction("its zero points are not those of symmetric codes, which the config declares"));
        }
        let column_groups = self.column_groups(parts, inputs, group_size)?;
        let scaled = Scaled {
            groups: Groups::of_runs(codes.shape(), group_size),
            codes,
            scales: scales.transposed(),
            zeros: Some(zeros),
        };
        let precision = Precision { clips_ends: true, granted_scale: LEAST_SCALE, ..parts::precision(Dtype::I8, bits) };
        parts.finish(scaled, precision, Extras { column_groups, ..Extras::default() })
    }

    fn coverage(&self, module: &str) -> Coverage {
        let listed = self.settings.modules_in_block_to_quantize.as_ref();
        match (self.override_for(module), &self.skipped) {
            (Some(Override { bits: Some(16..), .. }), _) => Coverage::LeftOut,
            (Some(_), _) => Coverage::Quantized,
            _ if is_head(module) => Coverage::LeftOut,
            (_, Some(skipped)) => skipped.coverage(module),
            _ if listed.is_some_and(|it| !it.iter().flatten().any(|name| module.ends_with(name))) => Coverage::LeftOut,
            _ if names::is_in_a_layer(module) => Coverage::WithItsLayers,
            _ => Coverage::LeftOut,
        }
    }

    fn may_be_calibrated(&self) -> bool {
        true
    }
}
