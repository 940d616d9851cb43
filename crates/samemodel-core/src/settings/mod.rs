//! Compares what a package says besides its weights: configs, tokenizer, chat template and preprocessor.
//!
//! Each side is first rewritten in one spelling, whichever library version saved it. What then differs is a finding,
//! unless a key that one side leaves out has the value that a loader would assume there.

mod check;
mod code;
pub mod comparison;
pub mod config;
mod defaults;
mod diffusers;
pub mod document;
pub mod frameworks;
mod generation;
mod ignore;
mod loaded_config;
mod numbers;
mod others;
pub mod package;
mod peft;
mod preprocessor;
mod rope;
mod sentence;
mod stored;
pub mod tables;
pub mod template;
#[cfg(test)]
mod tests;
pub mod tokenizer;
pub mod value;

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};

pub use self::check::{Checked, check};
use self::comparison::Comparison;
pub use self::diffusers::{compare_markers, noise_schedule};
use self::document::Document;
pub use self::loaded_config::Config;
use self::package::Package;
pub use self::sentence::is_config as is_sentence_config;
pub use self::stored::compare_stored;
pub use self::tables::TYPES;
pub use self::tokenizer::built_in as tokenizer_texts;
pub use self::value::same as same_value;
pub use self::value::{show, show_both};
use crate::report::Finding;

/// What the user allows to differ.
#[derive(Clone, Copy, Default)]
pub struct Allowances<'a> {
    /// The patterns of `--ignore-setting`.
    pub ignored: &'a [String],
    pub allows_cast: bool,
    /// Weights were decoded by their `quantization_config`, which may therefore differ.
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
    compare_folder(&mut comparison, "", packages, None, &[None, None])?;
    let pipelines = package::both(packages, diffusers::pipeline_class)?;
    let parts = package::both(packages, parts)?.into_iter().flatten().flatten();
    for (name, stage) in parts.filter(|(name, _)| !name.is_empty()).unique_by(|(name, _)| name.clone()) {
        let packages = [&source.component(&name)?, &export.component(&name)?];
        compare_folder(&mut comparison, &format!("{name}/"), packages, stage.as_deref(), &pipelines)?;
    }
    Ok(comparison.finish())
}

/// `stage` is the class of a sentence-transformers stage, and `pipelines` are the classes that load the folders.
fn compare_folder(
    comparison: &mut Comparison,
    prefix: &str,
    packages: [&Package; 2],
    stage: Option<&str>,
    pipelines: &[Option<String>; 2],
) -> Result<()> {
    comparison.enter(prefix, packages);
    let mut configs = config::without_non_model_keys(package::both(packages, config::read)?);
    for (config, pipeline) in configs.iter_mut().zip(pipelines) {
        config.iter_mut().zip(pipeline).for_each(|(config, class)| diffusers::as_read_by(class, &mut config.fields));
    }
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
    peft::compare(comparison, packages)?;
    diffusers::compare(comparison, packages)?;
    others::compare(comparison, packages, has_known_loader && stage.is_none())?;
    code::compare(comparison, packages, has_known_loader)
}

/// For a live model, which has configs and no files. A side with a folder has its generation config there.
pub fn compare_configs(sides: [(&Config, Option<&Folder>); 2], allowances: &Allowances) -> Result<Vec<Finding>> {
    let mut comparison = allowances.comparison();
    comparison.read(Config::FILE);
    let mut documents = config::without_non_model_keys(sides.map(|(config, _)| Some((*config.document).clone())));
    if sides.iter().all(|(config, folder)| config.generation.is_some() || folder.is_some()) {
        let mut read = |side: usize| -> Result<Document> {
            let stored = match sides[side] {
                (_, Some(folder)) => Package::open(folder)?.object(generation::FILE)?,
                (config, None) => config.generation.clone(),
            };
            Ok(generation::document(stored, documents[side].as_mut()))
        };
        comparison.read(generation::FILE);
        comparison.documents([&read(0)?, &read(1)?]);
    }
    for document in documents.iter_mut().flatten() {
        document.fields.retain(|key, _| key != "dtype" && !generation::is_option(key));
    }
    comparison.required(Config::FILE, &documents);
    Ok(comparison.finish())
}

/// A subfolder, with its class if it is a stage of sentence-transformers.
type Part = (String, Option<String>);

/// The subfolders that model_index.json or modules.json names.
fn parts(package: &Package) -> Result<Option<Vec<Part>>> {
    if let Some(names) = diffusers::components(package)? {
        return Ok(Some(names.into_iter().map(|name| (name, None)).collect()));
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
