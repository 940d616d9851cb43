//! The attributes of a node.

use samemodel_base::bytes::Memory;
use samemodel_base::fault::Result;
use samemodel_tensor::model::graph::{Attribute, Graph};
use samemodel_tensor::model::{Dtype, Tensor, Value};

use super::graph;
use super::tensor::{self, SideFiles};
use super::wire::Payload::{Delimited, Fixed32, Varint};
use super::wire::Wire;

/// The field that holds the value, for each attribute type from 1 on.
const FIELD_OF_TYPE: [u64; 14] = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 22, 23, 14, 15];

#[derive(Default)]
struct Fields {
    floats: Vec<f32>,
    ints: Vec<i64>,
    texts: Vec<Vec<u8>>,
    tensors: Vec<Value>,
    graphs: Vec<Graph>,
}

pub fn read(wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<(String, Attribute)> {
    let (mut name, mut reference, mut fields) = (String::new(), String::new(), Fields::default());
    // Files of the first IR version declare no type, so the field that is present tells it.
    let (mut field, mut is_mixed, mut is_typed) = (None, false, false);
    wire.message(length, |wire, number, payload| {
        let implied = match (number, payload) {
            (20, Varint(code)) => FIELD_OF_TYPE.get((code as usize).wrapping_sub(1)).copied(),
            _ => FIELD_OF_TYPE.contains(&number).then_some(number),
        };
        is_typed |= number == 20;
        is_mixed |= implied.is_some_and(|implied| *field.get_or_insert(implied) != implied);
        match (number, payload) {
            (1, Delimited(length)) => wire.text(length).map(|text| name = text),
            (21, Delimited(length)) => wire.text(length).map(|text| reference = text),
            (2, Fixed32(_)) | (7, _) => wire.floats(payload, &mut fields.floats),
            (3, Varint(_)) | (8, _) => wire.integers(payload, &mut fields.ints),
            (4 | 9 | 14 | 15, Delimited(length)) => wire.push(&mut fields.texts, |wire| wire.bytes(length)),
            (5 | 10, Delimited(length)) => {
                wire.push(&mut fields.tensors, |wire| Ok(tensor::dense(wire, length, sides)?.value))
            }
            (22 | 23, Delimited(length)) => {
                wire.push(&mut fields.tensors, |wire| Ok(tensor::sparse(wire, length, sides)?.value))
            }
            (6 | 11, Delimited(length)) => wire.push(&mut fields.graphs, |wire| {
                let mut graph = Graph::default();
                graph::read_into(&mut graph, wire, length, sides).map(|()| graph)
            }),
            _ => Ok(()),
        }
    })?;
    wire.irregularities.extend((!is_typed).then_some("An attribute declares no type"));
    let attribute = match field {
        _ if !reference.is_empty() => Some(Attribute::Reference(reference)),
        Some(field) if !is_mixed => fields.into_attribute(field),
        _ => None,
    };
    Ok((name, attribute.unwrap_or(Attribute::Malformed)))
}

impl Fields {
    /// A writer may leave out a scalar that is zero.
    fn into_attribute(mut self, field: u64) -> Option<Attribute> {
        Some(match field {
            2 => Attribute::Float(self.floats.pop().unwrap_or_default()),
            3 => Attribute::Int(self.ints.pop().unwrap_or_default()),
            4 => Attribute::Text(self.texts.pop().unwrap_or_default()),
            5 | 22 if self.tensors.len() == 1 => Attribute::Tensor(self.tensors.pop()?),
            6 if self.graphs.len() == 1 => Attribute::Graph(Box::new(self.graphs.pop()?)),
            7 => Attribute::Floats(self.floats),
            8 => Attribute::Ints(self.ints),
            9 => Attribute::Texts(self.texts),
            10 | 23 => Attribute::Tensors(self.tensors),
            11 => Attribute::Graphs(self.graphs),
            14 | 15 => Attribute::Types(self.texts.concat()),
            _ => return None,
        })
    }
}

/// A Constant node may give its value as a number or a list.
pub fn make_tensor(attribute: &mut Attribute, file: &str) -> Result<()> {
    let numbers = |dtype: Dtype, shape: &[u64], bytes: Vec<u8>| {
        Tensor::contiguous("a constant", dtype, shape.into(), Memory::blob(file, bytes), 0).map(Value::Tensor)
    };
    let value = match &*attribute {
        Attribute::Float(value) => numbers(Dtype::F32, &[], value.to_le_bytes().into())?,
        Attribute::Int(value) => numbers(Dtype::I64, &[], value.to_le_bytes().into())?,
        Attribute::Floats(values) => {
            numbers(Dtype::F32, &[values.len() as u64], values.iter().flat_map(|it| it.to_le_bytes()).collect())?
        }
        Attribute::Ints(values) => {
            numbers(Dtype::I64, &[values.len() as u64], values.iter().flat_map(|it| it.to_le_bytes()).collect())?
        }
        Attribute::Text(text) => tensor::strings(&[], std::slice::from_ref(text)),
        Attribute::Texts(texts) => tensor::strings(&[texts.len() as u64], texts),
        _ => return Ok(()),
    };
    *attribute = Attribute::Tensor(value);
    Ok(())
}
