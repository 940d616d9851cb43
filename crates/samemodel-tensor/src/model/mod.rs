//! Defines the format-independent model: names, plain values and lazy tensors.

mod batch_norm;
mod blocks;
mod convert;
pub mod decode;
mod dtype;
mod elementwise;
mod float;
mod gather;
pub mod graph;
mod groups;
mod low_rank;
mod metadata;
mod offset;
mod packed;
mod plain;
mod quantization;
mod region;
mod reshape;
mod rotary;
mod scaled;
pub mod scratch;
mod sparse;
mod step;
mod tensor;
mod texts;
mod unit_axes;
mod view;

pub use batch_norm::BatchNorm;
pub use blocks::BlockType;
pub use dtype::{Class, Dtype, Number};
pub use float::FloatFormat;
pub use groups::Groups;
pub use low_rank::LowRankUpdate;
pub use metadata::{Datum, GgufLayoutSettings, List, Metadata};
pub use packed::Packing;
pub use plain::Plain;
pub use quantization::{Levels, Precision, Quantization, Scaling};
pub use region::{Dims, Region, checked_product, row_major_strides, unravel};
pub use scaled::{Extras, Scaled};
pub use sparse::{SparseLayout, densified};
pub use step::Step;
pub use tensor::{Compute, StandIn, Tensor};
pub use texts::Texts;
pub use unit_axes::squeezed;
pub use view::{Storage, View};

use std::collections::BTreeMap;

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
    /// Where the rest of `name` starts, if it begins with the name of the item's file. Otherwise 0.
    pub file_end: u32,
    /// Not part of the state proper, such as a module's attribute: compared only if both sides have it.
    pub incidental: bool,
    /// When this is a source item, the export may omit it.
    pub may_be_missing: bool,
    pub adjustment: Option<Box<Adjustment>>,
}

/// Marks an item's tensor as the result of a computed step.
#[derive(Clone)]
pub struct Adjustment {
    pub step: Step,
    /// The error that another program's rounding of the step may cause in each element, as f64.
    pub slack: Tensor,
    /// The tensor before the step, to detect an export that skipped it.
    pub original: Tensor,
}

impl Adjustment {
    /// For a tensor that the step leaves as it is.
    pub fn none(step: Step, tensor: &Tensor) -> Self {
        Self { step, slack: Tensor::zeros(Dtype::F64, tensor.shape().into()), original: tensor.clone() }
    }
}

impl Item {
    pub fn new(name: String, value: Value) -> Self {
        Self { name, value, key_start: 0, file_end: 0, incidental: false, may_be_missing: false, adjustment: None }
    }

    pub fn container(&self) -> &str {
        &self.name[..self.key_start.saturating_sub(1)]
    }

    pub fn key(&self) -> &str {
        &self.name[self.key_start..]
    }

    pub fn tensor(&self) -> Option<&Tensor> {
        self.value.tensor()
    }

    /// The name of the item's file and its name inside that, if `name` joins the two.
    pub fn name_parts(&self) -> impl Iterator<Item = &str> {
        let (file, rest) = self.name.split_at(self.file_end as usize);
        file.strip_suffix('.').into_iter().flat_map(move |file| [file, rest])
    }

    pub fn is_called(&self, pattern: &str) -> bool {
        self.name_parts().chain([self.name.as_str()]).any(|name| samemodel_base::glob::matches(pattern, name))
    }
}

/// A name that the writer dropped because it shared its values with another.
#[derive(Clone, Debug)]
pub struct DeclaredTie {
    pub dropped: String,
    pub kept: String,
}

/// What a config says of the embedding and the output head.
#[derive(Clone, Debug)]
pub struct HeadTie {
    /// The prefix of the names that the config applies to.
    pub scope: String,
    pub tied: bool,
    /// False when `tied` is only the default of the model's type.
    pub explicit: bool,
    /// The config names an architecture that has an output head.
    pub expects_head: bool,
}

/// Values as JSON spells them, under dotted keys.
pub type Settings = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Model {
    /// In the order in which they are stored. Names are unique.
    pub items: Vec<Item>,
    pub declared_ties: Vec<DeclaredTie>,
    pub head_ties: Vec<HeadTie>,
    /// What a loader reads from a weights file's own metadata.
    pub settings: BTreeMap<String, String>,
    /// What another framework builds the layers from, under a label such as `Keras config`. Only a model with the same
    /// label has anything to compare it with.
    pub framework_settings: BTreeMap<String, Settings>,
    /// The model is one bare array, named after its file.
    pub is_unnamed: bool,
    /// It was pickled as whole modules, so its items describe the layers too.
    pub holds_modules: bool,
    /// It is a pickle that `torch.load` refuses by default.
    pub fails_weights_only: bool,
    /// It is in another program's memory, and its incidental tensors are caches that no file of it would hold.
    pub is_live: bool,
    pub rebuilt: Vec<Rebuilt>,
    /// Its format writes a shared tensor again under each name, and so keeps no trace of a tie.
    pub hides_ties: bool,
    /// Set for an ONNX model. Its constants are the items, in the order of [`graph::Graph::with_inner`].
    pub graph: Option<std::sync::Arc<graph::Graph>>,
    /// Set for a GGUF model.
    pub metadata: Option<std::sync::Arc<Metadata>>,
    /// Set for a model that is compared with a GGUF one.
    pub gguf_layout: Option<GgufLayoutSettings>,
}

/// A live model's buffer that a loader computes from the config.
#[derive(Clone)]
pub struct Rebuilt {
    pub name: String,
    pub held: Tensor,
    /// `None` if the model's class could not be built from its config.
    pub built: Option<Tensor>,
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
        part.head_ties.iter_mut().for_each(|tie| tie.scope.insert_str(0, prefix));
        self.settings.extend(part.settings.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)));
        self.framework_settings
            .extend(part.framework_settings.into_iter().map(|(key, it)| (format!("{prefix}{key}"), it)));
        self.holds_modules |= part.holds_modules;
        self.fails_weights_only |= part.fails_weights_only;
        self.hides_ties |= part.hides_ties;
        self.head_ties.append(&mut part.head_ties);
        if self.items.is_empty() {
            self.items = part.items;
        } else {
            self.items.append(&mut part.items);
        }
        self.declared_ties.append(&mut part.declared_ties);
        self.graph = self.graph.take().or(part.graph);
        self.metadata = self.metadata.take().or(part.metadata);
    }
}
