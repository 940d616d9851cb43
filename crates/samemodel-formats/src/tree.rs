//! What the formats that hold a tree of arrays share: Keras, Flax and Orbax.

use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Item, Model, Value};

const OPTIMIZERS: [&str; 3] = ["optimizer", "optimizer_weights", "opt_state"];

pub struct Tree<'a> {
    file: &'a str,
    items: Vec<Item>,
    name_bytes: u64,
}

impl<'a> Tree<'a> {
    pub fn new(file: &'a str) -> Self {
        Self { file, items: Vec::new(), name_bytes: 0 }
    }

    /// The path of a branch or a leaf, which counts against the limits.
    pub fn path(&mut self, parent: &str, key: &str, depth: u64) -> Result<String> {
        self.name_bytes += (parent.len() + key.len()) as u64;
        limits::NAME_BYTES.check(self.file, self.name_bytes)?;
        limits::NESTING.check(self.file, depth)?;
        Ok(if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") })
    }

    /// The branches of such a tree are layers, as in a state dict. Only an optimizer's is a container.
    pub fn add(&mut self, path: String, value: Value) -> Result<()> {
        let is_container = |dot: &usize| path[..*dot].rsplit('.').next().is_some_and(|key| OPTIMIZERS.contains(&key));
        let key_start = path.match_indices('.').map(|(dot, _)| dot).take(2).find(is_container).map_or(0, |dot| dot + 1);
        self.items.push(Item { key_start, ..Item::new(path, value) });
        limits::ENTRIES.check(self.file, self.items.len() as u64)
    }

    /// These formats store a shared array once under each of its names.
    pub fn into_model(self) -> Model {
        Model { hides_ties: true, ..Model::of(self.items) }
    }
}
