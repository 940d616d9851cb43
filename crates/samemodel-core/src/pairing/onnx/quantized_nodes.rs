//! Recognises the node patterns that ONNX Runtime's quantiser writes, and gives the equivalent float nodes.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_tensor::model::graph::{Graph, Node};
use samemodel_tensor::model::{Dtype, Tensor};

use super::quantized_blocks::{Packing, is_packed_product};
use super::quantized_operators::Operator;

/// Operators that only move quantised values, and so may come before dequantisation.
const MOVERS: [&str; 4] = ["Gather", "Transpose", "Identity", "Reshape"];
/// These may also operate on quantised activations.
const SELECTORS: [&str; 8] = ["Flatten", "MaxPool", "Pad", "Relu", "Resize", "Split", "Squeeze", "Unsqueeze"];
const MOST_MOVES: usize = 8;

/// How a graph turns one constant into floats. Every name is that of a constant.
pub struct Reading<'m> {
    pub codes: &'m str,
    pub scale: &'m str,
    /// One number by which each scale is multiplied.
    pub factor: Option<&'m str>,
    pub zero: Option<&'m str>,
    /// The axis along which scales vary, if any. A negative one counts from the end.
    pub axis: Option<i64>,
    /// How many elements along the axis share a scale; 0 for one scale per index.
    pub block: u64,
    /// For a bias: the scales of its layer's input and weight.
    pub layer_scales: Option<[&'m str; 2]>,
    pub packing: Option<Packing>,
}

/// One change to a graph. Nodes are given by index.
#[derive(Default)]
pub struct Edit<'m> {
    pub at: usize,
    /// If `None`, the node is removed and its consumers read its first input.
    pub replacement: Option<Node>,
    pub removed: Vec<usize>,
    pub readings: Vec<Reading<'m>>,
    pub activation_scales: Vec<&'m str>,
}

impl Edit<'_> {
    pub fn may_start_at(node: &Node) -> bool {
        is_linear(node, "DequantizeLinear")
            || node.is("MatMulInteger")
            || node.is("ConvInteger")
            || Operator::of(node).is_some()
            || is_packed_product(node)
    }
}

/// ONNX Runtime has its own form of both operators, for wider and narrower codes.
fn is_linear(node: &Node, op: &str) -> bool {
    node.op == op && matches!(&*node.domain, "" | "com.microsoft") && node.inputs.len() > 1 && !node.outputs.is_empty()
}

/// The producer and consumers of each value in one graph.
pub struct Flow<'m, 'a> {
    nodes: &'m [Node],
    constants: &'a HashMap<&'m str, &'m Tensor>,
    makers: HashMap<&'m str, usize>,
    readers: HashMap<&'m str, Vec<usize>>,
}

impl<'m, 'a> Flow<'m, 'a> {
    pub fn of(graph: &'m Graph, constants: &'a HashMap<&'m str, &'m Tensor>) -> Self {
        let mut flow = Self { nodes: &graph.nodes, constants, makers: HashMap::default(), readers: HashMap::default() };
        for (at, node) in graph.nodes.iter().enumerate() {
            flow.makers.extend(node.outputs.iter().map(|output| (&**output, at)));
            node.inputs.iter().for_each(|input| flow.readers.entry(input).or_default().push(at));
        }
        flow
    }

    /// In the order of the nodes.
    pub fn edits(&self) -> Vec<Edit<'m>> {
        let edit = |(at, node)| {
            self.of_weight(at, node)
                .or(self.of_activation(at, node))
                .or(self.of_product(at, node))
                .or(self.of_operator(at, node))
                .or(self.of_packed_product(at, node))
        };
        self.nodes.iter().enumerate().filter_map(edit).collect()
    }

    pub fn constant(&self, name: &'m str) -> Option<&'m str> {
        self.constants.contains_key(name).then_some(name)
    }

    fn maker(&self, value: &str) -> Option<(usize, &'m Node)> {
        self.makers.get(value).map(|&at| (at, &self.nodes[at]))
    }

    /// The only node that reads the output of `node`, if it is an `op`.
    fn next(&self, node: &Node, op: &str) -> Option<(usize, &'m Node)> {
        let &at = self.readers.get(&**node.outputs.first()?)?.iter().exactly_one().ok()?;
        self.nodes[at].is(op).then(|| (at, &self.nodes[at]))
    }

    /// The constant whose elements `value` holds.
    pub fn origin(&self, value: &'m str) -> Option<&'m str> {
        let before = |value: &&str| {
            let (_, node) = self.maker(value).filter(|(_, node)| MOVERS.iter().any(|op| node.is(op)))?;
            node.inputs.first().map(String::as_str)
        };
        std::iter::successors(Some(value), before).take(MOST_MOVES).find_map(|value| self.constant(value))
    }

    pub fn reading(
        &self,
        value: &'m str,
        scale: &'m str,
        zero: Option<&'m String>,
        axis: Option<i64>,
    ) -> Option<Reading<'m>> {
        let codes = self.origin(value)?;
        let zero = match zero.filter(|name| !name.is_empty()) {
            Some(name) => Some(self.constant(name)?),
            None => None,
        };
        let axis = axis.filter(|_| codes == value);
        Some(Reading {
            codes,
            scale: self.constant(scale)?,
            factor: None,
            zero,
            axis,
            block: 0,
            layer_scales: None,
            packing: None,
        })
    }

    /// DequantizeLinear(constant, scale, zero).
    fn of_weight(&self, at: usize, node: &'m Node) -> Option<Edit<'m>> {
        let inputs = &Some(node).filter(|node| is_linear(node, "DequantizeLinear"))?.inputs;
        let reading = self.reading(&inputs[0], &inputs[1], inputs.get(2), node.integer("axis").or(Some(1)))?;
        let reading = Reading {
            block: node.integer("block_size").unwrap_or(0).try_into().ok()?,
            layer_scales: self.layer_scales(node).filter(|_| self.constants[reading.codes].dtype == Dtype::I32),
            ..reading
        };
        Some(Edit { at, readings: vec![reading], ..Edit::default() })
    }

    fn layer_scales(&self, bias: &Node) -> Option<[&'m str; 2]> {
        let layer = &self.nodes[*self.readers.get(&*bias.outputs[0])?.first()?];
        let scale = |input: usize| {
            let (_, node) = self.maker(layer.inputs.get(input)?).filter(|(_, it)| is_linear(it, "DequantizeLinear"))?;
            self.constant(&node.inputs[1])
        };
        scale(0).zip(scale(1)).map(Into::into).filter(|_| layer.inputs.get(2) == bias.outputs.first())
    }

    /// Either node of QuantizeLinear → DequantizeLinear on an activation. On a float weight the pair is kept, since its
    /// scale would otherwise go unchecked.
    fn of_activation(&self, at: usize, node: &'m Node) -> Option<Edit<'m>> {
        let quantiser = if is_linear(node, "DequantizeLinear") { self.coder(&node.inputs[0])? } else { node };
        let is_of_computed = is_linear(quantiser, "QuantizeLinear") && self.origin(&quantiser.inputs[0]).is_none();
        if !is_of_computed && (std::ptr::eq(quantiser, node) || Operator::of(quantiser).is_none()) {
            return None;
        }
        Some(Edit { at, activation_scales: vec![self.constant(&node.inputs[1])?], ..Edit::default() })
    }

    /// The node that quantised `value`.
    fn coder(&self, value: &str) -> Option<&'m Node> {
        let makers = std::iter::successors(self.maker(value), |(_, node)| self.maker(node.inputs.first()?));
        let keeps_codes = |node: &Node| MOVERS.iter().chain(&SELECTORS).any(|op| node.is(op));
        makers.take(MOST_MOVES).map(|(_, node)| node).find(|node| !keeps_codes(node))
    }

    /// MatMulInteger or ConvInteger → Cast → Mul by the product of the input's scale and the weight's.
    fn of_product(&self, at: usize, node: &'m Node) -> Option<Edit<'m>> {
        let op = node.op.strip_suffix("Integer").filter(|_| Edit::may_start_at(node))?;
        let (cast_at, cast) = self.next(node, "Cast")?;
        let (scaling_at, scaling) = self.next(cast, "Mul")?;
        let (factor_at, factor) = self.maker(scaling.inputs.iter().find(|it| !cast.outputs.contains(it))?)?;
        let [mut of_input, mut of_weight] = factor.inputs.iter().collect_array().filter(|_| factor.is("Mul"))?;
        if self.constant(of_weight).is_none() {
            (of_input, of_weight) = (of_weight, of_input);
        }
        let columns = (op == "MatMul").then_some(-1);
        let weight = self.reading(node.inputs.get(1)?, of_weight, node.inputs.get(3), columns)?;
        // The rows that a Gather took from a quantised table are multiplied as they are.
        let readings = [weight].into_iter().chain(self.reading(&node.inputs[0], of_input, node.inputs.get(2), None));

        let mut removed = vec![cast_at, scaling_at, factor_at];
        let mut float = Node { op: op.to_owned(), outputs: scaling.outputs.clone(), ..node.clone() };
        float.inputs.truncate(2);
        // A convolution's bias is reshaped and added afterwards.
        if let Some((add_at, add)) = self.next(scaling, "Add").filter(|_| op == "Conv")
            && let Some((reshape_at, reshape)) = add.inputs.get(1).and_then(|it| self.maker(it))
            && let Some(bias) = reshape.inputs.first().filter(|it| self.origin(it).is_some())
            && reshape.is("Reshape")
            && self.next(reshape, "Add").is_some()
        {
            removed.extend([add_at, reshape_at]);
            float.inputs.push(bias.clone());
            float.outputs.clone_from(&add.outputs);
        }
        Some(Edit { at, replacement: Some(float), removed, readings: readings.collect(), ..Edit::default() })
    }
}
