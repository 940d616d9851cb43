//! Models llama.cpp, and compares GGUF metadata with a Hugging Face package or with another file's.
//!
//! Each side is first put in GGUF's terms: single facts, a vocabulary and chat templates.

mod architecture;
mod config;
mod consistency;
mod facts;
mod metadata;
mod rope;
pub mod steps;
mod tokenizer;
mod vocabulary;

use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names::is_embedding;
use samemodel_tensor::model::{Datum, GgufLayoutSettings, Metadata, Model};

pub use architecture::{Architecture, EMBEDDING, HEAD};
pub use consistency::check;
pub use metadata::sizes;

use self::config::Config;
use self::facts::Facts;
use self::metadata::{ARCHITECTURE, KIND, PRE_TOKENIZER, TEMPLATE};
use self::rope::Rope;
use self::tokenizer::Tokenizer;
use self::vocabulary::Vocabulary;
use crate::report::{Finding, Severity};
use crate::settings::comparison::Comparison;
use crate::settings::package::Package;
use crate::settings::template::{self, Templates};

/// Keys that the converter writes for some models only, and that say nothing new.
const REDUNDANT: [&str; 4] =
    ["classifier.output_labels", "rope.scaling.original_context_length", "rope.freq_base_swa", "pooling_type"];

/// Records in `model`, which is in `folder`, what its config implies for the tensors of `gguf`.
pub fn prepare(model: &mut Model, folder: &Folder, gguf: &Model) -> Result<()> {
    let package = Package::open(folder)?;
    let Some(config) = Config::read(&package)? else { return Ok(()) };
    let rows = |model: &Model, is_wanted: fn(&str) -> bool| {
        model.tensors().filter(|(name, _)| is_wanted(name)).filter_map(|(_, it)| it.shape().first().copied()).max()
    };
    let model_type = config.model_type();
    let architecture = gguf.metadata.as_deref().and_then(|it| Architecture::of(it, model_type.as_deref()));
    let may_trim = architecture.as_ref().is_some_and(|it| it.trims_vocabulary);
    let is_trimmed = may_trim && rows(gguf, |name| name == EMBEDDING) < rows(model, is_embedding);
    let tokenizer = if is_trimmed { Tokenizer::read(&package, Some(&config))? } else { None };
    let facts = config.facts(&package, architecture.as_ref())?;
    model.gguf_layout = Some(GgufLayoutSettings {
        model_type,
        sizes: facts::numbers(facts),
        tokens: tokenizer.and_then(|it| it.size()),
        is_untied: config.is_untied(),
    });
    for item in Rope::of(&config).map(|rope| rope.tensors()).transpose()?.into_iter().flatten() {
        if model.items.iter().all(|other| other.name != item.name) {
            model.items.push(item);
        }
    }
    Ok(())
}

/// Every difference in meaning between two GGUF files.
pub fn compare_files(files: [&Metadata; 2], ignored: &[String]) -> Vec<Finding> {
    let mut comparison = Comparison::new(ignored);
    let sides = files.map(Side::of_gguf);
    files.iter().for_each(|metadata| comparison.read(&metadata.file));
    for (has, [ours, theirs]) in [[&sides[0], &sides[1]], [&sides[1], &sides[0]]].into_iter().enumerate() {
        for (key, fact) in ours.facts.iter().filter(|(key, _)| !theirs.facts.contains_key(*key)) {
            let is_of_tokenizer = key.starts_with("tokenizer.");
            // The embedding's shape covers `vocab_size`, and the other keys have findings of their own.
            if key == "vocab_size" || key == PRE_TOKENIZER || is_of_tokenizer && theirs.vocabulary.is_none() {
                continue;
            }
            // Newer converters write more of these.
            let is_minor = is_of_tokenizer || REDUNDANT.contains(&key.as_str());
            facts::unmatched(&mut comparison, has, fact, if is_minor { Severity::Warning } else { Severity::Error });
        }
    }
    compare_sides(&mut comparison, sides.each_ref());
    if pre_tokenizer_problem(files[0]).is_none() {
        report_pre_tokenizer(&mut comparison, files[1], Severity::Error);
    }
    comparison.finish()
}

/// Every difference in meaning between the package in `folder` and a GGUF file, which is the export unless `is_source`.
pub fn compare(folder: &Folder, metadata: &Metadata, is_source: bool, ignored: &[String]) -> Result<Vec<Finding>> {
    let (package, architecture) = (Package::open(folder)?, Architecture::of(metadata, None));
    let architecture = architecture.as_ref();
    if !package.has_settings() {
        let message = format!("{} holds no settings files, so only the weights were compared.", package.name());
        return Ok(vec![if is_source { Finding::warning } else { Finding::note }(Code::SettingsSkipped, message)]);
    }
    let (mut comparison, place) = (Comparison::new(ignored), usize::from(!is_source));
    comparison.read(&metadata.file);
    let (mut gguf, config) = (Side::of_gguf(metadata), Config::read(&package)?);
    let tokenizer = if comparison.ignores(&["tokenizer"]) { None } else { Tokenizer::read(&package, config.as_ref())? };
    let mut facts = config.as_ref().map(|config| config.facts(&package, architecture)).transpose()?.unwrap_or_default();
    facts.extend(
        tokenizer.as_ref().map_or_else(|| config.iter().flat_map(Config::token_ids).collect(), Tokenizer::facts),
    );
    let is_read = |name: &&str| *name == config::FILE || tokenizer.is_some() && crate::settings::tokenizer::owns(name);
    package.files().filter(is_read).for_each(|name| comparison.read(name));

    let name = metadata.architecture().unwrap_or_default();
    match (&config, architecture) {
        (None, _) => comparison.one_sided(config::FILE, &metadata.file, is_source),
        (Some(config), Some(architecture)) => {
            config.check_what_is_built_in(&mut comparison, name, architecture);
            let own =
                gguf.facts.iter().filter(|(key, _)| !facts.contains_key(*key) && !REDUNDANT.contains(&key.as_str()));
            let own = own.filter(|(_, fact)| fact.name.starts_with(&format!("{name}.")));
            own.for_each(|(_, fact)| facts::unmatched(&mut comparison, place, fact, Severity::Warning));
        }
        (Some(_), None) => {
            facts.retain(|key, fact| fact.is_stated || key.starts_with("tokenizer."));
            let problem = format!("the architecture `{name}` is not known, so only the usual keys were compared");
            comparison.report(Severity::Warning, [&*metadata.file; 2], &[ARCHITECTURE], &problem);
        }
    }
    if !is_source && gguf.vocabulary.is_some() {
        let lost = facts.iter().filter(|(key, _)| key.ends_with("_token_id") && !gguf.facts.contains_key(*key));
        lost.for_each(|(_, fact)| facts::unmatched(&mut comparison, 0, fact, Severity::Warning));
    }
    let vocabulary = tokenizer.as_ref().map(Tokenizer::vocabulary);
    if let Some(vocabulary) = &vocabulary {
        let own = gguf.facts.iter().filter(|(key, _)| key.ends_with("_token_id") && !facts.contains_key(*key));
        own.for_each(|(key, fact)| vocabulary.check_role(&mut comparison, key, fact));
    }
    // Only SentencePiece uses it.
    if gguf.facts.get(KIND).is_none_or(|kind| kind.value() != "llama") {
        gguf.facts.remove("tokenizer.ggml.add_space_prefix");
    }
    let (file, templates) = template::read(&package)?
        .0
        .into_iter()
        .next()
        .unwrap_or((crate::settings::tokenizer::CONFIG, Templates::new()));
    let templates =
        templates.into_iter().map(|(name, text)| (name.replace(|it: char| !it.is_ascii_alphanumeric(), "_"), text));
    let other = Side { facts, vocabulary, templates: templates.collect(), templates_file: file };
    compare_sides(&mut comparison, if is_source { [&gguf, &other] } else { [&other, &gguf] });
    report_pre_tokenizer(&mut comparison, metadata, if is_source { Severity::Warning } else { Severity::Error });
    Ok(comparison.finish())
}

struct Side<'a> {
    facts: Facts,
    vocabulary: Option<Vocabulary<'a>>,
    templates: Templates,
    templates_file: &'static str,
}

impl<'a> Side<'a> {
    fn of_gguf(metadata: &'a Metadata) -> Self {
        let templates = metadata.values.iter().filter_map(|(key, text)| {
            let name = if key == TEMPLATE { "default" } else { key.strip_prefix(TEMPLATE)?.strip_prefix('.')? };
            Some((name.to_owned(), text.text()?.to_owned()))
        });
        let (facts, vocabulary) = (metadata::facts(metadata), Vocabulary::of(metadata));
        Self { facts, vocabulary, templates: templates.collect(), templates_file: "the GGUF metadata" }
    }
}

fn compare_sides(comparison: &mut Comparison, sides: [&Side; 2]) {
    facts::compare(comparison, sides.map(|side| &side.facts));
    if comparison.ignores(&["tokenizer"]) {
        return;
    }
    match sides.map(|side| side.vocabulary.as_ref()) {
        [Some(source), Some(export)] => vocabulary::compare(comparison, [source, export]),
        [Some(only), None] => return comparison.one_sided("tokenizer", only.file, true),
        [None, Some(only)] => comparison.one_sided("tokenizer", only.file, false),
        [None, None] => {}
    }
    // A template that comes with a whole new tokenizer is part of that finding.
    let is_new = sides[0].vocabulary.is_none() && sides[1].vocabulary.is_some() && sides[0].templates.is_empty();
    if !is_new && !comparison.ignores(&["tokenizer", "chat_template"]) {
        comparison.documents(sides.map(|side| template::document(side.templates_file, &side.templates)).each_ref());
    }
}

/// Whether the name is absent, and what that means.
fn pre_tokenizer_problem(metadata: &Metadata) -> Option<(bool, String)> {
    let text = |key| metadata.get(key).and_then(Datum::text);
    let consequence = "so llama.cpp splits text by a general pattern that may not be the model's";
    match text(PRE_TOKENIZER) {
        _ if text(KIND) != Some("gpt2") => None,
        None | Some("") => {
            Some((true, format!("{PRE_TOKENIZER}, the pre-tokenizer's name, is not set, {consequence}")))
        }
        Some("default") => Some((false, format!("{PRE_TOKENIZER} is \"default\", {consequence}"))),
        Some(_) => None,
    }
}

fn report_pre_tokenizer(comparison: &mut Comparison, metadata: &Metadata, if_absent: Severity) {
    if let Some((is_absent, problem)) = pre_tokenizer_problem(metadata) {
        let severity = if is_absent { if_absent } else { Severity::Warning };
        comparison.report(severity, [&*metadata.file; 2], &["tokenizer", "ggml", "pre"], &problem);
    }
}
