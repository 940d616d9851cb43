//! What transformers does with a folder, including one with custom code.

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::model::{Dtype, Model};

use super::{Class, Clues, Loaded, Loader, Loading, peft, sentence_transformers};
use crate::report::Finding;
use crate::settings::{self, Config, TYPES};

pub struct Transformers;

impl Loader for Transformers {
    fn name(&self) -> &'static str {
        "transformers"
    }

    fn claims(&self, clues: &Clues) -> bool {
        clues.config.is_some_and(|config| {
            config.model_type().is_some_and(|it| TYPES.row(it).is_some() || config.has_own_code())
        })
    }

    fn files(&self) -> &'static [&'static str] {
        &["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    }

    fn named_file<'c>(&self, config: &'c Config) -> Option<&'c str> {
        config.weights_file()
    }

    fn loading(&self, config: &Config, model: &Model, folder: &Folder) -> Result<Option<Loading>> {
        Ok(match sentence_transformers::is_first_stage(folder)? {
            true => loading_into(None, config, model).map(sentence_transformers::without_pooler),
            false => loading_into(config.architecture(), config, model),
        })
    }

    fn adapter_faults(&self, loaded: &Loaded, base: &Model, adapter: Option<&Model>) -> Result<Vec<Finding>> {
        let Some(adapter) = adapter else {
            let message = format!(
                "{} has {} but no adapter_model.safetensors, so transformers fails. Add the one, or remove the other.",
                loaded.folder.name(),
                peft::CONFIG
            );
            return Ok(vec![Finding::broken(Code::NotLoaded, message)]);
        };
        peft::faults(adapter, loaded.loading.as_ref().map(|it| (&it.class, base)), &loaded.folder)
    }

    /// That of the config or, if it names none, that of the first float.
    fn dtype(&self, loaded: &Loaded) -> Option<Dtype> {
        loaded.config.as_ref()?.dtype().or(loaded.first_float)
    }

    fn refused_dtype<'c>(&self, config: &'c Config) -> Option<&'c str> {
        config.dtype_name().filter(|_| config.dtype().is_none())
    }

    /// The ids that the tokenizer or the config gives, and that the embedding has no row for.
    fn setting_faults(&self, loaded: &Loaded, largest_id: Option<u64>) -> Result<Vec<Finding>> {
        let Some(config) = &loaded.config else { return Ok(Vec::new()) };
        let rows = |place: &str| config.value(&format!("{place}vocab_size"))?.as_u64();
        let parts = loaded.loading.iter().flat_map(|loading| &loading.class.parts);
        let padding = parts.flat_map(|part| part.row.padding.iter().map(|key| format!("{}{key}", part.place)));
        let mut ids = padding
            .filter_map(|key| Some((config.value(&key)?.as_u64()?, rows(key.strip_suffix("pad_token_id")?)?, key)))
            .collect_vec();
        // Without a tokenizer, as in a test model, the other ids are meaningless.
        if let Some((largest, rows)) = largest_id.zip(rows("text_config.").or_else(|| rows(""))) {
            ids.push((largest, rows, "The tokenizer's last token id".to_owned()));
            ids.extend(
                settings::end_tokens(&loaded.folder)?.into_iter().min().map(|id| (id, rows, "eos_token_id".into())),
            );
        }
        let fault = |(id, rows, what)| {
            let advice = "Resize the embedding, or correct the id";
            let message = format!("{what} in {} is {id}, but vocab_size is {rows}. {advice}.", loaded.folder.name());
            Finding::broken(Code::TokenId, message)
        };
        Ok(ids.into_iter().filter(|(id, rows, _)| id >= rows).map(fault).collect())
    }
}

/// Uses the `stated` class or, without one, the class of the model type that fits best.
fn loading_into(stated: Option<&str>, config: &Config, model: &Model) -> Option<Loading> {
    let row = TYPES.row(config.model_type()?)?;
    let classes = &row.classes;
    let mut loading = match classes.iter().find(|name| stated == Some(name)) {
        Some(name) => Loading::new(Class::new(name, config)?, model),
        None => (classes.iter().filter_map(|name| Some(Loading::new(Class::new(name, config)?, model))))
            .min_by_key(Loading::distance)?,
    };
    let unknown = loading.unknown().map(|name| (name, &[][..])).collect_vec();
    // Only tensors of the base or pretraining class are excused, and only if this class has a head. Any other head
    // may be the one that a user loads.
    let base = row.autos.get("AutoModel");
    let others = base.into_iter().chain(classes.iter().filter(|name| name.ends_with("ForPreTraining")));
    let others = others.filter(|_| !unknown.is_empty() && base != Some(&loading.class.name));
    let others = others.filter_map(|name| Class::new(name, config));
    let known = others.flat_map(|class| class.convert(&unknown).groups).flat_map(|group| group.stored).flatten();
    loading.of_other_classes = known.map(|at| unknown[at].0.to_owned()).collect();
    Some(loading)
}
