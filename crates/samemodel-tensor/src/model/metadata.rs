//! Defines the settings that a file stores beside its tensors.

use std::collections::BTreeMap;
use std::fmt;

use super::{Number, Plain};

/// GGUF's keys and values.
#[derive(Default)]
pub struct Metadata {
    /// The file that states them.
    pub file: String,
    pub values: BTreeMap<String, Datum>,
}

/// The settings of a Hugging Face model that determine its tensors' layout in GGUF.
#[derive(Clone, Default)]
pub struct GgufLayoutSettings {
    pub model_type: Option<String>,
    /// Its numbers, under GGUF's keys.
    pub sizes: BTreeMap<String, f64>,
    /// How many rows of the embedding its tokenizer uses. Computed only where rows have been dropped.
    pub tokens: Option<u64>,
    /// It has a head, and declares that it is not tied to the embedding.
    pub is_untied: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    One(Plain),
    List(Vec<Datum>),
}

impl Metadata {
    pub fn get(&self, key: &str) -> Option<&Datum> {
        self.values.get(key)
    }

    pub fn architecture(&self) -> Option<&str> {
        self.get("general.architecture")?.text()
    }
}

impl Datum {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::One(Plain::Text(text)) => Some(text),
            _ => None,
        }
    }

    pub fn list(&self) -> Option<&[Self]> {
        match self {
            Self::List(items) => Some(items),
            Self::One(_) => None,
        }
    }

    pub fn count(&self) -> Option<u64> {
        match self {
            Self::One(Plain::Number(Number::Integer(count))) => (*count).try_into().ok(),
            _ => None,
        }
    }
}

impl fmt::Display for Datum {
    /// A long list is cut, since this is for reports.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        match self {
            Self::One(Plain::Number(Number::Real(wide))) if f64::from(*wide as f32) == *wide => {
                write!(formatter, "{:?}", *wide as f32)
            }
            Self::One(plain) => plain.fmt(formatter),
            Self::List(items) => {
                let shown: Vec<_> = items.iter().take(SHOWN).map(Self::to_string).collect();
                let rest = if items.len() > SHOWN { format!(", … {} in all", items.len()) } else { String::new() };
                write!(formatter, "[{}{rest}]", shown.join(", "))
            }
        }
    }
}
