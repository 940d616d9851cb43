//! Interprets GGUF metadata as llama.cpp does, defaults included.

use std::collections::BTreeMap;

use base64::Engine;
use samemodel_tensor::model::{Datum, List, Metadata, Number, Plain};
use serde_json::{Value, json};

use super::facts::{self, Fact, Facts, MOST_LAYERS};
use super::loading::LOADING;
use super::vocabulary::{LISTS, TOKENS};
use super::windows::{self, PATTERN};
use super::{Architecture, Kind, adapter, pre_tokenizer};
use crate::settings::value;

pub const ARCHITECTURE: &str = "general.architecture";
pub const TEMPLATE: &str = "tokenizer.chat_template";
pub const KIND: &str = "tokenizer.ggml.model";
pub const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
pub const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";

/// Keys that say who made the file and how it is stored.
const BOOKKEEPING: [&str; 3] = ["general.", "split.", "quantize."];

/// By key, without the architecture's name. A key of the model that llama.cpp does not read starts with a dot.
pub fn facts(metadata: &Metadata) -> Facts {
    let name = metadata.architecture().unwrap_or_default();
    let mut reading = Reading { metadata, prefix: format!("{name}."), facts: Facts::new() };
    let loading = LOADING.row(name);
    for (name, datum) in &metadata.values {
        let is_elsewhere = LISTS.contains(&name.as_str()) || name.starts_with(TEMPLATE) || name == PRE_TOKENIZER;
        if name != ARCHITECTURE && (is_elsewhere || BOOKKEEPING.iter().any(|prefix| name.starts_with(prefix))) {
            continue;
        }
        let value = if name == CHARSMAP { in_base64(datum) } else { json_of(datum) };
        let fact = Fact::new(&metadata.file, name, value, true);
        let (key, fact) = match name.strip_prefix(&reading.prefix) {
            Some(key) if loading.is_none_or(|it| it.reads(key)) => (key.to_owned(), fact),
            Some(key) => (format!(".{key}"), fact.minor()),
            None if ["tokenizer.", "adapter.", ARCHITECTURE].iter().any(|it| name.starts_with(it)) => {
                (name.clone(), fact)
            }
            None => (format!("..{name}"), fact),
        };
        reading.facts.insert(key, fact);
    }
    if Kind::of(metadata) == Kind::Adapter {
        reading.assume_all("", &json!({adapter::ALPHA: 0.0, adapter::INVOCATION: null}));
    } else if let Some(architecture) = Architecture::of(metadata, None) {
        reading.assume_model(&architecture);
    }
    reading.assume_tokenizer();
    reading.facts
}

/// The numbers that llama.cpp takes from the file.
pub fn sizes(metadata: &Metadata) -> BTreeMap<String, f64> {
    facts::numbers(facts(metadata))
}

/// Tells the tensors of the last layers, which only draft further tokens, by their names.
pub fn drafting_layers(metadata: &Metadata) -> impl Fn(&str) -> bool + use<> {
    let count = |key| metadata.get(&format!("{}.{key}", metadata.architecture()?))?.count();
    let all = count("block_count").unwrap_or(0);
    let layers = all.saturating_sub(count("nextn_predict_layers").unwrap_or(0))..all;
    move |name| {
        let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        layer.is_some_and(|layer| layers.contains(&layer))
    }
}

struct Reading<'a> {
    metadata: &'a Metadata,
    prefix: String,
    facts: Facts,
}

impl Reading<'_> {
    fn assume_all(&mut self, prefix: &str, defaults: &Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            let name = format!("{prefix}{key}");
            self.facts
                .entry(name.clone())
                .or_insert_with(|| Fact::new(&self.metadata.file, name, value.clone(), false));
        }
    }

    /// The value that llama.cpp runs with.
    fn resolve(&self, key: &str, architecture: &Architecture) -> Option<Value> {
        let other = |key: &str| self.resolve(key, architecture);
        let is_set =
            |value: &&Value| value.as_f64() != Some(0.0) || !architecture.zero_is_unset.iter().any(|it| it == key);
        let stated = self.facts.get(key).map(Fact::value).filter(is_set).cloned();
        let loaded =
            stated.or_else(|| facts::evaluate(architecture.defaults.get(key)?, &other, || other("block_count")));
        match architecture.overrides.get(key) {
            Some(formula) => formula.evaluate(&|name| if name == key { loaded.clone() } else { other(name) }, &[]),
            None => loaded,
        }
    }

    fn assume_model(&mut self, architecture: &Architecture) {
        let name = self.metadata.architecture().unwrap_or_default();
        let layers = self.resolve("block_count", architecture).and_then(|it| it.as_u64()).unwrap_or(0).min(MOST_LAYERS);
        let all_layers = self.facts.get("block_count").and_then(|fact| fact.value().as_u64());
        for (key, fact) in self.facts.iter_mut().filter(|(key, _)| !key.ends_with("sections")) {
            if let Value::Array(of_each) = &mut fact.values[0]
                && Some(of_each.len() as u64) == all_layers
            {
                of_each.truncate(layers as usize);
                if key != PATTERN
                    && let [first, rest @ ..] = &of_each[..]
                    && rest.iter().all(|it| it == first)
                {
                    fact.values = vec![first.clone()];
                }
            }
        }
        let keys = architecture.defaults.keys().chain(architecture.overrides.keys());
        let resolved: Vec<_> = keys.filter_map(|key| Some((key, self.resolve(key, architecture)?))).collect();
        for (key, value) in resolved {
            if self.facts.get(key).is_none_or(|stated| !value::same(stated.value(), &value)) {
                let is_fixed = self.facts.contains_key(key) || LOADING.row(name).is_some_and(|it| !it.reads(key));
                let fact = Fact::new(&self.metadata.file, format!("{}{key}", self.prefix), value, false);
                self.facts.insert(key.clone(), Fact { is_built_in: is_fixed, ..fact });
            }
        }
        if let Some(pattern) = self.facts.get_mut(PATTERN)
            && let Some(period) = pattern.value().as_u64()
        {
            pattern.values = vec![windows::of_period(period, layers, architecture.full_attention_first)];
        }
        windows::simplify(&mut self.facts);
    }

    fn assume_tokenizer(&mut self) {
        if self.metadata.get(TOKENS).is_some() {
            self.assume_all("", &json!({KIND: null}));
        }
        let adds_bos = pre_tokenizer::row_of(self.metadata).is_some_and(|row| row.add_bos);
        let defaults = match self.metadata.get(KIND).and_then(Datum::text) {
            Some("llama") => json!({
                "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0,
                "add_bos_token": true, "add_eos_token": false, "add_space_prefix": true,
            }),
            Some("gpt2") => {
                json!({"bos_token_id": 11, "eos_token_id": 11, "add_bos_token": adds_bos, "add_eos_token": false})
            }
            Some("gemma4") => {
                json!({"bos_token_id": null, "eos_token_id": null, "add_bos_token": true, "add_eos_token": false})
            }
            Some("t5") => json!({
                "eos_token_id": 1, "unknown_token_id": 2, "padding_token_id": 0, "add_bos_token": false,
                "add_eos_token": true, "add_space_prefix": false, "precompiled_charsmap": "",
            }),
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

/// As tokenizer.json holds bytes.
fn in_base64(datum: &Datum) -> Value {
    match datum {
        Datum::List(List::Numbers(_, bytes)) => base64::engine::general_purpose::STANDARD.encode(bytes).into(),
        other => json_of(other),
    }
}

pub fn json_of(datum: &Datum) -> Value {
    match datum {
        Datum::List(items) => items.iter().map(|item| json_of(&item)).collect(),
        Datum::One(Plain::Bool(flag)) => (*flag).into(),
        Datum::One(Plain::Text(text)) => (**text).into(),
        // Convert through text, so that an f32 keeps its shortest decimal form.
        Datum::One(Plain::Number(Number::Integer(_) | Number::Real(_))) => {
            datum.to_string().parse::<Value>().unwrap_or_else(|_| datum.to_string().into())
        }
        Datum::One(other) => other.to_string().into(),
    }
}
