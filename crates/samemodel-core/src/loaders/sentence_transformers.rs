//! What sentence-transformers does with the folders that modules.json names.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;

use super::{Clues, Loader, Loading, Names};
use crate::settings;

/// A stage that has weights and is no transformers model, such as `Dense`.
pub struct Stage;

impl Loader for Stage {
    fn name(&self) -> &'static str {
        "sentence-transformers"
    }

    fn claims(&self, clues: &Clues) -> bool {
        clues.is_stage
    }

    fn files(&self) -> &'static [&'static str] {
        &["model.safetensors", "pytorch_model.bin"]
    }

    fn names(&self) -> Names {
        Names::Exact
    }

    fn why_unchecked(&self) -> Option<&'static str> {
        None
    }
}

/// Whether the folder's transformers model is loaded by sentence-transformers, which picks the class itself.
pub fn is_first_stage(folder: &Folder) -> Result<bool> {
    Ok(folder.list()?.iter().any(|it| settings::is_sentence_config(&it.name)))
}

/// No embedding depends on the pooler.
pub fn without_pooler(mut loading: Loading) -> Loading {
    loading.do_without(|name| name.starts_with("pooler."));
    loading
}
