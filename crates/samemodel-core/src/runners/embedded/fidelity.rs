//! What rten would run without complaint, but not as ONNX defines it.

use foldhash::HashSet;
use samemodel_base::fault::Result;
use samemodel_formats::onnx_dtype;
use samemodel_tensor::model::graph::{Attribute, Graph, Node, ValueInfo};
use samemodel_tensor::model::{Dtype, Tensor, Value};

use super::watch;
use crate::runners::values;

/// It computes f16 and f64 as f32.
const FAITHFUL: [Dtype; 6] = [Dtype::F32, Dtype::I64, Dtype::I32, Dtype::I8, Dtype::U8, Dtype::Bool];
/// Before this, broadcasting had other rules.
const OLDEST_OPSET: i64 = 7;

/// The first reason for which the graph must be left to ONNX Runtime.
pub fn obstacle(graph: &Graph) -> Result<Option<String>> {
    let opset = graph.opset("").unwrap_or_default();
    if opset < OLDEST_OPSET {
        return Ok(Some(format!("opset {opset} is too old for it")));
    }
    let graphs = graph.with_inner();
    if let Some(node) = graphs[1..].iter().flat_map(|inner| &inner.nodes).find(|node| watch::may_concern(node, opset)) {
        return Ok(Some(format!("{node} is in a subgraph or function, where its result cannot be checked")));
    }
    let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
    let outputs = graphs.iter().flat_map(|graph| &graph.outputs).map(|output| output.name.as_str());
    let mut computed_with: HashSet<_> = outputs.collect();
    for node in nodes().rev() {
        // The traced exporter wraps a Slice's bounds in these.
        let passes_on = ["Unsqueeze", "Identity", "Concat", "Reshape"].iter().any(|op| node.is(op));
        if !passes_on || node.outputs.iter().any(|output| computed_with.contains(output.as_str())) {
            computed_with.extend(operands(node));
        }
    }

    let mut declared = graph.inputs.iter().chain(&graph.outputs);
    let declared_dtype = |value: &ValueInfo| of_dtype(&value.name, value.declared_dtype()?);
    if let Some(why) = declared.find_map(declared_dtype).or_else(|| nodes().find_map(|node| of_node(node, opset))) {
        return Ok(Some(why));
    }
    let initializers = graphs.iter().flat_map(|graph| &graph.initializers).map(|it| (it.name.as_str(), &it.value));
    for (name, value) in initializers.chain(nodes().filter_map(value_attribute)) {
        let Some(tensor) = value.tensor() else { continue };
        if let Some(why) = of_dtype(name, tensor.dtype) {
            return Ok(Some(why));
        }
        if computed_with.contains(name) && has_wide_integers(name, tensor)? {
            return Ok(Some(format!("the integers of {name} need more than 32 bits")));
        }
    }
    Ok(None)
}

/// The inputs whose exact values matter. A Slice clamps its bounds, and the largest i64 is the usual "to the end".
fn operands(node: &Node) -> impl Iterator<Item = &str> {
    let only_moves_a_bound = |at: usize| node.is("Slice") && (1..=2).contains(&at);
    node.inputs.iter().enumerate().filter(move |(at, _)| !only_moves_a_bound(*at)).map(|(_, name)| name.as_str())
}

/// The tensor of a Constant or ConstantOfShape, under the name of the node's output.
fn value_attribute(node: &Node) -> Option<(&str, &Value)> {
    let [(_, Attribute::Tensor(value))] = &node.attributes[..] else { return None };
    Some((node.outputs.first()?, value))
}

fn of_dtype(name: &str, dtype: Dtype) -> Option<String> {
    (!FAITHFUL.contains(&dtype)).then(|| format!("{name} is {dtype}"))
}

pub fn cast_target(node: &Node) -> Option<Dtype> {
    let Attribute::Int(code) = node.attribute("to").or_else(|| node.attribute("dtype"))? else { return None };
    onnx_dtype(*code as u64)
}

fn of_node(node: &Node, opset: i64) -> Option<String> {
    let is_any = |words: &[&str]| words.iter().any(|word| node.op.contains(word));
    if is_any(&["Quantize", "QLinear", "Integer"]) {
        return Some(format!("{node} is quantised, and engines round such nodes differently"));
    }
    // These flattened all axes from theirs on. That is the same only for the last, which `Watch` can tell.
    if opset < 13 && is_any(&["Softmax", "Hardmax"]) && node.attribute("axis").is_none() {
        return Some(format!("{node} had another default axis in opset {opset}"));
    }
    if opset < 11 && is_any(&["Resize", "Upsample"]) {
        return Some(format!("{node} placed its samples otherwise in opset {opset}"));
    }
    of_dtype(&format!("the result of {node}"), cast_target(node)?)
}

fn has_wide_integers(name: &str, tensor: &Tensor) -> Result<bool> {
    let is_wide = |&bytes: &[u8; 8]| i32::try_from(i64::from_le_bytes(bytes)).is_err();
    Ok(tensor.dtype == Dtype::I64 && values::bytes(name, tensor)?.as_chunks().0.iter().any(is_wide))
}
