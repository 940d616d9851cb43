//! ggml's quantised types, and tensors that decode their blocks as they are read.

use std::sync::Arc;

use anamnesis::{F32Out, GgufType, dequantize_gguf_blocks};
use samemodel_base::bytes::{Bytes, Prefetch};
use samemodel_base::fault::{Code, Fault, Result};

use super::{Compute, Dims, Dtype, Quantization, Region, Tensor, scratch};

/// A way to store a run of values along a tensor's last axis in a fixed number of bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockType {
    pub name: &'static str,
    codec: GgufType,
}

macro_rules! block_types {
    ($($id:literal $codec:ident),*) => {
        impl BlockType {
            /// `None` for an unknown id, and for the types that hold single numbers, such as F16.
            pub fn of_ggml_id(id: u32) -> Option<Self> {
                match id {
                    $($id => Some(Self { name: stringify!($codec), codec: GgufType::$codec }),)*
                    _ => None,
                }
            }
        }
    };
}

block_types! {
    2 Q4_0, 3 Q4_1, 6 Q5_0, 7 Q5_1, 8 Q8_0, 9 Q8_1, 10 Q2_K, 11 Q3_K, 12 Q4_K, 13 Q5_K, 14 Q6_K, 15 Q8_K, 16 IQ2_XXS,
    17 IQ2_XS, 18 IQ3_XXS, 19 IQ1_S, 20 IQ4_NL, 21 IQ3_S, 22 IQ2_S, 23 IQ4_XS, 29 IQ1_M, 34 TQ1_0, 35 TQ2_0, 39 MXFP4,
    40 NVFP4, 41 Q1_0
}

impl BlockType {
    /// The values in one block.
    pub fn elements(self) -> u64 {
        self.codec.block_size() as u64
    }

    /// The size of one block.
    pub fn bytes(self) -> u64 {
        self.codec.type_size().unwrap_or_default() as u64
    }

    /// Decodes whole blocks into little-endian f32.
    fn decode(self, blocks: &[u8], mut out: &mut [u8]) -> Result<()> {
        let elements = out.len() / Dtype::F32.width();
        let write = |values: &[u8]| {
            if let Some(place) = out.split_off_mut(..values.len()) {
                place.copy_from_slice(values);
            }
            Ok(())
        };
        dequantize_gguf_blocks::<F32Out, _>(blocks, self.codec, elements, write)
            .map_err(|error| Fault::error(Code::Unread, format!("{} blocks cannot be decoded: {error}.", self.name)))
    }
}

impl Tensor {
    /// An f32 tensor whose rows are stored as blocks from `offset` on. `shape` is outermost first, as in PyTorch.
    /// Fails unless the shape is possible, rows are whole blocks and all of them lie inside `bytes`.
    pub fn of_blocks(name: &str, kind: BlockType, shape: Dims, bytes: Bytes, offset: u64) -> Result<Self> {
        Self::check_shape(bytes.name(), name, Dtype::F32, &shape)?;
        let mut packed_shape = shape.clone();
        let Some(row) = packed_shape.last_mut().filter(|row| row.is_multiple_of(kind.elements())) else {
            let (kind, size) = (kind.name, kind.elements());
            let detail =
                format!("the rows of {name}, of shape {shape:?}, are not whole {kind} blocks of {size} values");
            return Err(Fault::damaged(bytes.name(), detail));
        };
        *row = *row / kind.elements() * kind.bytes();
        let packed = Self::contiguous(name, Dtype::U8, packed_shape, bytes, offset)?;
        let mut tensor = Self::computed(Dtype::F32, shape, Blocks { kind, packed });
        tensor.encoding = Some(kind.name);
        tensor.quantization = Some(Arc::new(Quantization::Blocks { kind, is_weighted: false }));
        Ok(tensor)
    }
}

struct Blocks {
    kind: BlockType,
    /// The stored bytes, in the tensor's shape but for the last axis.
    packed: Tensor,
}

impl Blocks {
    /// The bytes of every block that `region` touches.
    fn covering(&self, region: &Region) -> Region {
        let (last, size) = (region.start.len() - 1, self.kind.elements());
        let (first, end) = (region.start[last] / size, (region.start[last] + region.extent[last]).div_ceil(size));
        let mut packed = region.clone();
        (packed.start[last], packed.extent[last]) = (first * self.kind.bytes(), (end - first) * self.kind.bytes());
        packed
    }
}

impl Compute for Blocks {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.packed.announce(&self.covering(region), prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (last, covering) = (region.start.len() - 1, self.covering(region));
        let packed = self.packed.read_buffer(&covering)?;
        let width = |elements: u64| elements as usize * Dtype::F32.width();
        let decoded_row = covering.extent[last] / self.kind.bytes() * self.kind.elements();
        if decoded_row == region.extent[last] {
            return self.kind.decode(&packed, out);
        }
        let (mut decoded, skipped) = (scratch::buffer(width(decoded_row)), region.start[last] % self.kind.elements());
        let rows = out.chunks_exact_mut(width(region.extent[last]));
        for (row, blocks) in rows.zip(packed.chunks_exact(covering.extent[last] as usize)) {
            self.kind.decode(blocks, &mut decoded)?;
            row.copy_from_slice(&decoded[width(skipped)..][..row.len()]);
        }
        Ok(())
    }
}
