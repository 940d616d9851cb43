//! Lazily unpacks codes of up to eight bits from wider words, and looks codes up in tables.

use fearless_simd::{Level, dispatch};
use samemodel_base::bytes::{Memory, Prefetch};
use samemodel_base::fault::Result;
use smallvec::SmallVec;

use super::{Compute, Dims, Dtype, Region, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    /// Each row is a stream of bits, from the lowest bit of its first byte.
    Rows,
    /// Each row holds 4-bit codes, the first in a byte's high half.
    RowsHighFirst,
    /// Each column of 32-bit words is a stream of bits. The loader first adds `added` to each word, with carries.
    Columns { added: u32 },
    /// Each 32-bit word holds the 4-bit codes of eight rows: the even ones, then the odd ones.
    ColumnsInterleaved,
}

impl Tensor {
    /// The first `length` codes along the packed axis, as u8 or another one-byte `dtype`. `None` unless the words hold
    /// that many, with less than a word to spare.
    pub fn codes(&self, packing: Packing, bits: u32, length: u64, dtype: Dtype) -> Option<Self> {
        let is_in_rows = matches!(packing, Packing::Rows | Packing::RowsHighFirst);
        let axis = self.shape().len().checked_sub(if is_in_rows { 1 } else { 2 })?;
        let is_possible = match packing {
            Packing::Rows | Packing::Columns { .. } => (1..=8).contains(&bits),
            Packing::RowsHighFirst | Packing::ColumnsInterleaved => bits == 4,
        };
        let words = length.checked_mul(bits.into())?.div_ceil(8 * self.dtype.width() as u64);
        let mut shape = Dims::from(self.shape());
        let fits = std::mem::replace(&mut shape[axis], length) == words && (is_in_rows || self.dtype.width() == 4);
        Self::check_shape("", "", Dtype::F32, &shape).ok().filter(|()| is_possible && fits && self.is_readable())?;
        Some(Self::computed(dtype, shape, Packed { words: self.clone(), packing, bits: bits.into(), axis }))
    }

    /// What each byte stands for in `table`, as f32. `None` unless the elements are bytes.
    pub fn looked_up(&self, table: impl Fn(u8) -> f32) -> Option<Self> {
        let lookup = Lookup(self.clone(), Box::new(std::array::from_fn(|code| table(code as u8).to_le_bytes())));
        (self.dtype.width() == 1 && self.is_readable()).then(|| Self::computed(Dtype::F32, self.shape().into(), lookup))
    }

    pub fn of_f32s(values: &[f32]) -> Self {
        let bytes = Memory::blob("computed values", values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let shape = [values.len() as u64][..].into();
        Self::contiguous("computed values", Dtype::F32, shape, bytes, 0).expect("the bytes are those of the shape")
    }

    /// An f32 tensor with `value` everywhere.
    pub fn filled(shape: &[u64], value: f32) -> Self {
        Self::computed(Dtype::F32, shape.into(), Filled(value))
    }
}

struct Packed {
    words: Tensor,
    packing: Packing,
    bits: u64,
    axis: usize,
}

impl Packed {
    /// The words that hold `region`, and how many of their bits come before it.
    fn covering(&self, region: &Region) -> (Region, usize) {
        let (word_bits, mut words) = (8 * self.words.dtype.width() as u64, region.clone());
        let (start, length) = (region.start[self.axis] * self.bits, region.extent[self.axis] * self.bits);
        words.start[self.axis] = start / word_bits;
        words.extent[self.axis] = (start + length).div_ceil(word_bits) - start / word_bits;
        (words, (start % word_bits) as usize)
    }

    #[inline(always)]
    fn unpack_row(&self, bytes: &[u8], skipped: usize, out: &mut [u8]) {
        let (bits, is_high_first) = (self.bits as usize, self.packing == Packing::RowsHighFirst);
        let mut done = 0;
        if bits == 8 {
            return out.copy_from_slice(&bytes[skipped / 8..][..out.len()]);
        } else if bits == 4 && skipped.is_multiple_of(8) {
            let pairs = out.as_chunks_mut().0;
            for (pair, &byte) in pairs.iter_mut().zip(&bytes[skipped / 8..]) {
                let (low, high) = (u16::from(byte & 15), u16::from(byte >> 4));
                *pair = (if is_high_first { high | low << 8 } else { low | high << 8 }).to_le_bytes();
            }
            done = 2 * pairs.len();
        }
        for (code, at) in out[done..].iter_mut().zip((skipped + done * bits..).step_by(bits)) {
            let both = u16::from_le_bytes([bytes[at / 8], bytes.get(at / 8 + 1).copied().unwrap_or(0)]);
            *code = (both >> ((at % 8) ^ (4 * usize::from(is_high_first))) & ((1 << bits) - 1)) as u8;
        }
    }

    /// Fills one row of `out` from the rows of `words`, at the bit `at` of each column.
    #[inline(always)]
    fn unpack_across(&self, words: &[[u8; 4]], at: usize, out: &mut [u8]) {
        let (shift, added) = match self.packing {
            Packing::Columns { added } => (at % 32, added),
            _ => (at % 8 * 4 + at % 32 / 8 * 4, 0),
        };
        let (first, mask) = (&words[at / 32 * out.len()..], (1u32 << self.bits) - 1);
        let value = |word: &[u8; 4]| u32::from_le_bytes(*word).wrapping_add(added);
        out.iter_mut().zip(first).for_each(|(code, word)| *code = (value(word) >> shift & mask) as u8);
        if shift + self.bits as usize > 32 {
            let next = &first[out.len()..];
            out.iter_mut().zip(next).for_each(|(code, word)| *code |= (value(word) << (32 - shift) & mask) as u8);
        }
    }
}

impl Compute for Packed {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.words.announce(&self.covering(region).0, prefetch);
    }

    fn axes_by_cost(&self) -> Option<SmallVec<[usize; 4]>> {
        Some(self.words.axes_by_cost())
    }

    fn held_bits(&self) -> Option<u64> {
        Some(self.bits)
    }

    fn held(&self, region: &Region) -> Result<Option<Box<dyn Compute>>> {
        Ok(Some(Box::new(Self { words: self.words.held(&self.covering(region).0)?, ..*self })))
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (covering, skipped) = self.covering(region);
        let words = self.words.read_buffer(&covering)?;
        let size = |region: &Region| region.extent[self.axis..].iter().product::<u64>() as usize;
        let slabs =
            out.chunks_exact_mut(size(region)).zip(words.chunks_exact(size(&covering) * self.words.dtype.width()));
        dispatch!(Level::new(), _simd => {
            for (out, words) in slabs {
                let Some(&columns) = region.extent.get(self.axis + 1) else {
                    self.unpack_row(words, skipped, out);
                    continue;
                };
                for (row, at) in out.chunks_exact_mut(columns as usize).zip((skipped..).step_by(self.bits as usize)) {
                    self.unpack_across(words.as_chunks().0, at, row);
                }
            }
        });
        Ok(())
    }
}

struct Lookup(Tensor, Box<[[u8; 4]; 256]>);

impl Compute for Lookup {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let codes = self.0.read_buffer(region)?;
        out.as_chunks_mut().0.iter_mut().zip(&*codes).for_each(|(value, &code)| *value = self.1[usize::from(code)]);
        Ok(())
    }
}

struct Filled(f32);

impl Compute for Filled {
    fn read(&self, _: &Region, out: &mut [u8]) -> Result<()> {
        out.as_chunks_mut().0.fill(self.0.to_le_bytes());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The libraries' own files fix the order of a whole tensor's codes. Tiles may start and end anywhere in it.
    #[test]
    fn every_region_is_a_part_of_the_whole() {
        let bytes = (0..3 * 3 * 4).map(|at: u32| (at * 167 % 251) as u8).collect();
        let words =
            Tensor::contiguous("words", Dtype::I32, [3, 3][..].into(), Memory::blob("words", bytes), 0).unwrap();
        let streams = [Packing::Rows, Packing::Columns { added: 0 }];
        let streams = streams.into_iter().flat_map(|packing| (1..=8).map(move |bits| (packing, bits)));
        for (packing, bits) in streams.chain([(Packing::RowsHighFirst, 4), (Packing::ColumnsInterleaved, 4)]) {
            let codes = words.codes(packing, bits, (96 / bits).into(), Dtype::U8).unwrap();
            let (shape, whole) = (codes.shape(), codes.read_f64(&Region::whole(codes.shape())).unwrap());
            for (start, cut) in itertools::iproduct!(0..11, 0..2) {
                let start: Dims = shape.iter().map(|length| start % (length - 1)).collect();
                let region =
                    Region { extent: shape.iter().zip(&start).map(|(all, at)| all - at - cut).collect(), start };
                let expected = (0..region.elements()).map(|at| whole[region.position_in(shape, at) as usize]);
                assert_eq!(codes.read_f64(&region).unwrap(), expected.collect::<Vec<_>>(), "{bits} bits, {region:?}");
            }
        }
    }
}
