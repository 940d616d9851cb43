//! Defines the settings that a file stores beside its tensors.

use std::collections::BTreeMap;
use std::fmt;

use super::{Dtype, Number, Plain, Texts};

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
    List(List),
}

/// A vocabulary has hundreds of thousands of items, so texts and numbers stay packed.
#[derive(Clone, Debug, PartialEq)]
pub enum List {
    Texts(Texts),
    /// Little-endian.
    Numbers(Dtype, Vec<u8>),
    Other(Vec<Datum>),
}

impl List {
    pub fn len(&self) -> usize {
        match self {
            Self::Texts(texts) => texts.len(),
            Self::Numbers(dtype, bytes) => bytes.len() / dtype.width(),
            Self::Other(items) => items.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, at: usize) -> Option<Datum> {
        match self {
            Self::Texts(texts) => texts.bytes(at).map(Datum::of_text),
            Self::Numbers(dtype, bytes) => {
                Some(Datum::One(Plain::Number(dtype.number(bytes.chunks_exact(dtype.width()).nth(at)?))))
            }
            Self::Other(items) => items.get(at).cloned(),
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Datum> {
        (0..self.len()).map(|at| self.get(at).unwrap_or(Datum::One(Plain::None)))
    }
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
    /// Some vocabularies hold tokens that are parts of a character.
    pub fn of_text(bytes: &[u8]) -> Self {
        Self::One(str::from_utf8(bytes).map_or_else(|_| Plain::Bytes(bytes.into()), |text| Plain::Text(text.into())))
    }

    pub fn texts(&self) -> Option<&Texts> {
        if let Self::List(List::Texts(texts)) = self { Some(texts) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::One(Plain::Text(text)) => Some(text),
            _ => None,
        }
    }

    pub fn list(&self) -> Option<&List> {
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
                let shown: Vec<_> = items.iter().take(SHOWN).map(|item| item.to_string()).collect();
                let rest = if items.len() > SHOWN { format!(", … {} in all", items.len()) } else { String::new() };
                write!(formatter, "[{}{rest}]", shown.join(", "))
            }
        }
    }
}
