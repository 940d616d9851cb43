//! The libraries' defaults, as `tools/make_settings_tables.py` recorded them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::Deserialize;

use super::value::Fields;

/// By `model_type`.
pub static MODELS: Table = Table::new(include_str!("tables/models.tsv"));
/// By class name, like the next two.
pub static TOKENIZERS: Table = Table::new(include_str!("tables/tokenizers.tsv"));
pub static PREPROCESSORS: Table = Table::new(include_str!("tables/preprocessors.tsv"));
pub static DIFFUSERS: Table = Table::new(include_str!("tables/diffusers.tsv"));
/// `config` for what all model types share, `generation`, and each `peft_type`.
pub static LIBRARIES: Table = Table::new(include_str!("tables/libraries.tsv"));

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    pub defaults: Fields,
    /// An earlier row that gives the rest of the defaults, except those in `lacks`.
    like: Option<String>,
    lacks: Vec<String>,
    /// Other names for a key.
    pub aliases: BTreeMap<String, String>,
    /// Keys that default to the value of another.
    pub copies: BTreeMap<String, String>,
    /// Keys whose default is worked out, with the keys that go into it.
    pub computed: BTreeMap<String, Vec<String>>,
    /// The tokenizer class that loading ends up with.
    pub class: Option<String>,
    /// For each stage of a tokenizer, the types of the steps that its class builds.
    pub steps: BTreeMap<String, Vec<String>>,
}

/// Lines of a name, a tab and a [`Row`], each parsed when it is first asked for.
pub struct Table {
    text: &'static str,
    lines: OnceLock<BTreeMap<&'static str, Line>>,
}

type Line = (&'static str, OnceLock<Option<Row>>);

impl Table {
    const fn new(text: &'static str) -> Self {
        Self { text, lines: OnceLock::new() }
    }

    pub fn row(&self, name: &str) -> Option<&Row> {
        let lines = self.lines.get_or_init(|| {
            let split = self.text.lines().filter_map(|line| line.split_once('\t'));
            split.map(|(name, json)| (name, (json, OnceLock::new()))).collect()
        });
        let (json, row) = lines.get(name)?;
        row.get_or_init(|| self.parse(json)).as_ref()
    }

    fn parse(&self, json: &str) -> Option<Row> {
        let mut row: Row = serde_json::from_str(json).ok()?;
        if let Some(like) = &row.like {
            for (key, value) in self.row(like)?.defaults.iter().filter(|(key, _)| !row.lacks.contains(key)) {
                row.defaults.entry(key).or_insert_with(|| value.clone());
            }
        }
        Some(row)
    }

    /// Whether several rows have this key, which makes it a real setting in a model of an unknown type too.
    pub fn is_common(&self, key: &str) -> bool {
        self.text.matches(&format!("\"{key}\":")).nth(2).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        for table in [&MODELS, &TOKENIZERS, &PREPROCESSORS, &DIFFUSERS, &LIBRARIES] {
            assert!(!table.text.is_empty());
            for line in table.text.lines() {
                assert!(table.row(line.split('\t').next().unwrap()).is_some(), "{line}");
            }
        }
    }
}
