//! A folder in any store, from which no name can lead out.

use std::sync::Arc;

use super::Bytes;
use crate::fault::{Code, Fault, Result};

/// A tree of files. Paths are relative to its root and use `/`; the root itself is `""`.
pub trait Store: Send + Sync {
    fn list(&self, path: &str) -> Result<Vec<Listed>>;

    fn open(&self, path: &str) -> Result<Bytes>;

    /// How the user would write `path`.
    fn describe(&self, path: &str) -> String;

    /// Whether opening and reading its files means waiting on a network.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether the model may have files that the listing lacks.
    fn may_be_partial(&self) -> bool {
        false
    }

    /// The commit to which the store is pinned.
    fn commit(&self) -> Option<&str> {
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    pub name: String,
    pub is_folder: bool,
}

#[derive(Clone)]
pub struct Folder {
    store: Arc<dyn Store>,
    path: String,
}

impl Folder {
    pub fn root(store: Arc<dyn Store>) -> Self {
        Self { store, path: String::new() }
    }

    pub fn name(&self) -> String {
        self.store.describe(&self.path)
    }

    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    pub fn may_be_partial(&self) -> bool {
        self.store.may_be_partial()
    }

    pub fn commit(&self) -> Option<&str> {
        self.store.commit()
    }

    /// Files and subfolders, sorted by name.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let mut listing = self.store.list(&self.path)?;
        listing.sort();
        Ok(listing)
    }

    pub fn open(&self, name: &str) -> Result<Bytes> {
        self.store.open(&self.join(name)?)
    }

    /// `None` when there is no such file; any other failure is still one.
    pub fn open_if_present(&self, name: &str) -> Result<Option<Bytes>> {
        match self.open(name) {
            Err(fault) if fault.code == Code::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub fn subfolder(&self, name: &str) -> Result<Self> {
        Ok(Self { store: self.store.clone(), path: self.join(name)? })
    }

    /// The test is on the name alone, so that the symbolic links of a Hub cache still work.
    fn join(&self, name: &str) -> Result<String> {
        let has_drive = name.as_bytes().get(1) == Some(&b':');
        if name.starts_with(['/', '\\']) || has_drive || name.split(['/', '\\']).any(|part| part == "..") {
            let folder = self.name();
            let message =
                format!("{name} lies outside {folder}, so it was not read. A model may name only its own files.");
            return Err(Fault::broken(Code::PathEscape, message));
        }
        let name = name.trim_start_matches("./");
        Ok(if self.path.is_empty() { name.to_owned() } else { format!("{}/{name}", self.path) })
    }
}
