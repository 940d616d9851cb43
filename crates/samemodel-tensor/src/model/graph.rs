//! A model's computation graph, as plain data. Its tensors are as lazy as any other.

use std::fmt;

use itertools::Itertools;

use super::{Dtype, Tensor, Value};

/// A whole model's graph, a subgraph in an attribute, or the body of a function.
#[derive(Clone, Default)]
pub struct Graph {
    /// For a function, its operator name.
    pub name: String,
    /// Zero unless this is a whole model's graph.
    pub ir_version: i64,
    pub producer: String,
    /// Each domain and its version; the default domain is `""`. A subgraph has none of its own.
    pub opsets: Vec<(String, i64)>,
    /// As declared: old files list their initializers here too.
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    pub value_info: Vec<ValueInfo>,
    pub nodes: Vec<Node>,
    pub initializers: Vec<Initializer>,
    /// The operators that the model defines itself: each one's domain and body.
    pub functions: Vec<(String, Graph)>,
    /// For a model in several files, such as an encoder and a decoder: their graphs, each named after its file. The
    /// model's own graph is then empty.
    pub parts: Vec<Graph>,
    /// For a whole model: its external data files, as it names them.
    pub side_files: Vec<String>,
    /// For a whole model: violations of the specification in its encoding that did not prevent reading it.
    pub irregularities: Vec<&'static str>,
}

#[derive(Clone)]
pub struct Initializer {
    pub name: String,
    /// A tensor, unless it holds strings.
    pub value: Value,
}

/// The exporter's metadata, as keys and values.
pub type Metadata = Vec<(String, String)>;

#[derive(Clone, Default)]
pub struct ValueInfo {
    pub name: String,
    pub kind: Kind,
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Undeclared,
    /// `dtype` is `None` for strings and for elements of less than a byte; `shape`, when even the rank is open.
    Tensor { dtype: Option<Dtype>, shape: Option<Vec<Dim>> },
    /// A sequence, a map or the like.
    Other(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    Fixed(u64),
    Symbolic(String),
    Unknown,
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    pub op: String,
    /// The default domain is `""`.
    pub domain: String,
    /// An empty name stands for an optional value that is left out.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
    pub metadata: Metadata,
}

#[derive(Clone)]
pub enum Attribute {
    Float(f32),
    Int(i64),
    Text(Vec<u8>),
    /// Every form of a Constant node's value is read as this.
    Tensor(Value),
    Graph(Box<Graph>),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Texts(Vec<Vec<u8>>),
    Tensors(Vec<Value>),
    Graphs(Vec<Graph>),
    /// Inside a function: the caller's attribute of this name.
    Reference(String),
    /// One or more type descriptions, still encoded.
    Types(Vec<u8>),
    /// It declares no type, or holds a value of another.
    Malformed,
}

impl Graph {
    /// The named tensors of this graph alone: initializers, then the outputs of Constant nodes.
    pub fn constants(&self) -> impl Iterator<Item = (&str, &Value)> {
        let initializers = self.initializers.iter().map(|it| (it.name.as_str(), &it.value));
        initializers.chain(self.nodes.iter().filter_map(Node::constant))
    }

    /// This graph, then all that lie inside it, depth first.
    pub fn with_inner(&self) -> Vec<&Self> {
        let inner = self.nodes.iter().flat_map(Node::subgraphs).chain(self.functions.iter().map(|(_, body)| body));
        std::iter::once(self).chain(inner.chain(&self.parts).flat_map(Self::with_inner)).collect()
    }

    /// The inputs that a caller must give.
    pub fn required_inputs(&self) -> impl Iterator<Item = &ValueInfo> {
        let stored: foldhash::HashSet<_> = self.initializers.iter().map(|it| &it.name).collect();
        self.inputs.iter().filter(move |input| !stored.contains(&input.name))
    }

    pub fn opset(&self, domain: &str) -> Option<i64> {
        self.opsets.iter().rfind(|(imported, _)| imported == domain).map(|(_, version)| *version)
    }
}

impl Node {
    pub fn is(&self, op: &str) -> bool {
        self.op == op && self.domain.is_empty()
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn integer(&self, attribute: &str) -> Option<i64> {
        if let Attribute::Int(value) = self.attribute(attribute)? { Some(*value) } else { None }
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => std::slice::from_ref(&**graph),
            Attribute::Graphs(graphs) => graphs,
            _ => &[],
        })
    }

    /// The output and value of a Constant node.
    pub fn constant(&self) -> Option<(&str, &Value)> {
        match (&self.outputs[..], &self.attributes[..]) {
            ([output], [(_, Attribute::Tensor(value))]) if self.is("Constant") => Some((output, value)),
            _ => None,
        }
    }
}

impl fmt::Display for Node {
    /// A node need not have a name, but its output has.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outputs.first().filter(|_| self.name.is_empty()) {
            Some(output) => write!(formatter, "the {} node that makes {output}", self.op),
            None => write!(formatter, "node {} ({})", self.name, self.op),
        }
    }
}

impl fmt::Display for ValueInfo {
    /// Such as `x: f32 [batch, 3]`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dim = |dim: &Dim| match dim {
            Dim::Fixed(length) => length.to_string(),
            Dim::Symbolic(name) => name.clone(),
            Dim::Unknown => "?".to_owned(),
        };
        write!(formatter, "{}", self.name)?;
        match &self.kind {
            Kind::Undeclared => Ok(()),
            Kind::Other(kind) => write!(formatter, ": {kind}"),
            Kind::Tensor { dtype, shape } => {
                write!(formatter, ": {}", dtype.map_or("tensor", Dtype::name))?;
                shape.as_ref().map_or(Ok(()), |shape| write!(formatter, " [{}]", shape.iter().map(dim).join(", ")))
            }
        }
    }
}

impl ValueInfo {
    pub fn declared_dtype(&self) -> Option<Dtype> {
        if let Kind::Tensor { dtype, .. } = self.kind { dtype } else { None }
    }

    pub fn declared_shape(&self) -> Option<&[Dim]> {
        if let Kind::Tensor { shape, .. } = &self.kind { shape.as_deref() } else { None }
    }

    /// Whether the tensor has the declared dtype, rank and fixed sizes.
    pub fn admits(&self, tensor: &Tensor) -> bool {
        let fits = |(dim, size): (&Dim, &u64)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        let has_shape = |dims: &[Dim]| dims.len() == tensor.shape().len() && dims.iter().zip(tensor.shape()).all(fits);
        self.declared_dtype() == Some(tensor.dtype) && self.declared_shape().is_none_or(has_shape)
    }
}
