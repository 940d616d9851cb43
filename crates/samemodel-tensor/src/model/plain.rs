//! Defines non-tensor values: steps, learning rates, names, flags.

use std::fmt;

use super::Number;

#[derive(Clone, Debug, PartialEq)]
pub enum Plain {
    None,
    Bool(bool),
    Number(Number),
    Text(Box<str>),
    Bytes(Box<[u8]>),
    /// Something known only by its description, such as a class or an empty list.
    Symbol(Box<str>),
}

impl Plain {
    pub fn symbol(description: impl Into<Box<str>>) -> Self {
        Self::Symbol(description.into())
    }

    pub fn number(&self) -> Option<Number> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Bool(flag) => Some(Number::Integer((*flag).into())),
            _ => None,
        }
    }

    /// Bytes held on the heap.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Symbol(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 0,
        }
    }
}

impl fmt::Display for Plain {
    /// Long text is cut, since this is for reports.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 80;
        match self {
            Self::None => formatter.write_str("None"),
            Self::Bool(flag) => write!(formatter, "{flag}"),
            Self::Number(Number::Integer(value)) => write!(formatter, "{value}"),
            Self::Number(Number::Real(value)) => write!(formatter, "{value:?}"),
            Self::Number(Number::Complex(real, imaginary)) => write!(formatter, "({real:?}{imaginary:+?}j)"),
            Self::Text(text) if text.chars().nth(SHOWN).is_some() => write!(formatter, "\"{text:.SHOWN$}…\""),
            Self::Text(text) => write!(formatter, "\"{text}\""),
            Self::Bytes(bytes) => write!(formatter, "{} bytes with CRC {:08x}", bytes.len(), crc32fast::hash(bytes)),
            Self::Symbol(text) => write!(formatter, "{text:.SHOWN$}"),
        }
    }
}
