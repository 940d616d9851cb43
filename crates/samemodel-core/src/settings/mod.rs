//! Compares what a package says besides its weights: configs, tokenizer, chat template and preprocessor.
//!
//! Each side is first rewritten in one spelling, whichever library version saved it. What then differs is a finding,
//! unless a key that one side leaves out has the value that a loader would assume there.

mod check;
mod code;
pub mod comparison;
pub mod config;
mod defaults;
pub mod document;
mod generation;
mod ignore;
mod loaded_config;
pub mod markers;
mod numbers;
mod others;
pub mod package;
mod preprocessor;
mod rope;
mod sentence;
pub mod tables;
pub mod template;
#[cfg(test)]
mod tests;
pub mod tokenizer;
pub mod value;

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use serde_json::Value;

pub use self::check::{Checked, check};
use self::comparison::Comparison;
use self::document::Document;
pub use self::loaded_config::Config;
use self::package::Package;
pub use self::sentence::is_config as is_sentence_config;
pub use self::tables::TYPES;
pub use self::value::same as same_value;
use crate::report::Finding;

/// Whether the embedding and the head share their weights, by config.json.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TieFlag {
    pub tied: bool,
    /// False when `tied` is only the default of the model type.
    pub explicit: bool,
    /// The config names a decoder with a language-model head.
    pub expects_head: bool,
}

/// What the user allows to differ.
#[derive(Clone, Copy, Default)]
pub struct Allowances<'a> {
    /// The patterns of `--ignore-setting`.
    pub ignored: &'a [String],
    pub allows_cast: bool,
    /// The export may gain a `quantization_config`.
    pub allows_quantization: bool,
    /// The export holds its own settings, as an ONNX graph does, and may do without the source's files.
    pub is_self_contained: bool,
}

impl<'a> Allowances<'a> {
    pub fn ignores(&self, key: &str) -> bool {
        Comparison::new(self.ignored).ignores(&[key])
    }

    fn comparison(&self) -> Comparison<'a> {
        let mut comparison = Comparison::new(self.ignored);
        comparison.allows_quantization = self.allows_quantization;
        // The dtype is judged with the weights, so mark a pattern for it as used.
        comparison.ignores(&["dtype"]);
        comparison
    }
}

/// Every difference in meaning between two packages.
pub fn compare(source: &Folder, export: &Folder, allowances: &Allowances) -> Result<Vec<Finding>> {
    let packages @ [source, export] = [&Package::open(source)?, &Package::open(export)?];
    if let Some(bare) = packages.into_iter().find(|package| !package.has_settings()) {
        let message = format!("{} holds no settings files", bare.name());
        let advice = "Copy the source's config and tokenizer there, or pass --weights-only";
        return Ok(vec![match source.has_settings() && !allowances.is_self_contained {
            true => Finding::different(Code::Setting, format!("{message}, and the source has some. {advice}.")),
            false => Finding::note(Code::SettingsSkipped, format!("{message}, so only the weights were compared.")),
        }]);
    }
    let mut comparison = allowances.comparison();
    compare_folder(&mut comparison, "", packages, None)?;
    let parts = package::both(packages, parts)?.into_iter().flatten().flatten();
    for (name, stage) in parts.filter(|(name, _)| !name.is_empty()).unique_by(|(name, _)| name.clone()) {
        let packages = [&source.component(&name)?, &export.component(&name)?];
        compare_folder(&mut comparison, &format!("{name}/"), packages, stage.as_deref())?;
    }
    Ok(comparison.finish())
}

/// `stage` is the class of a sentence-transformers stage.
fn compare_folder(
    comparison: &mut Comparison,
    prefix: &str,
    packages: [&Package; 2],
    stage: Option<&str>,
) -> Result<()> {
    comparison.enter(prefix, packages);
    let mut configs = config::without_non_model_keys(package::both(packages, config::read)?);
    let is_of_a_library = |config: &Option<Document>| {
        let fields = config.iter().map(|config| &config.fields).next();
        fields.is_none_or(|it| {
            it.contains_key("_class_name")
                || it.get("model_type").and_then(|name| TYPES.row(name.as_str()?)).is_some()
                || config::has_own_code(it)
        })
    };
    let has_known_loader = is_of_a_library(&configs[0]);
    let generation = generation::read(packages, &mut configs)?;
    match stage.filter(|_| configs.iter().flatten().all(|config| !config.fields.contains_key("model_type"))) {
        Some(class) => {
            comparison.documents(package::both(packages, |it| sentence::stage_config(it, class))?.each_ref())
        }
        None => comparison.required(Config::FILE, &configs),
    }
    comparison.documents(generation.each_ref());
    tokenizer::compare(comparison, packages, &configs)?;
    template::compare(comparison, packages)?;
    preprocessor::compare(comparison, packages)?;
    sentence::compare(comparison, packages, &configs)?;
    others::compare(comparison, packages, has_known_loader && stage.is_none())?;
    code::compare(comparison, packages, has_known_loader)
}

/// For a live model, which has a config and no files.
pub fn compare_configs(configs: [&Config; 2], allowances: &Allowances) -> Vec<Finding> {
    let mut comparison = allowances.comparison();
    comparison.read(Config::FILE);
    let mut documents = config::without_non_model_keys(configs.map(|config| Some((*config.document).clone())));
    for document in documents.iter_mut().flatten() {
        document.fields.retain(|key, _| key != "dtype" && !generation::is_option(key));
    }
    comparison.required(Config::FILE, &documents);
    comparison.finish()
}

const LORA: &str = "lora_adapter_metadata";

/// What diffusers assumes for a LoRA that has lost the `stated` metadata: ranks come from its tensors, and each alpha
/// equals its rank. A key may start with the name of a component.
fn lora_without_metadata(stated: &value::Fields) -> value::Fields {
    let assumed = |(key, value): (&String, &Value)| {
        let name = samemodel_base::names::last_segment(key);
        let sibling = |other: &str| stated.get(&format!("{}{other}", &key[..key.len() - name.len()])).cloned();
        let assumed = match name {
            "lora_alpha" => sibling("r").unwrap_or_default(),
            "alpha_pattern" => sibling("rank_pattern").unwrap_or_default(),
            "use_rslora" | "fan_in_fan_out" => false.into(),
            _ => value.clone(),
        };
        (key.clone(), assumed)
    };
    stated.iter().map(assumed).collect()
}

/// Compares what the weights files say in their own metadata. Each value may itself be JSON.
pub fn compare_stored(stored: [&BTreeMap<String, String>; 2], allowances: &Allowances) -> Vec<Finding> {
    let mut comparison = allowances.comparison();
    let documents = stored.map(|stored| {
        let fields = stored.iter().map(|(key, text)| {
            let mut value = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text.as_str()));
            // These are sets, written in any order.
            if let Value::Object(fields) = &mut value {
                let sets = fields.keys().filter(|key| key.ends_with("_modules")).cloned().collect_vec();
                sets.iter().for_each(|key| value::sort_set(fields, key));
            }
            (key.clone(), value)
        });
        Document::new("safetensors metadata", fields.collect(), |_, _| document::Unset::Matters)
    });
    let documents = [0, 1].map(|side| match documents[1 - side].fields.get(LORA) {
        Some(Value::Object(stated)) if !documents[side].fields.contains_key(LORA) => {
            let mut document = documents[side].clone();
            document.fields.insert(LORA.to_owned(), lora_without_metadata(stated).into());
            document
        }
        _ => documents[side].clone(),
    });
    comparison.documents(documents.each_ref());
    comparison.finish().into_iter().filter(|finding| finding.verdict.is_some()).collect()
}

/// A subfolder, with its class if it is a stage of sentence-transformers.
type Part = (String, Option<String>);

/// The subfolders that model_index.json or modules.json names.
fn parts(package: &Package) -> Result<Option<Vec<Part>>> {
    if let Some(index) = package.object("model_index.json")? {
        let parts = index.into_iter().filter(|(name, class)| class[0].is_string() && !name.starts_with('_'));
        return Ok(Some(parts.map(|(name, _)| (name, None)).collect()));
    }
    Ok(sentence::stages(package)?.map(|stages| stages.into_iter().map(|(path, class)| (path, Some(class))).collect()))
}

/// `None` for a folder without a file that names its subfolders.
pub fn components(folder: &Folder) -> Result<Option<Vec<String>>> {
    Ok(parts(&Package::open(folder)?)?
        .map(|parts| parts.into_iter().map(|(name, _)| name).filter(|it| !it.is_empty()).collect()))
}

pub fn end_tokens(folder: &Folder) -> Result<Vec<u64>> {
    generation::end_tokens(&Package::open(folder)?)
}

/// Whether the folder holds a settings or tokenizer file. A script alone does not make it a package.
pub fn is_package(folder: &Folder) -> Result<bool> {
    Ok(Package::open(folder)?.has_settings())
}

/// Whether [`compare`] reads a file of this name.
pub fn is_settings_file(name: &str) -> bool {
    package::Format::of(name.rsplit(['/', '\\']).next().unwrap_or(name)).is_some()
}

/// `None` without a config.json, or if neither it nor its model type has the flag.
pub fn ties_word_embeddings(folder: &Folder) -> Result<Option<TieFlag>> {
    const KEY: &str = "tie_word_embeddings";
    let Some(config) = Package::open(folder)?.object("config.json")? else { return Ok(None) };
    // transformers 5 writes `true` for every T5, even one with an untied head.
    let is_off = |key| config.get(key) == Some(&Value::Bool(false));
    if !is_off(KEY) && (is_off("scale_decoder_outputs") || config::never_ties(&config)) {
        return Ok(None);
    }
    let stated = config.get(KEY).or_else(|| value::at(&config, &["text_config", KEY])).and_then(Value::as_bool);
    let assumed = || tables::MODELS.row(config.get("model_type")?.as_str()?)?.defaults.get(KEY)?.as_bool();
    let architecture = config.get("architectures").and_then(|names| names[0].as_str());
    let expects_head = architecture.is_some_and(|name| name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel"));
    Ok(stated.or_else(assumed).map(|tied| TieFlag { tied, explicit: stated.is_some(), expects_head }))
}
