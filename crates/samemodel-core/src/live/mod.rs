//! Models that are in another program's memory. This is for the Python package, and is no part of the stable API.
//!
//! A live model is a pickle of its containers and plain values, in which a number stands for each tensor. It is read
//! by the reader of checkpoints, so it gets the names and the pairing that its file would get. While it is lent, it
//! has a location, which every command takes.

mod array;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crate::commands::export::{Weight, graph_names, join, weights_for};
pub use crate::runtime::prefer_onnx_runtime;
pub use array::{Array, Elements, Fetch, Memory};

use crate::bytes;
use crate::fault::Result;
use crate::formats::{self, torch};
use crate::model::Model;
use crate::package::Package;

/// All that is known of a live model.
pub struct Description {
    /// What reports call it, such as the name of its class.
    pub label: String,
    /// The persistent ids in it are indexes into `arrays`.
    pub pickle: Vec<u8>,
    /// Each distinct view once, so that two names for one are tied.
    pub arrays: Vec<Array>,
    /// Names that are compared only if the other side has them too.
    pub incidental: HashSet<String>,
    /// Names that the export may lack.
    pub dispensable: HashSet<String>,
}

impl Description {
    fn read(self) -> Result<Model> {
        let tensors: Vec<_> = self.arrays.into_iter().map(|it| it.into_tensor(&self.label)).collect::<Result<_>>()?;
        let mut model = torch::read_live(bytes::Memory::blob(&self.label, self.pickle), &tensors)?;
        formats::normalise(&mut model);
        for item in &mut model.items {
            item.incidental |= self.incidental.contains(&item.name);
            item.may_be_missing = self.dispensable.contains(&item.name);
        }
        Ok(Model { is_live: true, ..model })
    }
}

/// A fault is kept for the command that opens the model, so that it ends in a report like any other.
fn lent() -> MutexGuard<'static, BTreeMap<PathBuf, Result<Model>>> {
    static LENT: Mutex<BTreeMap<PathBuf, Result<Model>>> = Mutex::new(BTreeMap::new());
    LENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A model can be opened at the location of its loan until that is dropped.
pub struct Loan(PathBuf);

impl Loan {
    /// Reads no tensor.
    pub fn new(description: Description) -> Self {
        let stem = format!("live://{}", description.label);
        let model = description.read();
        let mut lent = lent();
        let mut location = PathBuf::from(&stem);
        for number in 2.. {
            if !lent.contains_key(&location) {
                break;
            }
            location = format!("{stem}-{number}").into();
        }
        lent.insert(location.clone(), model);
        Self(location)
    }

    /// What to give a command in place of a path.
    pub fn location(&self) -> &Path {
        &self.0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Freeing the tensors may run their owner's code, so the lock is released first.
        let model = lent().remove(&self.0);
        drop(model);
    }
}

pub(crate) fn open(location: &Path) -> Option<Result<Package>> {
    let model = lent().get(location)?.clone();
    Some(model.map(Package::in_memory))
}
