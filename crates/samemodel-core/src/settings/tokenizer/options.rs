//! Compares tokenizer_config.json, including the special tokens that special_tokens_map.json used to hold.

use itertools::Itertools;
use serde_json::Value;

use super::stored::Stored;
use super::{CONFIG, SPECIAL, pipeline};
use crate::settings::comparison::Comparison;
use crate::settings::document::{Document, Unset};
use crate::settings::tables::{MODELS, TOKENIZERS};
use crate::settings::value::{self, Fields};

const CLASS: &str = "tokenizer_class";
const EXTRA: &str = "extra_special_tokens";
const NAMED: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The class that uses tokenizer.json unchanged.
const GENERIC: &str = "TokenizersBackend";

/// The options that each side's loader ends up with.
pub fn documents(stored: &[Stored; 2], configs: &[Option<Document>; 2]) -> [Document; 2] {
    let named = |side: usize| stored[side].config.get(CLASS)?.as_str().map(current_class);
    [0, 1].map(|side| {
        let class = loaded_class(&stored[side], named(side), configs[side].as_ref().map(|config| &config.fields));
        let mut options = document(&stored[side], class.or(named(1 - side)));
        options.fields.shift_remove(CLASS);
        options
    })
}

/// Whether two configs select the same class for equal tokenizer files.
pub fn have_one_class(configs: &[Option<Document>; 2]) -> bool {
    configs.iter().map(|config| config.as_ref().and_then(|config| config.fields.get(CLASS))).all_equal()
}

/// AutoTokenizer does not always take the class that the files name.
fn loaded_class(stored: &Stored, named: Option<String>, config: Option<&Fields>) -> Option<String> {
    let named = named.or_else(|| config?.get(CLASS)?.as_str().map(current_class));
    let row = config.and_then(|config| MODELS.row(config.get("model_type")?.as_str()?));
    let usual = row.and_then(|row| row.class.as_deref()).map(current_class);
    match usual.as_deref() {
        Some(GENERIC | "MistralCommonBackend") if named.is_some() => Some(GENERIC.to_owned()),
        Some(_) if row.is_some_and(|row| row.overrules_tokenizer) => usual,
        _ if named.as_deref() == Some("LlamaTokenizer") && is_byte_level(stored) => Some(GENERIC.to_owned()),
        _ => named.or(usual),
    }
}

fn is_byte_level(stored: &Stored) -> bool {
    let steps = |stage| {
        stored.pipeline.iter().filter_map(move |it| it.get(stage)).flat_map(move |it| pipeline::steps(stage, it))
    };
    ["pre_tokenizer", "decoder"].into_iter().flat_map(steps).any(|step| step["type"] == "ByteLevel")
}

/// The options of a single tokenizer, with no other side to infer its class from.
pub fn of_one(stored: &Stored, config: Option<&Document>) -> Document {
    let named = stored.config.get(CLASS).and_then(Value::as_str).map(current_class);
    document(stored, named.or_else(|| class_of_model(&config?.fields)))
}

pub fn compare(comparison: &mut Comparison, stored: &[Stored; 2], mut options: [Document; 2]) {
    // A different class is compared by the stages that it builds and by its defaults.
    for side in &mut options {
        for key in ["padding_side", "truncation_side"] {
            if let Some(value) = side.effective(&[key]) {
                side.fields.insert(key.into(), value);
            }
        }
    }
    // Versions differ in which of the special added tokens they list again here.
    let lists =
        options.each_ref().map(|side| side.fields.get(EXTRA).and_then(Value::as_array).cloned().unwrap_or_default());
    let named = options.each_ref().map(|side| NAMED.map(|key| side.effective(&[key]).unwrap_or_default()));
    let is_special = |side: usize, token: &Value| {
        lists[side].contains(token)
            || named[side].contains(token)
            || token
                .as_str()
                .and_then(|text| stored[side].added_token(text))
                .is_some_and(|added| added["special"] == true)
    };
    if lists.iter().any(Vec::is_empty) && (0..2).all(|side| lists[side].iter().all(|token| is_special(1 - side, token)))
    {
        // Mark a pattern for this key as used, though the key is not compared further.
        comparison.ignores(&[EXTRA]);
        options.iter_mut().for_each(|side| side.fields.retain(|key, value| key != EXTRA || !value.is_array()));
    }
    comparison.documents(options.each_ref());

    // A special token that the other file overrides is still read by other programs.
    for file in [CONFIG, SPECIAL] {
        let tokens = stored.each_ref().map(|side| {
            let mut fields = normalised(if file == CONFIG { &side.config } else { &side.special });
            fields.retain(|key, _| key.ends_with("_token"));
            Document::new(file, fields, |_, _| Unset::Harmless)
        });
        comparison.documents(tokens.each_ref());
    }
}

fn document(stored: &Stored, class: Option<String>) -> Document {
    let mut fields = normalised(&stored.config);
    // As in transformers, the older file counts only where the newer way of listing added tokens is not in use.
    let is_superseded = stored.added.0.iter().any(|(file, _)| *file == CONFIG);
    let mut special = if is_superseded { Fields::new() } else { normalised(&stored.special) };
    special.retain(|key, token| fields.get(key) != Some(token));
    let origins = special.keys().map(|key| (key.clone(), SPECIAL)).collect();
    fields.extend(special);
    let pipeline = stored.pipeline.clone();
    let mut document =
        Document::new(CONFIG, fields, move |fields, path| unset(class.as_deref(), pipeline.as_ref(), fields, path));
    document.origins = origins;
    document
}

fn normalised(stored: &Fields) -> Fields {
    let mut fields = stored.clone();
    fields.shift_remove("chat_template");
    // An object here gives further tokens a name each, and is written out at the top as well.
    for key in [EXTRA, "model_specific_special_tokens"] {
        if let Some(Value::Object(named)) = fields.get(key).cloned() {
            fields.shift_remove(key);
            named.into_iter().for_each(|(name, token)| _ = fields.entry(name).or_insert(token));
        }
    }
    value::rename(&mut fields, "additional_special_tokens", EXTRA);
    value::rename(&mut fields, "max_len", "model_max_length");
    fields.values_mut().for_each(reduce_to_text);
    value::sort_set(&mut fields, EXTRA);
    if let Some(Value::String(class)) = fields.get_mut(CLASS) {
        *class = current_class(class);
    }
    fields.retain(|key, value| match key.as_str() {
        // "No limit" is written as 1e30, in several spellings.
        "model_max_length" => value.as_f64().or_else(|| value.as_str()?.parse().ok()).is_some_and(|limit| limit < 1e18),
        EXTRA | CLASS | "add_prefix_space" => !value::is_blank(value),
        _ => true,
    });
    fields
}

/// A token may be written with its flags, which are compared with the added tokens.
fn reduce_to_text(token: &mut Value) {
    if let Some(text) = token.get("content") {
        *token = text.clone();
    }
    token.as_array_mut().into_iter().flatten().for_each(reduce_to_text);
}

fn current_class(name: &str) -> String {
    match name.trim_end_matches("Fast") {
        "PreTrainedTokenizer" => GENERIC.to_owned(),
        name => TOKENIZERS.row(name).and_then(|row| row.class.clone()).unwrap_or_else(|| name.to_owned()),
    }
}

fn class_of_model(config: &Fields) -> Option<String> {
    let by_type = || MODELS.row(config.get("model_type")?.as_str()?)?.class.as_deref();
    config.get(CLASS).and_then(Value::as_str).or_else(by_type).map(current_class)
}

fn unset(class: Option<&str>, pipeline: Option<&Fields>, fields: &Fields, path: &[&str]) -> Unset {
    let by_class = |path: &[&str]| Unset::from_row(class.and_then(|class| TOKENIZERS.row(class)), path);
    let side = |stage| Some(value::at(pipeline?, &[stage, "direction"])?.as_str()?.to_lowercase().into());
    match (path, pipeline) {
        ([CLASS], _) => class.map_or(Unset::Harmless, |class| Unset::Is(class.into())),
        // transformers 5 leaves these two to the post-processor.
        ([key @ ("add_bos_token" | "add_eos_token")], Some(pipeline)) => {
            let name = key.trim_start_matches("add_");
            let token = match (fields.get(name), by_class(&[name])) {
                (Some(token), _) => token.clone(),
                (None, Unset::Is(token)) => token,
                (None, _) => Value::Null,
            };
            Unset::Is(is_added_to_text(pipeline, &token, name == "bos_token").into())
        }
        (["padding_side"], _) if let Some(side) = side("padding") => Unset::Is(side),
        (["truncation_side"], _) => Unset::Is(side("truncation").unwrap_or("right".into())),
        // Copied from tokenizer.json or from the vocabulary on loading.
        (
            [
                "max_length"
                | "stride"
                | "truncation_strategy"
                | "pad_to_multiple_of"
                | "pad_token_type_id"
                | "processor_class"
                | "vocab_size",
            ],
            _,
        ) => Unset::Harmless,
        (["model_max_length" | EXTRA | "auto_map", ..], _) => Unset::Matters,
        _ => by_class(path).or_else(|| match *path {
            ["padding_side"] => Unset::Is("right".into()),
            [
                "clean_up_tokenization_spaces"
                | "split_special_tokens"
                | "add_prefix_space"
                | "add_bos_token"
                | "add_eos_token"
                | "do_lower_case",
            ] => Unset::Is(false.into()),
            [key] if key.ends_with("_token") => Unset::Matters,
            _ => Unset::Unknown,
        }),
    }
}

fn is_added_to_text(pipeline: &Fields, token: &Value, at_start: bool) -> bool {
    let steps = pipeline::steps("post_processor", pipeline.get("post_processor").unwrap_or(&Value::Null));
    let adds = |step: &Value| match step["single"].as_array() {
        Some(pieces) => (if at_start { pieces.first() } else { pieces.last() })
            .is_some_and(|piece| piece["SpecialToken"]["id"] == *token),
        None => step[if at_start { "cls" } else { "sep" }][0] == *token,
    };
    token.is_string() && steps.iter().any(adds)
}
