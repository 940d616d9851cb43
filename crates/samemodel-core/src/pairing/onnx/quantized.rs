//! Rewrites a quantised graph as the float graph that it stands for, so that its weights are traced like any others.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Meter, Survey};
use samemodel_tensor::model::graph::{Attribute, Graph, Node};
use samemodel_tensor::model::{Extras, Groups, Item, Model, Precision, Scaled, Tensor, Value};

use super::quantized_nodes::{Edit, Flow, Reading};
use crate::pairing::quantized::Decoded;

/// A bias's scale is the weight's scale times the input's. The input's is trusted up to this: a range of about 1000.
const COARSEST_INPUT_SCALE: f64 = 4.0;
/// Allows for the rounding of that product.
const ROUNDING: f64 = 1.01;

/// The name that a weight had before ONNX Runtime quantised it.
pub fn float_name(name: &str) -> &str {
    let name = ["_Q2", "_Q4", "_Q8"].iter().find_map(|bits| name.strip_suffix(bits)).unwrap_or(name);
    name.strip_suffix("_quantized").map_or(name, |name| name.strip_suffix("_Transposed").unwrap_or(name))
}

/// `None` if the graph dequantises none of its constants.
pub fn decode(model: &Model, meter: &Meter) -> Result<Option<Decoded>> {
    let is_quantized = |graph: &&Graph| graph.with_inner().iter().flat_map(|it| &it.nodes).any(Edit::may_start_at);
    let Some(graph) = model.graph.as_deref().filter(is_quantized) else { return Ok(None) };
    if !graph.parts.is_empty() {
        return decode_parts(model, graph, meter).map(Some);
    }
    let stored = graph.with_inner().into_iter().flat_map(Graph::constants).collect_vec();
    let repeated: HashSet<_> = stored.iter().map(|(name, _)| *name).duplicates().collect();
    let tensors = stored.iter().filter_map(|(name, value)| Some((*name, value.tensor()?)));
    let constants: HashMap<_, _> = tensors.filter(|(name, it)| it.is_readable() && !repeated.contains(name)).collect();

    let flows = graph.with_inner().into_iter().map(|graph| Flow::of(graph, &constants)).collect_vec();
    let mut edits = flows.iter().map(Flow::edits).collect_vec();
    let readings = edits.iter().flatten().flat_map(|edit| &edit.readings).into_group_map_by(|it| it.codes);
    let mut weights = HashMap::default();
    for (codes, readings) in readings {
        // A weight that is read with two different scales has no single float value.
        if readings.iter().map(|it| (it.scale, it.factor, it.zero, it.axis, it.block, it.packing)).all_equal() {
            weights.extend(weight(readings[0], &constants, meter)?.map(|tensor| (codes, tensor)));
        }
    }
    if weights.is_empty() || stored.len() != model.items.len() {
        return Ok(None);
    }
    for edits in &mut edits {
        edits.retain(|edit| edit.readings.iter().all(|reading| weights.contains_key(reading.codes)));
    }

    let mut float = graph.clone();
    rewrite(&mut float, &mut edits.iter(), &HashMap::default());
    let (read_before, read_now) = (values_read(graph), values_read(&float));
    let is_spent = |name: &str| read_before.contains(name) && !read_now.contains(name) && !weights.contains_key(name);
    let spent: HashSet<&str> = constants.keys().copied().filter(|name| is_spent(name)).collect();
    for_each_graph(&mut float, &mut |graph| {
        graph.initializers.retain(|it| !spent.contains(&*it.name));
        graph.nodes.retain(|node| node.constant().is_none_or(|(name, _)| !spent.contains(name)));
        // The exporter's metadata for a weight stays under its original name.
        let renamed: HashMap<_, _> = weights.keys().map(|&name| (float_name(name), name)).collect();
        for info in graph.value_info.iter_mut().filter(|info| !info.metadata.is_empty()) {
            renamed.get(&*info.name).copied().inspect(|&name| name.clone_into(&mut info.name));
        }
    });

    let of_activations: HashSet<_> = edits.iter().flatten().flat_map(|edit| &edit.activation_scales).collect();
    let items = || stored.iter().map(|(name, _)| *name).zip(&model.items);
    let decoded = |(name, item): (&str, &Item)| match weights.get(name) {
        Some(tensor) => Item { value: Value::Tensor(tensor.clone()), ..item.clone() },
        None => item.clone(),
    };
    Ok(Some(Decoded {
        activation_scales: items().filter(|(name, _)| of_activations.contains(name)).map(|it| it.1.clone()).collect(),
        model: Model {
            items: items().filter(|(name, _)| !spent.contains(name)).map(decoded).collect(),
            graph: Some(Arc::new(float)),
            ..model.clone()
        },
    }))
}

/// Each file by itself, since they use the same names.
fn decode_parts(model: &Model, graph: &Graph, meter: &Meter) -> Result<Decoded> {
    let (mut rest, mut items, mut parts, mut activation_scales) =
        (model.items.iter(), Vec::new(), Vec::new(), Vec::new());
    for part in &graph.parts {
        let own = rest.by_ref().take(part.with_inner().into_iter().flat_map(Graph::constants).count());
        let stored = Model { graph: Some(Arc::new(part.clone())), ..Model::of(own.cloned().collect()) };
        let decoded = decode(&stored, meter)?.unwrap_or(Decoded { model: stored, activation_scales: Vec::new() });
        items.extend(decoded.model.items);
        parts.extend(decoded.model.graph.map(Arc::unwrap_or_clone));
        activation_scales.extend(decoded.activation_scales);
    }
    let graph = Graph { parts, producer: graph.producer.clone(), ..Graph::default() };
    Ok(Decoded { model: Model { items, graph: Some(Arc::new(graph)), ..model.clone() }, activation_scales })
}

/// `None` unless the scale and the zero point fit the codes.
fn weight(reading: &Reading, constants: &HashMap<&str, &Tensor>, meter: &Meter) -> Result<Option<Tensor>> {
    let (codes, scales) = (constants[reading.codes], constants[reading.scale]);
    let companions = [reading.scale].into_iter().chain(reading.zero).map(str::to_owned).collect();
    let zeros = reading.zero.map(|name| constants[name].clone());
    if let Some(packing) = reading.packing {
        let decode = |scaled: Scaled| {
            // Without zero points, the largest magnitude gets the lowest code, and the other end has one code less.
            let precision = Precision { clips_ends: reading.zero.is_none(), ..scaled.precision() };
            scaled.quantized(precision, Extras { companions, ..Extras::default() })
        };
        return Ok(packing.unpack(codes, scales, zeros, reading.block).and_then(decode));
    }
    let shape = codes.shape();
    let axis = reading.axis.and_then(|axis| usize::try_from(axis + i64::from(axis < 0) * shape.len() as i64).ok());
    let groups = match (axis.filter(|&axis| axis < shape.len()), reading.block) {
        _ if scales.elements() == 1 => Groups::along(shape, None),
        (None, _) => return Ok(None),
        (axis, 0) => Groups::along(shape, axis),
        (axis, block) => Groups::of_size(shape, (0..shape.len()).map(|at| if Some(at) == axis { block } else { 1 })),
    };
    let mut granted = 0.0;
    if let Some(scales) = reading.layer_scales {
        let surveys = scales.map(|name| Survey { tensor: constants[name], moments: true, checksum: false });
        let largest = meter.profiles(&surveys)?.iter().map(|it| it.moments.map_or(0.0, |it| it.max)).collect_vec();
        granted = largest[0].min(COARSEST_INPUT_SCALE) * largest[1] * ROUNDING;
    }
    let scales = match reading.factor {
        None => Some(scales.clone()),
        Some(factor) => {
            let (factor, groups) = (constants[factor].clone(), Groups::along(scales.shape(), None));
            Scaled { codes: scales.clone(), scales: factor, zeros: None, groups }.into_tensor()
        }
    };
    Ok(scales.and_then(|scales| {
        Scaled { codes: codes.clone(), scales, zeros, groups }.into_tensor_with(companions, granted)
    }))
}

/// In the order of [`Graph::with_inner`].
fn inner_graphs(graph: &mut Graph) -> impl Iterator<Item = &mut Graph> {
    let attributes = graph.nodes.iter_mut().flat_map(|node| &mut node.attributes);
    let subgraphs = attributes.flat_map(|(_, attribute)| match attribute {
        Attribute::Graph(graph) => std::slice::from_mut(&mut **graph),
        Attribute::Graphs(graphs) => graphs,
        _ => &mut [],
    });
    subgraphs.chain(graph.functions.iter_mut().map(|(_, body)| body))
}

fn for_each_graph(graph: &mut Graph, visit: &mut impl FnMut(&mut Graph)) {
    visit(graph);
    inner_graphs(graph).for_each(|inner| for_each_graph(inner, visit));
}

/// `edits` has a list for each graph. `bypassed` gives, for the output of a removed node, the value to read instead.
fn rewrite<'a>(
    graph: &mut Graph,
    edits: &mut impl Iterator<Item = &'a Vec<Edit<'a>>>,
    bypassed: &HashMap<String, String>,
) {
    let (mut bypassed, mut nodes) =
        (bypassed.clone(), std::mem::take(&mut graph.nodes).into_iter().map(Some).collect_vec());
    for edit in edits.next().into_iter().flatten() {
        edit.removed.iter().for_each(|&at| nodes[at] = None);
        match &edit.replacement {
            Some(node) => nodes[edit.at] = Some(node.clone()),
            None => {
                let Some(Node { inputs, outputs, .. }) = nodes[edit.at].take() else { continue };
                let origin = bypassed.get(&inputs[0]).unwrap_or(&inputs[0]).clone();
                bypassed.insert(outputs[0].clone(), origin);
            }
        }
    }
    graph.nodes = nodes.into_iter().flatten().collect();
    let inputs = graph.nodes.iter_mut().flat_map(|node| &mut node.inputs);
    for name in inputs.chain(graph.outputs.iter_mut().map(|output| &mut output.name)) {
        bypassed.get(name).inspect(|origin| name.clone_from(origin));
    }
    inner_graphs(graph).for_each(|inner| rewrite(inner, edits, &bypassed));
}

fn values_read(graph: &Graph) -> HashSet<String> {
    let of_one = |graph: &Graph| {
        let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
        inputs.chain(graph.outputs.iter().map(|output| &output.name)).cloned().collect_vec()
    };
    graph.with_inner().into_iter().flat_map(of_one).collect()
}
