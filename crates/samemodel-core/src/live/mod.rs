//! Reads models that are in another program's memory. This is for the Python package, and is not part of the stable
//! API.
//!
//! A live model is a pickle of its containers and plain values, in which a number stands for each tensor. It is read
//! by the reader of checkpoints, so it gets the names and the pairing that its file would get.

mod array;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use samemodel_base::bytes;
use samemodel_base::fault::Result;
use samemodel_formats as formats;
use samemodel_formats::torch;
use samemodel_tensor::model::{Model, Rebuilt};

pub use array::{Array, Elements, Fetch, Memory};

use crate::package::Package;
use crate::settings::Config;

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
    /// The config and any generation config, as the JSON that saving would write.
    pub config: Option<(String, Option<String>)>,
    /// Non-persistent buffers, each with its current value and the value that the config builds.
    pub rebuilt: Vec<(String, Array, Option<Array>)>,
}

impl Description {
    fn read(self) -> Result<Package> {
        let tensors: Vec<_> = self.arrays.into_iter().map(|it| it.into_tensor(&self.label)).collect::<Result<_>>()?;
        let mut model = torch::read_live(bytes::Memory::blob(&self.label, self.pickle), &tensors)?;
        formats::normalise(&mut model);
        for item in &mut model.items {
            item.incidental |= self.incidental.contains(&item.name);
            item.may_be_missing = self.dispensable.contains(&item.name);
        }
        for (name, held, built) in self.rebuilt {
            let (held, built) =
                (held.into_tensor(&self.label)?, built.map(|it| it.into_tensor(&self.label)).transpose()?);
            model.rebuilt.push(Rebuilt { name, held, built });
        }
        let config = self
            .config
            .map(|(config, generation)| Config::parse(&self.label, &config, generation.as_deref()))
            .transpose()?;
        Ok(Package::in_memory(Model { is_live: true, ..model }, config))
    }
}

/// Errors are deferred to the command that opens the model, so that they appear in its report.
#[derive(Clone)]
pub struct LiveModel {
    label: String,
    package: Arc<Result<Package>>,
}

impl LiveModel {
    /// Reads no tensor.
    pub fn new(description: Description) -> Self {
        Self { label: description.label.clone(), package: Arc::new(description.read()) }
    }
}

/// The live models of one call, keyed by the placeholder name used in the call's paths and report.
#[derive(Clone, Default)]
pub struct LiveModels(BTreeMap<PathBuf, LiveModel>);

impl LiveModels {
    /// Returns the name assigned to the model.
    pub fn add(&mut self, model: LiveModel) -> PathBuf {
        let suffix = |number: usize| if number == 1 { String::new() } else { format!("-{number}") };
        let mut names = (1..).map(|number| PathBuf::from(format!("live://{}{}", model.label, suffix(number))));
        let name = names.find(|name| !self.0.contains_key(name)).unwrap_or_default();
        self.0.insert(name.clone(), model);
        name
    }

    pub(crate) fn open(&self, name: &Path) -> Option<Result<Package>> {
        Some((*self.0.get(name)?.package).clone())
    }
}

impl fmt::Debug for LiveModels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}
