//! Models the libraries that load a folder: which files each reads, and how it uses their tensors.

mod class;
mod conversion;
mod formula;
pub mod llama_cpp;
mod loading;
mod peft;
pub mod quantized;
mod tables;

use std::sync::Arc;

pub use class::Class;
pub use conversion::{Conversion, Group, Unused};
use foldhash::HashSet;
use itertools::Itertools;
pub use loading::Loading;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dtype, Model};

use crate::report::Finding;
use crate::settings::{self, Config, TYPES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loader {
    /// Also used for a model with custom code.
    Transformers,
    Diffusers,
    /// A diffusers pipeline, whose weights are in its components' folders.
    Pipeline,
    Peft,
    /// A stage of sentence-transformers that has weights and is no transformers model.
    Sentence,
    /// The folder has a config of an unknown library, or only weights.
    Unknown,
}

impl Loader {
    /// `files` are the names of the folder's files.
    pub fn of(files: &[&str], config: Option<&Config>) -> Self {
        let has_base = files.iter().any(|name| name.starts_with("model") || name.starts_with("pytorch_model"));
        match config {
            _ if files.contains(&"model_index.json") => Self::Pipeline,
            _ if files.contains(&"adapter_config.json") && !(has_base && config.is_some()) => Self::Peft,
            Some(config) if config.diffusers_class().is_some() => Self::Diffusers,
            Some(config) if config.model_type().is_some_and(|it| TYPES.row(it).is_some() || config.has_own_code()) => {
                Self::Transformers
            }
            _ => Self::Unknown,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Diffusers | Self::Pipeline => "diffusers",
            Self::Peft => "PEFT",
            Self::Sentence => "sentence-transformers",
            Self::Unknown => "its loader",
        }
    }

    /// The weight files that it looks for, in order of preference. A variant's name goes before the last dot.
    pub fn files(self) -> &'static [&'static str] {
        match self {
            Self::Transformers => &[
                "model.safetensors",
                "model.safetensors.index.json",
                "pytorch_model.bin",
                "pytorch_model.bin.index.json",
            ],
            Self::Diffusers => &[
                "diffusion_pytorch_model.safetensors.index.json",
                "diffusion_pytorch_model.safetensors",
                "diffusion_pytorch_model.bin",
            ],
            Self::Peft => &["adapter_model.safetensors", "adapter_model.bin"],
            Self::Sentence => &["model.safetensors", "pytorch_model.bin"],
            Self::Pipeline | Self::Unknown => &[],
        }
    }
}

/// One folder's weights, as their loader sees them.
#[derive(Clone)]
pub struct Loaded {
    /// The prefix of their names in the whole model.
    pub scope: String,
    pub folder: Folder,
    pub loader: Loader,
    pub config: Option<Config>,
    /// `None` where the tables do not say what the class needs.
    pub loading: Option<Loading>,
    /// The dtype that transformers casts to when the config names none: the index's, or that of the first float.
    pub first_float: Option<Dtype>,
    /// The names in the files that the loader reads.
    pub stored: Arc<HashSet<String>>,
    /// Problems with the names that do not depend on the class.
    faults: Vec<Finding>,
}

impl Loaded {
    pub fn new(loader: Loader, folder: &Folder, config: Option<Config>, model: &Model) -> Result<Self> {
        let loading = match (loader, &config) {
            // A quantiser replaces layers, and custom code may build any layer.
            (_, Some(config)) if config.is_quantized() || config.has_own_code() => None,
            (Loader::Transformers, Some(config)) => {
                // sentence-transformers picks the class itself, and uses no pooler.
                let is_a_stage = folder.list()?.iter().any(|it| settings::is_sentence_config(&it.name));
                let mut loading = Loading::of_transformers(config, model, is_a_stage);
                loading.iter_mut().for_each(|it| it.do_without(|name| is_a_stage && name.starts_with("pooler.")));
                loading
            }
            (Loader::Diffusers, Some(config)) => (config.diffusers_class())
                .and_then(|name| Some(Loading::new(Class::new(&format!("diffusers.{name}"), config)?, model))),
            _ => None,
        };
        let mut faults = Vec::from_iter(kept_wrapper(model, loader, folder).filter(|_| loading.is_none()));
        faults.extend(odd_pickle(model, loader, folder));
        if loader == Loader::Peft {
            faults.extend(peft::faults(model, folder)?);
        }
        let is_wide_float = |dtype: &Dtype| dtype.float().is_some() && dtype.width() > 1;
        let floats = model.tensors().filter(|(_, tensor)| is_wide_float(&tensor.dtype));
        let first_float = floats.min_by_key(|(name, _)| *name).map(|(_, tensor)| tensor.dtype);
        let stored = Arc::new(model.tensors().map(|(name, _)| name.to_owned()).collect());
        Ok(Self { scope: String::new(), folder: folder.clone(), loader, config, loading, first_float, stored, faults })
    }

    /// Why the weights do not load completely, except for the names that `is_excused`.
    pub fn faults(&self, is_excused: impl Fn(&str) -> bool) -> Vec<Finding> {
        let of_class = self.loading.iter().flat_map(|loading| loading.faults(&self.folder.name(), &is_excused));
        self.faults.iter().cloned().chain(of_class).collect()
    }

    /// Reports what `faults` could not check, and the tensors that the loader skips.
    pub fn caveats(&self) -> Vec<Finding> {
        let (folder, library) = (self.folder.name(), self.loader.name());
        let unchecked =
            |what: String| Finding::note(Code::NotChecked, format!("Not checked: whether {library} {what}."));
        let Some(loading) = &self.loading else {
            let why = match &self.config {
                _ if self.loader == Loader::Sentence => return Vec::new(),
                _ if self.loader == Loader::Peft => "it is an adapter, and its base is elsewhere",
                Some(config) if config.has_own_code() => "its own code builds the model",
                Some(config) if config.is_quantized() => "it is quantised",
                _ => "its class is not known here",
            };
            return vec![unchecked(format!("finds every tensor that it needs in {folder}, since {why}"))];
        };
        let (class, unknown) = (&loading.class.name, loading.unknown().collect_vec());
        let undescribed = loading.undescribed.iter().map(String::as_str).collect_vec();
        let unread = || format!("{folder} holds {}, which {class} does not read.", names::summary(&unknown));
        let caveats = [
            (!unknown.is_empty()).then(|| Finding::warning(Code::NotRead, unread())),
            (!undescribed.is_empty()).then(|| {
                unchecked(format!("needs more than {} in that part of {class}", names::summary(&undescribed)))
            }),
        ];
        caveats.into_iter().flatten().collect()
    }

    /// The ids that the tokenizer or the config gives, and that the embedding has no row for.
    pub fn token_faults(&self, largest_id: Option<u64>) -> Result<Vec<Finding>> {
        let Some(config) = self.config.as_ref().filter(|_| self.loader == Loader::Transformers) else {
            return Ok(Vec::new());
        };
        let rows = |place: &str| config.value(&format!("{place}vocab_size"))?.as_u64();
        let parts = self.loading.iter().flat_map(|loading| &loading.class.parts);
        let padding = parts.flat_map(|part| part.row.padding.iter().map(|key| format!("{}{key}", part.place)));
        let mut ids = padding
            .filter_map(|key| Some((config.value(&key)?.as_u64()?, rows(key.strip_suffix("pad_token_id")?)?, key)))
            .collect_vec();
        // Without a tokenizer, as in a test model, the other ids are meaningless.
        if let Some((largest, rows)) = largest_id.zip(rows("text_config.").or_else(|| rows(""))) {
            ids.push((largest, rows, "The tokenizer's last token id".to_owned()));
            ids.extend(
                settings::end_tokens(&self.folder)?.into_iter().min().map(|id| (id, rows, "eos_token_id".into())),
            );
        }
        let fault = |(id, rows, what)| {
            let advice = "Resize the embedding, or correct the id";
            let message = format!("{what} in {} is {id}, but vocab_size is {rows}. {advice}.", self.folder.name());
            Finding::broken(Code::TokenId, message)
        };
        Ok(ids.into_iter().filter(|(id, rows, _)| id >= rows).map(fault).collect())
    }
}

fn kept_wrapper(model: &Model, loader: Loader, folder: &Folder) -> Option<Finding> {
    let (name, wrapper) = model.tensors().find_map(|(name, _)| Some((name, names::sure_wrapper(name)?)))?;
    let message = format!(
        "The names in {} keep the wrapper `{wrapper}`, as in {name}, so {} will not find them. Unwrap the model before \
         saving.",
        folder.name(),
        loader.name()
    );
    Some(Finding::broken(Code::Wrapper, message))
}

fn odd_pickle(model: &Model, loader: Loader, folder: &Folder) -> Option<Finding> {
    let why = match model.items.iter().find(|item| item.tensor().is_some() && !item.container().is_empty()) {
        _ if model.fails_weights_only => "torch.load refuses it with weights_only".to_owned(),
        Some(item) if !item.name.contains("_extra_state") => format!("it is nested, as under `{}`", item.container()),
        _ => return None,
    };
    let advice = "Save a flat state dict, or use save_pretrained";
    let message = format!("{} cannot load the pickle in {}: {why}. {advice}.", loader.name(), folder.name());
    Some(Finding::broken(Code::NotLoaded, message))
}
