//! Describes how a tensor was quantised, which determines its error bound.

use super::{BlockType, Class, Scaling, Tensor};

pub enum Quantization {
    Blocks {
        kind: BlockType,
        /// The file says that an importance matrix guided the quantiser.
        is_weighted: bool,
    },
    Scaled(Box<Scaling>),
}

impl Quantization {
    /// Such as `Q4_K`, `i8` or `f8_e4m3fn`.
    pub fn name(&self) -> String {
        match self {
            Self::Blocks { kind, .. } => kind.name.to_owned(),
            Self::Scaled(scaling) => match scaling.codes.class() {
                Class::Signed => format!("i{}", scaling.bits),
                Class::Unsigned => format!("u{}", scaling.bits),
                _ => scaling.codes.to_string(),
            },
        }
    }
}

impl Tensor {
    /// How many elements along the last axis are stored, and judged, together.
    pub fn block_length(&self) -> u64 {
        match self.quantization.as_deref() {
            Some(Quantization::Blocks { kind, .. }) => kind.elements(),
            _ => 1,
        }
    }

    pub fn scaling(&self) -> Option<&Scaling> {
        match self.quantization.as_deref()? {
            Quantization::Scaled(scaling) => Some(scaling),
            Quantization::Blocks { .. } => None,
        }
    }
}
