//! Reshapes a tensor lazily.

use samemodel_base::fault::Result;

use super::{Compute, Dims, Region, Tensor, checked_product};

impl Tensor {
    /// `None` unless `shape` has as many elements.
    pub fn reshaped(&self, shape: &[u64]) -> Option<Self> {
        let fits = checked_product(shape) == Some(self.elements());
        let reshaped =
            || Self::computed(self.dtype, shape.into(), Reshaped { flat: self.flattened(), shape: shape.into() });
        fits.then(|| self.with_unit_axes(shape).unwrap_or_else(reshaped))
    }
}

struct Reshaped {
    flat: Tensor,
    shape: Dims,
}

impl Compute for Reshaped {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        // The elements are consecutive from the last axis that the region does not span.
        let first = region.extent.iter().zip(&self.shape).rposition(|(extent, size)| extent != size).unwrap_or(0);
        let run = region.extent[first..].iter().product::<u64>().max(1);
        for (at, out) in (0..).zip(out.chunks_exact_mut(run as usize * self.flat.dtype.width())) {
            let start = region.position_in(&self.shape, at * run);
            self.flat.read(&Region { start: [start][..].into(), extent: [run][..].into() }, out)?;
        }
        Ok(())
    }
}
