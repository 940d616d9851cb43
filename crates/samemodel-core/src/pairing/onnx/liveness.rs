//! Finds the values that a graph's outputs depend on.

use foldhash::{HashMap, HashSet};
use samemodel_tensor::model::graph::{Graph, Node};

/// Includes values of enclosing graphs, since a subgraph may read them.
pub fn needed_values(graph: &Graph) -> HashSet<&str> {
    let mut makers: HashMap<&str, usize> = HashMap::default();
    for (at, node) in graph.nodes.iter().enumerate() {
        makers.extend(node.outputs.iter().map(|output| (&**output, at)));
    }
    let mut unvisited: Vec<Option<&Node>> = graph.nodes.iter().map(Some).collect();
    let mut pending: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
    let mut needed = HashSet::default();
    while let Some(value) = pending.pop() {
        if !value.is_empty()
            && needed.insert(value)
            && let Some(node) = makers.get(value).and_then(|&at| unvisited[at].take())
        {
            pending.extend(node.inputs.iter().map(String::as_str));
            pending.extend(node.subgraphs().flat_map(needed_values));
        }
    }
    needed
}
