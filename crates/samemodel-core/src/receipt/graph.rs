//! Hashes an ONNX graph, independent of where its weights are stored.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::graph::{Attribute, Dim, Graph, Kind, Node, ValueInfo};
use samemodel_tensor::model::{Tensor, Value};

use super::transcript::Transcript;

/// The hash of each tensor that is an attribute of a node.
struct Attributes(HashMap<*const Tensor, blake3::Hash>);

pub fn hash(graph: &Graph, meter: &Meter) -> Result<String> {
    let nodes = graph.with_inner().into_iter().flat_map(|graph| &graph.nodes);
    let values = nodes.flat_map(|node| &node.attributes).flat_map(|(_, attribute)| match attribute {
        Attribute::Tensor(value) => std::slice::from_ref(value),
        Attribute::Tensors(values) => values,
        _ => &[],
    });
    let tensors = values.filter_map(Value::tensor).collect_vec();
    let hashes = meter.hashes(&tensors)?;
    let attributes = Attributes(tensors.into_iter().map(std::ptr::from_ref).zip(hashes).collect());
    let mut transcript = Transcript::titled("samemodel graph v1");
    let whole = attributes.graph(&mut transcript, graph);
    Ok(graph.parts.iter().fold(whole, |out, part| attributes.graph(out.text(&part.name), part)).finish())
}

impl Attributes {
    fn graph<'t>(&self, out: &'t mut Transcript, graph: &Graph) -> &'t mut Transcript {
        out.list(graph.opsets.iter().sorted(), |out, (domain, version)| out.text(domain).number(*version as u64))
            .list(&graph.inputs, declaration)
            .list(&graph.outputs, declaration)
            .list(graph.initializers.iter().map(|it| &it.name).sorted(), Transcript::text)
            .list(&graph.nodes, |out, node| self.node(out, node))
            .list(&graph.functions, |out, (domain, body)| self.graph(out.text(domain).text(&body.name), body))
    }

    fn node<'t>(&self, out: &'t mut Transcript, node: &Node) -> &'t mut Transcript {
        let attributes = node.attributes.iter().sorted_by_key(|(name, _)| name);
        out.text(&node.domain)
            .text(&node.op)
            .list(&node.inputs, Transcript::text)
            .list(&node.outputs, Transcript::text)
            .list(attributes, |out, (name, attribute)| self.attribute(out.text(name), attribute))
    }

    fn attribute<'t>(&self, out: &'t mut Transcript, attribute: &Attribute) -> &'t mut Transcript {
        match attribute {
            Attribute::Float(value) => float(out.text("float"), value),
            Attribute::Floats(values) => out.text("floats").list(values, float),
            Attribute::Int(value) => integer(out.text("int"), value),
            Attribute::Ints(values) => out.text("ints").list(values, integer),
            Attribute::Text(text) => out.text("string").text(text),
            Attribute::Texts(texts) => out.text("strings").list(texts, Transcript::text),
            Attribute::Tensor(value) => self.value(out.text("tensor"), value),
            Attribute::Tensors(values) => out.text("tensors").list(values, |out, value| self.value(out, value)),
            Attribute::Graph(graph) => self.graph(out.text("graph"), graph),
            Attribute::Graphs(graphs) => out.text("graphs").list(graphs, |out, graph| self.graph(out, graph)),
            Attribute::Reference(name) => out.text("reference").text(name),
            Attribute::Types(encoded) => out.text("types").text(encoded),
            Attribute::Malformed => out.text("malformed"),
        }
    }

    fn value<'t>(&self, out: &'t mut Transcript, value: &Value) -> &'t mut Transcript {
        match value {
            Value::Tensor(tensor) => out.tensor(tensor, &self.0[&std::ptr::from_ref(tensor)]),
            Value::Plain(plain) => out.plain(plain),
        }
    }
}

fn float<'t>(out: &'t mut Transcript, value: &f32) -> &'t mut Transcript {
    out.number(value.to_bits().into())
}

fn integer<'t>(out: &'t mut Transcript, value: &i64) -> &'t mut Transcript {
    out.number(*value as u64)
}

fn declaration<'t>(out: &'t mut Transcript, value: &ValueInfo) -> &'t mut Transcript {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { u64::MAX };
    let (dtype, shape) = match &value.kind {
        Kind::Tensor { dtype, shape } => (dtype.map_or("", |dtype| dtype.name()), shape.as_deref()),
        Kind::Undeclared | Kind::Other(_) => ("", None),
    };
    out.text(&value.name).text(dtype).list(shape.unwrap_or_default().iter().map(size), Transcript::number)
}
