//! Validates the structure of an ONNX graph, with the default checks of onnx.checker.

mod operators;
mod settings;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_tensor::model::graph::{Attribute, Graph, Kind, Node};

use crate::report::Finding;
pub use settings::against_config;

/// One error often causes many more.
const MOST_REPORTED: usize = 20;

pub fn examine(graph: &Graph) -> Vec<Finding> {
    if !graph.parts.is_empty() {
        let of_part = |part: &Graph| {
            let in_file = |it: Finding| Finding { message: format!("{}: {}", part.name, it.message), ..it };
            examine(part).into_iter().map(in_file).collect_vec()
        };
        return graph.parts.iter().flat_map(of_part).collect();
    }
    let functions = graph.functions.iter().map(|(domain, body)| (&**domain, &*body.name)).collect();
    let mut check = Check { functions, ..Check::default() };
    let mut findings = Vec::new();
    match graph.ir_version {
        ..1 => check.faults.push("The model has no IR version".to_owned()),
        1..3 if !graph.opsets.is_empty() => {
            check.faults.push("A model of IR version 1 or 2 cannot import opsets".to_owned())
        }
        version if version > operators::newest_ir_version() => findings.push(too_new("IR version", version)),
        _ => {}
    }
    // The first IR version had no attribute types.
    check.faults.extend(graph.irregularities.iter().filter(|_| graph.ir_version > 1).map(|&fault| fault.to_owned()));
    check.ends(graph);
    for body in std::iter::once(graph).chain(graph.functions.iter().map(|(_, body)| body)) {
        check.opsets = body.opsets.iter().map(|(domain, version)| (&**domain, Some(*version))).collect();
        check.opsets.extend((graph.ir_version < 3 && body.opset("").is_none()).then_some(("", Some(1))));
        for (domain, version) in &mut check.opsets {
            let is_too_new =
                |version: &mut i64| operators::newest_opset(domain).is_some_and(|newest| *version > newest);
            findings.extend(version.take_if(is_too_new).map(|version| too_new("opset", version)));
        }
        check.graph(body);
    }
    let rest = check.faults.len().saturating_sub(MOST_REPORTED);
    let faults = check.faults.into_iter().take(MOST_REPORTED).map(|fault| format!("{fault}."));
    let rest = (rest > 0).then(|| format!("The graph has {}.", names::counted(rest, "more fault")));
    findings.extend(faults.chain(rest).map(|message| Finding::broken(Code::InvalidGraph, message)));
    if findings.iter().any(|finding| finding.code == Code::InvalidGraph) {
        findings.push(Finding::note(Code::Advice, "Export the model again, or mend the step that edited its graph."));
    }
    findings
}

/// Describes the graph's inputs and outputs.
pub fn describe(graph: &Graph) -> Finding {
    if !graph.parts.is_empty() {
        let mut parts = graph.parts.iter().map(|part| format!("{}: {}", part.name, describe(part).message));
        return Finding::note(Code::Graph, parts.join(" "));
    }
    let opset = |(domain, version): &(String, i64)| format!("{domain} {version}").trim().to_owned();
    let nodes = names::counted(graph.with_inner().iter().map(|graph| graph.nodes.len()).sum::<usize>(), "node");
    let (version, opsets) = (graph.ir_version, graph.opsets.iter().map(opset).join(", "));
    let (inputs, outputs) = (graph.required_inputs().join("; "), graph.outputs.iter().join("; "));
    Finding::note(
        Code::Graph,
        format!("A graph of {nodes}, IR version {version}, opset {opsets}. Inputs: {inputs}. Outputs: {outputs}."),
    )
}

fn too_new(what: &str, version: i64) -> Finding {
    let message = format!(
        "The model has {what} {version}, which is newer than any that samemodel can check. Upgrade samemodel, or \
         export for an older one."
    );
    Finding::error(Code::Unsupported, message)
}

#[derive(Default)]
struct Check<'m> {
    /// The version of each imported domain, unless it is too new to check.
    opsets: HashMap<&'m str, Option<i64>>,
    functions: HashSet<(&'m str, &'m str)>,
    /// The values defined so far in the current graph and its enclosing graphs.
    scopes: Vec<HashSet<&'m str>>,
    faults: Vec<String>,
}

impl<'m> Check<'m> {
    /// Only the main graph must declare its types.
    fn ends(&mut self, graph: &Graph) {
        for end in graph.inputs.iter().chain(&graph.outputs) {
            let lacking = match end.kind {
                Kind::Undeclared => "type",
                Kind::Tensor { shape: None, .. } => "shape",
                _ => continue,
            };
            self.faults.push(format!("The graph's input or output {} declares no {lacking}", end.name));
        }
        if graph.ir_version < 4 {
            let inputs: HashSet<_> = graph.inputs.iter().map(|input| &input.name).collect();
            for name in graph.initializers.iter().map(|it| &it.name).filter(|name| !inputs.contains(name)) {
                self.faults
                    .push(format!("The initializer {name} is not among the inputs, as IR versions before 4 require"));
            }
        }
    }

    fn is_defined(&self, name: &str) -> bool {
        self.scopes.iter().any(|scope| scope.contains(name))
    }

    fn graph(&mut self, graph: &'m Graph) {
        self.faults.extend(graph.name.is_empty().then(|| "A graph has no name".to_owned()));
        let inputs = graph.inputs.iter().map(|input| &*input.name).collect_vec();
        let initializers = graph.initializers.iter().map(|it| &*it.name).collect_vec();
        for (what, names) in [("input", &inputs), ("initializer", &initializers)] {
            self.faults.extend(names.contains(&"").then(|| format!("An {what} has no name")));
            self.faults.extend(names.iter().duplicates().map(|name| format!("The {what} {name} is declared twice")));
        }
        self.scopes.push(inputs.into_iter().chain(initializers).collect());
        let made: HashSet<_> = graph.nodes.iter().flat_map(|node| &node.outputs).collect();
        for node in &graph.nodes {
            for input in node.inputs.iter().filter(|name| !name.is_empty() && !self.is_defined(name)).collect_vec() {
                let why = if made.contains(input) { "before the node that makes it" } else { "which nothing produces" };
                self.faults.push(format!("In the graph, {node} reads {input}, {why}"));
            }
            self.faults.extend(self.fault_of(node).map(|fault| format!("In the graph, {node} {fault}")));
            node.subgraphs().for_each(|inner| self.graph(inner));
            for output in node.outputs.iter().filter(|name| !name.is_empty()) {
                if self.is_defined(output) {
                    self.faults.push(format!("In the graph, {node} assigns {output} a second time"));
                }
                self.scopes.last_mut().map(|scope| scope.insert(output));
            }
        }
        let own = self.scopes.pop().unwrap_or_default();
        let lost = graph.outputs.iter().filter(|output| !own.contains(&*output.name));
        self.faults.extend(lost.map(|output| format!("Nothing produces the output {} of {}", output.name, graph.name)));
    }

    fn fault_of(&self, node: &Node) -> Option<String> {
        if let Some(name) = node.attributes.iter().map(|(name, _)| name).duplicates().next() {
            return Some(format!("has the attribute {name} twice"));
        }
        if let Some((name, _)) =
            node.attributes.iter().find(|(name, it)| name.is_empty() || matches!(it, Attribute::Malformed))
        {
            return Some(format!("has a malformed attribute {name}"));
        }
        match self.opsets.get(&*node.domain) {
            _ if node.op.is_empty() => Some("names no operator".to_owned()),
            _ if node.inputs.is_empty() && node.outputs.is_empty() => Some("has no inputs and no outputs".to_owned()),
            None => Some(format!("is of the domain '{}', for which the model imports no opset", node.domain)),
            Some(_) if self.functions.contains(&(&*node.domain, &*node.op)) => None,
            Some(version) => operators::fault(node, (*version)?),
        }
    }
}
