//! Defines `Region`, a box of indices and the unit in which tensors are read.

use smallvec::{SmallVec, smallvec};

/// One number for each axis.
pub type Dims = SmallVec<[u64; 4]>;

pub fn checked_product(dims: &[u64]) -> Option<u64> {
    // Zeros are skipped, so that no partial product of an accepted shape can overflow.
    let product = dims.iter().try_fold(1u64, |product, &dim| product.checked_mul(dim.max(1)))?;
    Some(if dims.contains(&0) { 0 } else { product })
}

pub fn row_major_strides(shape: &[u64]) -> Dims {
    let mut strides: Dims = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// The index of the element at `position` in row-major order.
pub fn unravel(mut position: u64, shape: &[u64]) -> Dims {
    let mut index: Dims = smallvec![0; shape.len()];
    for (coordinate, &length) in index.iter_mut().zip(shape).rev() {
        *coordinate = position % length.max(1);
        position /= length.max(1);
    }
    index
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: Dims,
    pub extent: Dims,
}

impl Region {
    pub fn whole(shape: &[u64]) -> Self {
        Self { start: smallvec![0; shape.len()], extent: shape.into() }
    }

    /// At most `elements` from the middle, since the first row of an embedding is often all zeros.
    pub fn middle(shape: &[u64], mut elements: u64) -> Self {
        let mut region = Self::whole(shape);
        for axis in (0..shape.len()).rev() {
            region.extent[axis] = shape[axis].min(elements);
            region.start[axis] = (shape[axis] - region.extent[axis]) / 2;
            elements /= region.extent[axis].max(1);
        }
        region
    }

    pub fn elements(&self) -> u64 {
        self.extent.iter().product()
    }

    /// The row-major position in a tensor of `shape` of this region's element number `local`.
    pub fn position_in(&self, shape: &[u64], local: u64) -> u64 {
        let index = unravel(local, &self.extent);
        (0..shape.len()).fold(0, |position, axis| position * shape[axis] + self.start[axis] + index[axis])
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let starts_in_time = |one: &Self, two: &Self, axis: usize| one.start[axis] < two.start[axis] + two.extent[axis];
        (0..self.start.len()).all(|axis| starts_in_time(self, other, axis) && starts_in_time(other, self, axis))
    }

    #[inline]
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        // Most chunks of a tensor do not overlap a given tile, so test before cloning.
        let mut shared = self.overlaps(other).then(|| self.clone())?;
        for axis in 0..self.start.len() {
            let end = (self.start[axis] + self.extent[axis]).min(other.start[axis] + other.extent[axis]);
            shared.start[axis] = self.start[axis].max(other.start[axis]);
            shared.extent[axis] = end.checked_sub(shared.start[axis]).filter(|&length| length > 0)?;
        }
        Some(shared)
    }

    /// The same box, counted from `origin`.
    pub fn relative_to(&self, origin: &[u64]) -> Self {
        let start = self.start.iter().zip(origin).map(|(start, origin)| start - origin).collect();
        Self { start, extent: self.extent.clone() }
    }

    pub fn moved_by(&self, steps: &[u64]) -> Self {
        let start = self.start.iter().zip(steps).map(|(start, step)| start + step).collect();
        Self { start, extent: self.extent.clone() }
    }

    /// The same box in a tensor whose axis `axes[i]` is this one's axis `i`.
    pub fn before_permuting(&self, axes: &[usize]) -> Self {
        let mut before = self.clone();
        for (axis, &from) in axes.iter().enumerate() {
            (before.start[from], before.extent[from]) = (self.start[axis], self.extent[axis]);
        }
        before
    }

    /// The largest box of `shape` that starts at row-major `position` and covers at most `count` positions in a row.
    pub fn run_at(shape: &[u64], position: u64, count: u64) -> Self {
        let mut run = Self { start: unravel(position, shape), extent: smallvec![1; shape.len()] };
        let mut inner = 1;
        for axis in (0..shape.len()).rev() {
            run.extent[axis] = (shape[axis] - run.start[axis]).min(count / inner);
            if run.extent[axis] < shape[axis] {
                break;
            }
            inner *= shape[axis];
        }
        run
    }
}
