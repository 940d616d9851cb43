//! A strided view of stored bytes, read in storage order and rearranged in memory.

use std::cmp::Reverse;
use std::sync::Arc;

use samemodel_base::bytes::{Bytes, Prefetch};
use samemodel_base::fault::Result;
use smallvec::{SmallVec, smallvec};

use super::dtype::little_endian;
use super::gather::{self, Axis};
use super::{Class, Dims, Dtype, Region, row_major_strides, scratch};

/// Reading through a gap this small costs less than another system call.
const SMALL_GAP_BYTES: u64 = 1024;
const SPAN_BYTES: u64 = 256 << 10;
const SLAB_BYTES: u64 = 120 << 10;
/// Over a network, a gap must be this wide before a request for each row pays.
const WIDE_GAP_BYTES: u64 = 1 << 20;

/// Stored elements, and what must be done to each on the way out.
#[derive(Clone)]
pub struct Storage {
    pub bytes: Bytes,
    pub big_endian: bool,
    pub negated: bool,
    pub conjugated: bool,
}

impl Storage {
    pub fn little_endian(bytes: Bytes) -> Self {
        Self { bytes, big_endian: false, negated: false, conjugated: false }
    }

    fn normalise(&self, dtype: Dtype, data: &mut [u8]) {
        let (width, component) = (dtype.width(), dtype.component_width());
        if self.big_endian && component > 1 {
            data.chunks_exact_mut(component).for_each(<[u8]>::reverse);
        }
        if !self.negated && !self.conjugated {
            return;
        }
        for element in data.chunks_exact_mut(width) {
            match dtype.class() {
                Class::Float(_) => element[width - 1] ^= u8::from(self.negated) << 7,
                Class::Complex(_) => {
                    element[component - 1] ^= u8::from(self.negated) << 7;
                    element[width - 1] ^= u8::from(self.negated != self.conjugated) << 7;
                }
                _ if self.negated => {
                    let value = little_endian(element);
                    element.copy_from_slice(&value.wrapping_neg().to_le_bytes()[..width]);
                }
                _ => {}
            }
        }
    }
}

#[derive(Clone)]
pub struct View {
    pub storage: Storage,
    /// The byte offset of the first element.
    pub offset: u64,
    /// In elements.
    pub strides: Dims,
}

/// An axis in storage: `extent` steps of `stride` elements.
#[derive(Clone, Copy)]
struct Run {
    extent: u64,
    stride: u64,
}

fn span(runs: &[Run]) -> u64 {
    1 + runs.iter().map(|run| (run.extent - 1) * run.stride).sum::<u64>()
}

impl View {
    /// Equal for two views of `shape` exactly when they read the same elements of one storage.
    pub(super) fn identity(&self, shape: &[u64]) -> Dims {
        let Storage { bytes, negated, conjugated, .. } = &self.storage;
        let address = Arc::as_ptr(bytes).cast::<()>().addr() as u64;
        let strides = self.strides.iter().zip(shape).map(|(&stride, &length)| if length > 1 { stride } else { 0 });
        [address, self.offset, u64::from(*negated) << 1 | u64::from(*conjugated)].into_iter().chain(strides).collect()
    }

    /// The offset just past the last element of a view of `shape`, unless that overflows.
    pub(super) fn end(&self, shape: &[u64], dtype: Dtype) -> Option<u64> {
        let mut steps = shape.iter().zip(&self.strides).map(|(&length, &stride)| (length - 1).checked_mul(stride));
        let last = steps.try_fold(1u64, |sum, step| sum.checked_add(step?))?;
        last.checked_mul(dtype.width() as u64)?.checked_add(self.offset)
    }

    pub(super) fn offset_of(&self, index: &[u64], dtype: Dtype) -> u64 {
        self.offset
            + index.iter().zip(&self.strides).map(|(at, stride)| at * stride).sum::<u64>() * dtype.width() as u64
    }

    /// Whether the two are known, without reading, to give the same elements for the same shape and dtype.
    pub(super) fn is_copy_of(&self, other: &Self) -> bool {
        let layout =
            |view: &Self| (view.offset, view.storage.big_endian, view.storage.negated, view.storage.conjugated);
        self.storage.bytes.provenance().is_some_and(|ours| Some(ours) == other.storage.bytes.provenance())
            && layout(self) == layout(other)
            && self.strides == other.strides
    }

    /// Prefetches everything between the first and last element of `region`, except very wide gaps.
    pub(super) fn announce(&self, dtype: Dtype, region: &Region, prefetch: &mut Prefetch) {
        let runs = region.extent.iter().zip(&self.strides).map(|(&extent, &stride)| Run { extent, stride });
        let mut runs: SmallVec<[Run; 4]> = runs.filter(|run| run.extent > 1).collect();
        runs.sort_by_key(|run| Reverse(run.stride));
        self.announce_runs(self.offset_of(&region.start, dtype), &runs, dtype.width() as u64, prefetch);
    }

    fn announce_runs(&self, offset: u64, runs: &[Run], width: u64, prefetch: &mut Prefetch) {
        match runs {
            [outer, inner @ ..] if outer.stride.saturating_sub(span(inner)) * width > WIDE_GAP_BYTES => {
                (0..outer.extent)
                    .for_each(|row| self.announce_runs(offset + row * outer.stride * width, inner, width, prefetch));
            }
            _ => self.storage.bytes.announce(offset..offset + span(runs) * width, prefetch),
        }
    }

    pub(super) fn read(&self, dtype: Dtype, region: &Region, out: &mut [u8]) -> Result<()> {
        let (extent, width) = (&region.extent, dtype.width());
        let mut order: SmallVec<[usize; 4]> = (0..extent.len()).filter(|&axis| extent[axis] > 1).collect();
        let is_broadcast = order.iter().any(|&axis| self.strides[axis] == 0);
        order.retain(|axis| self.strides[*axis] > 0);
        order.sort_by_key(|&axis| Reverse(self.strides[axis]));

        let offset = self.offset_of(&region.start, dtype);
        if order.is_sorted() && !is_broadcast {
            self.pack(offset, &self.runs(&order, extent), width as u64, out)?;
        } else {
            self.rearrange(offset, &order, extent, width as u64, out)?;
        }
        self.storage.normalise(dtype, out);
        Ok(())
    }

    /// The axes of `order`, with contiguous neighbours merged.
    fn runs(&self, order: &[usize], extent: &[u64]) -> SmallVec<[Run; 4]> {
        let mut runs: SmallVec<[Run; 4]> = SmallVec::new();
        for &axis in order {
            let run = Run { extent: extent[axis], stride: self.strides[axis] };
            match runs.last_mut() {
                Some(outer) if Some(outer.stride) == run.extent.checked_mul(run.stride) => {
                    *outer = Run { extent: outer.extent * run.extent, stride: run.stride };
                }
                _ => runs.push(run),
            }
        }
        runs
    }

    /// Slab by slab along the outermost stored axis, so that each is moved while it is still in the cache.
    fn rearrange(&self, offset: u64, order: &[usize], extent: &[u64], width: u64, out: &mut [u8]) -> Result<()> {
        let (mut packed_strides, mut count): (Dims, u64) = (smallvec![0; extent.len()], 1);
        for &axis in order.iter().rev() {
            packed_strides[axis] = count;
            count *= extent[axis];
        }
        let (outer, out_strides) = (order.first().copied().unwrap_or_default(), row_major_strides(extent));
        let layer_bytes = packed_strides[outer] * width;
        let thickness =
            SLAB_BYTES.checked_div(layer_bytes).map_or(extent[outer], |layers| (layers + 1).next_multiple_of(64));
        let mut slab: Dims = extent.into();
        for first in (0..extent[outer]).step_by(thickness as usize) {
            slab[outer] = thickness.min(extent[outer] - first);
            let mut packed = scratch::buffer((slab[outer] * layer_bytes).max(width) as usize);
            self.pack(offset + first * self.strides[outer] * width, &self.runs(order, &slab), width, &mut packed)?;
            let target = &mut out[(first * out_strides[outer] * width) as usize..];
            gather::copy(&packed, target, &gather::axes(&slab, &packed_strides, &out_strides), width as usize);
        }
        Ok(())
    }

    /// Reads the elements of `runs` into `out`, without the gaps between them.
    fn pack(&self, offset: u64, runs: &[Run], width: u64, out: &mut [u8]) -> Result<()> {
        let (outer, inner) = match runs {
            [] | [Run { stride: 1, .. }] => return self.storage.bytes.read_at(offset, out),
            [outer, inner @ ..] => (*outer, inner),
        };
        let (step, inner_span) = (outer.stride * width, span(inner) * width);
        let inner_bytes = out.len() / outer.extent as usize;
        if step.max(inner_span) > (2 * inner_bytes as u64).max(SMALL_GAP_BYTES) || step.max(inner_span) > SPAN_BYTES {
            let mut rows = out.chunks_exact_mut(inner_bytes).zip(0..);
            return rows.try_for_each(|(row, index)| self.pack(offset + index * step, inner, width, row));
        }
        let rows_per_read = SPAN_BYTES / step;
        let mut shape: Dims = runs.iter().map(|run| run.extent).collect();
        let strides: Dims = runs.iter().map(|run| run.stride).collect();
        for (rows, index) in out.chunks_mut(rows_per_read as usize * inner_bytes).zip(0..) {
            shape[0] = (rows.len() / inner_bytes) as u64;
            let mut spanned = scratch::buffer(((shape[0] - 1) * step + inner_span) as usize);
            self.storage.bytes.read_at(offset + index * rows_per_read * step, &mut spanned)?;
            let axes: SmallVec<[Axis; 4]> = gather::axes(&shape, &strides, &row_major_strides(&shape));
            gather::copy(&spanned, rows, &axes, width as usize);
        }
        Ok(())
    }
}
