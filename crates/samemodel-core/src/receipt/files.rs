//! Which files of a folder a receipt covers, and how much each matters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::is_receipt;
use crate::bytes::{Bytes, Folder, Listed};
use crate::fault::Result;
use crate::package::WeightSet;
use crate::{glob, limits, settings};

const WEIGHTS: &str = "*.onnx *.onnx_data *.onnx.data *.gguf *.distcp *.h5 *.keras *.msgpack *.tflite *.ot";
const CODE: &str = "*.py *.pyc *.pyd *.so *.dll *.dylib";
const TOKENIZER: &str = "tokenizer.* tokenizer_config.json vocab.* merges.txt added_tokens.json special_tokens_map.json \
    chat_template.* normalizer.json tekken.json bpe.codes *.model *.spm *.tiktoken *.jinja";
const SETTINGS: &str = "config.* *_config.json params.json";
const DOCUMENTS: &str = "readme readme.txt license license.txt license-mit license-apache licence notice \
    notice.txt *.md *.rst *.html *.pdf *.png *.jpg *.jpeg *.gif *.svg *.webp *.log *.tfevents.* \
    *.sig *.sigstore *.sigstore.json *.pub thumbs.db";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Weights,
    Settings,
    Tokenizer,
    Code,
    /// For people: no loader reads it.
    Document,
    /// Of no known use, though the model's own code may read it. So is any kind that a later release adds.
    #[serde(other)]
    Other,
}

impl Kind {
    pub fn of(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path);
        let lower_case = name.to_lowercase();
        let is_among = |patterns: &str| patterns.split(' ').any(|pattern| glob::matches(pattern, &lower_case));
        match () {
            _ if is_among(CODE) => Self::Code,
            _ if is_among(TOKENIZER) => Self::Tokenizer,
            _ if is_among(WEIGHTS) || !WeightSet::among([name].into_iter(), None).is_empty() => Self::Weights,
            _ if is_among(DOCUMENTS) => Self::Document,
            _ if is_among(SETTINGS) || settings::is_settings_file(name) => Self::Settings,
            _ => Self::Other,
        }
    }

    /// Of a file that was read for its tensors or values. Settings stay settings, which a copy must match.
    pub fn of_read(path: &str) -> Self {
        if settings::is_settings_file(path) { Self::of(path) } else { Self::Weights }
    }

    /// Whether a loader looks for a file of this kind by its name.
    pub fn is_sought(self) -> bool {
        !matches!(self, Self::Document | Self::Other)
    }
}

/// The paths of all files in and below `folder`, but for hidden ones and Python's caches.
pub fn paths_in(folder: &Folder) -> Result<Vec<String>> {
    let (mut paths, mut waiting, mut seen) = (Vec::new(), vec![(folder.clone(), String::new())], 0);
    while let Some((inner, prefix)) = waiting.pop() {
        limits::FOLDER_DEPTH.check(&folder.name(), prefix.matches('/').count() as u64)?;
        let listing = inner.list()?;
        seen += listing.len() as u64;
        limits::ENTRIES.check(&folder.name(), seen)?;
        for Listed { name, is_folder } in listing {
            match is_folder {
                _ if name.starts_with('.') || name == "__pycache__" => {}
                true => waiting.push((inner.subfolder(&name)?, format!("{prefix}{name}/"))),
                false => paths.push(format!("{prefix}{name}")),
            }
        }
    }
    Ok(paths)
}

/// Opens the files of `folder` that a receipt covers, except those that are `known`.
pub fn open_others(folder: &Folder, known: impl Fn(&str) -> bool) -> Result<BTreeMap<String, Bytes>> {
    let mut files = BTreeMap::new();
    for path in paths_in(folder)?.into_iter().filter(|path| !known(path)) {
        let kind = Kind::of(&path);
        match folder.open(&path) {
            // A pipe, a socket or a dangling link.
            Err(fault) if !kind.is_sought() && ["not-found", "unsupported"].contains(&fault.code) => {}
            // An empty file may be where the shell is about to put the report.
            Ok(file) if kind == Kind::Other && (file.len() == 0 || is_receipt(&*file)) => {}
            opened => drop(files.insert(path, opened?)),
        }
    }
    Ok(files)
}
