//! ONNX models. The field numbers are those of onnx.proto.

mod attribute;
mod graph;
mod packed;
mod tensor;
pub(super) mod wire;

use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Fault, Result};
use samemodel_tensor::model::graph::Graph;
use samemodel_tensor::model::{Item, Model, Value};

use super::Parsed;
use crate::{Format, Signature};
use tensor::SideFiles;
pub use tensor::whole_byte_dtype;
use wire::Payload::{Delimited, Varint};
use wire::{Wire, leading_varint};

pub(crate) const FORMAT: Format = Format { signature: Signature::Onnx, recognises, read };

/// Protobuf has no magic number, so the first fields must be those of a model.
pub fn recognises(head: &[u8]) -> bool {
    let (mut rest, mut fields) = (head, 0);
    while let [tag, after @ ..] = rest
        && let Some((value, length)) = leading_varint(after)
    {
        let after = &after[length..];
        let skipped = match (tag >> 3, tag & 7) {
            (1, 0) if fields == 0 => 0,
            (5, 0) => 0,
            (2..=4, 2) if value < 256 => value,
            (6 | 8 | 14, 2) if fields > 0 => value,
            (7, 2) => return fields > 0 || after.starts_with(&[0x0a]),
            _ => return false,
        };
        (rest, fields) = (after.get(skipped as usize..).unwrap_or_default(), fields + 1);
    }
    fields > 1 && head[0] == 0x08
}

/// Side files are looked for in `folder`.
pub fn read(file: &Bytes, folder: Option<&Folder>) -> Result<Parsed> {
    let (mut graph, mut has_graph, mut sides) = (Graph::default(), false, SideFiles::new(folder));
    let (mut wire, mut keys) = (Wire::new(file), Vec::new());
    wire.message(file.len(), |wire, number, payload| {
        match (number, payload) {
            (1, Varint(version)) => graph.ir_version = version as i64,
            (2, Delimited(length)) => graph.producer = wire.text(length)?,
            (7, Delimited(length)) => {
                graph::read_into(&mut graph, wire, length, &mut sides)?;
                has_graph = true;
            }
            (8, Delimited(length)) => wire.push(&mut graph.opsets, |wire| graph::opset(wire, length))?,
            (14, Delimited(length)) => wire.push(&mut keys, |wire| Ok(wire.entry(length)?.0))?,
            (25, Delimited(length)) => {
                wire.push(&mut graph.functions, |wire| graph::function(wire, length, &mut sides))?;
            }
            _ => {}
        }
        Ok(())
    })?;
    if !has_graph {
        return Err(Fault::truncated(file.name(), "it starts as an ONNX model, but has no graph"));
    }
    // The opsets follow the graph, so a file that was cut just there is still valid protobuf.
    if graph.ir_version >= 3 && graph.opsets.is_empty() {
        return Err(Fault::damaged(file.name(), "it imports no opset, as when its end is cut off"));
    }
    wire.irregularities.extend((!keys.iter().all_unique()).then_some("A metadata key is repeated"));
    graph.irregularities = wire.irregularities.into_iter().collect();
    graph.side_files = sides.locations();
    let constants = graph.with_inner().into_iter().flat_map(Graph::constants);
    let item = |(name, value): (&str, &Value)| Item {
        incidental: value.tensor().is_none(),
        ..Item::new(name.to_owned(), value.clone())
    };
    let items = constants.map(item).collect();
    let model = Model { graph: Some(Arc::new(graph)), ..Model::of(items) };
    Ok(Parsed { side_files: sides.into_files(), ..Parsed::new("onnx", model) })
}
