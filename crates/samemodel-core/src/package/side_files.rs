//! Handles weight files that a loader does not look for: a head, a projector, an adapter, or an old copy.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::Model;

use super::{Component, Package, WeightSet};

impl Package {
    /// Adds those that hold more of the model, and returns the others.
    pub(super) fn absorb_side_files(&mut self, component: &Component, meter: &Meter) -> Result<Vec<WeightSet>> {
        let mut leftovers = Vec::new();
        if component.has_adapter && component.side_files.iter().all(|set| !set.is_adapter()) {
            self.check_adapter(None)?;
        }
        for set in &component.side_files {
            // An index may list shards of any name.
            if self.has_read(&set.files[0]) {
                continue;
            }
            let part = match Self::of_sets(&component.folder, std::slice::from_ref(set), meter) {
                Err(fault) if fault.code == Code::Unsupported && !set.is_adapter() => None,
                opened => Some(opened?),
            };
            let is_leftover = |part: &Self| {
                part.model.tensors().next().is_none()
                    || component.loader.is_known() && !set.is_adapter() && is_copy(&part.model, &self.model)
            };
            let Some(part) = part.filter(|part| !is_leftover(part)) else {
                leftovers.push(set.clone());
                continue;
            };
            if set.is_adapter() {
                self.check_adapter(Some(&part.model))?;
            }
            let names: HashSet<_> = self.model.items.iter().map(|item| &item.name).collect();
            let stands_apart = part.model.items.iter().any(|item| names.contains(&item.name) || item.key_start > 0);
            self.absorb(&if stands_apart { format!("{}.", set.stem) } else { String::new() }, part);
        }
        Ok(leftovers)
    }

    fn check_adapter(&mut self, adapter: Option<&Model>) -> Result<()> {
        for loaded in &self.loaded {
            self.unloadable.extend(loaded.loader.adapter_faults(loaded, &self.model, adapter)?);
        }
        Ok(())
    }

    pub(super) fn has_read(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name().rsplit(['/', '\\']).next() == Some(name))
    }
}

/// Whether `other` has, under any names, tensors of the shapes that hold most of `model`.
fn is_copy(other: &Model, model: &Model) -> bool {
    let mut shapes = other.tensors().map(|(_, tensor)| tensor.shape()).counts();
    let mut take = |shape: &[u64]| shapes.get_mut(shape).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
    let (shared, own): (Vec<_>, Vec<_>) = model.tensors().map(|(_, tensor)| tensor).partition(|it| take(it.shape()));
    shared.len() > own.len()
}
