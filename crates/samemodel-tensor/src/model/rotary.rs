//! Converts a head's rows between the two rotary orders: concatenated halves and interleaved.

use std::ops::Range;

use itertools::Itertools;
use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Region, Tensor};

impl Tensor {
    /// Within each head of D rows, row 2i+j is this tensor's row i+j·D/2. `None` unless the rows make such heads.
    pub fn interleaved(&self, heads: u64) -> Option<Self> {
        self.reordered(heads, false)
    }

    /// The inverse of `interleaved`.
    pub fn deinterleaved(&self, heads: u64) -> Option<Self> {
        self.reordered(heads, true)
    }

    fn reordered(&self, heads: u64, is_inverse: bool) -> Option<Self> {
        let (&rows, halves) = (self.shape().first()?, heads.checked_mul(2)?);
        let half = rows.checked_div(halves).filter(|half| *half > 0 && half * halves == rows)?;
        let mut tensor =
            Self::computed(self.dtype, self.shape().into(), Rotary { inner: self.clone(), half, is_inverse });
        tensor.encoding = self.encoding;
        Some(tensor)
    }
}

struct Rotary {
    inner: Tensor,
    half: u64,
    is_inverse: bool,
}

impl Rotary {
    /// The inner tensor's row for each row of `region`.
    fn origins(&self, region: &Region) -> impl Iterator<Item = u64> {
        (region.start[0]..region.start[0] + region.extent[0]).map(|row| {
            let (half, within) = (self.half, row % (2 * self.half));
            row - within
                + if self.is_inverse { within % half * 2 + within / half } else { within % 2 * half + within / 2 }
        })
    }

    /// The few regions of the inner tensor that hold those rows. Skipping one row costs more than reading it.
    fn boxes(&self, region: &Region) -> impl Iterator<Item = (Range<u64>, Region)> {
        let rows = self.origins(region).sorted_unstable().map(|row| row..row + 1);
        let runs = rows
            .coalesce(|run, next| if next.start <= run.end + 1 { Ok(run.start..next.end) } else { Err((run, next)) });
        runs.map(|run| {
            let mut part = region.clone();
            (part.start[0], part.extent[0]) = (run.start, run.end - run.start);
            (run, part)
        })
    }
}

impl Compute for Rotary {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.boxes(region).for_each(|(_, part)| self.inner.announce(&part, prefetch));
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let row_bytes = out.len() / region.extent[0] as usize;
        for (run, part) in self.boxes(region) {
            let rows = self.inner.read_buffer(&part)?;
            for (row, origin) in out.chunks_exact_mut(row_bytes).zip(self.origins(region)) {
                if run.contains(&origin) {
                    row.copy_from_slice(&rows[(origin - run.start) as usize * row_bytes..][..row_bytes]);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Dtype;
    use samemodel_base::bytes::Memory;

    #[test]
    fn every_stretch_of_rows_is_read_in_the_right_order() {
        let rows =
            Tensor::contiguous("t", Dtype::U8, [12][..].into(), Memory::blob("t", (0..12).collect()), 0).unwrap();
        let there = rows.interleaved(2).unwrap();
        let back = there.deinterleaved(2).unwrap();
        for [start, end] in (0..=12).array_combinations() {
            let region = Region { start: [start as u64][..].into(), extent: [(end - start) as u64][..].into() };
            assert_eq!(*there.read_buffer(&region).unwrap(), [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11][start..end]);
            assert_eq!(*back.read_buffer(&region).unwrap(), (start as u8..end as u8).collect_vec());
        }
        assert!([0, 4, 5, 12, u64::MAX].iter().all(|&heads| rows.interleaved(heads).is_none()));
    }
}
