//! Lazily applies a function to each element.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dtype, Region, Tensor};

impl Tensor {
    /// `function` of each value, as f64.
    pub fn mapped(&self, function: impl Fn(f64) -> f64 + Send + Sync + 'static) -> Self {
        Self::computed(Dtype::F64, self.shape().into(), Mapped(self.clone(), function))
    }
}

struct Mapped<F>(Tensor, F);

impl<F: Fn(f64) -> f64 + Send + Sync> Compute for Mapped<F> {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        for (out, value) in out.as_chunks_mut().0.iter_mut().zip(self.0.read_f64(region)?) {
            *out = self.1(value).to_le_bytes();
        }
        Ok(())
    }
}
