//! Reads the settings of adapter_config.json that affect a merge.

use fancy_regex::Regex;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::names;
use samemodel_formats::json;
use serde_json::Value as Json;

const CONFIG: &str = "adapter_config.json";

/// Settings that change what a merge computes, with the name of the variant.
const REFUSED: [(&str, &str); 8] = [
    ("use_qalora", "QA-LoRA"),
    ("alora_invocation_tokens", "aLoRA"),
    ("arrow_config", "Arrow"),
    ("use_bdlora", "BD-LoRA"),
    ("layer_replication", "layer replication"),
    ("trainable_token_indices", "trainable tokens"),
    ("megatron_config", "Megatron"),
    ("lora_bias", "lora_bias"),
];

pub struct Config {
    file: String,
    pub json: Json,
}

impl Config {
    pub fn read(folder: &Folder) -> Result<Self> {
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
        match config.json["init_lora_weights"].as_str().filter(|method| {
            ["pissa", "olora", "corda", "loftq", "lora_ga", "astra"].iter().any(|it| method.starts_with(it))
        }) {
            Some(method) => Err(config.refusal(&format!("its initialisation, {method}, changes the base weights"))),
            None => Ok(config),
        }
    }

    pub fn refusal(&self, reason: &str) -> Fault {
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
                Ok(regex) => regex.is_match(module).unwrap_or(false),
                Err(_) => return Err(self.refusal(&format!("the pattern {pattern} of {table} cannot be read"))),
            };
            if is_match {
                value = specific;
                break;
            }
        }
        value.as_f64().ok_or_else(|| Fault::damaged(&self.file, format_args!("{general} is not a number")))
    }

    pub fn scale(&self, module: &str, stored_rank: u64) -> Result<f64> {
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
