//! How coarsely a program computes with a model.

use std::fmt;

use samemodel_tensor::model::{Dtype, Model};
use serde::Serialize;

/// Of the 23 bits of an f32, a long sum taken in another order changes about six.
const F32: u32 = 17;
const F16: u32 = 10;
const BF16: u32 = 7;
const LARGEST_BLOCK: u64 = 256;

/// Bits are those of the mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Precision {
    value_bits: u32,
    /// Of what is multiplied with a weight.
    operand_bits: u32,
    /// Set if those operands are quantised to 8 bits: how many share a scale, or 0 for a whole tensor.
    block: Option<u64>,
}

impl Precision {
    /// A server does not say, and bf16 is the coarsest float in use.
    pub const OF_A_SERVER: Self = Self::of(Dtype::Bf16);

    pub const fn of(dtype: Dtype) -> Self {
        let bits = match dtype {
            Dtype::Bf16 => BF16,
            Dtype::F16 => F16,
            _ => F32,
        };
        Self { value_bits: bits, operand_bits: bits, block: None }
    }

    pub fn of_quantized_folder() -> Self {
        Self { block: Some(LARGEST_BLOCK), ..Self::of(Dtype::Bf16) }
    }

    /// llama.cpp keeps its cache in f16, and converts an operand to the like of the weight that it meets.
    pub fn of_gguf(model: &Model) -> Self {
        let quantized = model.tensors().filter(|(_, it)| it.quantization.is_some() || !it.is_readable());
        let block = quantized.map(|(_, it)| it.block_length().max(32)).max();
        Self { value_bits: F16, block, ..Self::of_floats(model) }.or_coarser(Self::of(Dtype::F16))
    }

    pub fn of_onnx(model: &Model) -> Self {
        let nodes = model.graph.iter().flat_map(|graph| graph.with_inner()).flat_map(|graph| &graph.nodes);
        let of_nodes = nodes.filter_map(|node| match &*node.op {
            "MatMulNBits" => Some(LARGEST_BLOCK),
            "QuantizeLinear" | "QAttention" => Some(0),
            op => op.starts_with("DynamicQuantize").then_some(0),
        });
        Self { block: of_nodes.min(), ..Self::of_floats(model) }
    }

    fn of_floats(model: &Model) -> Self {
        let matrices = model.tensors().filter(|(_, it)| it.shape().len() > 1 && it.quantization.is_none());
        matrices.map(|(_, it)| Self::of(it.dtype)).fold(Self::of(Dtype::F32), Self::or_coarser)
    }

    pub fn without_quantized_operands(self) -> Self {
        Self { block: None, ..self }
    }

    pub fn or_coarser(self, other: Self) -> Self {
        Self {
            value_bits: self.value_bits.min(other.value_bits),
            operand_bits: self.operand_bits.min(other.operand_bits),
            block: self.block.into_iter().chain(other.block).max_by_key(|block| block.wrapping_sub(1)),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.operand_bits {
            _ if self.block.is_some() => "8-bit activations",
            BF16 => "bf16",
            F16 => "f16",
            _ => "f32",
        })
    }
}
