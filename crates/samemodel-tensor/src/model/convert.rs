//! Lazy element-wise conversions: casts and unpacking.

use half::{bf16, f16};
use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dims, Dtype, Region, Tensor};

struct Cast {
    inner: Tensor,
    to: Dtype,
}

impl Compute for Cast {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.inner.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let values = self.inner.read_f64(region)?;
        for (element, value) in out.chunks_exact_mut(self.to.width()).zip(values) {
            match self.to {
                Dtype::F64 => element.copy_from_slice(&value.to_le_bytes()),
                Dtype::F32 => element.copy_from_slice(&(value as f32).to_le_bytes()),
                Dtype::F16 => element.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
                _ => element.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
            }
        }
        Ok(())
    }
}

struct Zeros;

impl Compute for Zeros {
    fn read(&self, _: &Region, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        Ok(())
    }
}

/// Two 4-bit elements to a byte along the last axis, the low half first.
struct Nibbles(Tensor);

impl Compute for Nibbles {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let last = region.start.len() - 1;
        let (start, length) = (region.start[last], region.extent[last]);
        let mut packed = region.clone();
        (packed.start[last], packed.extent[last]) = (start / 2, (start + length).div_ceil(2) - start / 2);
        let bytes = self.0.read_buffer(&packed)?;
        for (row, bytes) in out.chunks_exact_mut(length as usize).zip(bytes.chunks_exact(packed.extent[last] as usize))
        {
            for (element, at) in row.iter_mut().zip(start as usize % 2..) {
                *element = bytes[at / 2] >> (at % 2 * 4) & 0xf;
            }
        }
        Ok(())
    }
}

impl Tensor {
    /// Pairs of 4-bit floats as single ones, so that they compare with other floats.
    pub fn unpacked(&self) -> Option<Self> {
        let mut shape: Dims = self.shape().into();
        *shape.last_mut().filter(|_| self.dtype == Dtype::F4Pairs && self.is_readable())? *= 2;
        Some(Self::computed(Dtype::F4, shape, Nibbles(self.clone())))
    }

    pub fn zeros(dtype: Dtype, shape: Dims) -> Self {
        Self::computed(dtype, shape, Zeros)
    }

    /// `None` unless the dtype stays, or a float becomes a float of 16 bits or more.
    pub fn cast(&self, to: Dtype) -> Option<Self> {
        if self.dtype == to {
            return Some(self.clone());
        }
        let is_supported = self.dtype.float().is_some() && to.float().is_some() && to.width() > 1 && self.is_readable();
        is_supported.then(|| Self::computed(to, self.shape().into(), Cast { inner: self.clone(), to }))
    }

    /// The real parts of `region`, which the caller keeps small.
    pub fn read_f64(&self, region: &Region) -> Result<Vec<f64>> {
        let mut values = vec![0.0; region.elements() as usize];
        super::decode::to_f64(self.dtype, &self.read_buffer(region)?, &mut values);
        Ok(values)
    }
}
