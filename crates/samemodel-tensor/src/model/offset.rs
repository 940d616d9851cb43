//! Lazily adds a constant to a tensor, or multiplies it by one.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dtype, Region, Tensor};

impl Tensor {
    /// `factor` · x + `term` as PyTorch computes it: in f32, or in f64 for an f64 tensor. `None` unless it holds
    /// floats.
    pub fn affine(&self, factor: f64, term: f64) -> Option<Self> {
        let dtype = self.dtype.float().map(|_| if self.dtype == Dtype::F64 { Dtype::F64 } else { Dtype::F32 })?;
        let [factor, term] = [factor, term].map(|it| if dtype == Dtype::F32 { f64::from(it as f32) } else { it });
        let exact = Self::computed(Dtype::F64, self.shape().into(), Affine { inner: self.clone(), factor, term });
        Some(exact.cast(dtype).unwrap_or(exact))
    }
}

struct Affine {
    inner: Tensor,
    factor: f64,
    term: f64,
}

impl Compute for Affine {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.inner.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        for (out, value) in out.as_chunks_mut().0.iter_mut().zip(self.inner.read_f64(region)?) {
            // Adding zero would lose the sign of -0.
            *out = if self.term == 0.0 { value * self.factor } else { value * self.factor + self.term }.to_le_bytes();
        }
        Ok(())
    }
}
