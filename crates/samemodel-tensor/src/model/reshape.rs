//! Reshapes a tensor lazily.

use samemodel_base::bytes::Prefetch;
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

impl Reshaped {
    /// The parts of the flat tensor that make up `region`, all of one length.
    fn runs(&self, region: &Region) -> impl Iterator<Item = Region> {
        // The elements are consecutive from the last axis that the region does not span.
        let first = region.extent.iter().zip(&self.shape).rposition(|(extent, size)| extent != size).unwrap_or(0);
        let run = region.extent[first..].iter().product::<u64>().max(1);
        let starts = (0..region.elements() / run).map(move |at| region.position_in(&self.shape, at * run));
        starts.map(move |start| Region { start: [start][..].into(), extent: [run][..].into() })
    }
}

impl Compute for Reshaped {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        self.runs(region).try_for_each(|run| {
            let length = run.elements() as usize * self.flat.dtype.width();
            self.flat.read(&run, out.split_off_mut(..length).unwrap_or_default())
        })
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.runs(region).for_each(|run| self.flat.announce(&run, prefetch));
    }
}
