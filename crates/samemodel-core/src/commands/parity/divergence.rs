//! Finds the node at which two graphs diverge, by rerunning both with every node's output exposed.
//!
//! It only explains a verdict that the outputs have already decided.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names::figure;
use samemodel_tensor::measure::Comparison;
use samemodel_tensor::model::graph::{Graph, Node};
use samemodel_tensor::model::{Region, Tensor};

use super::outputs;
use super::trial::{Named, Pending, Trial};
use crate::judge;
use crate::report::{Entry, Finding, Report, Status};
use crate::runners::{Feed, Program};

/// How many elements are sampled to pick the matching reference value, which is then compared in full.
const PROBES: u64 = 32;

pub fn locate<'a>(trial: &Trial<'a>, reference: &'a Program, case: &Pending, failing: &[&str], report: &mut Report) {
    let message = match trace(trial, reference, case, failing) {
        Ok((nodes, message)) => {
            report.nodes = nodes;
            message
        }
        Err(fault) => format!("The first node that diverges could not be found. {}", fault.message),
    };
    report.findings.push(Finding::note(Code::Divergence, message));
}

/// One node output of the model, with the matching value of the reference.
struct Row<'a> {
    node: &'a Node,
    value: &'a str,
    entry: Entry,
}

fn trace<'a>(
    trial: &Trial<'a>,
    reference: &'a Program,
    case: &Pending,
    failing: &[&str],
) -> Result<(Vec<Entry>, String)> {
    let (theirs, ours) = (leading_to(&reference.graph, failing), leading_to(&trial.model.graph, failing));
    let results = |program, nodes: &[&'a Node], feed: &Feed| -> Result<Named> {
        let wanted = nodes.iter().flat_map(|&node| used_outputs(node, nodes, failing)).unique().collect();
        trial.load(program, wanted)?.run(feed)?.map_err(|words| Fault::error(Code::RunFails, words))
    };
    let expected = results(reference, &theirs, &case.feeds[0])?;
    let actual = results(trial.model, &ours, &case.feeds[1])?;

    // Exporters number their values, so equal names are meaningful only if nearly all names match.
    let by_name: HashMap<_, _> = expected.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let is_aligned = actual.iter().filter(|(name, _)| by_name.contains_key(&**name)).count() * 10 >= actual.len() * 9;
    let is_telling = |tensor: &Tensor| tensor.is_readable() && (is_aligned || tensor.dtype.float().is_some());
    let candidates: Vec<_> = expected
        .iter()
        .filter(|(_, it)| is_telling(it))
        .map(|(name, it)| Ok((name, it, probe(it)?)))
        .collect::<Result<_>>()?;
    let makers: HashMap<_, _> = ours.iter().flat_map(|&node| node.outputs.iter().map(move |it| (it, node))).collect();

    let mut rows = Vec::new();
    for (name, tensor) in actual.iter().filter(|(_, tensor)| is_telling(tensor)) {
        let counterpart = if is_aligned || failing.contains(&&**name) {
            by_name.get_key_value(&**name).map(|(name, tensor)| (*name, *tensor))
        } else {
            let sample = probe(tensor)?;
            let distance = |other: &[f64]| sample.iter().zip(other).map(|(a, b)| (a - b).abs()).sum::<f64>();
            let alike = candidates.iter().filter(|(_, other, _)| other.shape() == tensor.shape());
            alike.min_by(|a, b| distance(&a.2).total_cmp(&distance(&b.2))).map(|(name, it, _)| (name.as_str(), *it))
        };
        if let Some((source, expected)) = counterpart.filter(|(_, expected)| expected.is_readable()) {
            let node = makers[name];
            let label = if node.name.is_empty() { name } else { &node.name };
            rows.push(Row { node, value: name, entry: measure(trial, [source, label], expected, tensor)? });
        }
    }
    if !is_aligned {
        drop_detours(&mut rows, &ours);
    }
    let message = describe(&rows, case, is_aligned);
    Ok((rows.into_iter().map(|row| row.entry).collect(), message))
}

/// The nodes that `outputs` depend on, in graph order. Constants are left to `compare`.
fn leading_to<'a>(graph: &'a Graph, outputs: &[&str]) -> Vec<&'a Node> {
    let mut needed: HashSet<&str> = outputs.iter().copied().collect();
    let mut nodes = Vec::new();
    for node in graph.nodes.iter().rev().filter(|node| !node.is("Constant")) {
        if node.outputs.iter().any(|output| needed.contains(&**output)) {
            needed.extend(reads(node));
            nodes.push(node);
        }
    }
    nodes.reverse();
    nodes
}

/// A node's inputs, and whatever its subgraphs read.
fn reads(node: &Node) -> impl Iterator<Item = &str> {
    let inner = node.subgraphs().flat_map(Graph::with_inner).flat_map(|graph| &graph.nodes);
    std::iter::once(node).chain(inner).flat_map(|node| &node.inputs).map(String::as_str).filter(|it| !it.is_empty())
}

/// An engine need not compute an optional output that nothing reads.
fn used_outputs<'a>(node: &'a Node, nodes: &[&Node], failing: &[&str]) -> Vec<&'a str> {
    let is_read = |name: &str| failing.contains(&name) || nodes.iter().any(|it| reads(it).contains(&name));
    node.outputs.iter().map(String::as_str).filter(|name| node.outputs.len() == 1 || is_read(name)).collect()
}

fn probe(tensor: &Tensor) -> Result<Vec<f64>> {
    let (flat, count) = (tensor.flattened(), tensor.elements());
    // A large prime stride avoids aliasing with any axis length.
    let places = (0..PROBES.min(count)).map(|step| step * 1_000_003 % count);
    places.map(|at| flat.slice(0, at, 1).read_f64(&Region::whole(&[1]))).flatten_ok().collect()
}

fn measure(trial: &Trial, [source, export]: [&str; 2], expected: &Tensor, actual: &Tensor) -> Result<Entry> {
    let tolerance = outputs::tolerance(trial.options, [expected.dtype, actual.dtype]);
    let comparison = (expected.shape() == actual.shape()).then(|| Comparison::new(expected, actual, tolerance));
    let difference = trial.meter.differences(comparison.as_slice())?.pop();
    let status = match difference {
        Some(difference) if !difference.values_differ => Status::Identical,
        Some(difference) if difference.beyond.count == 0 => Status::Close,
        _ => Status::Different,
    };
    Ok(Entry {
        stats: difference.filter(|it| it.values_differ).map(|it| judge::stats(&it, expected.shape(), tolerance)),
        ..Entry::new(Some(source.to_owned()), Some(export.to_owned()), status)
    })
}

/// Drops differences after which the graphs agree again: exporters can compute one value by different steps.
fn drop_detours(rows: &mut Vec<Row>, nodes: &[&Node]) {
    let agreeing = rows.iter().filter(|row| row.entry.status != Status::Different).map(|row| row.value);
    let mut cleared: HashSet<&str> = agreeing.collect();
    for node in nodes.iter().rev().filter(|node| !node.is("Shape") && !node.is("Size")) {
        if node.outputs.iter().any(|output| cleared.contains(&**output)) {
            cleared.extend(reads(node));
        }
    }
    rows.retain(|row| row.entry.status != Status::Different || !cleared.contains(row.value));
}

fn describe(rows: &[Row], case: &Pending, is_aligned: bool) -> String {
    let Some(Row { node, entry, .. }) = rows.iter().find(|row| row.entry.status == Status::Different) else {
        return "No node diverges: the output that differs is a constant or an input.".to_owned();
    };
    let how = match entry.stats.as_ref().map(|stats| stats.max_abs) {
        None => "has another shape".to_owned(),
        Some(None) => "is NaN or infinite where the reference's is not".to_owned(),
        Some(Some(error)) => format!("is off by up to {}", figure(error)),
    };
    let case = if case.name.is_empty() { String::new() } else { format!(" in case {}", case.name) };
    let caveat =
        if is_aligned { "" } else { " The graphs name their values differently, so they were matched by content." };
    format!("The first to diverge{case} is {node}: its result {how}.{caveat}")
}
