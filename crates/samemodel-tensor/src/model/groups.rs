//! Says which elements of a quantised tensor share a scale.

use std::ops::Range;

use super::{Dims, Region, row_major_strides};

/// A tensor cut into equal boxes, each of which has one scale. Those at the far edges may be smaller.
#[derive(Clone)]
pub struct Groups {
    /// The extent of a box.
    pub(super) size: Dims,
    /// The boxes along each axis.
    pub grid: Dims,
}

impl Groups {
    /// `size` has a length for each axis of `shape`.
    pub fn of_size(shape: &[u64], size: impl IntoIterator<Item = u64>) -> Self {
        let axis = |(length, step): (&u64, u64)| if step == 0 { (1, 1) } else { (step, length.div_ceil(step)) };
        let (size, grid) = shape.iter().zip(size).map(axis).unzip();
        Self { size, grid }
    }

    /// One group in all, or one for each index of `axis`.
    pub fn along(shape: &[u64], axis: Option<usize>) -> Self {
        Self::of_size(shape, shape.iter().enumerate().map(|(at, &length)| if Some(at) == axis { 1 } else { length }))
    }

    /// Runs of `length` along the last axis, or whole rows if they are shorter.
    pub fn of_runs(shape: &[u64], length: u64) -> Self {
        let length = shape.last().map_or(length, |&row| row.min(length));
        Self::of_size(shape, (1..=shape.len()).map(|axes| if axes == shape.len() { length } else { 1 }))
    }

    pub fn count(&self) -> u64 {
        self.grid.iter().product()
    }

    /// With the last two axes exchanged.
    pub(super) fn transposed(mut self) -> Self {
        for dims in [&mut self.size, &mut self.grid] {
            if let [.., rows, columns] = &mut dims[..] {
                std::mem::swap(rows, columns);
            }
        }
        self
    }

    /// The groups that `region` touches.
    pub(super) fn covering(&self, region: &Region) -> Region {
        let axes = region.start.iter().zip(&region.extent).zip(&self.size);
        let (start, extent) =
            axes.map(|((at, length), size)| (at / size, (at + length).div_ceil(*size) - at / size)).unzip();
        Region { start, extent }
    }

    /// Each row of `region`, with the row-major index in `among` of the first group that `among` has for that row.
    #[inline(always)]
    pub(super) fn rows(&self, region: &Region, among: &Region) -> impl Iterator<Item = (Range<usize>, usize)> {
        let (last, strides) = (self.size.len().saturating_sub(1), row_major_strides(&among.extent));
        let length = region.extent.last().map_or(1, |&length| length as usize);
        let mut index: Dims = region.start[..last].into();
        (0..region.extent[..last].iter().product()).map(
            #[inline(always)]
            move |row: u64| {
                let place = |axis: usize| index[axis] / self.size[axis] - among.start[axis];
                let group = (0..last).map(|axis| place(axis) * strides[axis]).sum::<u64>();
                for axis in (0..last).rev() {
                    index[axis] += 1;
                    if index[axis] < region.start[axis] + region.extent[axis] {
                        break;
                    }
                    index[axis] = region.start[axis];
                }
                (row as usize * length..(row as usize + 1) * length, group as usize)
            },
        )
    }

    /// The length of a group along the last axis, and how much of the first one lies before `region`.
    pub(super) fn run(&self, region: &Region) -> (usize, usize) {
        self.size.last().zip(region.start.last()).map_or((1, 0), |(&size, at)| (size as usize, (at % size) as usize))
    }

    /// Visits each run of `region` that lies in one group, with that group's row-major index.
    #[inline(always)]
    pub fn for_each_run(&self, region: &Region, mut visit: impl FnMut(Range<usize>, usize)) {
        let ((size, skipped), all) = (self.run(region), Region::whole(&self.grid));
        let first = region.start.last().map_or(0, |&at| at as usize / size);
        for (row, group) in self.rows(region, &all) {
            let (mut start, mut end, mut group) = (row.start, row.start.saturating_add(size - skipped), group + first);
            while start < row.end {
                visit(start..end.min(row.end), group);
                (start, end, group) = (end, end.saturating_add(size), group + 1);
            }
        }
    }
}
