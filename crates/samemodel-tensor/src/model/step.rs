//! Lists the transformations that may lie between a source tensor and its export.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A step between a source tensor and its export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Step {
    /// A wrapper or leading prefix was added or removed.
    Prefix,
    /// A rule or a known spelling changed the name.
    Rename,
    /// One name of a tied pair was dropped.
    Tie,
    /// The dtype changed.
    Cast,
    /// A rule transposed it.
    Transpose,
    /// It is one part of the source tensor.
    Split,
    /// It joins several source tensors.
    Concat,
    /// Rows were put in the order that the format calls for.
    Permute,
    /// The constant that the format calls for was added.
    Offset,
    /// A normalisation was folded in.
    Fold,
    /// Scales of channels were moved between it and a neighbour, as AWQ and SmoothQuant do.
    Smooth,
    /// A LoRA adapter was merged in.
    Adapter,
    /// It was decoded from a quantised or sparse encoding.
    Dequantize,
    /// It is derived from the other side's config.
    Derive,
    /// A rule gave it another shape.
    Reshape,
    /// A rule multiplied it by a constant.
    Scale,
    /// The format holds the negated exponential of each value.
    Exp,
}

/// As it is spelled in JSON.
impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
