//! Models llama.cpp, and compares GGUF metadata with a Hugging Face package or with another file's.
//!
//! Each side is first put in GGUF's terms: single facts, a vocabulary and chat templates.

mod adapter;
mod architecture;
mod config;
mod consistency;
mod facts;
mod loading;
mod metadata;
mod pre_tokenizer;
mod rope;
pub mod steps;
mod tokenizer;
mod vocabulary;
mod windows;

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::glob;
use samemodel_base::names::is_embedding;
use samemodel_tensor::model::{Datum, GgufLayoutSettings, Item, List, Metadata, Model};

use self::architecture::Filled;
pub use self::architecture::{Architecture, EMBEDDING, HEAD};
use self::config::Config;
pub use self::consistency::{check, faults};
use self::facts::{Fact, Facts};
use self::metadata::{ARCHITECTURE, KIND, TEMPLATE};
pub use self::metadata::{drafting_layers, sizes};
use self::rope::Rope;
use self::tokenizer::Tokenizer;
use self::vocabulary::Vocabulary;
use crate::report::{Finding, Severity};
use crate::settings::comparison::Comparison;
use crate::settings::package::Package;
use crate::settings::template::{self, Templates};
use crate::settings::{self, value};

/// Limits the vectors that a config can cause to be made for each layer.
const WIDEST_FILL: u64 = 1 << 12;

/// What a GGUF file is to llama.cpp.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    Adapter,
    /// The vision tower of a model, which llama.cpp calls `mmproj`.
    Projector,
    /// It has neither layers nor a tokenizer, and only holds tensors, for whichever program.
    Container,
}

impl Kind {
    pub fn of(metadata: &Metadata) -> Self {
        let is_of_model = |key: &String| key.ends_with(".block_count") || key == KIND;
        match metadata.get("general.type").and_then(Datum::text) {
            Some("adapter") => Self::Adapter,
            _ if metadata.architecture() == Some("clip") => Self::Projector,
            _ if metadata.values.keys().any(is_of_model) => Self::Model,
            _ => Self::Container,
        }
    }
}

/// Records in `model`, which is in `folder`, what its config implies for the tensors of `gguf`.
pub fn prepare(model: &mut Model, folder: &Folder, gguf: &Model) -> Result<()> {
    let package = Package::open(folder)?;
    let Some(metadata) = gguf.metadata.as_deref() else { return Ok(()) };
    let Some(config) = Config::read(&package, Kind::of(metadata) == Kind::Projector)? else { return Ok(()) };
    let model_type = config.model_type();
    let architecture = Architecture::of(metadata, model_type.as_deref());
    let layout = model.gguf_layout.insert(GgufLayoutSettings { model_type, ..Default::default() });
    let Some(architecture) = architecture else { return Ok(()) };
    let facts = config.facts(&package, &architecture)?;
    layout.sizes = facts::numbers(facts.clone());
    if matches!(Kind::of(metadata), Kind::Adapter | Kind::Projector) {
        return Ok(());
    }
    layout.is_untied = config.is_untied();
    let rows = |items: &[Item], is_wanted: fn(&str) -> bool| {
        items
            .iter()
            .filter(|item| is_wanted(&item.name))
            .filter_map(|item| item.tensor()?.shape().first().copied())
            .max()
    };
    if architecture.trims_vocabulary && rows(&gguf.items, |name| name == EMBEDDING) < rows(&model.items, is_embedding) {
        layout.tokens = Tokenizer::read(&package, Some(&config))?.and_then(|it| it.size());
    }
    let of_rope = Rope::of(&config, &facts).map(|rope| rope.tensors()).transpose()?.unwrap_or_default();
    for item in of_rope.into_iter().chain(filled(&architecture, &facts)?) {
        if model.items.iter().all(|other| other.name != item.name) {
            model.items.push(item);
        }
    }
    Ok(())
}

fn filled(architecture: &Architecture, facts: &Facts) -> Result<Vec<Item>> {
    let count = |key: &str, most| facts.get(key)?.value().as_u64().filter(|count| *count <= most);
    let layers = 0..count("block_count", facts::MOST_LAYERS).unwrap_or(0);
    let item = |(layer, (module, it)): (u64, (&String, &Filled))| {
        let value = facts.get(&it.value).and_then(|fact| fact.value().as_f64());
        let values = value.zip(count(&it.length, WIDEST_FILL)).map(|(value, length)| vec![value; length as usize]);
        rope::derived(&format!("blk.{layer}.{module}.weight"), values, 0.0)
    };
    layers.cartesian_product(&architecture.filled).map(item).collect()
}

/// Adds to a GGUF model the weights that its metadata holds, for a comparison with another format.
pub fn add_weights_in_metadata(model: &mut Model) -> Result<()> {
    let Some(metadata) = model.metadata.as_deref() else { return Ok(()) };
    for key in Architecture::of(metadata, None).map(|it| it.weights_in_metadata).unwrap_or_default() {
        for (layer, datum) in metadata.get(&key).and_then(Datum::list).into_iter().flat_map(List::iter).enumerate() {
            let item =
                rope::derived(&format!("blk.{layer}.{key}"), datum.to_string().parse().ok().map(|it| vec![it]), 0.0)?;
            model.items.push(item);
        }
    }
    Ok(())
}

/// Every difference in meaning between two GGUF files.
pub fn compare_files(files: [&Metadata; 2], ignored: &[String]) -> Vec<Finding> {
    let mut comparison = Comparison::new(ignored);
    let mut sides = files.map(Side::of_gguf);
    files.iter().for_each(|metadata| comparison.read(&metadata.file));
    let informative = Architecture::of(files[1], None).map(|it| it.informative).unwrap_or_default();
    for (has, [ours, theirs]) in [[&sides[0], &sides[1]], [&sides[1], &sides[0]]].into_iter().enumerate() {
        for (key, fact) in ours.facts.iter().filter(|(key, _)| !theirs.facts.contains_key(*key)) {
            let is_of_tokenizer = key.starts_with("tokenizer.");
            // The embedding's shape covers `vocab_size`, and a lost tokenizer has a finding of its own.
            if key.ends_with("vocab_size") || is_of_tokenizer && theirs.vocabulary.is_none() {
                continue;
            }
            // Newer converters write more of these.
            let is_minor = is_of_tokenizer || informative.iter().any(|it| glob::matches(it, key));
            facts::unmatched(&mut comparison, has, fact, if is_minor { Severity::Warning } else { fact.severity });
        }
    }
    compare_sides(&mut comparison, sides.each_mut());
    if let Some(vocabulary) = &sides[0].vocabulary {
        pre_tokenizer::compare_files(&mut comparison, files, vocabulary);
    }
    comparison.finish()
}

/// Every difference in meaning between the package in `folder` and a GGUF file, which is the export unless `is_source`.
pub fn compare(folder: &Folder, metadata: &Metadata, is_source: bool, ignored: &[String]) -> Result<Vec<Finding>> {
    let package = Package::open(folder)?;
    if !package.has_settings() {
        let message = format!("{} holds no settings files, so only the weights were compared.", package.name());
        return Ok(vec![if is_source { Finding::warning } else { Finding::note }(Code::SettingsSkipped, message)]);
    }
    let mut comparison = Comparison::new(ignored);
    comparison.read(&metadata.file);
    let mut gguf = Side::of_gguf(metadata);
    if Kind::of(metadata) == Kind::Adapter {
        adapter::compare(&mut comparison, &package, &gguf.facts, is_source)?;
        return Ok(comparison.finish());
    }
    let is_projector = Kind::of(metadata) == Kind::Projector;
    let config = Config::read(&package, is_projector)?;
    if let Some(config) = config.as_ref().filter(|_| is_projector) {
        comparison.read(config::FILE);
        let own = of_config(&mut comparison, config, &package, metadata, &gguf.facts)?;
        facts::compare(&mut comparison, if is_source { [&gguf.facts, &own] } else { [&own, &gguf.facts] });
        return Ok(comparison.finish());
    }
    let tokenizer = if comparison.ignores(&["tokenizer"]) { None } else { Tokenizer::read(&package, config.as_ref())? };
    let is_read = |name: &&str| *name == config::FILE || tokenizer.is_some() && settings::tokenizer::owns(name);
    package.files().filter(is_read).for_each(|name| comparison.read(name));
    let mut facts = match &config {
        Some(config) => of_config(&mut comparison, config, &package, metadata, &gguf.facts)?,
        None => {
            comparison.one_sided(config::FILE, &metadata.file, is_source);
            Facts::new()
        }
    };
    facts.extend(
        tokenizer.as_ref().map_or_else(|| config.iter().flat_map(Config::token_ids).collect(), Tokenizer::facts),
    );
    if !is_source && gguf.vocabulary.is_some() {
        // llama.cpp has a default for each role that decides a text's tokens, or where generation stops.
        let lost = facts.iter().filter(|(key, _)| key.ends_with("_token_id") && !gguf.facts.contains_key(*key));
        lost.for_each(|(_, fact)| facts::unmatched(&mut comparison, 0, fact, Severity::Warning));
    }
    let vocabulary = tokenizer.as_ref().map(Tokenizer::vocabulary);
    if let Some(vocabulary) = &vocabulary {
        let own = gguf.facts.iter().filter(|(key, _)| key.starts_with("tokenizer.") && key.ends_with("_token_id"));
        let own = own.filter(|(key, _)| !facts.contains_key(*key));
        own.for_each(|(key, fact)| vocabulary.check_role(&mut comparison, key, fact));
    }
    // Only SentencePiece uses it.
    if gguf.facts.get(KIND).is_none_or(|kind| kind.value() != "llama" && kind.value() != "t5") {
        gguf.facts.remove("tokenizer.ggml.add_space_prefix");
    }
    let (file, templates) =
        template::read(&package)?.0.into_iter().next().unwrap_or((settings::tokenizer::CONFIG, Templates::new()));
    let templates =
        templates.into_iter().map(|(name, text)| (name.replace(|it: char| !it.is_ascii_alphanumeric(), "_"), text));
    let mut other = Side { facts, vocabulary, templates: templates.collect(), templates_file: file };
    compare_sides(&mut comparison, if is_source { [&mut gguf, &mut other] } else { [&mut other, &mut gguf] });
    if let Some((tokenizer, vocabulary)) = tokenizer.as_ref().zip(gguf.vocabulary.as_ref()) {
        pre_tokenizer::compare(&mut comparison, tokenizer.stages().as_ref(), metadata, vocabulary);
    }
    Ok(comparison.finish())
}

/// The config's facts. Reports what either side says that the other has no word for.
fn of_config(
    comparison: &mut Comparison,
    config: &Config,
    package: &Package,
    metadata: &Metadata,
    gguf: &Facts,
) -> Result<Facts> {
    let (name, model_type) = (metadata.architecture().unwrap_or_default(), config.model_type());
    // Pairing has reported an unknown architecture.
    let Some(architecture) = Architecture::of(metadata, model_type.as_deref()) else { return Ok(Facts::new()) };
    let mut facts = config.facts(package, &architecture)?;
    config.check_what_is_built_in(comparison, name, &architecture);
    if let Some(model_type) = model_type.filter(|it| !architecture.converts(it)) {
        let names = Architecture::names_for(&model_type).collect_vec();
        facts
            .insert(ARCHITECTURE.to_owned(), Fact::new(config::FILE, "model_type", model_type.clone(), true).or(names));
    }
    let prefix = format!("{name}.");
    for (key, fact) in gguf.iter().filter(|(key, fact)| fact.is_stated && fact.name.strip_prefix(&prefix) == Some(key))
    {
        let other = |key: &str| Some(gguf.get(key)?.value().clone());
        let usual = || facts::evaluate(architecture.defaults.get(key)?, &other, || other("block_count"));
        if !facts.contains_key(key)
            && !architecture.informative.iter().any(|it| glob::matches(it, key))
            && usual().is_none_or(|usual| !facts::agree(&usual, fact.value()))
        {
            let problem =
                format!("{} is {}, and config.json has no such setting", fact.name, value::show(fact.value()));
            comparison.unproved([&fact.file; 2], &fact.path(), &problem);
        }
    }
    Ok(facts)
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

fn compare_sides(comparison: &mut Comparison, mut sides: [&mut Side; 2]) {
    windows::compare(comparison, sides.each_mut().map(|side| &mut side.facts));
    let sides = sides.each_ref();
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
