//! The files of peft, diffusers and sentence-transformers, and those that are compared byte for byte.

use serde_json::Value;

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Format, Package, both};
use super::table::{DIFFUSERS, LIBRARIES};
use super::value::{self, Fields};
use crate::fault::Result;
use crate::report::Severity;

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], configs: &[Option<Document>; 2]) -> Result<()> {
    for file in
        ["adapter_config.json", "model_index.json", "scheduler_config.json", "sentence_bert_config.json", "tekken.json"]
    {
        let read = |package: &Package| Ok(package.object(file)?.map(|fields| document(file, fields)));
        comparison.required(file, &both(packages, read)?);
    }
    comparison.required("modules.json", &both(packages, modules)?);
    // Without its prompts this file holds only versions, so losing it is judged by its keys.
    let file = "config_sentence_transformers.json";
    comparison
        .documents(both(packages, |package| Ok(document(file, package.object(file)?.unwrap_or_default())))?.each_ref());
    spellings(comparison, packages)?;
    bytes(comparison, packages, configs[1].as_ref())
}

fn document(file: &'static str, mut fields: Fields) -> Document {
    for key in ["target_modules", "exclude_modules", "modules_to_save", "target_parameters"] {
        value::sort_set(&mut fields, key);
    }
    if file == "model_index.json" {
        // A component that a pipeline does without is written as two nulls, or not at all.
        fields.retain(|_, class| class.as_array().is_none_or(|names| !names.iter().all(Value::is_null)));
        for class in fields.values_mut().filter_map(|class| class.get_mut(1)) {
            if let Some(name) = class.as_str() {
                *class = name.trim_end_matches("Fast").replace("FeatureExtractor", "ImageProcessor").into();
            }
        }
    }
    Document::new(file, fields, move |fields, path| {
        let named = |key| fields.get(key).and_then(Value::as_str).unwrap_or_default();
        match (file, path) {
            ("adapter_config.json", _) => Unset::from_row(LIBRARIES.row(named("peft_type")), path),
            ("scheduler_config.json", _) => Unset::from_row(DIFFUSERS.row(named("_class_name")), path),
            ("model_index.json", ["requires_safety_checker"]) | (_, ["model_type"]) => Unset::Harmless,
            (_, ["similarity_fn_name"]) => Unset::Is("cosine".into()),
            (_, ["do_lower_case"]) => Unset::Is(false.into()),
            ("model_index.json" | "tekken.json", _)
            | (_, ["prompts" | "default_prompt_name" | "max_seq_length", ..]) => Unset::Matters,
            _ => Unset::Unknown,
        }
    })
}

/// The stages of a sentence-transformers model, each by its folder and its class, whose module has moved over time.
fn modules(package: &Package) -> Result<Option<Document>> {
    let Some(listed) = package.json("modules.json")? else { return Ok(None) };
    let listed = listed.as_array().ok_or_else(|| package.malformed("modules.json", "it should hold a list"))?;
    let stage = |module: &Value| {
        let class = module["type"].as_str().and_then(|name| name.rsplit('.').next());
        format!(
            "{} in {}",
            class.unwrap_or("nothing"),
            module["path"].as_str().filter(|path| !path.is_empty()).unwrap_or(".")
        )
    };
    let fields = Fields::from_iter([("modules".into(), listed.iter().map(stage).collect())]);
    Ok(Some(Document::new("modules.json", fields, |_, _| Unset::Matters)))
}

/// Whisper's table of English spellings, which is used only on request and which transformers 5 does not save.
fn spellings(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    const FILE: &str = "normalizer.json";
    match both(packages, |package| package.json(FILE))? {
        [Some(source), Some(export)] => {
            let document =
                |table| Document::new(FILE, Fields::from_iter([("spellings".into(), table)]), |_, _| Unset::Matters);
            comparison.documents([source, export].map(document).each_ref());
        }
        [Some(_), None] => {
            let problem = "the export lacks this table, which only the normalising of transcripts needs";
            comparison.report(Severity::Warning, [FILE; 2], &[FILE], problem);
        }
        [None, _] => {}
    }
    Ok(())
}

fn bytes(comparison: &mut Comparison, packages: [&Package; 2], export_config: Option<&Document>) -> Result<()> {
    let [source, export] = packages;
    let classes =
        export_config.and_then(|config| config.fields.get("auto_map")).map(Value::to_string).unwrap_or_default();
    for file in source.files_of(Format::BinaryTokenizer).chain(source.files_of(Format::Code)) {
        let is_loaded = || file.strip_suffix("py").is_some_and(|module| classes.contains(&format!("\"{module}")));
        if comparison.ignores(&[file]) {
            continue;
        }
        match export.bytes(file)? {
            Some(exported) if source.bytes(file)?.as_ref() != Some(&exported) => {
                comparison.report(
                    Severity::Error,
                    [file; 2],
                    &[file],
                    "the export's file has other bytes than the source's",
                );
            }
            None if is_loaded() => comparison.one_sided(file, file, true),
            _ => {}
        }
    }
    Ok(())
}
