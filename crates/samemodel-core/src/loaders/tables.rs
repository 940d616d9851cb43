//! The classes of transformers and diffusers, as `tools/make_class_tables.py` recorded them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use fancy_regex::Regex;
use serde::Deserialize;

use super::formula::Formula;
use crate::table::Table;

/// By class name. Classes of diffusers have the prefix `diffusers.`.
pub static CLASSES: Table<ClassRow> = Table::new(include_str!("../../data/classes.tsv"));
/// The members of each module, keyed by their hash.
pub static MODULES: Table<BTreeMap<String, Member>> = Table::new(include_str!("../../data/modules.tsv"));
/// By class or `model_type`.
pub static CONVERSIONS: Table<Vec<Transform>> = Table::new(include_str!("../../data/conversions.tsv"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassRow {
    pub tensors: Member,
    /// The settings that choose modules by a word, with the words that `tensors` describes.
    #[serde(default)]
    pub choices: BTreeMap<String, Vec<String>>,
    /// `base_model_prefix`, which the loader adds or removes as needed.
    #[serde(default)]
    pub prefix: String,
    /// Each is a name, the name that it is tied to, and the condition. `#` stands for the same number in both names.
    #[serde(default)]
    pub ties: Vec<(String, String, Formula)>,
    /// A module, and the row of [`CONVERSIONS`] for it.
    #[serde(default)]
    pub conversions: Vec<(String, String)>,
    /// The names that a checkpoint may lack.
    #[serde(default)]
    pub optional: Vec<Pattern>,
    /// The suffixes of the names that only training uses.
    #[serde(default)]
    pub for_training: Vec<String>,
    /// The names that the loader drops silently.
    #[serde(default)]
    pub unread: Vec<Pattern>,
    /// The suffixes of the buffers that it computes from the config.
    #[serde(default)]
    pub buffers: Vec<String>,
    /// Parts of the names that are not cast to the config's dtype.
    #[serde(default)]
    pub own_dtype: Vec<String>,
    /// The keys of padding ids that must be rows of the embedding.
    #[serde(default)]
    pub padding: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Member {
    /// A row of [`MODULES`], or `?` for anything.
    Module(String),
    Tensor(Vec<Formula>),
    Conditional {
        when: Formula,
        is: Box<Member>,
    },
    List {
        count: Formula,
        each: Box<Member>,
    },
    /// `usual`, if each of these settings holds only its words.
    ByWords {
        words: BTreeMap<String, Vec<String>>,
        usual: Box<Member>,
        other: Box<Member>,
    },
    /// The model that an Auto class builds from a nested config.
    Model {
        auto: String,
        config: String,
    },
}

/// One rename, or one conversion of several tensors.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transform {
    /// The group `g0` matches the first of the tensors that go in, and so on.
    pub from: Pattern,
    pub to: Vec<String>,
    #[serde(default)]
    pub ops: Vec<Operation>,
    /// Each input has its own new name, and none is renamed unless the first is there.
    #[serde(default)]
    pub is_group: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Stack(i64),
    Concatenate(i64),
    Split(i64),
    Transpose { axes: [i64; 2], if_needed: bool },
    Interleave { axis: i64, inverse: bool },
    Rotary { config: Option<String>, inverse: bool, only: Option<Vec<String>> },
    Unknown,
}

/// A regular expression from the library, compiled on first use.
#[derive(Deserialize)]
#[serde(from = "String")]
pub struct Pattern {
    pub text: String,
    compiled: OnceLock<Option<Regex>>,
    /// Without its tests for the end of a word, which need a backtracking engine. It matches all that the pattern does.
    loose: OnceLock<Option<Regex>>,
}

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self { text, compiled: OnceLock::new(), loose: OnceLock::new() }
    }
}

impl Pattern {
    fn compile(&self, word_end: &str) -> Option<Regex> {
        // The Unicode classes take a millisecond each to compile.
        Regex::new(&self.text.replace(r"(?!\w)", word_end).replace(r"\d", "[0-9]")).ok()
    }

    fn regex(&self) -> Option<&Regex> {
        self.compiled.get_or_init(|| self.compile("(?![0-9A-Za-z_])")).as_ref()
    }

    /// The regular expression, unless it plainly does not match `name`.
    pub fn regex_for(&self, name: &str) -> Option<&Regex> {
        let has_only_word_ends = || self.text.matches('!').count() == self.text.matches(r"(?!\w)").count();
        let loose = self.loose.get_or_init(|| has_only_word_ends().then(|| self.compile(""))?);
        loose.as_ref().is_none_or(|it| it.is_match(name).unwrap_or(true)).then(|| self.regex())?
    }

    pub fn is_in(&self, name: &str) -> bool {
        self.regex_for(name).is_some_and(|regex| regex.is_match(name).unwrap_or(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses_and_every_pattern_compiles() {
        MODULES.names().for_each(|name| assert!(MODULES.row(name).is_some(), "{name}"));
        let classes = CLASSES.names().map(|name| CLASSES.row(name).expect(name));
        let of_classes = classes.flat_map(|class| class.optional.iter().chain(&class.unread));
        let transforms = CONVERSIONS.names().flat_map(|name| CONVERSIONS.row(name).expect(name));
        let patterns: Vec<_> = of_classes.chain(transforms.map(|transform| &transform.from)).collect();
        assert!(patterns.len() > 1000);
        patterns.iter().for_each(|pattern| assert!(pattern.regex().is_some(), "{}", pattern.text));
    }
}
