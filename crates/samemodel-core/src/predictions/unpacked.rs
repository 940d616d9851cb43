//! Reads a safetensors, PyTorch or NumPy file as rows, by converting it to JSON.

use std::fmt::Write;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Class, Dtype, Model, Number, Plain, Region, Tensor, Value};

use super::json;
use super::table::{IdField, Table};

pub fn read(file: &str, model: &Model, id_field: IdField) -> Result<Table> {
    let size = |tensor: &Tensor| tensor.shape().iter().fold(1, |size, &axis| axis.max(1).saturating_mul(size));
    let elements = model.tensors().map(|(_, tensor)| size(tensor)).fold(0, u64::saturating_add);
    limits::UNPACKED_ELEMENTS.check(file, elements)?;
    let mut writer = Writer { file, json: String::new() };
    writer.members(&model.items.iter().map(|item| (item.name.as_str(), &item.value)).collect_vec(), 0)?;
    let (_, table) = json::read(file, &writer.json, false, id_field)?;
    Ok(Table { is_single_precision: model.tensors().any(|(_, tensor)| tensor.dtype == Dtype::F32), ..table })
}

/// Looks at the ids alone, since the other tensors may be too large to unpack.
pub fn check_ids(file: &str, model: &Model, id_field: IdField) -> Result<()> {
    let ids = model.items.iter().filter(|item| item.name.split('.').any(|key| id_field.is(key))).cloned().collect_vec();
    match id_field {
        IdField::Named(name) if ids.is_empty() => {
            Err(Fault::error(Code::NoId, format!("{file} holds nothing named `{name}`. Check --id-field.")))
        }
        // Ids that cannot be unpacked, such as NumPy's strings, are still compared as values.
        _ => read(file, &Model::of(ids), id_field).map_or(Ok(()), |mut table| table.find_ids(id_field)),
    }
}

struct Writer<'a> {
    file: &'a str,
    json: String,
}

impl Writer<'_> {
    /// Nests values by their dotted paths.
    fn members(&mut self, values: &[(&str, &Value)], depth: u64) -> Result<()> {
        limits::NESTING.check(self.file, depth)?;
        if let [("", value)] = values {
            return self.value(value);
        }
        fn split(path: &str) -> (&str, &str) {
            path.split_once('.').unwrap_or((path, ""))
        }
        let groups = || values.chunk_by(|a, b| split(a.0).0 == split(b.0).0).map(|group| (split(group[0].0).0, group));
        let is_list = groups().enumerate().all(|(at, (key, _))| key == at.to_string());
        self.json.push(if is_list { '[' } else { '{' });
        for (at, (key, group)) in groups().enumerate() {
            self.json.extend((at > 0).then_some(','));
            if !is_list {
                write!(self.json, "{}:", serde_json::Value::from(key)).ok();
            }
            self.members(&group.iter().map(|&(path, value)| (split(path).1, value)).collect_vec(), depth + 1)?;
        }
        self.json.push(if is_list { ']' } else { '}' });
        Ok(())
    }

    fn value(&mut self, value: &Value) -> Result<()> {
        let json = match value {
            Value::Tensor(tensor) if tensor.is_readable() && tensor.dtype.class() != Class::Opaque => {
                let bytes = tensor.read_buffer(&Region::whole(tensor.shape()))?;
                return self.elements(tensor.dtype, tensor.shape(), &bytes);
            }
            Value::Plain(Plain::Number(number)) => return self.number(*number),
            Value::Plain(Plain::None) => serde_json::Value::Null,
            Value::Plain(Plain::Bool(flag)) => (*flag).into(),
            Value::Plain(Plain::Text(text)) => text.as_ref().into(),
            Value::Plain(Plain::Symbol(symbol)) if **symbol == *"empty" => serde_json::json!([]),
            _ => return Err(self.refusal()),
        };
        write!(self.json, "{json}").ok();
        Ok(())
    }

    fn elements(&mut self, dtype: Dtype, shape: &[u64], bytes: &[u8]) -> Result<()> {
        let Some((&count, inner)) = shape.split_first() else {
            return match dtype {
                Dtype::Bool => self.value(&Value::Plain(Plain::Bool(bytes != [0]))),
                _ => self.number(dtype.number(bytes)),
            };
        };
        self.json.push('[');
        let step = bytes.len() / count.max(1) as usize;
        for at in 0..count as usize {
            self.json.extend((at > 0).then_some(','));
            self.elements(dtype, inner, &bytes[at * step..][..step])?;
        }
        self.json.push(']');
        Ok(())
    }

    fn number(&mut self, number: Number) -> Result<()> {
        let written = match number {
            Number::Integer(value) => write!(self.json, "{value}"),
            Number::Real(f64::INFINITY) => self.json.write_str("Infinity"),
            Number::Real(f64::NEG_INFINITY) => self.json.write_str("-Infinity"),
            Number::Real(value) => write!(self.json, "{value:?}"),
            Number::Complex(..) => Err(std::fmt::Error),
        };
        written.map_err(|_| self.refusal())
    }

    fn refusal(&self) -> Fault {
        let advice = "it holds values that cannot be compared with text. Save both sides in one format.";
        Fault::unsupported(self.file, advice)
    }
}
