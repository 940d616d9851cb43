//! The third stage: names, plain values and lazy tensors, with no trace of where they came from.

mod convert;
pub mod decode;
mod dtype;
mod float;
mod gather;
mod plain;
mod region;
pub mod scratch;
mod sparse;
mod tensor;
mod view;

pub use convert::dequantized;
pub use dtype::{Class, Dtype, Number};
pub use float::FloatFormat;
pub use plain::Plain;
pub use region::{Dims, Region, checked_product, row_major_strides, unravel};
pub use sparse::{SparseLayout, densified};
pub use tensor::{Compute, Tensor};
pub use view::{Storage, View};

#[derive(Clone)]
pub enum Value {
    Tensor(Tensor),
    Plain(Plain),
}

impl Value {
    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Plain(_) => None,
        }
    }
}

#[derive(Clone)]
pub struct Item {
    /// The dotted path from the root of the model.
    pub name: String,
    pub value: Value,
    /// Where in `name` the item's own key starts. What comes before is the path of its container.
    pub key_start: usize,
    /// Not part of the state proper, such as a module's attribute: compared only if both sides have it.
    pub incidental: bool,
}

impl Item {
    pub fn new(name: String, value: Value) -> Self {
        Self { name, value, key_start: 0, incidental: false }
    }

    pub fn tensor(&self) -> Option<&Tensor> {
        self.value.tensor()
    }
}

/// A name that the writer dropped because it shared its values with another.
#[derive(Clone, Debug)]
pub struct DeclaredTie {
    pub dropped: String,
    pub kept: String,
}

/// What a package says of its embedding and its output head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeadTie {
    #[default]
    Unstated,
    Tied,
    Untied,
}

#[derive(Clone, Default)]
pub struct Model {
    /// In the order in which they are stored. Names are unique.
    pub items: Vec<Item>,
    pub declared_ties: Vec<DeclaredTie>,
    pub head_tie: HeadTie,
}

impl Model {
    pub fn of(items: Vec<Item>) -> Self {
        Self { items, ..Self::default() }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.items.iter().filter_map(|item| Some((item.name.as_str(), item.tensor()?)))
    }

    /// Adds the items of `part` under `prefix`, which is empty or ends with a dot.
    pub fn absorb(&mut self, prefix: &str, mut part: Self) {
        if !prefix.is_empty() {
            for item in &mut part.items {
                item.name.insert_str(0, prefix);
                item.key_start += if item.key_start > 0 { prefix.len() } else { 0 };
            }
            for tie in &mut part.declared_ties {
                tie.dropped.insert_str(0, prefix);
                tie.kept.insert_str(0, prefix);
            }
        }
        if self.items.is_empty() {
            self.items = part.items;
        } else {
            self.items.append(&mut part.items);
        }
        self.declared_ties.append(&mut part.declared_ties);
    }
}
