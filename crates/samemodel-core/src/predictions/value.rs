//! Flattens rows into scalar values, and parses the text of cells.

use std::borrow::Cow;
use std::fmt;

use jiter::{JsonError, JsonValue};
use samemodel_tensor::model::{Number, Plain};

pub struct Leaf<'a> {
    /// Dotted, with the indexes of lists as segments. Empty for an answer without a name.
    pub path: String,
    pub value: Scalar<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Number(Number),
    Text(Cow<'a, str>),
    /// An empty list or object, as JSON spells it.
    Empty(&'static str),
    /// From CSV or plain text, which have no types.
    Cell {
        text: &'a str,
        decimal_comma: bool,
    },
}

/// Adds the values of a JSON text, under `path`.
pub fn flatten<'a>(path: String, json: &'a str, leaves: &mut Vec<Leaf<'a>>) -> Result<(), JsonError> {
    JsonValue::parse(json.as_bytes(), true).map(|value| walk(path, &value, leaves))
}

fn walk<'a>(path: String, value: &JsonValue<'a>, leaves: &mut Vec<Leaf<'a>>) {
    let value = match value {
        JsonValue::Null => Scalar::Null,
        JsonValue::Bool(flag) => Scalar::Bool(*flag),
        JsonValue::Int(number) => Scalar::Number(Number::Integer((*number).into())),
        JsonValue::BigInt(number) => i128::try_from(number)
            .map_or_else(|_| Scalar::Text(number.to_string().into()), |it| Scalar::Number(Number::Integer(it))),
        JsonValue::Float(number) => Scalar::Number(Number::Real(*number)),
        JsonValue::Str(text) => Scalar::Text(text.clone()),
        JsonValue::Array(items) if items.is_empty() => Scalar::Empty("[]"),
        JsonValue::Object(members) if members.is_empty() => Scalar::Empty("{}"),
        JsonValue::Array(items) => {
            return items.iter().enumerate().for_each(|(at, item)| walk(below(&path, &at.to_string()), item, leaves));
        }
        JsonValue::Object(members) => {
            return members.iter().for_each(|(key, member)| walk(below(&path, key), member, leaves));
        }
    };
    leaves.push(Leaf { path, value });
}

pub fn below(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { [path, key].join(".") }
}

/// Parses `text` as a number. Text with leading zeros, such as 007, or with too many digits is an identifier instead.
pub fn number(text: &str, decimal_comma: bool) -> Option<Number> {
    let text = text.trim();
    let digits = text.trim_start_matches(['-', '+']).as_bytes();
    match digits {
        [b'0', b'0'..=b'9', ..] => None,
        _ if digits.iter().all(u8::is_ascii_digit) => text.parse().ok().map(Number::Integer),
        _ => {
            let real: f64 = if decimal_comma { text.replace(',', ".").parse() } else { text.parse() }.ok()?;
            (real.is_finite() || digits[0].is_ascii_alphabetic()).then_some(Number::Real(real))
        }
    }
}

impl<'a> Leaf<'a> {
    /// The values in a cell that holds several: numbers between spaces or commas or, if `as_json`, any JSON.
    pub fn parts(&self, as_json: bool) -> Option<Vec<Self>> {
        let Scalar::Cell { text, decimal_comma } = self.value else { return None };
        let (text, mut parts) = (text.trim(), Vec::new());
        let is_number = |leaf: &Self| matches!(leaf.value, Scalar::Number(_));
        if text.starts_with(['[', '{']) && flatten(self.path.clone(), text, &mut parts).is_ok() {
            return (as_json || text.starts_with('[') && parts.iter().all(is_number)).then_some(parts);
        }
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let words = list.unwrap_or(text).split_whitespace().enumerate();
        let part = |(at, word): (usize, &str)| {
            let value = Scalar::Number(number(word, decimal_comma)?);
            Some(Self { path: below(&self.path, &at.to_string()), value })
        };
        let is_list = list.is_some() || text.contains([' ', '\t']);
        is_list.then(|| words.map(part).collect::<Option<Vec<_>>>()).flatten().filter(|parts| !parts.is_empty())
    }
}

impl Scalar<'_> {
    pub fn as_id(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Null | Self::Empty(_) | Self::Cell { text: "", .. } => None,
            Self::Text(text) => Some(text.as_ref().into()),
            Self::Cell { text, .. } => Some((*text).into()),
            Self::Bool(_) | Self::Number(_) => Some(self.to_string().into()),
        }
    }

    /// Parses a cell as a value of the type of `other`, if possible.
    pub fn read_like(&self, other: &Scalar) -> Cow<'_, Self> {
        let Self::Cell { text, decimal_comma } = *self else { return Cow::Borrowed(self) };
        let spells = |words: &[&str]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        Cow::Owned(match (other, number(text, decimal_comma)) {
            (Scalar::Text(_), _) => Self::Text(text.into()),
            (Scalar::Null, _) if spells(&["", "null", "none", "nan", "na"]) => Self::Null,
            (Scalar::Bool(_), _) if spells(&["true", "false"]) => Self::Bool(spells(&["true"])),
            (_, Some(number)) => Self::Number(number),
            // pandas writes NaN as an empty cell.
            (Scalar::Number(_), _) if text.is_empty() => Self::Number(Number::Real(f64::NAN)),
            (Scalar::Cell { text: other, .. }, _) if text.is_empty() && other.eq_ignore_ascii_case("nan") => {
                Self::Number(Number::Real(f64::NAN))
            }
            _ => Self::Text(text.into()),
        })
    }

    pub fn is_nan(&self) -> bool {
        match self {
            Self::Number(number) => number.parts().0.is_nan(),
            Self::Cell { text, .. } => text.trim().eq_ignore_ascii_case("nan"),
            _ => false,
        }
    }

    /// Whether it represents a missing answer.
    pub fn is_void(&self) -> bool {
        match self {
            Self::Null | Self::Empty(_) => true,
            Self::Text(text) => text.trim().is_empty(),
            Self::Cell { text, .. } if text.trim().is_empty() => true,
            _ => self.is_nan(),
        }
    }
}

impl fmt::Display for Scalar<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => formatter.write_str("null"),
            Self::Bool(flag) => flag.fmt(formatter),
            Self::Number(number) => Plain::Number(*number).fmt(formatter),
            Self::Empty(text) => formatter.write_str(text),
            Self::Cell { text, decimal_comma } if number(text, *decimal_comma).is_some() => formatter.write_str(text),
            Self::Cell { text, .. } => Plain::Text((*text).into()).fmt(formatter),
            Self::Text(text) => Plain::Text(text.as_ref().into()).fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_not_numbers() {
        for code in ["007", "-01", "", "-", "1e999", "1,5", "1_000", &"9".repeat(40)] {
            assert_eq!(number(code, false), None, "{code}");
        }
        assert_eq!(number(" 0,5", true), Some(Number::Real(0.5)));
        assert_eq!(number("-inf", false), Some(Number::Real(f64::NEG_INFINITY)));
        assert_eq!(number("9007199254740993", false), Some(Number::Integer((1 << 53) + 1)));
    }
}
