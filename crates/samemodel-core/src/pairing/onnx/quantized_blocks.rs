//! Reads ONNX Runtime's MatMulNBits, whose weight is packed in blocks of a few bits, one row for each output.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;
use samemodel_tensor::model::graph::{Attribute, Node};
use samemodel_tensor::model::{Compute, Dtype, Groups, Region, Scaled, Tensor};

use super::quantized_nodes::{Edit, Flow, Reading};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Packing {
    bits: u64,
    outputs: u64,
    inputs: u64,
}

pub fn is_packed_product(node: &Node) -> bool {
    node.op == "MatMulNBits" && node.domain == "com.microsoft"
}

impl<'m> Flow<'m, '_> {
    pub fn of_packed_product(&self, at: usize, node: &'m Node) -> Option<Edit<'m>> {
        let input = |place: usize| node.inputs.get(place).filter(|name| !name.is_empty());
        let size = |name: &str| u64::try_from(node.integer(name)?).ok().filter(|&size| size > 0);
        // The fifth input would reorder the blocks.
        let codes =
            input(1).filter(|codes| is_packed_product(node) && input(4).is_none() && self.constant(codes).is_some())?;
        let bits = Some(size("bits").unwrap_or(4)).filter(|bits| [2, 4, 8].contains(bits))?;
        let packing = Some(Packing { bits, outputs: size("N")?, inputs: size("K")? });
        let reading =
            Reading { block: size("block_size")?, packing, ..self.reading(codes, input(2)?, input(3), None)? };
        let float = Node {
            op: if input(5).is_some() { "Gemm" } else { "MatMul" }.to_owned(),
            domain: String::new(),
            inputs: [input(0)?, codes].into_iter().chain(input(5)).cloned().collect(),
            attributes: vec![("transB".to_owned(), Attribute::Int(1))],
            ..node.clone()
        };
        Some(Edit { at, replacement: Some(float), readings: vec![reading], ..Edit::default() })
    }
}

impl Packing {
    /// `None` unless the tensors have the sizes that the node states.
    pub fn unpack(self, codes: &Tensor, scales: &Tensor, zeros: Option<Tensor>, block: u64) -> Option<Scaled> {
        let blocks = self.inputs.div_ceil(block);
        let codes = self.unpacked(codes, blocks.checked_mul(block)?, self.inputs)?;
        let (grid, groups) = ([self.outputs, blocks], Groups::of_size(codes.shape(), [1, block]));
        let zeros = match zeros {
            Some(zeros) if zeros.dtype == Dtype::U8 => self.unpacked(&zeros, blocks, blocks)?,
            Some(zeros) => zeros.reshaped(&grid)?,
            None => Tensor::zeros(Dtype::F32, grid[..].into()).affine(1.0, f64::from(1 << (self.bits - 1)))?,
        };
        Some(Scaled { codes, scales: scales.reshaped(&grid)?, zeros: Some(zeros), groups })
    }

    /// The first `kept` of the `stored` numbers in each row. A row ends with a whole byte.
    fn unpacked(self, bytes: &Tensor, stored: u64, kept: u64) -> Option<Tensor> {
        let rows = bytes.reshaped(&[self.outputs, stored.checked_mul(self.bits)?.div_ceil(8)]);
        let unpacked = Unpacked { rows: rows.filter(|it| it.dtype == Dtype::U8)?, bits: self.bits };
        let mut tensor = Tensor::computed(Dtype::U8, [self.outputs, kept][..].into(), unpacked);
        tensor.encoding = [(2, "2-bit"), (4, "4-bit")].into_iter().find(|it| it.0 == self.bits).map(|it| it.1);
        Some(tensor)
    }
}

/// Numbers that fill each byte from its low end.
struct Unpacked {
    rows: Tensor,
    bits: u64,
}

impl Unpacked {
    fn bytes_of(&self, region: &Region) -> Region {
        let (mut bytes, start) = (region.clone(), region.start[1] * self.bits / 8);
        (bytes.start[1], bytes.extent[1]) =
            (start, ((region.start[1] + region.extent[1]) * self.bits).div_ceil(8) - start);
        bytes
    }
}

impl Compute for Unpacked {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.rows.announce(&self.bytes_of(region), prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let packed = self.bytes_of(region);
        let (bytes, first) = (self.rows.read_buffer(&packed)?, (region.start[1] * self.bits % 8) as usize);
        for (row, bytes) in out.chunks_mut(region.extent[1] as usize).zip(bytes.chunks(packed.extent[1] as usize)) {
            for (element, bit) in row.iter_mut().zip((first..).step_by(self.bits as usize)) {
                *element = bytes[bit / 8] >> (bit % 8) & u8::MAX >> (8 - self.bits);
            }
        }
        Ok(())
    }
}
