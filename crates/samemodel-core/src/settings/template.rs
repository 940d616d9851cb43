//! Compares chat templates, which moved from tokenizer_config.json and chat_template.json into .jinja files.

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::fault::Result;
use serde_json::Value;

use super::comparison::Comparison;
use super::document::{Copies, Document, Unset};
use super::package::{Package, both};
use super::value::Fields;

const KEY: &str = "chat_template";
const FILE: &str = "chat_template.jinja";
/// Each reader's files, in order of preference.
const READ_BY_TOKENIZER: [&str; 2] = [FILE, "tokenizer_config.json"];
const READ_BY_PROCESSOR: [&str; 3] = ["processor_config.json", "chat_template.json", FILE];

/// The texts by name. Most models have only `default`.
pub type Templates = BTreeMap<String, String>;

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    let [mut source, mut export] = both(packages, read)?;
    let has_processor = packages[0].files().any(|file| file.ends_with("processor_config.json"));
    for order in [&READ_BY_TOKENIZER[..], if has_processor { &READ_BY_PROCESSOR } else { &[] }] {
        let first = |copies: &Copies<Templates>| {
            order.iter().find_map(|file| copies.0.iter().find(|it| it.0 == *file)).cloned()
        };
        if let Some((file, ours)) = first(&source) {
            let (other_file, theirs) = first(&export).unwrap_or((file, Templates::new()));
            comparison.documents([&document(file, &ours), &document(other_file, &theirs)]);
        }
    }
    match (source.0.first(), export.0.first()) {
        (Some(&(file, _)), None) => export.0.push((file, Templates::new())),
        // A template that comes with a whole new tokenizer is part of that finding.
        (None, Some(&(file, _))) if super::tokenizer::is_in(packages[0]) => source.0.push((file, Templates::new())),
        _ => {}
    }
    for (files, templates) in source.pairs(&export) {
        comparison.documents([0, 1].map(|side| document(files[side], templates[side])).each_ref());
    }
    Ok(())
}

pub fn read(package: &Package) -> Result<Copies<Templates>> {
    let mut in_files: Templates = package.text(FILE)?.map(|text| ("default".into(), text)).into_iter().collect();
    if !in_files.is_empty() {
        let more = package.component("additional_chat_templates")?;
        for (file, name) in more.files().filter_map(|file| Some((file, file.strip_suffix(".jinja")?))) {
            in_files.extend(more.text(file)?.map(|text| (name.to_owned(), text)));
        }
    }
    let mut copies = vec![(FILE, in_files)];
    for file in ["chat_template.json", "tokenizer_config.json", "processor_config.json"] {
        copies.extend(package.object(file)?.and_then(|fields| Some((file, named(fields.get(KEY)?)))));
    }
    copies.retain(|(_, templates)| !templates.is_empty());
    Ok(Copies(copies))
}

fn named(stored: &Value) -> Templates {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match stored {
        Value::Null => Templates::new(),
        Value::Array(all) => all.iter().map(|each| (text(&each["name"]), text(&each["template"]))).collect(),
        Value::Object(all) => all.iter().map(|(name, template)| (name.clone(), text(template))).collect(),
        only => [("default".into(), text(only))].into(),
    }
}

pub fn document(file: &'static str, templates: &Templates) -> Document {
    // Jinja reads every line ending as \n and drops the last.
    let field = |(name, text): (&String, &String)| {
        (
            if name == "default" { KEY.to_owned() } else { format!("{KEY}.{name}") },
            text.replace("\r\n", "\n").replace('\r', "\n").lines().join("\n").into(),
        )
    };
    Document::new(file, templates.iter().map(field).collect::<Fields>(), |_, _| Unset::Matters)
}
