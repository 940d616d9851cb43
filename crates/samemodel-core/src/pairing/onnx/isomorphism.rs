//! Checks whether two graphs are the same computation, apart from the values of their constants.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::Value;
use samemodel_tensor::model::graph::{Attribute, Graph, Node, ValueInfo};

pub enum Isomorphism {
    Same,
    /// The same nodes, but with different declared inputs or outputs.
    Redeclared(String),
    /// The same nodes, but of other versions, which may define them otherwise.
    OtherOpsets(String),
    /// One is the other with some operators or attributes changed.
    Edited(String),
    /// Structured differently, so they may or may not compute the same.
    Unlike(String),
}

/// Where a value comes from, without its name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Absent,
    Constant,
    Numbered(usize),
}

/// The nodes other than Constant ones, and for each node and then each graph the values that it reads.
#[derive(Default)]
struct Outline<'m> {
    nodes: Vec<&'m Node>,
    reads: Vec<Vec<Origin>>,
    origins: HashMap<&'m str, Origin>,
    defined: usize,
}

impl<'m> Outline<'m> {
    fn add(&mut self, graph: &'m Graph) {
        self.origins.extend(graph.constants().map(|(name, _)| (name, Origin::Constant)));
        graph.required_inputs().for_each(|input| self.define(&input.name));
        for node in graph.nodes.iter().filter(|node| node.constant().is_none()) {
            self.nodes.push(node);
            self.read(node.inputs.iter());
            node.subgraphs().for_each(|inner| self.add(inner));
            node.outputs.iter().filter(|name| !name.is_empty()).for_each(|name| self.define(name));
        }
        self.read(graph.outputs.iter().map(|output| &output.name));
        graph.functions.iter().for_each(|(_, body)| self.add(body));
        graph.parts.iter().for_each(|part| self.add(part));
    }

    fn define(&mut self, name: &'m str) {
        self.origins.insert(name, Origin::Numbered(self.defined));
        self.defined += 1;
    }

    fn read(&mut self, names: impl Iterator<Item = &'m String>) {
        self.reads.push(names.map(|name| self.origins.get(&**name).copied().unwrap_or(Origin::Absent)).collect());
    }
}

pub fn of(graphs: [&Graph; 2], meter: &Meter) -> Result<Isomorphism> {
    let [ours, theirs] = graphs.map(|graph| {
        let mut outline = Outline::default();
        outline.add(graph);
        outline
    });
    let pairs = || ours.nodes.iter().zip(&theirs.nodes);
    let opsets = graphs.map(|graph| {
        let parts = graph.parts.iter().flat_map(|part| &part.opsets);
        graph
            .opsets
            .iter()
            .chain(parts)
            .sorted()
            .dedup()
            .map(|(domain, it)| format!("{domain} {it}").trim().to_owned())
            .join(", ")
    });
    let is_one_export = ours.nodes.len() == theirs.nodes.len()
        && opsets[0] == opsets[1]
        && pairs().all(|(a, b)| a.outputs == b.outputs && a.name == b.name);
    if ours.reads != theirs.reads {
        let rewired = pairs().find(|(a, b)| is_one_export && a.inputs != b.inputs);
        return Ok(match rewired {
            Some((a, b)) => Isomorphism::Edited(format!(
                "{a} reads {} in the source, and {} in the export",
                a.inputs.join(", "),
                b.inputs.join(", ")
            )),
            None => Isomorphism::Unlike(census([&ours.nodes, &theirs.nodes])),
        });
    }
    let mut changes = Vec::new();
    for (a, b) in pairs() {
        changes.extend(change(a, b, meter)?);
    }
    if !changes.is_empty() {
        return Ok(if is_one_export { Isomorphism::Edited } else { Isomorphism::Unlike }(names::first_few(&changes)));
    }
    let ends = graphs.map(|graph| {
        let files = std::iter::once(graph).chain(&graph.parts);
        files.flat_map(|graph| graph.required_inputs().chain(&graph.outputs)).collect_vec()
    });
    let places: HashMap<_, _> = ends[1].iter().map(|end| &end.name).zip(0..).collect();
    let is_moved = |(at, (ours, theirs)): &(usize, (&&ValueInfo, &&ValueInfo))| {
        ours.name != theirs.name && places.get(&ours.name).is_some_and(|place| place != at)
    };
    if let Some((_, (ours, theirs))) = ends[0].iter().zip(&ends[1]).enumerate().find(is_moved) {
        return Ok(Isomorphism::Unlike(format!("{} and {} changed places", ours.name, theirs.name)));
    }
    let functions =
        graphs.map(|graph| graph.functions.iter().map(|(domain, body)| format!("{domain}.{}", body.name)).join(", "));
    let differing = |what: &str, [source, export]: [String; 2]| {
        (source != export).then(|| format!("the {what} are {source} in the source, and {export} in the export"))
    };
    let redefined = differing("opsets", opsets).or_else(|| differing("functions", functions));
    let redeclared = differing("inputs and outputs", ends.map(|ends| ends.iter().join("; ")));
    Ok(redefined.map(Isomorphism::OtherOpsets).or(redeclared.map(Isomorphism::Redeclared)).unwrap_or(Isomorphism::Same))
}

/// Lists the operators whose counts differ between the graphs.
fn census(nodes: [&[&Node]; 2]) -> String {
    let counts = nodes.map(|nodes| nodes.iter().map(|node| &*node.op).counts());
    let count = |side: usize, op: &str| counts[side].get(op).copied().unwrap_or(0);
    let ops = counts.iter().flat_map(|counts| counts.keys()).sorted().dedup().filter(|op| count(0, op) != count(1, op));
    let changes = ops.map(|op| format!("{op} {} to {}", count(0, op), count(1, op))).collect_vec();
    if changes.is_empty() {
        return "the same operators are ordered or connected otherwise".to_owned();
    }
    format!("{} became {} ({})", names::counted(nodes[0].len(), "node"), nodes[1].len(), names::first_few(&changes))
}

fn change(ours: &Node, theirs: &Node, meter: &Meter) -> Result<Option<String>> {
    if (&ours.op, &ours.domain) != (&theirs.op, &theirs.domain) {
        return Ok(Some(format!("{ours} became {}", super::directory::join(&theirs.domain, &theirs.op))));
    }
    for (name, _) in ours.attributes.iter().chain(&theirs.attributes) {
        let (before, after) = (ours.attribute(name), theirs.attribute(name));
        if !before.zip(after).map_or(Ok(false), |(before, after)| is_same(before, after, meter))? {
            let [before, after] = [before, after].map(describe);
            return Ok(Some(format!("{name} of {ours} went from {before} to {after}")));
        }
    }
    Ok(None)
}

fn describe(attribute: Option<&Attribute>) -> String {
    match attribute {
        None => "its default".to_owned(),
        Some(Attribute::Float(value)) => format!("{value:?}"),
        Some(Attribute::Int(value)) => value.to_string(),
        Some(Attribute::Text(text)) => format!("{:.80}", String::from_utf8_lossy(text)),
        Some(Attribute::Ints(values)) if values.len() <= 16 => format!("{values:?}"),
        Some(_) => "one value".to_owned(),
    }
}

/// Subgraphs are compared by their nodes, which are in the outline.
fn is_same(ours: &Attribute, theirs: &Attribute, meter: &Meter) -> Result<bool> {
    use Attribute::*;
    let are_equal = |ours: &[Value], theirs: &[Value]| {
        let mut claims = Vec::new();
        for pair in ours.iter().zip(theirs) {
            match pair {
                (Value::Tensor(a), Value::Tensor(b)) if a.dtype == b.dtype => {
                    claims.push(Claim::agrees(a.clone(), b.clone(), Tolerance::default()))
                }
                (Value::Plain(a), Value::Plain(b)) if a == b => {}
                _ => return Ok(false),
            }
        }
        Ok(ours.len() == theirs.len() && !meter.prove(&claims)?.contains(&false))
    };
    Ok(match (ours, theirs) {
        (Float(a), Float(b)) => a.to_bits() == b.to_bits(),
        (Floats(a), Floats(b)) => a.iter().map(|it| it.to_bits()).eq(b.iter().map(|it| it.to_bits())),
        (Int(a), Int(b)) => a == b,
        (Ints(a), Ints(b)) => a == b,
        (Text(a), Text(b)) | (Types(a), Types(b)) => a == b,
        (Texts(a), Texts(b)) => a == b,
        (Reference(a), Reference(b)) => a == b,
        (Tensor(a), Tensor(b)) => return are_equal(std::slice::from_ref(a), std::slice::from_ref(b)),
        (Tensors(a), Tensors(b)) => return are_equal(a, b),
        (Graph(_), Graph(_)) | (Graphs(_), Graphs(_)) => true,
        _ => false,
    })
}
