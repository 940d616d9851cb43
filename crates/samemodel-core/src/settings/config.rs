//! Normalises config.json across versions of transformers.

use samemodel_base::fault::Result;
use samemodel_tensor::model::HeadTie;
use serde_json::Value;

use super::document::Document;
use super::package::Package;
use super::tables::{MODELS, TYPES};
use super::value::{self, Fields};
use super::{defaults, rope};

/// More labels than this are compared as a count, so that a file cannot cause unbounded allocation.
const MOST_LABELS: u64 = 100_000;

pub fn read(package: &Package) -> Result<Option<Document>> {
    Ok(package.object("config.json")?.map(document))
}

pub fn document(mut fields: Fields) -> Document {
    // Only transformers is known to read an older key as a newer one.
    match (fields.contains_key("model_type"), has_own_code(&fields)) {
        (true, false) => normalise(&mut fields),
        (true, true) => value::rename(&mut fields, "torch_dtype", "dtype"),
        (false, _) => {}
    }
    Document::new("config.json", fields, defaults::unset)
}

pub fn has_own_code(config: &Fields) -> bool {
    let classes = config.get("auto_map").and_then(Value::as_object);
    classes.is_some_and(|classes| classes.keys().any(|auto| auto == "AutoConfig" || auto.starts_with("AutoModel")))
}

/// Removes what does not describe the model: the dtypes, which are judged with the weights, the name of the weights
/// file, and a source class that transformers no longer has.
pub fn without_non_model_keys([source, export]: [Option<Document>; 2]) -> [Option<Document>; 2] {
    [source.map(|it| model_keys_of(it, true)), export.map(|it| model_keys_of(it, false))]
}

fn model_keys_of(mut document: Document, is_source: bool) -> Document {
    fn remove_dtypes(fields: &mut Fields) {
        fields.retain(|key, _| key != "dtype" && key != "transformers_weights");
        let nested = fields.iter_mut().filter(|(key, _)| *key != "quantization_config");
        nested.filter_map(|(_, nested)| nested.as_object_mut()).for_each(remove_dtypes);
    }
    let fields = &mut document.fields;
    let row = fields.get("model_type").and_then(|name| TYPES.row(name.as_str()?));
    if row.is_some() || has_own_code(fields) {
        remove_dtypes(fields);
    }
    let class = fields.get("architectures").and_then(|names| names[0].as_str());
    if is_source
        && !has_own_code(fields)
        && row.zip(class).is_some_and(|(row, class)| row.classes.iter().all(|known| known != class))
    {
        fields.shift_remove("architectures");
    }
    document
}

fn normalise(config: &mut Fields) {
    value::rename(config, "torch_dtype", "dtype");
    drop_defaulted(config);
    rope::gather(config);
    normalise_token_ids(config);
    normalise_labels(config);
    if config.get("use_sliding_window") == Some(&Value::Bool(false)) {
        config.insert("sliding_window".into(), Value::Null);
    }
    restore_tie_flag(config);
    // For these keys, null means that the default is computed.
    config.retain(|key, value| {
        !(value.is_null() && matches!(key.as_str(), "head_dim" | "dtype" | "layer_types" | "architectures"))
    });
    let model_type = config.get("model_type").cloned();
    for (key, nested) in config {
        if let Value::Object(nested) = nested
            && (key.ends_with("_config") || nested.contains_key("model_type"))
        {
            // Nested configs used to repeat the outer `model_type`, which loaders never read.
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

/// `None` if neither the config nor its model type has the flag.
pub fn head_tie(config: &Fields) -> Option<HeadTie> {
    const KEY: &str = "tie_word_embeddings";
    // transformers 5 writes `true` for every T5, even one with an untied head.
    let is_off = |key| config.get(key) == Some(&Value::Bool(false));
    if !is_off(KEY) && (is_off("scale_decoder_outputs") || never_ties(config)) {
        return None;
    }
    let stated = config.get(KEY).or_else(|| value::at(config, &["text_config", KEY])).and_then(Value::as_bool);
    let assumed = || MODELS.row(config.get("model_type")?.as_str()?)?.defaults.get(KEY)?.as_bool();
    let architecture = config.get("architectures").and_then(|names| names[0].as_str());
    let expects_head = architecture.is_some_and(|name| name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel"));
    stated.or_else(assumed).map(|tied| HeadTie { scope: String::new(), tied, explicit: stated.is_some(), expects_head })
}

/// Whether this is mT5, whose published models all have an untied head.
pub fn never_ties(config: &Fields) -> bool {
    config.get("model_type").is_some_and(|name| name == "mt5")
}

/// Stop tokens are a set, and a single one may be written with or without a list.
pub fn normalise_token_ids(fields: &mut Fields) {
    value::sort_set(fields, "eos_token_id");
    if let Some(ids) = fields.get_mut("eos_token_id")
        && let Some([only]) = ids.as_array().map(Vec::as_slice)
    {
        *ids = only.clone();
    }
}

/// Expands `num_labels` into the labels that it implies, and converts the ids of `label2id` to numbers.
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

/// diffusers drops what a file says of the keys that it lists as `_use_default_values`.
pub fn drop_defaulted(config: &mut Fields) {
    if let Some(Value::Array(keys)) = config.shift_remove("_use_default_values") {
        config.retain(|key, _| keys.iter().all(|it| it != key));
    }
}
