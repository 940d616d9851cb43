//! Graphs, functions, nodes and the declarations of values.

use samemodel_base::fault::Result;
use samemodel_tensor::model::graph::{Dim, Graph, Kind, Metadata, Node, ValueInfo};

use super::attribute;
use super::tensor::{self, SideFiles};
use super::wire::Payload::{Delimited, Varint};
use super::wire::Wire;

/// Notes that are long, and say nothing of where a tensor came from.
const BULKY_METADATA: [&str; 2] = ["pkg.torch.onnx.stack_trace", "pkg.torch.onnx.fx_node"];

/// Protobuf merges a message that is given twice, so this adds to `graph`.
pub fn read_into(graph: &mut Graph, wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<()> {
    wire.message(length, |wire, number, payload| {
        let Delimited(length) = payload else { return Ok(()) };
        match number {
            1 => wire.push(&mut graph.nodes, |wire| node(wire, length, sides)),
            2 => wire.text(length).map(|name| graph.name = name),
            5 => wire.push(&mut graph.initializers, |wire| tensor::dense(wire, length, sides)),
            11 => wire.push(&mut graph.inputs, |wire| value_info(wire, length)),
            12 => wire.push(&mut graph.outputs, |wire| value_info(wire, length)),
            13 => wire.push(&mut graph.value_info, |wire| value_info(wire, length)),
            15 => wire.push(&mut graph.initializers, |wire| tensor::sparse(wire, length, sides)),
            _ => Ok(()),
        }
    })
}

pub fn function(wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<(String, Graph)> {
    let (mut function_domain, mut body) = (String::new(), Graph::default());
    wire.message(length, |wire, number, payload| {
        let Delimited(length) = payload else { return Ok(()) };
        let untyped = |wire: &mut Wire| Ok(ValueInfo { name: wire.text(length)?, ..ValueInfo::default() });
        match number {
            1 => wire.text(length).map(|name| body.name = name),
            4 => wire.push(&mut body.inputs, untyped),
            5 => wire.push(&mut body.outputs, untyped),
            7 => wire.push(&mut body.nodes, |wire| node(wire, length, sides)),
            9 => wire.push(&mut body.opsets, |wire| opset(wire, length)),
            10 => domain(wire, length).map(|domain| function_domain = domain),
            _ => Ok(()),
        }
    })?;
    Ok((function_domain, body))
}

pub fn opset(wire: &mut Wire, length: u64) -> Result<(String, i64)> {
    let mut opset = (String::new(), 0);
    wire.message(length, |wire, number, payload| {
        match (number, payload) {
            (1, Delimited(length)) => opset.0 = domain(wire, length)?,
            (2, Varint(version)) => opset.1 = version as i64,
            _ => {}
        }
        Ok(())
    })?;
    Ok(opset)
}

fn domain(wire: &mut Wire, length: u64) -> Result<String> {
    wire.text(length).map(|domain| if domain == "ai.onnx" { String::new() } else { domain })
}

fn node(wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<Node> {
    let mut node = Node::default();
    wire.message(length, |wire, number, payload| {
        let Delimited(length) = payload else { return Ok(()) };
        match number {
            1 => wire.push(&mut node.inputs, |wire| wire.text(length)),
            2 => wire.push(&mut node.outputs, |wire| wire.text(length)),
            3 => wire.text(length).map(|name| node.name = name),
            4 => wire.text(length).map(|op| node.op = op),
            5 => wire.push(&mut node.attributes, |wire| attribute::read(wire, length, sides)),
            7 => wire.text(length).map(|domain| node.domain = domain),
            9 => note(wire, length, &mut node.metadata),
            _ => Ok(()),
        }
    })?;
    if node.domain == "ai.onnx" {
        wire.irregularities.insert("A node names the default domain ai.onnx, where it must leave that empty");
        node.domain.clear();
    }
    if node.is("Constant") {
        node.attributes.iter_mut().try_for_each(|(_, value)| attribute::make_tensor(value, wire.file().name()))?;
    }
    Ok(node)
}

fn note(wire: &mut Wire, length: u64, metadata: &mut Metadata) -> Result<()> {
    let entry = wire.entry(length)?;
    if BULKY_METADATA.contains(&&*entry.0) { Ok(()) } else { wire.push(metadata, |_| Ok(entry)) }
}

fn value_info(wire: &mut Wire, length: u64) -> Result<ValueInfo> {
    let mut info = ValueInfo::default();
    wire.message(length, |wire, number, payload| match (number, payload) {
        (1, Delimited(length)) => wire.text(length).map(|name| info.name = name),
        (2, Delimited(length)) => kind(wire, length).map(|kind| info.kind = kind),
        (4, Delimited(length)) => note(wire, length, &mut info.metadata),
        _ => Ok(()),
    })?;
    Ok(info)
}

fn kind(wire: &mut Wire, length: u64) -> Result<Kind> {
    let mut kind = Kind::Undeclared;
    wire.message(length, |wire, number, payload| {
        kind = match (number, payload) {
            (1, Delimited(length)) => tensor_kind(wire, length)?,
            (4, _) => Kind::Other("sequence"),
            (5, _) => Kind::Other("map"),
            (7, _) => Kind::Other("opaque"),
            (8, _) => Kind::Other("sparse tensor"),
            (9, _) => Kind::Other("optional"),
            _ => return Ok(()),
        };
        Ok(())
    })?;
    Ok(kind)
}

fn tensor_kind(wire: &mut Wire, length: u64) -> Result<Kind> {
    let (mut code, mut shape) = (0, None);
    wire.message(length, |wire, number, payload| {
        match (number, payload) {
            (1, Varint(given)) => code = given,
            (2, Delimited(length)) => {
                let dims = shape.get_or_insert_default();
                wire.message(length, |wire, number, payload| match (number, payload) {
                    (1, Delimited(length)) => wire.push(dims, |wire| dim(wire, length)),
                    _ => Ok(()),
                })?;
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(if code == 0 { Kind::Undeclared } else { Kind::Tensor { dtype: tensor::whole_byte_dtype(code), shape } })
}

fn dim(wire: &mut Wire, length: u64) -> Result<Dim> {
    let mut dim = Dim::Unknown;
    wire.message(length, |wire, number, payload| {
        match (number, payload) {
            // Some exporters write -1 for a length that is open.
            (1, Varint(length)) if length as i64 >= 0 => dim = Dim::Fixed(length),
            (2, Delimited(length @ 1..)) => dim = Dim::Symbolic(wire.text(length)?),
            _ => {}
        }
        Ok(())
    })?;
    Ok(dim)
}
