//! Models the libraries that load a folder: which files each reads, and how it uses their tensors.

mod class;
mod conversion;
mod diffusers;
mod formula;
pub mod llama_cpp;
mod loaded;
mod loading;
mod megatron;
mod peft;
pub mod quantized;
mod sentence_transformers;
pub mod single_file;
mod tables;
mod transformers;

pub use class::Class;
pub use conversion::{Conversion, Group, Unused};
pub use loaded::Loaded;
pub use loading::Loading;
pub use megatron::Megatron;
pub use peft::CONFIG as ADAPTER_CONFIG;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Model};

use crate::report::Finding;
use crate::settings::Config;

/// A folder's loader is the first of these that claims it.
const LOADERS: [&dyn Loader; 5] = [
    &diffusers::Pipeline,
    &peft::Peft,
    &diffusers::Diffusers,
    &transformers::Transformers,
    &sentence_transformers::Stage,
];

/// For a folder with the config of an unknown library, or with weights alone.
pub const UNKNOWN: &dyn Loader = &Unknown;

/// What tells a folder's loader.
pub struct Clues<'a> {
    pub files: &'a [&'a str],
    pub config: Option<&'a Config>,
    /// The modules.json of an outer folder names this one, which has weights.
    pub is_stage: bool,
}

impl Clues<'_> {
    pub fn loader(&self) -> &'static dyn Loader {
        LOADERS.into_iter().find(|loader| loader.claims(self)).unwrap_or(UNKNOWN)
    }
}

/// The names that a loader reads where no class describes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Names {
    /// It may rename on loading, so another name than the source's leaves no verdict.
    MayBeConverted,
    /// Only the source's names.
    Exact,
    /// Like `Exact`, but it puts its own prefix before the names of a state dict.
    Prefixed,
}

/// What one library does with a folder.
pub trait Loader: Sync {
    /// The library, as messages call it.
    fn name(&self) -> &'static str;

    fn claims(&self, clues: &Clues) -> bool;

    fn is_known(&self) -> bool {
        true
    }

    /// The weight files that it looks for, in order of preference. A variant's name goes before the last dot.
    fn files(&self) -> &'static [&'static str];

    /// The weights file that the config names in place of those.
    fn named_file<'c>(&self, _: &'c Config) -> Option<&'c str> {
        None
    }

    /// Whether its weights are applied to a base model as that runs.
    fn is_adapter(&self) -> bool {
        false
    }

    /// Whether all weights are in subfolders that a manifest names.
    fn is_pipeline(&self) -> bool {
        false
    }

    /// How the stored tensors fill the class that the config describes. `None` where the tables lack the class.
    fn loading(&self, _: &Config, _: &Model, _: &Folder) -> Result<Option<Loading>> {
        Ok(None)
    }

    fn names(&self) -> Names {
        Names::MayBeConverted
    }

    /// Why it cannot be told whether every tensor is there, when there is no `loading`.
    fn why_unchecked(&self) -> Option<&'static str> {
        Some("its class is not known here")
    }

    /// Faults of the stored tensors that need no class to be seen.
    fn faults(&self, _: &Model, _: &Folder) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Why it cannot apply the adapter that is configured beside the weights. `None` is an adapter without weights.
    fn adapter_faults(&self, _: &Loaded, _base: &Model, _adapter: Option<&Model>) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// The dtype that it casts the weights to, unless the caller chooses one.
    fn dtype(&self, _: &Loaded) -> Option<Dtype> {
        None
    }

    /// The settings that contradict the weights, given the largest token id of the folder's tokenizer.
    fn setting_faults(&self, _: &Loaded, _largest_id: Option<u64>) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// The config's dtype, if it builds no model in that.
    fn refused_dtype<'c>(&self, _: &'c Config) -> Option<&'c str> {
        None
    }
}

struct Unknown;

impl Loader for Unknown {
    fn name(&self) -> &'static str {
        "its loader"
    }

    fn claims(&self, _: &Clues) -> bool {
        true
    }

    fn is_known(&self) -> bool {
        false
    }

    fn files(&self) -> &'static [&'static str] {
        &[]
    }
}
