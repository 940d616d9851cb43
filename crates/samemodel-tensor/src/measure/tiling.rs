//! Cuts a shape into tiles that are cheap to read from every tensor of a job.
//!
//! The cut depends on the tensors alone, never on the thread count, so sums come out the same.

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::sweep::TASK_BYTES;
use crate::model::{Dims, Region, Tensor, unravel};

/// Two tiles of this size stay in a core's private cache between the read and the comparison.
pub(super) const STREAMING_BYTES: u64 = 128 << 10;
/// Large enough that both sides of a transposition are read in runs of kilobytes.
const CROSSING_BYTES: u64 = 8 << 20;
/// Smaller than for local tensors, since more threads work on remote ones.
const REMOTE_CROSSING_BYTES: u64 = 4 << 20;
/// If remote tensors have different axis orders, the gaps between a tile's rows are downloaded too, so fewer tiles mean
/// fewer bytes.
const OUTSIZE_BYTES: u64 = 32 << 20;

/// For each tensor, its axes from the cheapest to read along to the most expensive.
type Orders = SmallVec<[SmallVec<[usize; 4]>; 3]>;

pub struct Tiling {
    shape: Dims,
    tile: Dims,
    /// Tiles along each axis.
    grid: Dims,
    /// For each tensor, whether it is stored in another order than row-major.
    across: SmallVec<[bool; 3]>,
    band_elements: u64,
    /// Tiles are so large that only one may be in memory at a time.
    pub is_outsize: bool,
}

impl Tiling {
    /// `tensors` all have one shape.
    pub fn new(tensors: &[&Tensor]) -> Self {
        let shape: Dims = tensors[0].shape().into();
        let width = tensors.iter().map(|tensor| tensor.dtype.width() as u64).max().unwrap_or(1);
        let mut across = smallvec![false; tensors.len()];
        let (mut tile, bytes) = if tensors[0].elements() * width <= STREAMING_BYTES {
            (shape.clone(), STREAMING_BYTES)
        } else {
            let long_axes =
                |tensor: &&Tensor| tensor.axes_by_cost().into_iter().filter(|&axis| shape[axis] > 1).collect();
            let orders: Orders = tensors.iter().map(long_axes).collect();
            across = orders.iter().map(|order| !order.iter().rev().is_sorted()).collect();
            let (orders, bytes) =
                if across.contains(&true) { crossing(tensors, orders) } else { (orders, STREAMING_BYTES) };
            (grow(&shape, &orders, bytes / width), bytes)
        };
        if let Some((last, length)) = tile.last_mut().zip(tensors.iter().map(|tensor| tensor.block_length()).max()) {
            *last = last.next_multiple_of(length);
        }
        let grid = shape.iter().zip(&tile).map(|(length, &step)| length.div_ceil(step.max(1))).collect();
        Self { shape, tile, grid, across, band_elements: STREAMING_BYTES / width, is_outsize: bytes > CROSSING_BYTES }
    }

    /// For `tensor.flattened()`: in row-major order, and in bands of one length that is a power of two.
    pub fn flat(tensor: &Tensor) -> Self {
        let natural = Self::new(&[tensor]);
        let bytes = match natural.across[0] {
            false => STREAMING_BYTES,
            true if tensor.is_remote() => OUTSIZE_BYTES,
            true => CROSSING_BYTES,
        };
        let (elements, step) = (tensor.elements(), bytes / tensor.dtype.width() as u64);
        Self {
            shape: smallvec![elements],
            tile: smallvec![step.min(elements)],
            grid: smallvec![elements.div_ceil(step)],
            is_outsize: bytes > CROSSING_BYTES,
            ..natural
        }
    }

    pub fn across(&self) -> &[bool] {
        &self.across
    }

    /// Splits `tile` into bands that fit the cache, each with the number of elements before it.
    pub fn bands(&self, tile: &Region) -> impl Iterator<Item = (Region, u64)> {
        let (mut done, total) = (0, tile.elements());
        std::iter::from_fn(move || {
            let mut band = match total - done {
                0 => return None,
                left if left == total && total <= self.band_elements => Region::whole(&tile.extent),
                left => Region::run_at(&tile.extent, done, left.min(self.band_elements)),
            };
            band.start.iter_mut().zip(&tile.start).for_each(|(start, origin)| *start += origin);
            let before = done;
            done += band.elements();
            Some((band, before))
        })
    }

    pub fn count(&self) -> u64 {
        self.grid.iter().product()
    }

    pub fn elements_per_tile(&self) -> u64 {
        self.tile.iter().product()
    }

    /// The number of the tile in which `band` lies.
    pub fn index_of(&self, band: &Region) -> u64 {
        (0..self.shape.len()).fold(0, |index, axis| index * self.grid[axis] + band.start[axis] / self.tile[axis])
    }

    pub fn tile(&self, index: u64) -> Region {
        let mut region = Region { start: unravel(index, &self.grid), extent: self.tile.clone() };
        for axis in 0..self.shape.len() {
            region.start[axis] *= self.tile[axis];
            region.extent[axis] = self.tile[axis].min(self.shape[axis] - region.start[axis]);
        }
        region
    }
}

/// The orders to follow and the bytes of a tile, when some tensor is not row-major.
fn crossing(tensors: &[&Tensor], all: Orders) -> (Orders, u64) {
    let remote: Orders =
        all.iter().zip(tensors).filter(|(_, it)| it.is_remote()).map(|(order, _)| order.clone()).collect();
    if remote.is_empty() {
        (all, CROSSING_BYTES)
    } else if remote.iter().all_equal() {
        // Short runs cost a disk far less than a network.
        (remote, REMOTE_CROSSING_BYTES)
    } else if tensors.iter().map(|tensor| tensor.byte_len()).sum::<u64>() <= TASK_BYTES / 2 {
        // One task fetches both whole, and then reads from memory.
        (all, STREAMING_BYTES)
    } else {
        (remote, OUTSIZE_BYTES)
    }
}

/// Doubles the tile along each tensor's cheapest unfinished axis in turn, up to `budget` elements.
fn grow(shape: &[u64], orders: &[SmallVec<[usize; 4]>], budget: u64) -> Dims {
    let mut tile: Dims = smallvec![1; shape.len()];
    loop {
        let before: u64 = tile.iter().product();
        for order in orders {
            if let Some(&axis) = order.iter().find(|&&axis| tile[axis] < shape[axis]) {
                let others = tile.iter().product::<u64>() / tile[axis];
                tile[axis] = (tile[axis] * 2).min(shape[axis]).min(budget / others);
            }
        }
        if tile.iter().product::<u64>() == before {
            return tile;
        }
    }
}
