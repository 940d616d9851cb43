//! The libraries' defaults, as `tools/make_settings_tables.py` recorded them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::value::Fields;
use crate::table::Table;

/// By `model_type`.
pub static MODELS: Defaults = Defaults(Table::new(include_str!("../../data/models.tsv")));
/// By class name, like the next two.
pub static TOKENIZERS: Defaults = Defaults(Table::new(include_str!("../../data/tokenizers.tsv")));
pub static PREPROCESSORS: Defaults = Defaults(Table::new(include_str!("../../data/preprocessors.tsv")));
pub static DIFFUSERS: Defaults = Defaults(Table::new(include_str!("../../data/diffusers.tsv")));
/// `config` for what all model types share, `generation`, and each `peft_type`.
pub static LIBRARIES: Defaults = Defaults(Table::new(include_str!("../../data/libraries.tsv")));

/// By `model_type`, from `tools/make_class_tables.py`. The row `*` has the keys that all types may read.
pub static TYPES: Table<Type> = Table::new(include_str!("../../data/types.tsv"));

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Type {
    pub classes: Vec<String>,
    /// The class that each Auto class builds.
    pub autos: BTreeMap<String, String>,
    /// Every key that its code may read, in order.
    pub reads: Vec<String>,
}

/// The stages that a tokenizer's class builds under some options.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Build {
    pub when: Fields,
    /// `$cls_token`, `$cls_token_id` and `$charsmap` stand for the tokenizer's own.
    pub stages: Fields,
}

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
    /// Keys whose default is computed, with the keys that it depends on.
    pub computed: BTreeMap<String, Vec<String>>,
    /// The keys that accept both 1 and 1.0. Any other accepts only the number type of its default.
    pub any_number: Vec<String>,
    /// The tokenizer class that loading ends up with.
    pub class: Option<String>,
    /// AutoTokenizer takes that class, whichever the files name.
    pub overrules_tokenizer: bool,
    pub builds: Vec<Build>,
}

pub struct Defaults(Table<Row>);

impl Defaults {
    pub fn row(&self, name: &str) -> Option<&Row> {
        self.0.row_with(name, |mut row| {
            if let Some(like) = &row.like {
                for (key, value) in self.row(like)?.defaults.iter().filter(|(key, _)| !row.lacks.contains(key)) {
                    row.defaults.entry(key).or_insert_with(|| value.clone());
                }
            }
            Some(row)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        for table in [&MODELS, &TOKENIZERS, &PREPROCESSORS, &DIFFUSERS, &LIBRARIES] {
            assert!(table.0.names().count() > 3);
            table.0.names().for_each(|name| assert!(table.row(name).is_some(), "{name}"));
        }
        TYPES.names().for_each(|name| assert!(TYPES.row(name).is_some(), "{name}"));
    }
}
