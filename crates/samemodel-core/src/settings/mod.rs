//! Compares what a package says besides its weights: configs, tokenizer, chat template and preprocessor.
//!
//! Each side is first rewritten in one spelling, whichever library version saved it. What then differs is a finding,
//! unless a key that one side leaves out has the value that a loader would assume there.

mod comparison;
mod config;
mod defaults;
mod document;
mod generation;
pub mod gguf;
mod ignore;
mod others;
mod package;
mod preprocessor;
mod rope;
mod table;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod value;

use itertools::Itertools;
use serde_json::Value;

use self::comparison::Comparison;
use self::package::Package;
use crate::bytes::Folder;
use crate::fault::Result;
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

/// Every difference in meaning between two packages, leaving out the keys that match a pattern of `ignored`.
pub fn compare(source: &Folder, export: &Folder, ignored: &[String]) -> Result<Vec<Finding>> {
    let (source, export) = (Package::open(source)?, Package::open(export)?);
    if let Some(bare) = [&source, &export].into_iter().find(|package| !package.has_settings()) {
        let message = format!("{} holds no settings files, so only the weights were compared.", bare.name());
        // An export may have lost them, while a bare source only has less to say.
        let finding = if source.has_settings() { Finding::warning } else { Finding::note };
        return Ok(vec![finding("settings-skipped", message)]);
    }
    let mut comparison = Comparison::new(ignored);
    compare_folder(&mut comparison, "", [&source, &export])?;
    for name in source.components()?.into_iter().chain(export.components()?).unique() {
        compare_folder(&mut comparison, &format!("{name}/"), [&source.component(&name)?, &export.component(&name)?])?;
    }
    Ok(comparison.finish())
}

fn compare_folder(comparison: &mut Comparison, prefix: &str, packages: [&Package; 2]) -> Result<()> {
    comparison.enter(prefix, packages);
    let mut configs = package::both(packages, config::read)?;
    let generation = generation::read(packages, &mut configs)?;
    comparison.required("config.json", &configs);
    comparison.documents(generation.each_ref());
    tokenizer::compare(comparison, packages, &configs)?;
    template::compare(comparison, packages)?;
    preprocessor::compare(comparison, packages)?;
    others::compare(comparison, packages, &configs)
}

/// Whether the folder holds a settings or tokenizer file. A script alone does not make it a package.
pub fn is_package(folder: &Folder) -> Result<bool> {
    Ok(Package::open(folder)?.has_settings())
}

/// Whether [`compare`] reads a file of this name.
pub fn is_settings_file(name: &str) -> bool {
    package::Format::of(name.rsplit(['/', '\\']).next().unwrap_or(name)).is_some()
}

/// `None` without a config.json, or when neither it nor its model type tells.
pub fn ties_word_embeddings(folder: &Folder) -> Result<Option<TieFlag>> {
    const KEY: &str = "tie_word_embeddings";
    let Some(config) = Package::open(folder)?.object("config.json")? else { return Ok(None) };
    // transformers 5 writes `true` for every T5, even one whose head is its own.
    let is_off = |key| config.get(key) == Some(&Value::Bool(false));
    if !is_off(KEY) && (is_off("scale_decoder_outputs") || config::never_ties(&config)) {
        return Ok(None);
    }
    let stated = config.get(KEY).or_else(|| value::at(&config, &["text_config", KEY])).and_then(Value::as_bool);
    let assumed = || table::MODELS.row(config.get("model_type")?.as_str()?)?.defaults.get(KEY)?.as_bool();
    let architecture = config.get("architectures").and_then(|names| names[0].as_str());
    let expects_head = architecture.is_some_and(|name| name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel"));
    Ok(stated.or_else(assumed).map(|tied| TieFlag { tied, explicit: stated.is_some(), expects_head }))
}

/// One finding for each settings file that cannot be parsed.
pub fn check(folder: &Folder) -> Result<Vec<Finding>> {
    let root = Package::open(folder)?;
    let mut faults = root.faults();
    match root.components() {
        Ok(names) => {
            for name in names {
                faults.extend(root.component(&name).map_or_else(|fault| vec![fault], |part| part.faults()));
            }
        }
        Err(fault) => faults.push(fault),
    }
    Ok(faults.into_iter().unique_by(|fault| fault.message.clone()).map(Finding::from).collect())
}
