//! The pickled objects that are plain values, and keys as text.

use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Number, Plain};

use super::flatten::Walker;
use crate::pickle::{Node, Object};

impl Walker<'_> {
    pub fn plain(&self, object: Object) -> Result<Option<Plain>> {
        let heap = self.heap;
        let whole = |bytes: &Bytes| bytes.read_vec(0, bytes.len(), limits::NAME_BYTES);
        Ok(Some(match (object, heap.node(object), heap.call(object)) {
            (Object::None, ..) => Plain::None,
            (Object::Bool(flag), ..) => Plain::Bool(flag),
            (Object::Int(value), ..) => Plain::Number(Number::Integer(value.into())),
            (Object::Float(value), ..) => Plain::Number(Number::Real(value)),
            (_, Some(Node::Text(_)), _) => Plain::Text(heap.text(object).unwrap_or_default().into()),
            (_, Some(Node::Global(_)), _) => Plain::symbol(heap.global(object).unwrap_or_default()),
            (_, Some(Node::BigInt(bytes)), _) => big_integer(bytes),
            (_, Some(Node::LongText(bytes)), _) => match String::from_utf8(whole(bytes)?) {
                Ok(text) => Plain::Text(text.into()),
                Err(error) => Plain::Bytes(error.into_bytes().into()),
            },
            (.., Some(("builtins.complex", &[Object::Float(real), Object::Float(imaginary)]))) => {
                Plain::Number(Number::Complex(real, imaginary))
            }
            (.., Some((class, parts)))
                if class.starts_with("pathlib.")
                    && parts.len() < 256
                    && parts.iter().all(|&part| heap.text(part).is_some()) =>
            {
                Plain::Text(parts.iter().filter_map(|&part| heap.text(part)).join("/").replacen("//", "/", 1).into())
            }
            _ => match self.rebuilder.bytes(object)? {
                Some(bytes) => Plain::Bytes(whole(&bytes)?.into()),
                None => return self.rebuilder.numpy_scalar(&self.path, object),
            },
        }))
    }

    /// A dict key or set member as text.
    pub fn key(&mut self, object: Object, depth: u64) -> Result<String> {
        self.count_visits(1)?;
        limits::NESTING.check(self.rebuilder.file, depth)?;
        let heap = self.heap;
        let (name, parts) = match (self.plain(object)?, heap.sequence(object), heap.call(object)) {
            (Some(Plain::Text(text) | Plain::Symbol(text)), ..) => (text.into(), None),
            (Some(plain), ..) => (plain.to_string(), None),
            (_, Some(parts), _) => (String::new(), Some(parts)),
            (.., Some((class, parts))) => (class.to_owned(), Some(parts)),
            _ => ("object".to_owned(), None),
        };
        self.count_text(name.len())?;
        let Some(parts) = parts else { return Ok(name) };
        let parts: Vec<_> = parts.iter().map(|&part| self.key(part, depth + 1)).collect::<Result<_>>()?;
        Ok(format!("{name}({})", parts.join(", ")))
    }
}

fn big_integer(bytes: &[u8]) -> Plain {
    if bytes.len() > 16 {
        return Plain::symbol(format!("0x{:02x}", bytes.iter().rev().format("")));
    }
    let sign = bytes.last().map_or(0, |&byte| i128::from(byte as i8) >> 8);
    Plain::Number(Number::Integer(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i128::from(byte))))
}
