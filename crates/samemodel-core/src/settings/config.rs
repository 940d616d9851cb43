//! config.json, with the moves between versions of transformers undone.

use serde_json::Value;

use super::document::Document;
use super::package::Package;
use super::value::{self, Fields};
use super::{defaults, rope};
use crate::fault::Result;

/// More labels than this are compared as a count, so that a file cannot ask for endless memory.
const MOST_LABELS: u64 = 100_000;

pub fn read(package: &Package) -> Result<Option<Document>> {
    Ok(package.object("config.json")?.map(|mut fields| {
        normalise(&mut fields);
        Document::new("config.json", fields, defaults::unset)
    }))
}

fn normalise(config: &mut Fields) {
    value::rename(config, "torch_dtype", "dtype");
    rope::gather(config);
    normalise_token_ids(config);
    normalise_labels(config);
    if config.get("use_sliding_window") == Some(&Value::Bool(false)) {
        config.insert("sliding_window".into(), Value::Null);
    }
    restore_tie_flag(config);
    // For these, null asks for the usual value to be worked out.
    config.retain(|key, value| {
        !(value.is_null() && matches!(key.as_str(), "head_dim" | "dtype" | "layer_types" | "architectures"))
    });
    let model_type = config.get("model_type").cloned();
    for (key, nested) in config {
        if let Value::Object(nested) = nested
            && (key.ends_with("_config") || nested.contains_key("model_type"))
        {
            // A nested part once repeated the type of the whole, and loaders never read that.
            if key.ends_with("_config") && nested.get("model_type") == model_type.as_ref() {
                nested.shift_remove("model_type");
            }
            normalise(nested);
        }
    }
}

/// transformers 5 writes `true` for the whole T5 family. T5 itself keeps what the flag said in a new key.
fn restore_tie_flag(config: &mut Fields) {
    const KEY: &str = "tie_word_embeddings";
    let version = config.get("transformers_version").and_then(Value::as_str).unwrap_or_default();
    let is_forced =
        version.split('.').next().and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major >= 5);
    if is_forced && never_ties(config) {
        config.shift_remove(KEY);
    } else if config.get(KEY) != Some(&Value::Bool(false))
        && let Some(scales) = config.shift_remove("scale_decoder_outputs")
    {
        config.insert(KEY.into(), scales);
    }
}

/// Whether this is mT5, whose published models all have a head of their own.
pub fn never_ties(config: &Fields) -> bool {
    config.get("model_type").is_some_and(|name| name == "mt5")
}

/// Stop tokens are a set, and one alone may stand in a list or not.
pub fn normalise_token_ids(fields: &mut Fields) {
    value::sort_set(fields, "eos_token_id");
    if let Some(ids) = fields.get_mut("eos_token_id")
        && let Some([only]) = ids.as_array().map(Vec::as_slice)
    {
        *ids = only.clone();
    }
}

/// Spells `num_labels` out as the labels that it stands for, and makes the ids of `label2id` numbers.
fn normalise_labels(config: &mut Fields) {
    config.retain(|key, value| !(value.is_null() && matches!(key.as_str(), "id2label" | "label2id")));
    if let Some(count) = config.get("num_labels").and_then(Value::as_u64).filter(|count| *count <= MOST_LABELS) {
        let made_up = || (0..count).map(|id| (id.to_string(), format!("LABEL_{id}"))).collect();
        if config
            .entry("id2label")
            .or_insert_with(made_up)
            .as_object()
            .is_some_and(|labels| labels.len() as u64 == count)
        {
            config.shift_remove("num_labels");
        }
    }
    if let Some(Value::Object(ids)) = config.get_mut("label2id") {
        for id in ids.values_mut() {
            if let Some(number) = id.as_str().and_then(|text| text.parse::<u64>().ok()) {
                *id = number.into();
            }
        }
    }
}
