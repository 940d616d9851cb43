//! Interprets GGUF metadata as llama.cpp does, defaults included.

use std::collections::BTreeMap;

use samemodel_tensor::model::{Datum, Metadata, Number, Plain};
use serde_json::{Value, json};

use super::Architecture;
use super::facts::{self, Fact, Facts};
use super::vocabulary::{LISTS, TOKENS};

pub const ARCHITECTURE: &str = "general.architecture";
pub const TEMPLATE: &str = "tokenizer.chat_template";
pub const KIND: &str = "tokenizer.ggml.model";
pub const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

/// Keys that say who made the file and how it is stored.
const BOOKKEEPING: [&str; 3] = ["general.", "split.", "quantize."];
const REQUIRED: [&str; 7] = [
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
];
/// The pre-tokenizers whose texts start with BOS unless the file says otherwise.
const ADDING_BOS: [&str; 7] = ["llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral", "chameleon"];

pub fn facts(metadata: &Metadata) -> Facts {
    let mut reading =
        Reading { metadata, prefix: format!("{}.", metadata.architecture().unwrap_or_default()), facts: Facts::new() };
    for (name, datum) in &metadata.values {
        let is_elsewhere = LISTS.contains(&name.as_str()) || name.starts_with(TEMPLATE);
        if name == ARCHITECTURE || !is_elsewhere && !BOOKKEEPING.iter().any(|prefix| name.starts_with(prefix)) {
            let key = name.strip_prefix(&reading.prefix).unwrap_or(name);
            let fact = Fact::new(&metadata.file, name, json_of(datum), true);
            // A per-layer list of equal numbers is equivalent to that number.
            let uniform =
                fact.value().as_array().and_then(|all| all.first().filter(|first| all.iter().all(|it| it == *first)));
            let uniform = uniform.filter(|number| number.is_number()).cloned();
            // A key without the architecture prefix must not be mistaken for one with it.
            let is_stray = key == name && !key.starts_with("tokenizer.") && key != ARCHITECTURE;
            reading.facts.insert(if is_stray { format!(".{key}") } else { key.to_owned() }, fact.or(uniform));
        }
    }
    if let Some(architecture) = Architecture::of(metadata, None) {
        reading.assume_sizes(&architecture);
        reading.assume_rope();
    }
    reading.assume_tokenizer();
    reading.facts
}

/// The numbers that llama.cpp takes from the file.
pub fn sizes(metadata: &Metadata) -> BTreeMap<String, f64> {
    facts::numbers(facts(metadata))
}

/// The keys that every architecture needs, and that the file lacks.
pub fn unstated_sizes(metadata: &Metadata) -> Vec<String> {
    let name = metadata.architecture().unwrap_or_default();
    // An architecture has one of the two epsilons.
    let sizes = REQUIRED.iter().filter(|key| !key.ends_with("epsilon"));
    sizes.map(|key| format!("{name}.{key}")).filter(|key| metadata.get(key).is_none()).collect()
}

struct Reading<'a> {
    metadata: &'a Metadata,
    prefix: String,
    facts: Facts,
}

impl Reading<'_> {
    fn get(&self, key: &str) -> Value {
        self.facts.get(key).and_then(|fact| fact.values.last()).cloned().unwrap_or_default()
    }

    fn quotient(&self, dividend: &str, divisor: &str) -> Option<u64> {
        self.get(dividend).as_u64()?.checked_div(self.get(divisor).as_u64()?)
    }

    fn assume(&mut self, key: &str, value: impl Into<Value>) {
        let name = if key.starts_with("tokenizer.") { key.to_owned() } else { format!("{}{key}", self.prefix) };
        self.facts.entry(key.to_owned()).or_insert_with(|| Fact::new(&self.metadata.file, name, value, false));
    }

    fn assume_all(&mut self, prefix: &str, defaults: &Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.assume(&format!("{prefix}{key}"), value.clone());
        }
    }

    fn assume_sizes(&mut self, architecture: &Architecture) {
        architecture.defaults.iter().for_each(|(key, value)| self.assume(key, value.clone()));
        REQUIRED.into_iter().for_each(|key| self.assume(key, Value::Null));
        let head_width = self.quotient("embedding_length", "attention.head_count");
        let defaults = json!({
            "attention.head_count_kv": self.get("attention.head_count"),
            "attention.key_length": head_width,
            "attention.value_length": head_width,
            "attention.causal": true,
            "expert_count": 0,
            "expert_used_count": 0,
            "expert_feed_forward_length": self.quotient("feed_forward_length", "expert_used_count"),
            "expert_shared_feed_forward_length": self.get("feed_forward_length"),
            "attn_logit_softcapping": 0,
            "final_logit_softcapping": 0,
            "pooling_type": 0,
        });
        self.assume_all("", &defaults);
        if let Some(period) = architecture.window_period {
            self.assume_all("attention.", &json!({"sliding_window": 0, "sliding_window_pattern": period}));
            let context = self.get("context_length").as_u64();
            if let Some(window) = self.facts.get_mut("attention.sliding_window")
                && window.value().as_u64() >= context
            {
                window.values.push(0.into());
            }
        }
    }

    fn assume_rope(&mut self) {
        if let Some(older) = self.facts.remove("rope.scale_linear") {
            self.facts.entry("rope.scaling.factor".to_owned()).or_insert(older);
        }
        let is_scaled = self.get("rope.scaling.factor").as_f64().is_some_and(|factor| factor != 0.0 && factor != 1.0);
        let defaults = json!({
            "freq_base": 10000.0,
            "dimension_count": self.get("attention.key_length"),
            "scaling.type": if is_scaled { "linear" } else { "none" },
            "scaling.factor": 1.0,
            "scaling.original_context_length": self.get("context_length"),
            "scaling.attn_factor": 1.0,
            "scaling.yarn_beta_fast": 32.0,
            "scaling.yarn_beta_slow": 1.0,
            "scaling.yarn_truncate": true,
            "scaling.yarn_attn_factor": null,
        });
        self.assume_all("rope.", &defaults);
        // LongRoPE's factors are tensors.
        if let Some(kind) = self.facts.get_mut("rope.scaling.type").filter(|kind| !is_scaled && kind.value() != "yarn")
        {
            kind.values.push("none".into());
        }
    }

    fn assume_tokenizer(&mut self) {
        if self.metadata.get(TOKENS).is_some() {
            self.assume(KIND, Value::Null);
        }
        let adds_bos = ADDING_BOS.iter().any(|name| self.get(PRE_TOKENIZER) == *name);
        let defaults = match self.get(KIND).as_str() {
            Some("llama") => json!({
                "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0,
                "add_bos_token": true, "add_eos_token": false, "add_space_prefix": true,
            }),
            Some("gpt2") => {
                json!({"bos_token_id": 11, "eos_token_id": 11, "add_bos_token": adds_bos, "add_eos_token": false})
            }
            Some("bert") => {
                // This tokenizer always adds both tokens, regardless of the flags.
                self.facts.retain(|key, _| !key.starts_with("tokenizer.ggml.add_"));
                if let Some(older) = self.facts.remove("tokenizer.ggml.cls_token_id") {
                    self.facts.entry("tokenizer.ggml.bos_token_id".to_owned()).or_insert(older);
                }
                json!({
                    "bos_token_id": 101, "unknown_token_id": 100, "seperator_token_id": 102, "padding_token_id": 0,
                    "mask_token_id": 103, "normalizer.lowercase": true,
                })
            }
            _ => return,
        };
        self.assume_all("tokenizer.ggml.", &defaults);
    }
}

fn json_of(datum: &Datum) -> Value {
    match datum {
        Datum::List(items) => items.iter().map(json_of).collect(),
        Datum::One(Plain::Bool(flag)) => (*flag).into(),
        Datum::One(Plain::Text(text)) => (**text).into(),
        // Convert through text, so that an f32 keeps its shortest decimal form.
        Datum::One(Plain::Number(Number::Integer(_) | Number::Real(_))) => {
            datum.to_string().parse::<Value>().unwrap_or_else(|_| datum.to_string().into())
        }
        Datum::One(other) => other.to_string().into(),
    }
}
