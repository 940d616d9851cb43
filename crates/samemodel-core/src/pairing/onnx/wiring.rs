//! Collects the initializer uses of a graph, with the exporter's metadata for each.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_formats::onnx_dtype;
use samemodel_tensor::model::graph::{Attribute, Graph, Metadata, Node};
use samemodel_tensor::model::{Dtype, Item, Model};

use super::directory::join;
use super::liveness::needed_values;
use super::provenance::{before_fusion, before_rewriting, is_made_up};

pub struct Wiring<'m> {
    /// One for each of the items that were asked about.
    pub constants: Vec<Constant<'m>>,
    /// In the order of the nodes.
    pub uses: Vec<InitializerUse<'m>>,
    /// The modules that are recurrent cells.
    pub cells: HashSet<String>,
    pub is_from_torch: bool,
}

#[derive(Clone, Default)]
pub struct Constant<'m> {
    /// As its graph spells it, below the module that the graph was exported from.
    pub name: String,
    pub uses: Vec<usize>,
    /// The file that holds it, for a model in several.
    pub part: &'m str,
    /// An output of the graph depends on it.
    pub is_read: bool,
    /// The exporter generated its name.
    pub is_anonymous: bool,
    metadata: Option<&'m Metadata>,
    /// The tensor that ONNX Runtime fused something into.
    before_fusion: Option<&'m str>,
}

/// A node's input that is a constant, perhaps by way of Identity, Cast and Transpose nodes.
#[derive(Clone)]
pub struct InitializerUse<'m> {
    pub node: &'m Node,
    pub input: usize,
    pub constant: usize,
    /// The name that an Identity gave it, which is how tracing keeps the name of a deduplicated tensor.
    pub alias: Option<&'m str>,
    /// A Transpose between the constant and the node swaps its two axes.
    is_turned: bool,
    /// The target dtype of a lossy Cast between the constant and the node.
    pub narrowed: Option<Dtype>,
    /// The module whose code made the node.
    pub module: Option<String>,
    /// For a weight: the use of the bias that its node, or an Add after its MatMul, adds.
    pub bias: Option<usize>,
    /// For a bias: the constant of the weight before it.
    pub weight: Option<usize>,
    /// It is added to a matrix product whose last axis holds the outputs.
    pub is_row: bool,
}

#[derive(Clone, Copy)]
struct Route<'m> {
    constant: usize,
    alias: Option<&'m str>,
    is_turned: bool,
    narrowed: Option<Dtype>,
}

struct Walk<'m, 'a> {
    wiring: Wiring<'m>,
    items: &'a [&'m Item],
    /// For each of the model's items in turn, its index in `items`.
    places: std::vec::IntoIter<Option<usize>>,
    /// The values that are constants in the current graph and its enclosing graphs.
    scopes: Vec<HashMap<&'m str, Route<'m>>>,
    declared: HashMap<&'m str, Dtype>,
    /// The current file, for a model in several.
    part: &'m str,
}

impl<'m> Wiring<'m> {
    /// `items` are some of the model's.
    pub fn of(model: &'m Model, graph: &'m Graph, items: &[&'m Item]) -> Self {
        let wanted: HashMap<_, _> =
            items.iter().enumerate().map(|(at, &item)| (std::ptr::from_ref(item), at)).collect();
        let places = model.items.iter().map(|item| wanted.get(&std::ptr::from_ref(item)).copied()).collect_vec();
        let constants = vec![Constant::default(); items.len()];
        let wiring =
            Self { constants, uses: Vec::new(), cells: HashSet::default(), is_from_torch: graph.producer == "pytorch" };
        let mut walk = Walk {
            wiring,
            items,
            places: places.into_iter(),
            scopes: Vec::new(),
            declared: HashMap::default(),
            part: "",
        };
        walk.graph(graph, true);
        walk.wiring
    }

    pub fn uses_of(&self, constant: usize) -> impl Iterator<Item = &InitializerUse<'m>> {
        self.constants[constant].uses.iter().map(|&usage| &self.uses[usage])
    }

    /// The initializer use at another input of the same node as `usage`.
    pub fn beside(&self, usage: usize, input: usize) -> Option<usize> {
        let of_the_node =
            (usage..self.uses.len()).take_while(|&at| std::ptr::eq(self.uses[at].node, self.uses[usage].node));
        of_the_node.into_iter().find(|&at| self.uses[at].input == input)
    }
}

impl<'m> Walk<'m, '_> {
    /// The module that the current file was exported from, if not the whole model.
    fn root(&self) -> &'static str {
        if self.part.starts_with("encoder") { "encoder" } else { "" }
    }

    fn route(&self, value: &str) -> Option<Route<'m>> {
        self.scopes.iter().rev().find_map(|scope| scope.get(value)).copied()
    }

    /// `is_live` unless it lies in a node on which no output depends.
    fn graph(&mut self, graph: &'m Graph, is_live: bool) {
        let notes: HashMap<_, _> = graph.value_info.iter().map(|info| (&*info.name, &info.metadata)).collect();
        let values = graph.inputs.iter().chain(&graph.value_info).chain(&graph.outputs);
        self.declared.extend(values.filter_map(|info| Some((&*info.name, info.declared_dtype()?))));
        let mut routes = HashMap::default();
        for (number, (name, _)) in graph.constants().enumerate() {
            let Some(at) = self.places.next().flatten() else { continue };
            let root = self.root();
            let constant = &mut self.wiring.constants[at];
            constant.part = self.part;
            constant.metadata = notes.get(name).copied();
            let is_made_up = number >= graph.initializers.len() && !name.contains('.')
                || is_made_up(name, self.wiring.is_from_torch)
                || constant.lists_origins() && !name.contains('.');
            constant.is_anonymous = is_made_up && !constant.is_marked_as_state();
            constant.before_fusion = before_fusion(name);
            constant.name = if constant.is_anonymous { name.to_owned() } else { join(root, name) };
            routes.insert(name, Route { constant: at, alias: None, is_turned: false, narrowed: None });
        }
        self.scopes.push(routes);
        let mut products = HashMap::default();
        let needed = needed_values(graph);
        for node in &graph.nodes {
            let is_live = is_live && node.outputs.iter().any(|output| needed.contains(&**output));
            self.node(node, is_live, &mut products);
            node.subgraphs().for_each(|inner| self.graph(inner, is_live));
        }
        for route in graph.outputs.iter().filter_map(|output| self.route(&output.name)).collect_vec() {
            self.wiring.constants[route.constant].is_read |= is_live;
        }
        self.scopes.pop();
        graph.functions.iter().for_each(|(_, body)| self.graph(body, is_live));
        for part in &graph.parts {
            self.part = &part.name;
            self.graph(part, is_live);
        }
    }

    /// `products` maps the output of a MatMul to the use of its weight.
    fn node(&mut self, node: &'m Node, is_live: bool, products: &mut HashMap<&'m str, usize>) {
        let output = node.outputs.first().map_or("", String::as_str);
        if let Some(onward) = node.inputs.first().and_then(|input| self.through(node, self.route(input)?, output)) {
            self.scopes.last_mut().map(|scope| scope.insert(output, onward));
            return;
        }
        for (input, value) in node.inputs.iter().enumerate() {
            let Some(Route { constant, alias, is_turned, narrowed }) = self.route(value) else { continue };
            let root = self.root();
            let Wiring { uses, constants, cells, .. } = &mut self.wiring;
            let at = uses.len();
            let module = module_of(node).map(|it| join(root, &it).trim_end_matches('.').to_owned());
            cells.extend(module.as_ref().filter(|_| value.ends_with("weight_hh")).cloned());
            let mut usage = InitializerUse {
                node,
                input,
                constant,
                alias,
                is_turned,
                narrowed,
                module,
                bias: None,
                weight: None,
                is_row: false,
            };
            if usage.op() == "MatMul" {
                products.insert(output, at);
            }
            let weight = if ["Add", "BiasGelu", "FastGelu"].contains(&usage.op())
                || usage.op().starts_with("Skip") && input > 3
            {
                node.inputs.iter().find_map(|it| products.get(&**it).copied())
            } else {
                let is_beside = |&it: &usize| std::ptr::eq(uses[it].node, node) && uses[it].input + 1 == input;
                at.checked_sub(1).filter(is_beside).filter(|_| usage.key() == Some("bias"))
            };
            if let Some(weight) = weight {
                uses[weight].bias.get_or_insert(at);
                usage.weight = Some(uses[weight].constant);
                usage.is_row = uses[weight].reads_outputs_first().is_some();
            }
            uses.push(usage);
            constants[constant].uses.push(at);
            constants[constant].is_read |= is_live;
        }
    }

    fn through(&self, node: &Node, route: Route<'m>, output: &'m str) -> Option<Route<'m>> {
        let is_matrix = self.items[route.constant].tensor().is_some_and(|tensor| tensor.shape().len() == 2);
        let is_in_order = matches!(node.attribute("perm"), Some(Attribute::Ints(axes)) if axes.is_sorted());
        match &*node.op {
            _ if !node.domain.is_empty() => None,
            "Identity" => Some(Route { alias: Some(output), ..route }),
            "Cast" | "CastLike" => {
                let stored = self.items[route.constant].tensor().map(|tensor| tensor.dtype);
                let narrowed = stored.zip(self.cast_target(node)).and_then(|(stored, to)| narrowing(stored, to));
                // A cast to an integer type loses more, whichever Cast comes first.
                let narrowed = route.narrowed.into_iter().chain(narrowed).min_by_key(|it| it.float().is_some());
                Some(Route { narrowed, ..route })
            }

            "Transpose" if is_matrix => Some(Route { is_turned: route.is_turned == is_in_order, ..route }),
            _ => None,
        }
    }

    /// For CastLike, known only where the graph declares or stores its second input.
    fn cast_target(&self, cast: &Node) -> Option<Dtype> {
        if let Some(Attribute::Int(code)) = cast.attribute("to") {
            return onnx_dtype((*code).try_into().ok()?);
        }
        let like = cast.inputs.get(1)?;
        let stored = |route: Route| route.narrowed.or(self.items[route.constant].tensor().map(|tensor| tensor.dtype));
        self.declared.get(&**like).copied().or_else(|| stored(self.route(like)?))
    }
}

/// `to`, if it cannot hold every float of the type `stored`.
fn narrowing(stored: Dtype, to: Dtype) -> Option<Dtype> {
    let from = stored.float()?;
    to.float().is_none_or(|to| to.unit_roundoff() > from.unit_roundoff() || to.largest() < from.largest()).then_some(to)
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
    let (path, _) = before_rewriting(&node.name).strip_prefix('/')?.rsplit_once('/').unwrap_or_default();
    let repeats = |outer, inner| {
        if samemodel_base::names::below(inner, outer).is_some() { Ok(inner) } else { Err((outer, inner)) }
    };
    Some(path.split('/').coalesce(repeats).join("."))
}

impl<'m> Constant<'m> {
    /// Some or all of the values from which the constant was computed.
    pub fn origins(&self) -> impl Iterator<Item = &'m str> + use<'m> {
        listed(self.note(".folded_from")).chain(self.before_fusion)
    }

    /// Whether dynamo listed all of them.
    pub fn lists_origins(&self) -> bool {
        self.note(".folded_from").is_some()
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

impl InitializerUse<'_> {
    /// Its node's operator, apart from an activation that ONNX Runtime fused with it.
    pub fn op(&self) -> &str {
        self.node.op.strip_prefix("Fused").unwrap_or(&self.node.op)
    }

    pub fn normalises(&self) -> bool {
        self.node.op.ends_with("Normalization")
    }

    /// What PyTorch's layers call the parameter in this place.
    pub fn key(&self) -> Option<&'static str> {
        match (self.op(), self.input) {
            ("MatMul" | "Mul", _) | ("Gather", 0) | ("Gemm" | "Conv" | "ConvTranspose" | "PRelu", 1) => Some("weight"),
            ("Add", _) | ("Gemm" | "Conv" | "ConvTranspose", 2) => Some("bias"),
            ("BiasGelu" | "FastGelu", 1) => Some("bias"),
            ("EmbedLayerNormalization", _) => None,
            (op, 1..) if op.starts_with("Skip") => [None, Some("weight"), Some("bias")].get(self.input - 1).copied()?,
            (_, 1..) if self.normalises() => {
                ["weight", "bias", "running_mean", "running_var"].get(self.input - 1).copied()
            }
            _ => None,
        }
    }

    /// Whether it is added to activations.
    pub fn is_added(&self) -> bool {
        self.key() == Some("bias") || self.op().starts_with("Skip") && self.input < 2
    }

    /// Whether only a layer's parameter belongs in this place.
    pub fn is_parameter(&self) -> bool {
        self.is_row
            || self.is_matrix_operand()
            || self.key().is_some() && !["Add", "Mul", "Gather"].contains(&self.op())
    }

    pub fn is_matrix_operand(&self) -> bool {
        let op = &self.node.op;
        ["MatMul", "Gemm", "Conv", "Quantize", "quantize"].iter().any(|part| op.contains(part))
            && self.key() != Some("bias")
            || ["LSTM", "GRU", "RNN"].contains(&&**op) && (1..=3).contains(&self.input)
    }

    /// For the right operand of a matrix product: whether it is stored as outputs × inputs.
    pub fn reads_outputs_first(&self) -> Option<bool> {
        let is_flagged = matches!(self.node.attribute("transB"), Some(Attribute::Int(flag)) if *flag != 0);
        (self.input == 1 && matches!(self.op(), "MatMul" | "Gemm")).then_some(self.is_turned != is_flagged)
    }

    /// The attribute by which a Gemm multiplies this input, and its value.
    pub fn factor(&self) -> (&'static str, f32) {
        let name = if self.input == 2 { "beta" } else { "alpha" };
        match self.node.attribute(name) {
            Some(Attribute::Float(factor)) if self.op() == "Gemm" => (name, *factor),
            _ => (name, 1.0),
        }
    }

    /// The class of the module, and the PyTorch operator, that dynamo made the node from.
    pub fn made_from(&self) -> Option<(&str, &str)> {
        listed(note(&self.node.metadata, ".class_hierarchy")).tuple_windows().last()
    }
}
