//! What llama.cpp requires of each architecture, as its file in architectures/ has it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use samemodel_tensor::model::Metadata;
use serde::Deserialize;
use serde_json::Value;

pub const EMBEDDING: &str = "token_embd.weight";
/// A file without it uses the embedding.
pub const HEAD: &str = "output.weight";

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let files = include!(concat!(env!("OUT_DIR"), "/architectures.rs"));
    let parse = |(name, text): (&str, &str)| (name.to_owned(), toml::from_str(text).expect("a built-in file is valid"));
    let shared = toml::from_str(include_str!("shared.toml")).expect("the built-in table is valid");
    Table { architectures: files.map(parse).into(), ..shared }
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// Globs for Hugging Face tensors that hold nothing learned, and that every loader works out anew.
    pub buffers: Vec<String>,
    pub fusions: Vec<Fusion>,
    /// Sets of GGUF module names by Hugging Face's. `{n}` is a layer, and `{e}` an expert to be stacked.
    modules: BTreeMap<String, BTreeMap<String, String>>,
    #[serde(skip)]
    pub architectures: BTreeMap<String, Architecture>,
}

/// GGUF modules that either side may hold joined or apart.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fusion {
    pub whole: String,
    pub parts: Vec<String>,
    pub axis: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Architecture {
    /// The values of `model_type` in config.json that convert to it.
    pub model_types: Vec<String>,
    /// The sets of names in shared.toml that it has. A later one overrides an earlier.
    modules: Vec<String>,
    /// Its own names, which override those.
    names: BTreeMap<String, String>,
    /// What is done to the tensors whose GGUF names match each glob.
    pub changes: BTreeMap<String, Change>,
    /// Rows of the embedding and the head that no token has may be dropped.
    pub trims_vocabulary: bool,
    /// Globs for learned weights that the converter leaves out.
    pub left_behind: Vec<String>,
    /// Keys of config.json that GGUF cannot state, with the values that llama.cpp computes as.
    pub requires: BTreeMap<String, Vec<Value>>,
    /// The same, where another value is only a warning.
    pub assumes: BTreeMap<String, Vec<Value>>,
    /// Set if the metadata holds a sliding window. Above 1, every such layer goes without it.
    pub window_period: Option<u64>,
    /// What llama.cpp takes for a key that is left out, where that is not the same for all architectures.
    pub defaults: BTreeMap<String, Value>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    /// The two halves of each head's rows are interleaved.
    Permute,
    Transpose,
    /// One is added.
    Offset,
}

impl Architecture {
    pub fn of(metadata: &Metadata) -> Option<&'static Self> {
        TABLE.architectures.get(metadata.architecture()?)
    }

    /// GGUF's module names by Hugging Face's.
    pub fn modules(&self) -> BTreeMap<&str, &str> {
        let sets = self.modules.iter().flat_map(|set| &TABLE.modules[set]).chain(&self.names);
        sets.map(|(theirs, ours)| (theirs.as_str(), ours.as_str())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_architecture_names_an_embedding() {
        for (name, architecture) in &TABLE.architectures {
            assert!(architecture.modules().values().any(|module| *module == "token_embd"), "{name}");
        }
    }
}
