//! Lists and reads the settings files of one folder.

use std::collections::BTreeSet;

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_formats::json;
use serde_json::Value;

use super::value::Fields;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Text,
    /// A SentencePiece or tiktoken model.
    BinaryTokenizer,
    Code,
}

impl Format {
    pub fn of(name: &str) -> Option<Self> {
        match name {
            "adapter_config.json" | "added_tokens.json" | "chat_template.json" | "config.json" => Some(Self::Json),
            "config_sentence_transformers.json" | "modules.json" => Some(Self::Json),
            _ if super::sentence::is_config(name) => Some(Self::Json),
            "generation_config.json" | "model_index.json" | "router_config.json" | "scheduler_config.json" => {
                Some(Self::Json)
            }
            "preprocessor_config.json" | "processor_config.json" | "video_preprocessor_config.json" => Some(Self::Json),
            "normalizer.json" | "special_tokens_map.json" | "tekken.json" | "vocab.json" => Some(Self::Json),
            "tokenizer.json" | "tokenizer_config.json" => Some(Self::Json),
            "chat_template.jinja" | "merges.txt" | "vocab.txt" => Some(Self::Text),
            "tokenizer.model" | "spiece.model" | "spm.model" | "tiktoken.model" => Some(Self::BinaryTokenizer),
            "sentencepiece.model" | "sentencepiece.bpe.model" | "bpe.codes" => Some(Self::BinaryTokenizer),
            _ if name.ends_with(".spm") || name.ends_with(".tiktoken") => Some(Self::BinaryTokenizer),
            _ if name.ends_with(".py") => Some(Self::Code),
            _ => None,
        }
    }
}

pub struct Package {
    folder: Folder,
    files: BTreeSet<String>,
}

/// Reads the same thing from the source and from the export.
pub fn both<'a, T>(packages: [&'a Package; 2], read: impl Fn(&'a Package) -> Result<T>) -> Result<[T; 2]> {
    Ok([read(packages[0])?, read(packages[1])?])
}

impl Package {
    pub fn open(folder: &Folder) -> Result<Self> {
        let files = folder.list()?.into_iter().filter(|each| !each.is_folder).map(|each| each.name).collect();
        Ok(Self { folder: folder.clone(), files })
    }

    /// A subfolder, which is empty if it does not exist.
    pub fn component(&self, name: &str) -> Result<Self> {
        let folder = if name.is_empty() { self.folder.clone() } else { self.folder.subfolder(name)? };
        match Self::open(&folder) {
            Err(fault) if fault.code == Code::NotFound => Ok(Self { folder, files: BTreeSet::new() }),
            opened => opened,
        }
    }

    pub fn name(&self) -> String {
        self.folder.name()
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(String::as_str)
    }

    pub fn files_of(&self, format: Format) -> impl Iterator<Item = &str> {
        self.files().filter(move |name| Format::of(name) == Some(format))
    }

    pub fn has_settings(&self) -> bool {
        self.files().filter_map(Format::of).any(|format| format != Format::Code)
    }

    pub fn blob(&self, name: &str) -> Result<Option<Bytes>> {
        self.has(name).then(|| self.folder.open(name)).transpose()
    }

    pub fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let read = || self.folder.open(name).and_then(|blob| blob.read_vec(0, blob.len(), limits::DOCUMENT_BYTES));
        self.has(name).then(read).transpose()
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.has(name).then(|| self.folder.open(name)?.read_text()).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        self.has(name).then(|| json::read(&*self.folder.open(name)?)).transpose()
    }

    pub fn object(&self, name: &str) -> Result<Option<Fields>> {
        self.json(name)?.map(|value| self.fields_of(name, value)).transpose()
    }

    /// What the file `name` holds, which must be an object.
    pub fn fields_of(&self, name: &str, value: Value) -> Result<Fields> {
        match value {
            Value::Object(fields) => Ok(fields),
            _ => Err(self.malformed(name, "it should hold one JSON object")),
        }
    }

    pub fn malformed(&self, name: &str, detail: &str) -> Fault {
        Fault::damaged(&format!("{}/{name}", self.name()), detail)
    }
}
