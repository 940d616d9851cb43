//! Describes how a tensor was quantised, which determines its error bound.

use std::sync::Arc;

use super::{BlockType, Dtype, FloatFormat, Groups, Region, Tensor};

pub enum Quantization {
    Blocks {
        kind: BlockType,
        /// The file says that an importance matrix guided the quantiser.
        is_weighted: bool,
    },
    Scaled(Box<Scaling>),
}

/// How a tensor with scales was quantised.
#[derive(Clone)]
pub struct Scaling {
    /// The type of the stored numbers.
    pub codes: Dtype,
    pub precision: Precision,
    pub groups: Groups,
    /// Each element's scale, as f32.
    pub scales: Tensor,
    /// The names of the scale and zero-point tensors that were merged into this one.
    pub companions: Vec<String>,
    /// A method such as GPTQ or AWQ chose the codes, so they need not be the nearest ones.
    pub is_calibrated: bool,
}

/// How near a correct quantiser gets.
#[derive(Clone)]
pub struct Precision {
    /// Such as `i4`, `nf4` or `f8_e4m3fn`.
    pub name: String,
    pub bits: u32,
    pub levels: Levels,
    /// The relative error of one operation of the quantiser's own arithmetic.
    pub roundoff: f32,
    /// The quantiser adds a zero point or an offset in that arithmetic, so small values are rounded like large ones.
    pub is_shifted: bool,
    /// The range may fall short of a group's extremes by up to one step.
    pub clips_ends: bool,
    /// Scales up to this size are accepted without checking the source's values.
    pub granted_scale: f64,
}

/// The values that a code can stand for, before it is scaled.
#[derive(Clone, Copy)]
pub enum Levels {
    Integers,
    Floats(FloatFormat),
    /// A table from −1 to 1. Around the value v, its entries are at most `finest` + `slope` · |v| apart.
    Table {
        finest: f32,
        slope: f32,
    },
}

impl Precision {
    /// For codes of `bits` bits in a tensor of the dtype `codes`, with scales of the dtype `scales`.
    pub fn of(codes: Dtype, bits: u32, scales: Dtype) -> Self {
        // Weights that are quantised to floats are mostly held, and divided by their scale, in bf16.
        let worked_in = codes.float().map(|_| FloatFormat::BF16).or(scales.float());
        Self {
            name: match codes.float() {
                Some(_) => codes.to_string(),
                None => format!("{}{bits}", &codes.name()[..1]),
            },
            bits,
            levels: codes.float().map_or(Levels::Integers, Levels::Floats),
            roundoff: (worked_in.map_or(0.0, FloatFormat::unit_roundoff) as f32).max(f32::EPSILON),
            is_shifted: false,
            clips_ends: false,
            granted_scale: 0.0,
        }
    }
}

impl Quantization {
    /// Such as `Q4_K`, `i8` or `f8_e4m3fn`.
    pub fn name(&self) -> String {
        match self {
            Self::Blocks { kind, .. } => kind.name.to_owned(),
            Self::Scaled(scaling) => scaling.precision.name.clone(),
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

    pub fn with_scaling(mut self, scaling: Option<Scaling>) -> Self {
        self.quantization = scaling.map(|scaling| Arc::new(Quantization::Scaled(scaling.into())));
        self
    }

    /// Like `window`, but a tensor with scales keeps the error bound of each element.
    pub fn window_with_scales(&self, region: &Region) -> Self {
        let groups = || Groups::along(&region.extent, None);
        let window = |it: &Scaling| Scaling { groups: groups(), scales: it.scales.window(region), ..it.clone() };
        self.window(region).with_scaling(self.scaling().map(window))
    }

    /// Like `transposed`, but a tensor with scales keeps its error bounds.
    pub fn transposed_with_scales(&self) -> Self {
        let transpose = |it: &Scaling| Scaling {
            groups: it.groups.clone().transposed(),
            scales: it.scales.transposed(),
            ..it.clone()
        };
        self.transposed().with_scaling(self.scaling().map(transpose))
    }
}
