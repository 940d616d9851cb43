//! Quantised tensors that keep their scales in other tensors: (codes − zeros) × scales.

use std::ops::Range;
use std::sync::Arc;

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dims, Dtype, Quantization, Region, Tensor, row_major_strides, unravel};

/// Judging takes one byte per scale, and a broadcast view can declare any number of scales.
const MOST_SCALES: u64 = 64 << 20;

/// A tensor cut into equal boxes, each of which has one scale. Those at the far edges may be smaller.
#[derive(Clone)]
pub struct Groups {
    /// The extent of a box.
    size: Dims,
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

    pub fn count(&self) -> u64 {
        self.grid.iter().product()
    }

    /// The groups that `region` touches.
    fn covering(&self, region: &Region) -> Region {
        let axes = region.start.iter().zip(&region.extent).zip(&self.size);
        let (start, extent) =
            axes.map(|((at, length), size)| (at / size, (at + length).div_ceil(*size) - at / size)).unzip();
        Region { start, extent }
    }

    /// Visits each run of `region` that lies in one group, with that group's row-major index in `among`.
    pub fn for_each_run(&self, region: &Region, among: &Region, mut visit: impl FnMut(Range<usize>, usize)) {
        let Some(last) = self.size.len().checked_sub(1) else { return visit(0..1, 0) };
        let (strides, size) = (row_major_strides(&among.extent), self.size[last] as usize);
        let (first, length) = (region.start[last] as usize, region.extent[last] as usize);
        for row in 0..region.extent[..last].iter().product() {
            let index = unravel(row, &region.extent[..last]);
            let place = |axis: usize| (region.start[axis] + index[axis]) / self.size[axis] - among.start[axis];
            let mut group = (0..last).map(|axis| place(axis) * strides[axis]).sum::<u64>() as usize;
            group += first / size - among.start[last] as usize;
            let (mut start, row_end) = (row as usize * length, (row as usize + 1) * length);
            let mut end = start + size - first % size;
            while start < row_end {
                visit(start..end.min(row_end), group);
                (start, end, group) = (end, end + size, group + 1);
            }
        }
    }
}

/// How a tensor with scales was quantised.
#[derive(Clone)]
pub struct Scaling {
    /// The type of the stored numbers.
    pub codes: Dtype,
    /// How many bits each of them has.
    pub bits: u32,
    pub groups: Groups,
    /// Each element's scale, as f32.
    pub scales: Tensor,
    /// The type in which the scales are stored.
    pub scale_dtype: Dtype,
    /// Scales up to this size are accepted without checking the source's values.
    pub granted_scale: f64,
    /// The names of the scale and zero-point tensors that were merged into this one.
    pub companions: Vec<String>,
}

/// The stored parts of a quantised tensor.
pub struct Scaled {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zeros: Option<Tensor>,
    pub groups: Groups,
}

impl Scaled {
    /// The values, as f32. `None` unless there is a real scale, and a zero if any, for each group.
    pub fn into_tensor(self) -> Option<Tensor> {
        self.into_tensor_with(Vec::new(), 0.0)
    }

    pub fn into_tensor_with(mut self, companions: Vec<String>, granted_scale: f64) -> Option<Tensor> {
        let is_real = |tensor: &Tensor| {
            let dtype = tensor.dtype;
            tensor.is_readable() && dtype.is_comparable_with(Dtype::F32) && dtype.component_width() == dtype.width()
        };
        for vector in [&mut self.scales].into_iter().chain(&mut self.zeros) {
            *vector = vector.with_unit_axes(&self.groups.grid).filter(is_real)?;
        }
        let shape: Dims =
            Some(&self.codes).filter(|codes| is_real(codes) && self.groups.count() <= MOST_SCALES)?.shape().into();
        let scaling = Scaling {
            codes: self.codes.dtype,
            bits: match (self.codes.encoding, self.codes.dtype) {
                (Some("2-bit"), _) => 2,
                (Some("4-bit"), _) | (_, Dtype::F4) => 4,
                (_, dtype) => 8 * dtype.width() as u32,
            },
            groups: self.groups.clone(),
            scales: Tensor::computed(Dtype::F32, shape.clone(), Spread(self.scales.clone(), self.groups.clone())),
            scale_dtype: self.scales.dtype,
            granted_scale,
            companions,
        };
        let mut tensor = Tensor::computed(Dtype::F32, shape, self);
        (tensor.encoding, tensor.quantization) =
            (Some("quantised"), Some(Arc::new(Quantization::Scaled(scaling.into()))));
        Some(tensor)
    }
}

impl Compute for Scaled {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.codes.announce(region, prefetch);
        let covering = self.groups.covering(region);
        [&self.scales].into_iter().chain(&self.zeros).for_each(|vector| vector.announce(&covering, prefetch));
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (covering, out) = (self.groups.covering(region), out.as_chunks_mut().0);
        let (codes, scales) = (self.codes.read_f64(region)?, self.scales.read_f64(&covering)?);
        let zeros = self.zeros.as_ref().map(|zeros| zeros.read_f64(&covering)).transpose()?;
        self.groups.for_each_run(region, &covering, |run, group| {
            let (scale, zero) = (scales[group], zeros.as_ref().map_or(0.0, |zeros| zeros[group]));
            for (element, code) in out[run.clone()].iter_mut().zip(&codes[run]) {
                *element = (((code - zero) * scale) as f32).to_le_bytes();
            }
        });
        Ok(())
    }
}

/// Broadcasts each group's value to all of its elements.
struct Spread(Tensor, Groups);

impl Compute for Spread {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (covering, out) = (self.1.covering(region), out.as_chunks_mut().0);
        let values = self.0.read_f64(&covering)?;
        self.1.for_each_run(region, &covering, |run, group| out[run].fill((values[group] as f32).to_le_bytes()));
        Ok(())
    }
}
