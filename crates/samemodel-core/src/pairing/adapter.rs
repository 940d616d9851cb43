//! The source with a LoRA adapter merged in, as PEFT merges it: W + scale · BA.

use foldhash::HashMap;
use regex_lite::Regex;
use serde_json::Value as Json;

use super::ties;
use crate::bytes::Folder;
use crate::fault::{Fault, Result};
use crate::formats::json;
use crate::model::{Adjustment, Dtype, Item, LowRankUpdate, Model, Tensor, Value};
use crate::names;
use crate::report::Step;

const CONFIG: &str = "adapter_config.json";

/// Settings that change what a merge computes, with the name of the variant.
const REFUSED: [(&str, &str); 10] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("alora_invocation_tokens", "aLoRA"),
    ("arrow_config", "Arrow"),
    ("use_bdlora", "BD-LoRA"),
    ("layer_replication", "layer replication"),
    ("target_parameters", "target_parameters"),
    ("trainable_token_indices", "trainable tokens"),
    ("megatron_config", "Megatron"),
    ("lora_bias", "lora_bias"),
];

struct Config {
    file: String,
    json: Json,
}

/// A merge that changes one end of a tied model parts the two. If the export shows that, the base gets its head back.
pub fn untie(base: &mut Model, adapter: &Model, export: &Model) -> bool {
    let is_end = |name: &str| ties::is_head(name) || ties::is_embedding(name);
    let changes_an_end = adapter.tensors().any(|(name, _)| is_end(&target_of(name)));
    let head = export.tensors().find(|(name, _)| ties::is_head(name));
    let embedding = base.tensors().find(|(name, _)| ties::is_embedding(name)).map(|(_, tensor)| tensor.clone());
    let is_tied = base.head_ties.iter().any(|flag| flag.tied);
    let Some(((head, _), embedding)) = head.zip(embedding).filter(|_| is_tied && changes_an_end) else { return false };
    if !base.tensors().any(|(name, _)| ties::is_head(name)) {
        base.items.push(Item::new(head.to_owned(), Value::Tensor(embedding)));
    }
    export.head_ties.iter().any(|flag| !flag.tied)
}

/// The name in the base model of the tensor that an adapter's tensor changes or replaces.
fn target_of(name: &str) -> String {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    match name.rsplit_once(".lora_") {
        Some((module, _)) => format!("{module}.weight"),
        None => name.replace(".base_layer.", ".").replace(".modules_to_save.", "."),
    }
}

/// With `cast_to`, each merged tensor may also have been rounded to its dtype in that model.
pub fn merge(base: &mut Model, adapter: &Model, folder: &Folder, cast_to: Option<&Model>) -> Result<()> {
    let config = Config::read(folder)?;
    let parts: HashMap<_, _> = adapter.tensors().collect();
    if parts.is_empty() {
        return Err(Fault::error(
            "adapter",
            format!("{} holds no adapter weights. Save the adapter again.", folder.name()),
        ));
    }
    let places: HashMap<_, _> = base.items.iter().enumerate().map(|(at, item)| (item.name.clone(), at)).collect();
    let formats = cast_to
        .into_iter()
        .flat_map(Model::tensors)
        .filter_map(|(name, tensor)| Some((name.to_owned(), tensor.dtype.float()?)));
    let formats: HashMap<_, _> = formats.collect();
    // A merge into a head that stays tied changes the embedding.
    let is_tied = base.head_ties.iter().any(|flag| flag.tied) && !base.tensors().any(|(name, _)| ties::is_head(name));
    let shared = base.items.iter().position(|item| is_tied && ties::is_embedding(&item.name));
    for (name, tensor) in adapter.tensors() {
        let target = target_of(name);
        let place = find(&places, &target).or(shared.filter(|_| ties::is_head(&target)));
        let Some((module, factor)) = name.rsplit_once(".lora_") else {
            // A module to save, a trained bias, or a copy of a resized embedding.
            match place {
                Some(at) if base.items[at].adjustment.is_some() => {}
                Some(at) => replace(&mut base.items[at], tensor),
                None => base.items.push(Item::new(target, Value::Tensor(tensor.clone()))),
            }
            continue;
        };
        let part = |factor: String| {
            let lost = || Fault::damaged(&folder.name(), format_args!("{name} has no lora_{factor} beside it"));
            parts.get(&*format!("{module}.lora_{factor}")).copied().ok_or_else(lost)
        };
        let up = match factor {
            "A.weight" | "embedding_A" => part(factor.replace('A', "B"))?,
            "B.weight" | "embedding_B" => {
                part(factor.replace('B', "A"))?;
                continue;
            }
            _ => return Err(config.refusal(&format!("it holds {name}, which is no part of plain LoRA"))),
        };
        let misfit = |why: &str| {
            let advice = "Check that the source is this adapter's base model";
            Fault::error("adapter", format!("The adapter changes {target}, but {why}. {advice}."))
        };
        let item = &mut base.items[place.ok_or_else(|| misfit("the source has no such tensor"))?];
        let weight = item.tensor().ok_or_else(|| misfit("in the source that is not a tensor"))?.clone();
        let is_transposed = factor == "embedding_A" || config.json["fan_in_fan_out"] == true;
        let rank = tensor.shape().first().copied().unwrap_or_default();
        let scale = config.scale(target.trim_end_matches(".weight"), rank)?;
        let update = LowRankUpdate::new(&weight, up, tensor, scale, is_transposed, find(&formats, &target));
        let (merged, slack) = update.ok_or_else(|| misfit("their shapes or dtypes do not fit"))?.into_tensors();
        item.value = Value::Tensor(merged);
        item.adjustment = Some(Box::new(Adjustment { step: Step::Adapter, slack, original: weight }));
    }
    Ok(())
}

/// A base that was saved without its head lacks the first segment of each name.
fn find<T: Copy>(places: &HashMap<String, T>, name: &str) -> Option<T> {
    let shortened = name.split_once('.').map(|(_, rest)| rest).filter(|rest| rest.contains('.'));
    places.get(name).or_else(|| places.get(shortened?)).copied()
}

/// PEFT loads a saved module into the base's dtype.
fn replace(item: &mut Item, replacement: &Tensor) {
    let original = item.tensor().unwrap_or(replacement).clone();
    let value = replacement.cast(original.dtype).unwrap_or_else(|| replacement.clone());
    let slack = Tensor::zeros(Dtype::F64, value.shape().into());
    item.adjustment =
        (original.shape() == value.shape()).then(|| Box::new(Adjustment { step: Step::Adapter, slack, original }));
    item.value = Value::Tensor(value);
}

impl Config {
    fn read(folder: &Folder) -> Result<Self> {
        let file = folder.open(CONFIG)?;
        let config = Self { file: file.name().to_owned(), json: json::read(&*file)? };
        if config.json["peft_type"] != "LORA" {
            return Err(config.refusal(&format!("its peft_type is {}, not LORA", config.json["peft_type"])));
        }
        let is_set = |key: &str| {
            !matches!(&config.json[key], Json::Null | Json::Bool(false))
                && config.json[key].as_array().is_none_or(|list| !list.is_empty())
        };
        if let Some((key, variant)) = REFUSED.iter().find(|(key, _)| is_set(key)) {
            return Err(config.refusal(&format!("it uses {variant} ({key})")));
        }
        match config.json["init_lora_weights"]
            .as_str()
            .filter(|method| ["pissa", "olora", "corda", "loftq", "lora_ga"].iter().any(|it| method.starts_with(it)))
        {
            Some(method) => Err(config.refusal(&format!("its initialisation, {method}, changes the base weights"))),
            None => Ok(config),
        }
    }

    fn refusal(&self, reason: &str) -> Fault {
        Fault::unsupported(
            &self.file,
            format_args!(
                "this adapter's merge cannot be computed, because {reason}. Compare with a merge that you trust \
                 instead."
            ),
        )
    }

    /// The first key of a pattern table that matches the end of `module`, else the general setting.
    fn setting(&self, table: &str, general: &str, module: &str) -> Result<f64> {
        let mut value = &self.json[general];
        for (pattern, specific) in self.json[table].as_object().into_iter().flatten() {
            let is_match = match Regex::new(&format!(r"^(.*\.)?({pattern})$")) {
                _ if pattern == module || pattern == names::last_segment(module) => true,
                Ok(regex) => regex.is_match(module),
                Err(_) => return Err(self.refusal(&format!("the pattern {pattern} of {table} cannot be read"))),
            };
            if is_match {
                value = specific;
                break;
            }
        }
        value.as_f64().ok_or_else(|| Fault::damaged(&self.file, format_args!("{general} is not a number")))
    }

    fn scale(&self, module: &str, stored_rank: u64) -> Result<f64> {
        let (rank, alpha) =
            (self.setting("rank_pattern", "r", module)?, self.setting("alpha_pattern", "lora_alpha", module)?);
        if rank != stored_rank as f64 {
            return Err(Fault::damaged(
                &self.file,
                format_args!("it gives {module} the rank {rank}, but its weights have rank {stored_rank}"),
            ));
        }
        Ok(alpha / if self.json["use_rslora"] == true { rank.sqrt() } else { rank })
    }
}
