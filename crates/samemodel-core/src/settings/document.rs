//! Defines `Document`: one side's settings of one kind, in normalised form.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::tables::Row;
use super::value::{self, Fields};

/// How a loader treats a key that a document omits.
#[derive(Clone, Debug)]
pub enum Unset {
    /// It assumes this value.
    Is(Value),
    /// The key alters behaviour, and its default is not known.
    Matters,
    /// It computes the value from other keys, by an unknown formula.
    Computed,
    /// Libraries write or omit the key freely, so it is compared only if both sides have it.
    Harmless,
    /// Like `Matters`, but even null differs from omitting the key.
    Counts,
    /// The key is in no table, so it is assumed to matter.
    Unknown,
}

impl Unset {
    pub fn from_row(row: Option<&Row>, path: &[&str]) -> Self {
        let Some(defaults) = row.map(|row| &row.defaults) else { return Self::Unknown };
        match value::at(defaults, path) {
            Some(default) => Self::Is(default.clone()),
            None if path.first().is_some_and(|key| defaults.contains_key(*key)) => Self::Matters,
            None => Self::Unknown,
        }
    }

    /// For a class that takes only the keys of its row, and drops any other.
    pub fn from_closed_row(row: Option<&Row>, path: &[&str]) -> Self {
        Self::from_row(row, path).or_else(|| if row.is_some() { Self::Harmless } else { Self::Unknown })
    }

    pub fn or_else(self, next: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::Unknown) { next() } else { self }
    }
}

type Defaults = dyn Fn(&Fields, &[&str]) -> Unset + Send + Sync;

#[derive(Clone)]
pub struct Document {
    pub file: &'static str,
    pub fields: Fields,
    /// The top-level keys that came from another file.
    pub origins: BTreeMap<String, &'static str>,
    /// Its loader fails on any unknown key, even a bookkeeping one.
    pub takes_only_known_keys: bool,
    defaults: Arc<Defaults>,
}

impl Document {
    pub fn new(
        file: &'static str,
        fields: Fields,
        defaults: impl Fn(&Fields, &[&str]) -> Unset + Send + Sync + 'static,
    ) -> Self {
        Self { file, fields, origins: BTreeMap::new(), takes_only_known_keys: false, defaults: Arc::new(defaults) }
    }

    pub fn unset(&self, path: &[&str]) -> Unset {
        (self.defaults)(&self.fields, path)
    }

    /// The value that a loader ends up with.
    pub fn effective(&self, path: &[&str]) -> Option<Value> {
        value::at(&self.fields, path).cloned().or_else(|| match self.unset(path) {
            Unset::Is(default) => Some(default),
            _ => None,
        })
    }

    pub fn file_of(&self, path: &[&str]) -> &'static str {
        path.first().and_then(|key| self.origins.get(*key)).unwrap_or(&self.file)
    }
}

/// Data that a package may hold in several files, of which a loader reads the first.
pub struct Copies<T>(pub Vec<(&'static str, T)>);

impl<T> Copies<T> {
    /// What the loaders read, then the spare copies that both sides have, since other tools read those.
    pub fn pairs<'a>(&'a self, export: &'a Self) -> impl Iterator<Item = ([&'static str; 2], [&'a T; 2])> {
        let all = itertools::iproduct!(self.0.iter().enumerate(), export.0.iter().enumerate());
        all.filter(|((i, a), (j, b))| i + j == 0 || a.0 == b.0).map(|((_, a), (_, b))| ([a.0, b.0], [&a.1, &b.1]))
    }
}
