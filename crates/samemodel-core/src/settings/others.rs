//! Compares the settings files of PEFT, diffusers and unknown libraries, and Whisper's spelling table.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::glob;
use serde_json::Value;

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Format, Package, both};
use super::tables::{DIFFUSERS, LIBRARIES};
use super::value::{self, Fields};
use crate::report::Severity;

/// Where authors keep settings beside config.json.
const AUTHORS_FILES: [&str; 6] =
    ["*config*.json", "params.json", "*config*.yaml", "*config*.yml", "hyperparams.yaml", "*.toml"];

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], has_known_loader: bool) -> Result<()> {
    for file in ["adapter_config.json", "model_index.json", "scheduler_config.json", "tekken.json"] {
        let read = |package: &Package| Ok(package.object(file)?.map(|fields| document(file, fields)));
        comparison.decisive(file, &both(packages, read)?);
    }
    adapter_base(comparison, packages)?;
    spellings(comparison, packages)?;
    if has_known_loader { Ok(()) } else { authors_files(comparison, packages) }
}

fn document(file: &'static str, mut fields: Fields) -> Document {
    for key in ["target_modules", "exclude_modules", "modules_to_save", "target_parameters"] {
        value::sort_set(&mut fields, key);
    }
    super::config::drop_defaulted(&mut fields);
    // The first pattern that fits a module counts. PEFT writes them sorted.
    for key in ["rank_pattern", "alpha_pattern"] {
        if let Some(Value::Object(patterns)) = fields.get(key)
            && !patterns.keys().is_sorted()
            && !patterns.values().all_equal()
        {
            fields[key] = patterns.iter().map(|(pattern, value)| serde_json::json!([pattern, value])).collect();
        }
    }
    if file == "model_index.json" {
        // An absent pipeline component is written as two nulls, or omitted.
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
            ("adapter_config.json", _) => Unset::from_closed_row(LIBRARIES.row(named("peft_type")), path),
            ("scheduler_config.json", _) => Unset::from_closed_row(DIFFUSERS.row(named("_class_name")), path),
            ("model_index.json", ["requires_safety_checker"]) => Unset::Harmless,
            ("model_index.json", _) => Unset::from_row(DIFFUSERS.row(named("_class_name")), path),
            _ => Unset::Matters,
        }
    })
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
            let problem = "the export lacks this table, which only the scoring of transcripts needs";
            comparison.report(Severity::Warning, [FILE; 2], &[FILE], problem);
        }
        [None, _] => {}
    }
    Ok(())
}

fn authors_files(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    let is_setting = |file: &&str| Format::of(file).is_none() && AUTHORS_FILES.iter().any(|it| glob::matches(it, file));
    for file in packages[0].files().filter(is_setting) {
        let content = |package: &Package| match file.ends_with(".json") {
            true => package.json(file),
            false => Ok(package.text(file)?.map(|text| text.lines().join("\n").into())),
        };
        if let [Some(source), Some(export)] = both(packages, content)? {
            comparison.read(file);
            comparison.contents(file, [source, export]);
        } else {
            comparison.one_sided(file, file, true);
        }
    }
    Ok(())
}

/// The Auto classes load the base model that an adapter names. Its folder may move, so only the last segment counts.
fn adapter_base(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    const FILE: &str = "adapter_config.json";
    const KEY: &str = "base_model_name_or_path";
    let name = |config: Value| Some(config[KEY].as_str()?.rsplit(['/', '\\']).find(|it| !it.is_empty())?.to_owned());
    if let [Some(source), Some(export)] = both(packages, |package| Ok(package.json(FILE)?.and_then(name)))?
        && source != export
    {
        let problem = format!("the base model is {source:.80} in the source and {export:.80} in the export");
        comparison.unproved([FILE; 2], &[KEY], &problem);
    }
    Ok(())
}
