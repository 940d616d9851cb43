//! What only a run can show: integers that outgrow rten's 32 bits, an old Softmax over several axes, and the values
//! on which a few of its operators go their own way.

use foldhash::{HashMap, HashSet};
use rten::Value;
use rten_tensor::prelude::*;
use samemodel_tensor::model::Dtype;
use samemodel_tensor::model::graph::{Attribute, Graph, Node};

use super::fidelity::cast_target;

/// The last two may give anything.
const MAKERS_OF_INTEGERS: [&str; 7] = ["Shape", "Size", "ArgMax", "ArgMin", "NonZero", "If", "Loop"];
const ARITHMETIC: [&str; 11] =
    ["Add", "Sub", "Sum", "Mul", "Pow", "CumSum", "ReduceSum", "ReduceMean", "ReduceProd", "MatMul", "Einsum"];

pub struct Watch<'a> {
    /// Nodes whose integer result may be larger than their operands.
    growing: Vec<&'a Node>,
    old_softmaxes: Vec<&'a Node>,
    quirky: Vec<&'a Node>,
}

impl<'a> Watch<'a> {
    pub fn over(graph: &'a Graph) -> Self {
        let is_integer = |dtype| matches!(dtype, Some(Dtype::I64 | Dtype::I32));
        let inputs = graph.inputs.iter().filter(|it| is_integer(it.declared_dtype())).map(|it| it.name.as_str());
        let constants = graph.constants().filter(|(_, value)| is_integer(value.tensor().map(|it| it.dtype)));
        let mut integers: HashSet<&str> = inputs.chain(constants.map(|(name, _)| name)).collect();
        let mut growing = Vec::new();
        for node in &graph.nodes {
            let takes_integers = |at: usize| node.inputs.get(at).is_some_and(|input| integers.contains(&**input));
            let gives_integers = match (node.op.as_str(), node.attribute("value")) {
                ("Cast", _) => is_integer(cast_target(node)),
                ("ConstantOfShape", Some(Attribute::Tensor(fill))) => is_integer(fill.tensor().map(|it| it.dtype)),
                ("ConstantOfShape", _) => false,
                ("Where" | "CastLike", _) => takes_integers(1),
                (op, _) => MAKERS_OF_INTEGERS.contains(&op) || takes_integers(0),
            };
            if gives_integers && (ARITHMETIC.contains(&&*node.op) || node.op.starts_with("Cast") && !takes_integers(0))
            {
                growing.push(node);
            }
            // The second output of TopK or MaxPool holds indices.
            let has_indices = node.is("TopK") || node.is("MaxPool");
            let outputs = node.outputs.iter().enumerate().filter(|(at, _)| gives_integers || has_indices && *at == 1);
            integers.extend(outputs.map(|(_, name)| name.as_str()));
        }
        let opset = graph.opset("").unwrap_or_default();
        let quirky = graph.nodes.iter().filter(|node| has_quirk(node)).collect();
        Self { growing, quirky, old_softmaxes: graph.nodes.iter().filter(|node| is_old_softmax(node, opset)).collect() }
    }

    /// The values that `obstacle` needs.
    pub fn values(&self) -> impl Iterator<Item = &'a str> {
        let inputs = self.growing.iter().chain(&self.old_softmaxes).chain(&self.quirky).flat_map(|node| &node.inputs);
        inputs.map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn obstacle(&self, values: &HashMap<&str, Value>) -> Option<String> {
        let operands = |node: &Node| node.inputs.iter().filter_map(|name| values.get(&**name)).collect::<Vec<_>>();
        let overflows = |node: &&&Node| bound(&node.op, &operands(node)) > f64::from(i32::MAX);
        if let Some(node) = self.growing.iter().find(overflows) {
            return Some(format!("the integers of {node} may need more than 32 bits"));
        }
        if let Some(why) = self.quirky.iter().find_map(|node| quirk_met(node, operands(node).first()?)) {
            return Some(why);
        }
        let spans_axes = |node: &&&Node| operands(node).iter().any(|it| axis(node) + 1 != it.ndim() as i64);
        self.old_softmaxes.iter().find(spans_axes).map(|node| format!("{node} spans several axes in its opset"))
    }
}

/// Whether a node might need watching, whatever its operands are.
pub fn may_concern(node: &Node, opset: i64) -> bool {
    let makes_integers = matches!(cast_target(node), Some(Dtype::I64 | Dtype::I32)) || node.is("CastLike");
    ARITHMETIC.contains(&&*node.op) || makes_integers || is_old_softmax(node, opset) || has_quirk(node)
}

fn has_quirk(node: &Node) -> bool {
    ["Sign", "ArgMax", "ArgMin"].iter().any(|op| node.is(op))
        || node.is("Cast") && cast_target(node) == Some(Dtype::Bool)
}

fn quirk_met(node: &Node, operand: &Value) -> Option<String> {
    let values = numbers(operand);
    let (is_met, what) = match node.op.as_str() {
        "Sign" => (values.contains(&0.0), "the sign of zero"),
        "Cast" => {
            (values.iter().any(|&value| value != 0.0 && value != 1.0), "a boolean from a number other than 0 or 1")
        }
        _ => (has_tied_extreme(node, &operand.shape(), &values), "one of several equal values"),
    };
    is_met.then(|| format!("{node} needs {what}"))
}

fn has_tied_extreme(node: &Node, shape: &[usize], values: &[f64]) -> bool {
    let axis = if node.attribute("axis").is_some() { axis(node) } else { 0 };
    let Some(axis) = axis.checked_rem_euclid(shape.len() as i64).filter(|_| !values.is_empty()) else { return false };
    let step: usize = shape[axis as usize + 1..].iter().product();
    let pick = if node.is("ArgMax") { f64::max } else { f64::min };
    values.chunks(step * shape[axis as usize]).any(|block| {
        (0..step).any(|start| {
            let lane = || block[start..].iter().copied().step_by(step);
            let extreme = lane().reduce(pick);
            lane().filter(|&value| Some(value) == extreme).count() > 1
        })
    })
}

fn is_old_softmax(node: &Node, opset: i64) -> bool {
    opset < 13 && node.op.ends_with("max") && axis(node) != -1
}

fn axis(node: &Node) -> i64 {
    if let Some(Attribute::Int(axis)) = node.attribute("axis") { *axis } else { -1 }
}

fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Int32Tensor(tensor) => tensor.iter().map(|&it| it.into()).collect(),
        Value::FloatTensor(tensor) => tensor.iter().map(|&it| it.into()).collect(),
        Value::Int8Tensor(tensor) => tensor.iter().map(|&it| it.into()).collect(),
        Value::UInt8Tensor(tensor) => tensor.iter().map(|&it| it.into()).collect(),
        _ => Vec::new(),
    }
}

fn magnitudes(value: &Value) -> Vec<f64> {
    numbers(value).into_iter().map(f64::abs).collect()
}

/// No element of the result is larger than this.
fn bound(op: &str, operands: &[&Value]) -> f64 {
    let largest = || operands.iter().map(|value| magnitudes(value).into_iter().fold(0.0, f64::max));
    let first = || operands.first().map(|value| magnitudes(value)).unwrap_or_default().into_iter();
    match op {
        _ if !op.starts_with("Cast") && !matches!(operands, [Value::Int32Tensor(_), ..]) => 0.0,
        "Add" | "Sub" | "Sum" => largest().sum(),
        "Mul" => largest().product(),
        "Pow" => largest().reduce(f64::powf).unwrap_or_default(),
        "CumSum" | "ReduceSum" | "ReduceMean" => first().sum(),
        "ReduceProd" => first().map(|it| it.max(1.0)).product(),
        "MatMul" | "Einsum" => operands.iter().map(|value| magnitudes(value).iter().sum::<f64>()).product(),
        _ => largest().next().unwrap_or_default(),
    }
}
