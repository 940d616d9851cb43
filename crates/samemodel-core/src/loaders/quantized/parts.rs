//! Finds the stored tensors that make up one quantised weight.

use foldhash::HashMap;
use samemodel_tensor::model::{Item, Tensor};

/// The names of a layer's input and output scales.
const ACTIVATION_SCALES: [&str; 6] =
    ["input_scale", "activation_scale", "scale_input", "output_scale", "k_scale", "v_scale"];

pub struct Parts<'a, 'm> {
    weight: &'a str,
    pub codes: &'m Tensor,
    stored: &'a HashMap<&'m str, &'m Item>,
    taken: Vec<&'m Item>,
    pub activation_scales: Vec<&'m Item>,
}

impl<'a, 'm> Parts<'a, 'm> {
    pub fn new(weight: &'a str, codes: &'m Tensor, stored: &'a HashMap<&'m str, &'m Item>) -> Self {
        Self { weight, codes, stored, taken: Vec::new(), activation_scales: Vec::new() }
    }

    /// Takes the tensor that is named as the weight, with `suffix`.
    pub fn suffixed(&mut self, suffix: &str) -> Option<&'m Tensor> {
        self.take(self.weight, suffix)
    }

    /// Takes another tensor of the weight's module.
    pub fn beside(&mut self, key: &str) -> Option<&'m Tensor> {
        self.take(self.weight.strip_suffix("weight")?, key)
    }

    fn take(&mut self, stem: &str, ending: &str) -> Option<&'m Tensor> {
        let item = *self.stored.get(&*format!("{stem}{ending}"))?;
        self.taken.push(item);
        item.tensor()
    }

    pub fn take_activation_scales(&mut self) {
        let first = self.taken.len();
        for key in ACTIVATION_SCALES {
            self.beside(key);
        }
        // A quantised cache has its scales in the attention module, beside the projections that fill it.
        if let Some(stem) = self.weight.strip_suffix("_proj.weight").filter(|it| it.ends_with(['k', 'v'])) {
            self.take(stem, "_scale");
        }
        self.activation_scales = self.taken[first..].to_vec();
    }

    /// The names of the tensors that were taken.
    pub fn companions(&self) -> Vec<String> {
        self.taken.iter().map(|item| item.name.clone()).collect()
    }
}
