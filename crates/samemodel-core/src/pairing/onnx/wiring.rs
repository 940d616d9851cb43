//! Where a graph reads each of its constants, and what the exporter noted there.

use foldhash::HashMap;
use itertools::Itertools;

use crate::model::graph::{Attribute, Graph, Metadata, Node};
use crate::model::{Item, Model};

pub struct Wiring<'m> {
    /// One for each of the items that were asked about.
    pub constants: Vec<Constant<'m>>,
    /// In the order of the nodes.
    pub sites: Vec<Site<'m>>,
    pub is_from_torch: bool,
}

#[derive(Clone, Default)]
pub struct Constant<'m> {
    pub sites: Vec<usize>,
    /// A node or an output of the graph reads it.
    pub is_read: bool,
    /// The exporter made its name up.
    pub is_anonymous: bool,
    metadata: Option<&'m Metadata>,
}

/// A node's input that is a constant, perhaps by way of Identity, Cast and Transpose nodes.
#[derive(Clone)]
pub struct Site<'m> {
    pub node: &'m Node,
    pub input: usize,
    pub constant: usize,
    /// The name that an Identity gave it, which is how tracing keeps the name of a merged tensor.
    pub alias: Option<&'m str>,
    /// A Transpose on the way exchanged its two axes.
    is_turned: bool,
    /// The module whose code made the node.
    pub module: Option<String>,
    /// Of a MatMul: the site of the constant that is added to its result.
    pub bias: Option<usize>,
}

#[derive(Clone, Copy)]
struct Route<'m> {
    constant: usize,
    alias: Option<&'m str>,
    is_turned: bool,
}

struct Walk<'m, 'a> {
    wiring: Wiring<'m>,
    items: &'a [&'m Item],
    /// For each of the model's items in turn, its place among `items`.
    places: std::vec::IntoIter<Option<usize>>,
    /// The values that are constants, for the graph in hand and those around it.
    scopes: Vec<HashMap<&'m str, Route<'m>>>,
}

impl<'m> Wiring<'m> {
    /// `items` are some of the model's.
    pub fn of(model: &'m Model, graph: &'m Graph, items: &[&'m Item]) -> Self {
        let wanted: HashMap<_, _> =
            items.iter().enumerate().map(|(at, &item)| (std::ptr::from_ref(item), at)).collect();
        let places = model.items.iter().map(|item| wanted.get(&std::ptr::from_ref(item)).copied()).collect_vec();
        let constants = vec![Constant::default(); items.len()];
        let wiring = Self { constants, sites: Vec::new(), is_from_torch: graph.producer == "pytorch" };
        let mut walk = Walk { wiring, items, places: places.into_iter(), scopes: Vec::new() };
        walk.graph(graph);
        walk.wiring
    }

    pub fn sites_of(&self, constant: usize) -> impl Iterator<Item = &Site<'m>> {
        self.constants[constant].sites.iter().map(|&site| &self.sites[site])
    }

    /// The site of another input of the node of `site`.
    pub fn beside(&self, site: usize, input: usize) -> Option<usize> {
        let of_the_node =
            (site..self.sites.len()).take_while(|&at| std::ptr::eq(self.sites[at].node, self.sites[site].node));
        of_the_node.into_iter().find(|&at| self.sites[at].input == input)
    }
}

impl<'m> Walk<'m, '_> {
    fn route(&self, value: &str) -> Option<Route<'m>> {
        self.scopes.iter().rev().find_map(|scope| scope.get(value)).copied()
    }

    fn graph(&mut self, graph: &'m Graph) {
        let notes: HashMap<_, _> = graph.value_info.iter().map(|info| (&*info.name, &info.metadata)).collect();
        let mut routes = HashMap::default();
        for (number, (name, _)) in graph.constants().enumerate() {
            let Some(at) = self.places.next().flatten() else { continue };
            let constant = &mut self.wiring.constants[at];
            constant.metadata = notes.get(name).copied();
            let is_made_up = number >= graph.initializers.len() && !name.contains('.')
                || is_made_up(name)
                || constant.origins().next().is_some() && !name.contains('.');
            constant.is_anonymous = is_made_up && !constant.is_marked_as_state();
            routes.insert(name, Route { constant: at, alias: None, is_turned: false });
        }
        self.scopes.push(routes);
        let mut products = HashMap::default();
        for node in &graph.nodes {
            self.node(node, &mut products);
            node.subgraphs().for_each(|inner| self.graph(inner));
        }
        for route in graph.outputs.iter().filter_map(|output| self.route(&output.name)).collect_vec() {
            self.wiring.constants[route.constant].is_read = true;
        }
        self.scopes.pop();
        graph.functions.iter().for_each(|(_, body)| self.graph(body));
    }

    /// `products` gives, for the result of a MatMul, the site of its weight.
    fn node(&mut self, node: &'m Node, products: &mut HashMap<&'m str, usize>) {
        let output = node.outputs.first().map_or("", String::as_str);
        if let Some(onward) = node.inputs.first().and_then(|input| self.through(node, self.route(input)?, output)) {
            self.scopes.last_mut().map(|scope| scope.insert(output, onward));
            return;
        }
        for (input, value) in node.inputs.iter().enumerate() {
            let Some(Route { constant, alias, is_turned }) = self.route(value) else { continue };
            let Wiring { sites, constants, .. } = &mut self.wiring;
            let at = sites.len();
            if node.is("MatMul") {
                products.insert(output, at);
            } else if let Some(&weight) =
                node.inputs.iter().find_map(|it| products.get(&**it).filter(|_| node.is("Add")))
            {
                sites[weight].bias.get_or_insert(at);
            }
            sites.push(Site { node, input, constant, alias, is_turned, module: module_of(node), bias: None });
            constants[constant].sites.push(at);
            constants[constant].is_read = true;
        }
    }

    fn through(&self, node: &Node, route: Route<'m>, output: &'m str) -> Option<Route<'m>> {
        let is_matrix = self.items[route.constant].tensor().is_some_and(|tensor| tensor.shape().len() == 2);
        let is_in_order = matches!(node.attribute("perm"), Some(Attribute::Ints(axes)) if axes.is_sorted());
        match &*node.op {
            _ if !node.domain.is_empty() => None,
            "Identity" => Some(Route { alias: Some(output), ..route }),
            "Cast" | "CastLike" => Some(route),
            "Transpose" if is_matrix => Some(Route { is_turned: route.is_turned == is_in_order, ..route }),
            _ => None,
        }
    }
}

/// Such as `onnx::MatMul_12`, `/fc/Constant_output_0` or `val_3`.
pub fn is_made_up(name: &str) -> bool {
    name.contains([':', '/']) || !name.contains('.') && name.ends_with(|it: char| it.is_ascii_digit())
}

fn note<'m>(metadata: &'m Metadata, key_end: &str) -> Option<&'m str> {
    metadata.iter().find(|(key, _)| key.ends_with(key_end)).map(|(_, value)| value.as_str())
}

/// The strings of a Python list.
fn listed(text: Option<&str>) -> impl Iterator<Item = &str> {
    text.unwrap_or_default().split('\'').skip(1).step_by(2)
}

/// Dynamo lists the modules around a node and then the node. Tracing names it `/layers/layers.0/fc/MatMul`.
fn module_of(node: &Node) -> Option<String> {
    if let Some((module, _)) = listed(note(&node.metadata, ".name_scopes")).tuple_windows().last() {
        return Some(module.to_owned());
    }
    let (path, _) = node.name.strip_prefix('/').map(|name| name.rsplit_once('/').unwrap_or_default())?;
    let repeats =
        |outer, inner| if crate::names::below(inner, outer).is_some() { Ok(inner) } else { Err((outer, inner)) };
    Some(path.split('/').coalesce(repeats).join("."))
}

impl<'m> Constant<'m> {
    /// The values from which dynamo computed it.
    pub fn origins(&self) -> impl Iterator<Item = &'m str> + use<'m> {
        listed(self.note(".folded_from"))
    }

    pub fn is_marked_as_state(&self) -> bool {
        self.note("InputSpec.kind") == Some("PARAMETER") || self.note("InputSpec.persistent") == Some("True")
    }

    /// A buffer or a plain attribute that no state dict holds.
    pub fn is_marked_as_transient(&self) -> bool {
        self.note("InputSpec.kind").is_some() && !self.is_marked_as_state()
    }

    fn note(&self, key_end: &str) -> Option<&'m str> {
        note(self.metadata?, key_end)
    }
}

impl Site<'_> {
    /// What PyTorch's layers call the parameter in this place.
    pub fn key(&self) -> Option<&'static str> {
        let is_normalisation = self.node.op.ends_with("Normalization");
        match (&*self.node.op, self.input) {
            ("MatMul" | "Mul", _) | ("Gather", 0) | ("Gemm" | "Conv" | "ConvTranspose" | "PRelu", 1) => Some("weight"),
            ("Add", _) | ("Gemm" | "Conv" | "ConvTranspose", 2) => Some("bias"),
            (_, 1..) if is_normalisation => {
                ["weight", "bias", "running_mean", "running_var"].get(self.input - 1).copied()
            }
            _ => None,
        }
    }

    /// For the right operand of a matrix product: whether it is stored as outputs × inputs.
    pub fn reads_outputs_first(&self) -> Option<bool> {
        let is_flagged = matches!(self.node.attribute("transB"), Some(Attribute::Int(flag)) if *flag != 0);
        (self.input == 1 && matches!(&*self.node.op, "MatMul" | "Gemm" | "FusedMatMul" | "FusedGemm"))
            .then_some(self.is_turned != is_flagged)
    }

    /// The attribute by which a Gemm multiplies this input, and its value.
    pub fn factor(&self) -> (&'static str, f32) {
        let name = if self.input == 2 { "beta" } else { "alpha" };
        match self.node.attribute(name) {
            Some(Attribute::Float(factor)) if self.node.op.ends_with("Gemm") || self.node.op == "FusedMatMul" => {
                (name, *factor)
            }
            _ => (name, 1.0),
        }
    }

    /// The class of the module, and the PyTorch operator, that dynamo made the node from.
    pub fn made_from(&self) -> Option<(&str, &str)> {
        listed(note(&self.node.metadata, ".class_hierarchy")).tuple_windows().last()
    }
}
