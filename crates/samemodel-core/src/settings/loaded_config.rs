//! Reads config.json as its loader does, with the defaults filled in.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_formats::json;
use samemodel_tensor::model::{Dtype, HeadTie};
use serde_json::Value;

use super::config;
use super::document::{Document, Unset};
use super::package::Package;
use super::value::{self, Fields};

#[derive(Clone)]
pub struct Config {
    pub(super) document: Arc<Document>,
    pub head_tie: Option<HeadTie>,
    /// What a live model would save as generation_config.json.
    pub(super) generation: Option<Fields>,
    /// A cache, since thousands of tensors look up the same few keys.
    known: Arc<Mutex<HashMap<String, Option<Value>>>>,
}

impl Config {
    pub const FILE: &str = "config.json";

    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        Ok(Package::open(folder)?.object(Self::FILE)?.map(Self::of))
    }

    /// Parses the config of a live model, and its generation config if it can generate.
    pub fn parse(label: &str, config: &str, generation: Option<&str>) -> Result<Self> {
        let fields = |text| json::parse(label, text).map(|it| it.as_object().cloned().unwrap_or_default());
        Ok(Self { generation: generation.map(fields).transpose()?, ..Self::of(fields(config)?) })
    }

    fn of(fields: Fields) -> Self {
        Self {
            head_tie: config::head_tie(&fields),
            generation: None,
            document: Arc::new(config::document(fields)),
            known: Arc::default(),
        }
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.document.fields.get(key)?.as_str()
    }

    pub fn model_type(&self) -> Option<&str> {
        self.text("model_type")
    }

    pub fn diffusers_class(&self) -> Option<&str> {
        self.text("_class_name")
    }

    pub fn architecture(&self) -> Option<&str> {
        self.document.fields.get("architectures")?[0].as_str()
    }

    pub fn weights_file(&self) -> Option<&str> {
        self.text("transformers_weights")
    }

    pub fn has_own_code(&self) -> bool {
        config::has_own_code(&self.document.fields)
    }

    /// The key that says how the weights are quantised, and its value. `quantization` is that of mlx-lm.
    pub fn quantization(&self) -> Option<(&'static str, &Value)> {
        let paths: [&[&str]; 3] =
            [&["quantization"], &["quantization_config"], &["text_config", "quantization_config"]];
        let mut stated =
            paths.into_iter().filter_map(|path| Some((*path.last()?, value::at(&self.document.fields, path)?)));
        stated.find(|(_, it)| it.as_object().is_some_and(|fields| !fields.is_empty()))
    }

    pub fn is_quantized(&self) -> bool {
        self.quantization().is_some()
    }

    pub fn dtype_name(&self) -> Option<&str> {
        self.text("dtype")
    }

    pub fn dtype(&self) -> Option<Dtype> {
        self.dtype_name().and_then(Self::dtype_named)
    }

    pub fn dtype_named(name: &str) -> Option<Dtype> {
        match name {
            "float16" | "half" => Some(Dtype::F16),
            "bfloat16" => Some(Dtype::Bf16),
            "float32" | "float" => Some(Dtype::F32),
            "float64" | "double" => Some(Dtype::F64),
            _ => None,
        }
    }

    /// The value at a dotted path: null for a key that the loader's config does not have, and `None` if unknown.
    pub fn value(&self, key: &str) -> Option<Value> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(key) {
            known.insert(key.to_owned(), self.work_out(&key.split('.').collect::<Vec<_>>()));
        }
        known[key].clone()
    }

    fn work_out(&self, path: &[&str]) -> Option<Value> {
        let stated = |path: &[&str]| value::at(&self.document.fields, path).cloned();
        let value = stated(path).or_else(|| match (path, self.document.unset(path)) {
            ([place @ .., key @ "partial_rotary_factor"], _) => stated(&[place, &["rope_parameters", key]].concat()),
            (_, Unset::Is(default)) => Some(default),
            (_, Unset::Matters | Unset::Computed) => None,
            (_, Unset::Harmless | Unset::Counts | Unset::Unknown) => Some(Value::Null),
        })?;
        // Some classes let the language model's flag overrule their own, and some do not.
        let inner = stated(&["text_config", "tie_word_embeddings"]).filter(|_| path == ["tie_word_embeddings"]);
        inner.is_none_or(|inner| inner == value).then_some(value)
    }
}
