//! Adding and removing axes of length one, which moves no element.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dims, Region, Tensor};

/// `shape` without its axes of length one.
pub fn squeezed(shape: &[u64]) -> Dims {
    shape.iter().copied().filter(|&length| length != 1).collect()
}

impl Tensor {
    /// `None` unless `shape` differs from the tensor's own only in axes of length one.
    pub fn with_unit_axes(&self, shape: &[u64]) -> Option<Self> {
        if self.shape() == shape {
            return Some(self.clone());
        }
        (self.is_readable() && squeezed(shape) == squeezed(self.shape())).then(|| {
            let mut tensor = Self::computed(self.dtype, shape.into(), Reshaped(self.clone(), shape.into()));
            tensor.encoding = self.encoding;
            tensor
        })
    }
}

struct Reshaped(Tensor, Dims);

impl Reshaped {
    fn inner_region(&self, region: &Region) -> Region {
        fn long_axes(shape: &[u64]) -> impl Iterator<Item = usize> {
            (0..shape.len()).filter(|&axis| shape[axis] != 1)
        }
        let mut inner = Region::whole(self.0.shape());
        for (from, to) in long_axes(&self.1).zip(long_axes(self.0.shape())) {
            (inner.start[to], inner.extent[to]) = (region.start[from], region.extent[from]);
        }
        inner
    }
}

impl Compute for Reshaped {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.0.read(&self.inner_region(region), out)
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.announce(&self.inner_region(region), prefetch);
    }
}
