//! How llama.cpp holds and runs each architecture, as its file in data/gguf/architectures has it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use samemodel_tensor::model::Metadata;
use serde::Deserialize;
use serde_json::Value;
use toml::Table;

use super::steps::Step;
use crate::loaders::formula::Formula;

pub const EMBEDDING: &str = "token_embd.weight";
/// Most architectures use the embedding where a file lacks it.
pub const HEAD: &str = "output.weight";

const FILES: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/architectures.rs"));
static SHARED: LazyLock<Table> = LazyLock::new(|| parse(include_str!("../../../data/gguf/shared.toml")));

/// A file's `uses` lists parts of shared.toml, or other architectures, whose fields it extends and overrides. The part
/// `all` comes first, and `[types.NAME]` last, for that `model_type` alone.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Architecture {
    /// The values of `model_type` in config.json that convert to it.
    pub model_types: Vec<String>,
    /// It holds a vision tower and its projector, and takes nothing from the part `all`, which is of language models.
    pub is_projector: bool,
    /// GGUF's names by the endings of Hugging Face's, as patterns. `.weight` and `.bias` carry over. `{n}` is a layer,
    /// and `{e}` an expert to be stacked.
    pub names: BTreeMap<String, String>,
    /// What is done to the tensors whose GGUF names match each pattern. The longest pattern wins.
    pub steps: BTreeMap<String, Vec<Step>>,
    /// GGUF modules that either side may hold whole or in parts.
    pub fusions: Vec<Fusion>,
    /// Globs for Hugging Face tensors that hold nothing learned, and that every loader works out anew.
    pub buffers: Vec<String>,
    /// Keys that list a learned number for each layer. Each number is compared as the tensor `blk.{n}.KEY`.
    pub weights_in_metadata: Vec<String>,
    /// The modules of each layer whose weight the converter fills with one number.
    pub filled: BTreeMap<String, Filled>,
    /// Rows of the embedding and the head that no token has may be dropped.
    pub trims_vocabulary: bool,
    /// Globs for learned weights that the converter leaves out.
    pub left_behind: Vec<String>,
    /// What each GGUF key must be, as a formula over config.json. `$a|b` is a setting with two spellings.
    pub settings: BTreeMap<String, Formula>,
    /// Keys of config.json that GGUF cannot state, with the values that llama.cpp computes as.
    pub requires: BTreeMap<String, Vec<Value>>,
    /// Globs for keys of config.json that change no output, or only through the tensors' names and shapes. Any key that
    /// no field mentions must be at its default.
    pub harmless: Vec<String>,
    /// What llama.cpp takes for a key that a file leaves out or that it does not read, as a formula over GGUF keys.
    pub defaults: BTreeMap<String, Formula>,
    /// What it then makes of the key.
    pub overrides: BTreeMap<String, Formula>,
    /// The keys for which 0 means the default.
    pub zero_is_unset: Vec<String>,
    /// Globs for GGUF keys that need no counterpart, since they change no output or must fit the tensors' shapes.
    pub informative: Vec<String>,
    /// What llama.cpp refuses or aborts on, each with its condition over GGUF keys.
    pub refuses: BTreeMap<String, Formula>,
    /// A period of sliding layers starts with the layer that does not slide.
    pub full_attention_first: bool,
}

/// Both are keys of `settings`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filled {
    pub length: String,
    pub value: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fusion {
    pub whole: String,
    pub parts: Vec<String>,
    #[serde(default)]
    pub axis: i64,
    /// What makes the parts of the whole, if they are more than its slices along `axis`.
    pub steps: Option<Vec<Step>>,
}

impl Architecture {
    /// `None` if the architecture is not known, or `model_type` is of none that is.
    pub fn of(metadata: &Metadata, model_type: Option<&str>) -> Option<Self> {
        let architecture = Self::named(metadata.architecture()?, model_type)?;
        let is_known = |name| architecture.converts(name) || Self::names_for(name).next().is_some();
        let is_known = |name| if architecture.is_projector { architecture.converts(name) } else { is_known(name) };
        model_type.is_none_or(is_known).then_some(architecture)
    }

    fn named(name: &str, model_type: Option<&str>) -> Option<Self> {
        let (own, mut fields) = (file(name)?, Table::new());
        let of_type = model_type.and_then(|model_type| own.get("types")?.get(model_type)?.as_table());
        let all = SHARED["all"].as_table().filter(|_| !own.contains_key("is_projector"));
        for part in [all, Some(&own), of_type].into_iter().flatten() {
            extend(&mut fields, part);
        }
        fields.extend(own.get_key_value("model_types").map(|(key, types)| (key.clone(), types.clone())));
        Some(fields.try_into().expect("a built-in file is valid"))
    }

    /// The architectures that a `model_type` converts to.
    pub fn names_for(model_type: &str) -> impl Iterator<Item = &'static str> {
        let quoted = format!("\"{model_type}\"");
        let candidates = FILES.iter().filter(move |(_, text)| text.contains(&quoted)).map(|(name, _)| *name);
        candidates
            .filter(move |name| Self::named(name, None).is_some_and(|it| !it.is_projector && it.converts(model_type)))
    }

    pub fn converts(&self, model_type: &str) -> bool {
        self.model_types.iter().any(|known| known == model_type)
    }
}

fn parse(text: &str) -> Table {
    text.parse().expect("a built-in file is valid")
}

fn file(name: &str) -> Option<Table> {
    FILES.iter().find(|(known, _)| *known == name).map(|(_, text)| parse(text))
}

fn extend(fields: &mut Table, part: &Table) {
    for used in part.get("uses").and_then(toml::Value::as_array).into_iter().flatten().filter_map(toml::Value::as_str) {
        let used = SHARED.get(used).and_then(toml::Value::as_table).cloned().or_else(|| file(used));
        extend(fields, &used.expect("a built-in file uses known parts"));
    }
    for (key, value) in part.iter().filter(|(key, _)| !["uses", "types", "model_types"].contains(&key.as_str())) {
        match (fields.get_mut(key), value.clone()) {
            (Some(toml::Value::Table(earlier)), toml::Value::Table(more)) => earlier.extend(more),
            (Some(toml::Value::Array(earlier)), toml::Value::Array(more)) => earlier.extend(more),
            (_, value) => _ = fields.insert(key.clone(), value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loaders::llama_cpp::loading::LOADING;
    use crate::mapping::Pattern;

    #[test]
    fn every_architecture_parses_and_names_an_embedding() {
        for (name, _) in FILES {
            let is_projector = Architecture::named(name, None).unwrap().is_projector;
            assert!(is_projector || LOADING.row(name).is_some(), "run tools/make_gguf_tables.py for {name}");
            for model_type in Architecture::named(name, None).unwrap().model_types {
                let architecture = Architecture::named(name, Some(&model_type)).unwrap();
                // A file's own values are worked out without a config, and so without a type.
                let of_any = Architecture::named(name, None).unwrap();
                assert!(architecture.defaults.keys().eq(of_any.defaults.keys()), "{model_type} has defaults");
                assert!(is_projector || architecture.names.values().any(|module| module == "token_embd"), "{name}");
                let patterns = architecture.names.iter().flat_map(<[_; 2]>::from).chain(architecture.steps.keys());
                patterns.for_each(|pattern| _ = Pattern::parse(pattern).unwrap());
            }
        }
    }
}
