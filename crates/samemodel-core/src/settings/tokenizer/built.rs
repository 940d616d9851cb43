//! Reconstructs the stages that a tokenizer's class builds. transformers 5 takes only the vocabulary and the
//! post-processor from tokenizer.json, unless the class is the generic one.

use base64::Engine;
use serde_json::{Value, json};

use super::pipeline;
use super::stored::Stored;
use crate::settings::document::Document;
use crate::settings::tables::TOKENIZERS;
use crate::settings::value::Fields;

/// `None` if neither the class nor a file determines them.
pub fn stages(stored: &Stored, options: &Document) -> Option<Fields> {
    let class = options.effective(&["tokenizer_class"]).unwrap_or_default();
    let Some(row) = class.as_str().and_then(|class| TOKENIZERS.row(class)).filter(|row| !row.builds.is_empty()) else {
        return stored.pipeline.clone();
    };
    let charsmap = charsmap(stored);
    let option = |key: &str| match key {
        "charsmap" => charsmap.is_some().into(),
        _ => options.effective(&[key]).unwrap_or_default(),
    };
    let build = row.builds.iter().find(|build| build.when.iter().all(|(key, value)| option(key) == *value))?;
    let mut stages = Value::Object(build.stages.clone());
    fill_in(&mut stages, &|text| match text.strip_prefix('$') {
        Some("charsmap") => charsmap.clone().map(Value::from),
        Some(key) if key.ends_with("_token") => Some(option(key)),
        Some(key) => id_of(stored, option(key.strip_suffix("_id")?).as_str()?),
        None => None,
    });
    let states_ends = ["add_bos_token", "add_eos_token"].iter().any(|key| stored.config.contains_key(*key));
    match stored.pipeline.as_ref().map(|pipeline| pipeline.get("post_processor").unwrap_or(&Value::Null)) {
        Some(Value::Null) => {}
        Some(own) => stages["post_processor"] = own.clone(),
        None if states_ends => stages["post_processor"] = with_ends(stored, options),
        None => {}
    }
    stages.as_object().cloned()
}

fn charsmap(stored: &Stored) -> Option<String> {
    let steps = pipeline::steps(
        "normalizer",
        stored.pipeline.as_ref().and_then(|it| it.get("normalizer")).unwrap_or(&Value::Null),
    );
    let of_file = steps.iter().find_map(|step| Some(step["precompiled_charsmap"].as_str()?.to_owned()));
    of_file.or_else(|| Some(base64::engine::general_purpose::STANDARD.encode(stored.charsmap.as_ref()?)))
}

fn id_of(stored: &Stored, token: &str) -> Option<Value> {
    stored.id_in(&stored.vocabulary.0.first()?.1, token)
}

/// Replaces the table's placeholders, in keys too.
fn fill_in(value: &mut Value, meaning: &dyn Fn(&str) -> Option<Value>) {
    match value {
        Value::String(text) if let Some(filled) = meaning(text) => *value = filled,
        Value::Array(items) => items.iter_mut().for_each(|item| fill_in(item, meaning)),
        Value::Object(fields) => {
            let key = |key: String| meaning(&key).and_then(|it| Some(it.as_str()?.to_owned())).unwrap_or(key);
            *fields = std::mem::take(fields).into_iter().map(|(name, field)| (key(name), field)).collect();
            fields.values_mut().for_each(|field| fill_in(field, meaning));
        }
        _ => {}
    }
}

/// The post-processor that `add_bos_token` and `add_eos_token` call for.
fn with_ends(stored: &Stored, options: &Document) -> Value {
    let ends = ["bos", "eos"].map(|end| {
        let token = options
            .effective(&[&format!("{end}_token")])
            .filter(|_| stored.config.get(&format!("add_{end}_token")) == Some(&true.into()))?;
        Some((token.as_str()?.to_owned(), id_of(stored, token.as_str()?)?))
    });
    let text = |name: &str, type_id: u8| {
        let [start, end] = ends
            .each_ref()
            .map(|end| end.as_ref().map(|(token, _)| json!({"SpecialToken": {"id": token, "type_id": type_id}})));
        start.into_iter().chain([json!({"Sequence": {"id": name, "type_id": type_id}})]).chain(end).collect::<Vec<_>>()
    };
    let special =
        ends.iter().flatten().map(|(token, id)| (token.clone(), json!({"id": token, "ids": [id], "tokens": [token]})));
    let pair = [text("A", 0), text("B", 1)].concat();
    json!({"type": "TemplateProcessing", "single": text("A", 0), "pair": pair, "special_tokens": special.collect::<Fields>()})
}
