//! Keeps in memory what a region of a tensor is made of, so that its parts can be read in any order.

use samemodel_base::fault::Result;

use super::{Compute, Derived, Recipe, Tensor};
use crate::model::{Region, gather, row_major_strides, scratch};

impl Tensor {
    fn compute(&self) -> Option<&dyn Compute> {
        let Recipe::Derived(derived) = &self.recipe else { return None };
        if let Derived::Computed(compute) = &**derived { Some(&**compute) } else { None }
    }

    /// The bits that [`Tensor::held`] keeps for each element, if it keeps stored parts and not the elements.
    pub fn held_bits(&self) -> Option<u64> {
        self.compute()?.held_bits()
    }

    /// The same tensor, of which only `region` may be read.
    pub fn held(&self, region: &Region) -> Result<Self> {
        let compute = match self.compute().map(|it| it.held(region)).transpose()?.flatten() {
            Some(compute) => compute,
            None => {
                Box::new(Held { bytes: self.read_buffer(region)?, region: region.clone(), width: self.dtype.width() })
            }
        };
        Ok(Self::derived(self.dtype, self.shape.clone(), Derived::Computed(compute)))
    }
}

struct Held {
    bytes: scratch::Buffer,
    region: Region,
    width: usize,
}

impl Compute for Held {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let corner = region.relative_to(&self.region.start).position_in(&self.region.extent, 0) as usize;
        let strides = [&self.region.extent, &region.extent].map(|extent| row_major_strides(extent));
        let axes = gather::axes(&region.extent, &strides[0], &strides[1]);
        gather::copy(&self.bytes[corner * self.width..], out, &axes, self.width);
        Ok(())
    }
}
