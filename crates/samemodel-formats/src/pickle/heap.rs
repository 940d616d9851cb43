//! The objects of one pickle. They refer to each other by index, so cycles and depth cost nothing.

use std::ops::Range;

use samemodel_base::bytes::{Bytes, Memory};
use samemodel_base::fault::Result;
use samemodel_tensor::model::Dims;

use super::latin1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Object {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Node(u32),
    /// What [`load_folding`](super::load_folding) put in an object's place. Only its caller knows the meaning.
    Folded(u8, [u32; 2]),
}

pub enum Node {
    /// A range of [`Heap::text`].
    Text(Range<u32>),
    /// UTF-8 that stays in the file, since protocol 2 writes whole arrays as text.
    LongText(Bytes),
    Bytes(Bytes),
    /// Two's complement, little-endian.
    BigInt(Box<[u8]>),
    /// A range of [`Heap::tuples`].
    Tuple(Range<u32>),
    List(Vec<Object>),
    Set(Vec<Object>),
    /// Keys and values in turn.
    Dict(Vec<Object>),
    /// `module.name`, as a range of [`Heap::text`].
    Global(Range<u32>),
    Persistent(Object),
    Instance(Box<Instance>),
}

/// The result of a call that was not made, and what was then done to it.
pub struct Instance {
    pub callee: Object,
    pub arguments: Object,
    pub state: Option<Object>,
    pub appended: Vec<Object>,
    /// Keys and values in turn.
    pub entries: Vec<Object>,
}

#[derive(Default)]
pub struct Heap {
    /// How many opcodes built it.
    pub opcodes: u64,
    pub protocol: u8,
    pub(super) nodes: Vec<Node>,
    pub(super) text: String,
    pub(super) tuples: Vec<Object>,
}

impl Heap {
    pub fn node(&self, object: Object) -> Option<&Node> {
        match object {
            Object::Node(index) => self.nodes.get(index as usize),
            _ => None,
        }
    }

    pub fn persistent_ids(&self) -> impl Iterator<Item = Object> {
        self.nodes.iter().filter_map(|node| if let Node::Persistent(id) = node { Some(*id) } else { None })
    }

    /// Each as `module.name`.
    pub fn globals(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter_map(|node| if let Node::Global(name) = node { Some(self.slice(name)) } else { None })
    }

    fn slice(&self, range: &Range<u32>) -> &str {
        &self.text[range.start as usize..range.end as usize]
    }

    pub fn text(&self, object: Object) -> Option<&str> {
        if let Node::Text(range) = self.node(object)? { Some(self.slice(range)) } else { None }
    }

    pub fn global(&self, object: Object) -> Option<&str> {
        if let Node::Global(range) = self.node(object)? { Some(self.slice(range)) } else { None }
    }

    pub fn instance(&self, object: Object) -> Option<&Instance> {
        if let Node::Instance(instance) = self.node(object)? { Some(instance) } else { None }
    }

    /// The name of the function or class that `object` is a call of, and its arguments.
    pub fn call(&self, object: Object) -> Option<(&str, &[Object])> {
        let instance = self.instance(object)?;
        Some((self.global(instance.callee)?, self.elements(instance.arguments)?))
    }

    fn elements(&self, object: Object) -> Option<&[Object]> {
        match self.node(object)? {
            Node::Tuple(range) => Some(&self.tuples[range.start as usize..range.end as usize]),
            Node::List(items) => Some(items),
            _ => None,
        }
    }

    /// A tuple, a list or a `torch.Size`.
    pub fn sequence(&self, object: Object) -> Option<&[Object]> {
        self.elements(object).or_else(|| match self.call(object)? {
            ("torch.Size", &[dims]) => self.elements(dims),
            _ => None,
        })
    }

    /// The members of a set, which protocols before 4 write as a call.
    pub fn set(&self, object: Object) -> Option<&[Object]> {
        if let Node::Set(members) = self.node(object)? {
            return Some(members);
        }
        match self.call(object)? {
            ("builtins.set" | "builtins.frozenset", []) => Some(&[]),
            ("builtins.set" | "builtins.frozenset", &[members]) => self.elements(members),
            _ => None,
        }
    }

    /// The keys and values of a dict, or of one of the standard library's kinds of dict.
    pub fn mapping(&self, object: Object) -> Option<Vec<[Object; 2]>> {
        let instance = match self.node(object)? {
            Node::Dict(entries) => return Some(entries.as_chunks().0.to_vec()),
            Node::Instance(instance) => instance,
            _ => return None,
        };
        let given = match self.call(object)? {
            ("collections.OrderedDict", []) | ("collections.defaultdict", _) => &[][..],
            // Python 2 passes the items as a list of pairs.
            ("collections.OrderedDict", &[pairs]) => self.elements(pairs)?,
            _ => return None,
        };
        let given = given.iter().map(|&pair| self.elements(pair)?.try_into().ok());
        given.chain(instance.entries.as_chunks().0.iter().copied().map(Some)).collect()
    }

    /// The value of a text key. As in Python, the last one wins.
    pub fn field(&self, entries: &[[Object; 2]], key: &str) -> Option<Object> {
        entries.iter().rev().find(|[name, _]| self.text(*name) == Some(key)).map(|[_, value]| *value)
    }

    pub fn count(&self, object: Object) -> Option<u64> {
        if let Object::Int(value) = object { value.try_into().ok() } else { None }
    }

    /// A shape or the like. A longer sequence than any rank is none.
    pub fn dims(&self, object: Object) -> Option<Dims> {
        let dims = self.sequence(object).filter(|dims| dims.len() <= 4096)?;
        dims.iter().map(|&dim| self.count(dim)).collect()
    }

    /// A bytes object, in any of the ways in which the protocols write one.
    pub fn bytes(&self, file: &str, object: Object) -> Result<Option<Bytes>> {
        let object = match self.call(object) {
            Some(("builtins.bytearray", &[inner])) => inner,
            _ => object,
        };
        let in_memory = |data: Vec<u8>| Memory::blob(file, data);
        Ok(match (self.node(object), self.call(object)) {
            (Some(Node::Bytes(bytes)), _) => Some(bytes.clone()),
            (_, Some(("builtins.bytes" | "builtins.bytearray", []))) => Some(in_memory(Vec::new())),
            (_, Some(("_codecs.encode" | "builtins.bytearray", &[text, codec]))) => match self.node(text) {
                _ if !matches!(self.text(codec), Some("latin1" | "latin-1")) => None,
                Some(Node::LongText(utf8)) => Some(latin1::decode(utf8.clone())?),
                Some(Node::Text(range)) => Some(latin1::decode(in_memory(self.slice(range).into()))?),
                _ => None,
            },
            _ => None,
        })
    }
}
