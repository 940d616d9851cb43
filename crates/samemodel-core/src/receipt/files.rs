//! Selects and classifies the files that a receipt covers.

use std::collections::BTreeMap;

use samemodel_base::bytes::{Bytes, Folder, Listed};
use samemodel_base::fault::{Code, Result};
use samemodel_base::{glob, limits};
use samemodel_formats::receipt::is_receipt;
use serde::{Deserialize, Serialize};

use crate::package::WeightSet;
use crate::settings;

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
    /// Documentation, which no loader reads.
    Document,
    /// No known use, though custom model code may read it. Kinds added by later releases are read as this too.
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

    /// The kind of a file that was read for its tensors or values. Settings files keep their kind, so a copy must match
    /// them.
    pub fn of_read(path: &str) -> Self {
        if settings::is_settings_file(path) { Self::of(path) } else { Self::Weights }
    }

    /// Whether a loader looks for a file of this kind by name.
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
            Err(fault) if !kind.is_sought() && [Code::NotFound, Code::Unsupported].contains(&fault.code) => {}
            // An empty file may be the target of a shell redirection of the report.
            Ok(file) if kind == Kind::Other && (file.is_empty() || is_receipt(&*file)) => {}
            opened => drop(files.insert(path, opened?)),
        }
    }
    Ok(files)
}
