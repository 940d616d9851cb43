//! What diffusers does with a pipeline's folder, and with that of one model.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::Model;

use super::{Class, Clues, Loader, Loading};
use crate::settings::Config;

pub struct Pipeline;

impl Loader for Pipeline {
    fn name(&self) -> &'static str {
        Diffusers.name()
    }

    fn claims(&self, clues: &Clues) -> bool {
        clues.files.contains(&"model_index.json")
    }

    fn files(&self) -> &'static [&'static str] {
        &[]
    }

    fn is_pipeline(&self) -> bool {
        true
    }
}

pub struct Diffusers;

impl Loader for Diffusers {
    fn name(&self) -> &'static str {
        "diffusers"
    }

    fn claims(&self, clues: &Clues) -> bool {
        clues.config.and_then(Config::diffusers_class).is_some()
    }

    fn files(&self) -> &'static [&'static str] {
        &[
            "diffusion_pytorch_model.safetensors.index.json",
            "diffusion_pytorch_model.safetensors",
            "diffusion_pytorch_model.bin",
        ]
    }

    fn loading(&self, config: &Config, model: &Model, _: &Folder) -> Result<Option<Loading>> {
        let class = config.diffusers_class().and_then(|name| Class::new(&format!("diffusers.{name}"), config));
        Ok(class.map(|class| Loading::new(class, model)))
    }
}
