//! Quantised tensors that keep their scales in other tensors: (codes − zeros) × scales + offsets.

use fearless_simd::{Level, dispatch};
use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::{Code, Fault, Result};
use smallvec::SmallVec;

use super::decode::{self, BLOCK};
use super::{Compute, Dims, Dtype, Groups, Precision, Region, Scaling, Tensor, scratch};

/// Judging takes one byte per scale, and a broadcast view can declare any number of scales.
const MOST_SCALES: u64 = 64 << 20;

/// The stored parts of a quantised tensor.
pub struct Scaled {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zeros: Option<Tensor>,
    pub groups: Groups,
}

/// The parts that only some formats have.
#[derive(Default)]
pub struct Extras {
    /// Added to each group after scaling.
    pub offsets: Option<Tensor>,
    /// The group of each index of the last axis, where a group's columns are not neighbours.
    pub column_groups: Option<Tensor>,
    /// Larger scales for the error bound, where the scales were themselves quantised afterwards.
    pub bounding_scales: Option<Tensor>,
    /// The names of the tensors that were merged into this one.
    pub companions: Vec<String>,
}

impl Scaled {
    /// The values, as f32. `None` unless there is a real scale, and a zero if any, for each group.
    pub fn into_tensor(self) -> Option<Tensor> {
        self.into_tensor_with(Vec::new(), 0.0)
    }

    pub fn into_tensor_with(self, companions: Vec<String>, granted_scale: f64) -> Option<Tensor> {
        let precision = Precision { granted_scale, ..self.precision() };
        self.quantized(precision, Extras { companions, ..Extras::default() })
    }

    /// What follows from the dtypes of the codes and the scales.
    pub fn precision(&self) -> Precision {
        let bits = match (self.codes.encoding, self.codes.dtype) {
            (Some("2-bit"), _) => 2,
            (Some("4-bit"), _) | (_, Dtype::F4) => 4,
            (_, dtype) => 8 * dtype.width() as u32,
        };
        Precision::of(self.codes.dtype, bits, self.scales.dtype)
    }

    /// The values, with the error bounds of `precision`.
    pub fn quantized(self, precision: Precision, extras: Extras) -> Option<Tensor> {
        let Extras { offsets, column_groups, bounding_scales, companions } = extras;
        let Self { codes, scales, zeros, groups } = self;
        let (dtype, shape) = (codes.dtype, Dims::from(codes.shape()));
        let spreading = |scales| Affine { column_groups: column_groups.clone(), ..Affine::spreading(scales, &groups) };
        let bounds = spreading(bounding_scales.unwrap_or_else(|| scales.clone())).into_tensor(&shape)?;
        let values = Affine { codes: Some(codes), zeros, offsets, ..spreading(scales) };
        let mut tensor = values.into_tensor(&shape).filter(|_| groups.count() <= MOST_SCALES)?;
        tensor.encoding = Some("quantised");
        // Scattered groups are no boxes, so their scales are audited by the row.
        let groups = column_groups.map_or(groups, |_| Groups::of_runs(&shape, u64::MAX));
        let scaling = Scaling { codes: dtype, precision, groups, scales: bounds, companions, is_calibrated: false };
        Some(tensor.with_scaling(Some(scaling)))
    }
}

impl Tensor {
    /// Each group times its factor and plus its offset, as f32. `None` unless there is one for each group.
    pub fn times(&self, factors: &Self, offsets: Option<&Self>, groups: &Groups) -> Option<Self> {
        let (codes, offsets) = (Some(self.clone()), offsets.cloned());
        Affine { codes, offsets, ..Affine::spreading(factors.clone(), groups) }.into_tensor(self.shape())
    }

    /// An f32 tensor of `shape` in which each group holds its element of this one.
    pub fn spread(&self, shape: &[u64], groups: &Groups) -> Option<Self> {
        Affine::spreading(self.clone(), groups).into_tensor(shape)
    }

    /// The real parts of `region`, as little-endian f32.
    pub fn read_f32(&self, region: &Region) -> Result<scratch::Buffer> {
        let stored = self.read_buffer(region)?;
        if self.dtype == Dtype::F32 {
            return Ok(stored);
        }
        let mut values = scratch::buffer(4 * region.elements() as usize);
        dispatch!(Level::new(), _simd => widen(self.dtype, &stored, values.as_chunks_mut().0));
        Ok(values)
    }
}

#[inline(always)]
fn widen(dtype: Dtype, bytes: &[u8], out: &mut [[u8; 4]]) {
    match dtype {
        Dtype::U8 => out.iter_mut().zip(bytes).for_each(|(out, &code)| *out = f32::from(code).to_le_bytes()),
        Dtype::I8 => out.iter_mut().zip(bytes).for_each(|(out, &code)| *out = f32::from(code as i8).to_le_bytes()),
        _ => {
            let mut block = [0.0; BLOCK];
            for (bytes, out) in bytes.chunks(BLOCK * dtype.width()).zip(out.chunks_mut(BLOCK)) {
                let values = decode::narrowed(dtype, bytes, &mut block);
                out.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
            }
        }
    }
}

/// The zeros, scales and offsets have the shape of the groups' grid.
struct Affine {
    /// Without them, every code is 1.
    codes: Option<Tensor>,
    zeros: Option<Tensor>,
    scales: Tensor,
    offsets: Option<Tensor>,
    groups: Groups,
    column_groups: Option<Tensor>,
}

impl Affine {
    fn spreading(scales: Tensor, groups: &Groups) -> Self {
        Self { codes: None, zeros: None, scales, offsets: None, groups: groups.clone(), column_groups: None }
    }

    fn into_tensor(mut self, shape: &[u64]) -> Option<Tensor> {
        let is_real = |tensor: &Tensor| {
            let dtype = tensor.dtype;
            tensor.is_readable() && dtype.is_comparable_with(Dtype::F32) && dtype.component_width() == dtype.width()
        };
        for term in [&mut self.scales].into_iter().chain(&mut self.zeros).chain(&mut self.offsets) {
            *term = term.with_unit_axes(&self.groups.grid).filter(is_real)?;
        }
        let fits = self.codes.iter().all(is_real)
            && self.column_groups.iter().all(|it| it.shape().len() == 1 && it.shape().last() == shape.last());
        fits.then(|| Tensor::computed(Dtype::F32, shape.into(), self))
    }

    /// The groups that `region` may touch, and its part of `column_groups`.
    fn needs(&self, region: &Region) -> (Region, Option<(&Tensor, Region)>) {
        let mut covering = self.groups.covering(region);
        let columns = self.column_groups.as_ref().map(|tensor| {
            let last = region.start.len() - 1;
            (covering.start[last], covering.extent[last]) = (0, self.groups.grid[last]);
            (tensor, Region { start: region.start[last..].into(), extent: region.extent[last..].into() })
        });
        (covering, columns)
    }
}

/// Where the elements of a row find their group.
#[derive(Clone, Copy)]
enum Row<'a> {
    /// In runs of a length, the first of which is short by some elements.
    Runs((usize, usize)),
    Scattered(&'a [usize]),
}

impl Row<'_> {
    #[inline(always)]
    fn apply<T: Copy>(self, row: &mut [[u8; 4]], terms: &[T], operation: impl Fn(f32, T) -> f32) {
        let update = |value: &mut [u8; 4], term: &T| {
            *value = operation(f32::from_le_bytes(*value), *term).to_le_bytes();
        };
        match self {
            Self::Scattered(groups) => row.iter_mut().zip(groups).for_each(|(value, &at)| update(value, &terms[at])),
            Self::Runs((1, _)) => row.iter_mut().zip(terms).for_each(|(value, term)| update(value, term)),
            Self::Runs(runs) => {
                for (run, term) in cut(row, runs).zip(terms) {
                    // Cut into fixed chunks, this loop is compiled to gathers and scatters.
                    run.iter_mut().for_each(|value| update(value, term));
                }
            }
        }
    }
}

/// The runs of a row, as in [`Row::Runs`].
#[inline(always)]
fn cut<T>(mut row: &mut [T], (length, mut skipped): (usize, usize)) -> impl Iterator<Item = &mut [T]> {
    std::iter::from_fn(
        #[inline(always)]
        move || {
            row.split_off_mut(..(length - std::mem::take(&mut skipped)).min(row.len())).filter(|run| !run.is_empty())
        },
    )
}

/// The f32 of each group.
struct Terms<'a> {
    zeros: Option<&'a [u8]>,
    scales: &'a [u8],
    offsets: Option<&'a [u8]>,
}

impl Terms<'_> {
    /// Fills a row that starts in `group` from codes of one byte.
    #[inline(always)]
    fn decode(
        &self,
        runs: (usize, usize),
        mut group: usize,
        row: &mut [[u8; 4]],
        mut codes: &[u8],
        widen: impl Fn(u8) -> f32,
    ) {
        let Self { zeros, scales, offsets } = *self;
        for run in cut(row, runs) {
            let term = |terms: &[u8]| f32::from_le_bytes(terms.as_chunks().0[group]);
            // Adding −0 changes no value.
            let (zero, scale, offset) = (zeros.map_or(0.0, term), term(scales), offsets.map_or(-0.0, term));
            for (value, &code) in run.iter_mut().zip(codes) {
                *value = ((widen(code) - zero) * scale + offset).to_le_bytes();
            }
            (group, codes) = (group + 1, &codes[run.len()..]);
        }
    }
}

impl Compute for Affine {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        let (covering, columns) = self.needs(region);
        self.codes.iter().for_each(|codes| codes.announce(region, prefetch));
        [&self.scales]
            .into_iter()
            .chain(&self.zeros)
            .chain(&self.offsets)
            .for_each(|term| term.announce(&covering, prefetch));
        columns.iter().for_each(|(tensor, region)| tensor.announce(region, prefetch));
    }

    fn axes_by_cost(&self) -> Option<SmallVec<[usize; 4]>> {
        self.codes.as_ref().map(Tensor::axes_by_cost)
    }

    /// Each of up to three terms is counted as an f32 for each group.
    fn held_bits(&self) -> Option<u64> {
        let codes = self.codes.as_ref().map_or(0, |it| it.held_bits().unwrap_or(8 * it.dtype.width() as u64));
        let group = self.groups.size.iter().fold(1, |all: u64, &size| all.saturating_mul(size));
        Some(codes + 96u64.div_ceil(group))
    }

    fn held(&self, region: &Region) -> Result<Option<Box<dyn Compute>>> {
        let (covering, columns) = self.needs(region);
        let hold = |tensor: &Option<Tensor>, region| tensor.as_ref().map(|it| it.held(region)).transpose();
        Ok(Some(Box::new(Self {
            codes: hold(&self.codes, region)?,
            zeros: hold(&self.zeros, &covering)?,
            scales: self.scales.held(&covering)?,
            offsets: hold(&self.offsets, &covering)?,
            groups: self.groups.clone(),
            column_groups: columns.map(|(tensor, region)| tensor.held(&region)).transpose()?,
        })))
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (covering, columns) = self.needs(region);
        let columns = columns.map(|(tensor, region)| tensor.read_f64(&region)).transpose()?;
        let columns: Option<Vec<usize>> = columns.map(|groups| groups.into_iter().map(|it| it as usize).collect());
        if columns.iter().flatten().any(|&group| Some(&(group as u64)) >= covering.extent.last()) {
            return Err(Fault::broken(Code::Quantization, "A column is in a group that has no scale."));
        }
        let layout = columns.as_deref().map_or(Row::Runs(self.groups.run(region)), Row::Scattered);
        let read = |term: &Option<Tensor>| term.as_ref().map(|term| term.read_f32(&covering)).transpose();
        let (zeros, offsets) = (read(&self.zeros)?, read(&self.offsets)?);
        let is_wide = self.scales.dtype == Dtype::F64;
        let scales = if is_wide { self.scales.read_buffer(&covering) } else { self.scales.read_f32(&covering) }?;
        let codes = self.codes.as_ref().map(|it| it.read_buffer(region).map(|bytes| (it.dtype, bytes))).transpose()?;
        let out = out.as_chunks_mut().0;
        let terms = Terms { zeros: zeros.as_deref(), scales: &scales, offsets: offsets.as_deref() };
        dispatch!(Level::new(), _simd => {
            for (span, group) in self.groups.rows(region, &covering) {
                let row = &mut out[span.clone()];
                // The commonest layouts take one pass.
                match (layout, &codes) {
                    _ if is_wide => {}
                    (Row::Runs(runs @ (2.., _)), Some((Dtype::U8, codes))) => {
                        terms.decode(runs, group, row, &codes[span], f32::from);
                        continue;
                    }
                    (Row::Runs(runs @ (2.., _)), Some((Dtype::I8, codes))) => {
                        terms.decode(runs, group, row, &codes[span], |code| f32::from(code as i8));
                        continue;
                    }
                    (Row::Runs(runs @ (2.., _)), None) if zeros.is_none() && offsets.is_none() => {
                        for (run, scale) in cut(row, runs).zip(&scales.as_chunks().0[group..]) {
                            run.fill(*scale);
                        }
                        continue;
                    }
                    _ => {}
                }
                match &codes {
                    Some((dtype, bytes)) => widen(*dtype, &bytes[span.start * dtype.width()..span.end * dtype.width()], row),
                    None => row.fill(1f32.to_le_bytes()),
                }
                if let Some(zeros) = &zeros {
                    layout.apply(row, &zeros.as_chunks().0[group..], |value, zero| value - f32::from_le_bytes(zero));
                }
                // The product of two f32 is exact in f64, so only wider scales need that.
                if is_wide {
                    let times = |value, scale| (f64::from(value) * f64::from_le_bytes(scale)) as f32;
                    layout.apply(row, &scales.as_chunks().0[group..], times);
                } else {
                    layout.apply(row, &scales.as_chunks().0[group..], |value, scale| value * f32::from_le_bytes(scale));
                }
                if let Some(offsets) = &offsets {
                    layout.apply(row, &offsets.as_chunks().0[group..], |value, offset| value + f32::from_le_bytes(offset));
                }
            }
        });
        Ok(())
    }
}
