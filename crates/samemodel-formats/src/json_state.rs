//! A JSON document as a model: its values under dotted paths, and its lists of numbers as tensors.

use samemodel_base::bytes::Memory;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Dtype, Item, Model, Number, Plain, Tensor, Value};
use serde_json::Value as Json;

pub fn read(file: &str, document: &Json) -> Result<Model> {
    let mut walker = Walker { file, items: Vec::new(), name_bytes: 0 };
    walker.visit(String::new(), 0, document)?;
    let mut model = Model::of(walker.items);
    super::make_names_unique(&mut model);
    Ok(model)
}

struct Walker<'a> {
    file: &'a str,
    items: Vec<Item>,
    name_bytes: u64,
}

impl Walker<'_> {
    /// The parser has bounded the depth.
    fn visit(&mut self, path: String, key_start: usize, json: &Json) -> Result<()> {
        self.name_bytes += path.len() as u64;
        limits::NAME_BYTES.check(self.file, self.name_bytes)?;
        let parent = if path.is_empty() { String::new() } else { format!("{path}.") };
        let value = match json {
            Json::Object(fields) if !fields.is_empty() => {
                return fields.iter().try_for_each(|(key, it)| self.visit(format!("{parent}{key}"), parent.len(), it));
            }
            Json::Array(items) if !items.is_empty() => match packed(items) {
                Some((dtype, bytes)) => {
                    let (shape, blob) = ([items.len() as u64], Memory::blob(self.file, bytes));
                    Value::Tensor(Tensor::contiguous(&path, dtype, shape[..].into(), blob, 0)?)
                }
                None => {
                    let mut numbered = items.iter().enumerate();
                    return numbered.try_for_each(|(at, it)| self.visit(format!("{parent}{at}"), parent.len(), it));
                }
            },
            _ => Value::Plain(plain(json)),
        };
        self.items.push(Item { key_start, ..Item::new(path, value) });
        limits::ENTRIES.check(self.file, self.items.len() as u64)
    }
}

fn plain(json: &Json) -> Plain {
    match (json, number(json)) {
        (_, Some(number)) => Plain::Number(number),
        (Json::Null, _) => Plain::None,
        (Json::Bool(flag), _) => Plain::Bool(*flag),
        (Json::String(text), _) => Plain::Text(text.as_str().into()),
        _ => Plain::symbol("empty"),
    }
}

fn number(json: &Json) -> Option<Number> {
    match json {
        Json::Number(number) => number.as_i128().map(Number::Integer).or(number.as_f64().map(Number::Real)),
        Json::String(text) if matches!(text.as_str(), "NaN" | "Infinity" | "-Infinity") => {
            text.parse().ok().map(Number::Real)
        }
        _ => None,
    }
}

/// The list as i64 or as f64, if that changes no value.
fn packed(items: &[Json]) -> Option<(Dtype, Vec<u8>)> {
    let real = |json| match number(json)? {
        Number::Real(real) => Some(real.to_le_bytes()),
        Number::Integer(integer) => i32::try_from(integer).ok().map(|small| f64::from(small).to_le_bytes()),
        Number::Complex(..) => None,
    };
    let integers: Option<Vec<_>> = items.iter().map(|json| json.as_i64().map(i64::to_le_bytes)).collect();
    let (dtype, elements) = match integers {
        Some(integers) => (Dtype::I64, integers),
        None => (Dtype::F64, items.iter().map(real).collect::<Option<_>>()?),
    };
    Some((dtype, elements.into_flattened()))
}
