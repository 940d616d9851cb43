//! One side's settings of one kind, in the spelling that both sides are brought to.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use super::table::Row;
use super::value::{self, Fields};

/// What a loader makes of a key that a document leaves out.
#[derive(Clone, Debug)]
pub enum Unset {
    /// It assumes this value.
    Is(Value),
    /// The key alters behaviour, and its default is not known.
    Matters,
    /// It works the value out from other keys, by a formula that is not known here.
    Computed,
    /// Libraries write or omit the key at will, so it says something only where both sides have it.
    Harmless,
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

    pub fn or_else(self, next: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::Unknown) { next() } else { self }
    }
}

type Defaults = dyn Fn(&Fields, &[&str]) -> Unset;

#[derive(Clone)]
pub struct Document {
    pub file: &'static str,
    pub fields: Fields,
    /// The top-level keys that came from another file.
    pub origins: BTreeMap<String, &'static str>,
    defaults: Rc<Defaults>,
}

impl Document {
    pub fn new(file: &'static str, fields: Fields, defaults: impl Fn(&Fields, &[&str]) -> Unset + 'static) -> Self {
        Self { file, fields, origins: BTreeMap::new(), defaults: Rc::new(defaults) }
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

/// Something that a package may hold in several files, of which a loader reads the first.
pub struct Copies<T>(pub Vec<(&'static str, T)>);

impl<T> Copies<T> {
    /// What the loaders read, then the spare copies that both sides have, since other tools read those.
    pub fn pairs<'a>(&'a self, export: &'a Self) -> impl Iterator<Item = ([&'static str; 2], [&'a T; 2])> {
        let all = itertools::iproduct!(self.0.iter().enumerate(), export.0.iter().enumerate());
        all.filter(|((i, a), (j, b))| i + j == 0 || a.0 == b.0).map(|((_, a), (_, b))| ([a.0, b.0], [&a.1, &b.1]))
    }
}
