//! The settings that a file holds beside its tensors.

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
