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
/// What an element counts for at least, so that a tile of packed codes is not much more than one task.
const LEAST_BITS: u64 = 16;
/// Smaller than for local tensors, since more threads work on remote ones.
const REMOTE_CROSSING_BYTES: u64 = 4 << 20;
/// A disk that is read in shorter runs is slower than a network.
const LEAST_RUN_BYTES: u64 = 512;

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
    /// Tiles cut across the order of a remote tensor, so it is copied to disk first.
    pub needs_download: bool,
}

impl Tiling {
    /// `tensors` all have one shape.
    pub fn new(tensors: &[&Tensor]) -> Self {
        let shape: Dims = tensors[0].shape().into();
        let width = tensors.iter().map(|tensor| tensor.dtype.width() as u64).max().unwrap_or(1);
        let mut across = smallvec![false; tensors.len()];
        let (mut tile, needs_download) = if tensors[0].elements() * width <= STREAMING_BYTES {
            (shape.clone(), false)
        } else {
            let long_axes =
                |tensor: &&Tensor| tensor.axes_by_cost().into_iter().filter(|&axis| shape[axis] > 1).collect();
            let orders: Orders = tensors.iter().map(long_axes).collect();
            across = orders.iter().map(|order| is_across(order)).collect();
            match across.contains(&true) {
                true => crossing(tensors, &orders, width),
                false => (grow(&shape, &orders, STREAMING_BYTES / width), false),
            }
        };
        if let Some((last, length)) = tile.last_mut().zip(tensors.iter().map(|tensor| tensor.block_length()).max()) {
            *last = last.next_multiple_of(length);
        }
        let grid = shape.iter().zip(&tile).map(|(length, &step)| length.div_ceil(step.max(1))).collect();
        Self { shape, tile, grid, across, band_elements: STREAMING_BYTES / width, needs_download }
    }

    /// For `tensor.flattened()`: in row-major order, and in bands of one length that is a power of two.
    pub fn flat(tensor: &Tensor) -> Self {
        let natural = Self::new(&[tensor]);
        let bytes = if natural.across[0] { CROSSING_BYTES } else { STREAMING_BYTES };
        let (elements, step) = (tensor.elements(), bytes / tensor.dtype.width() as u64);
        Self {
            shape: smallvec![elements],
            tile: smallvec![step.min(elements)],
            grid: smallvec![elements.div_ceil(step)],
            needs_download: natural.across[0] && tensor.byte_len() > bytes && tensor.is_remote(),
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

fn is_across(order: &[usize]) -> bool {
    !order.iter().rev().is_sorted()
}

/// The tile, and whether it needs a download, when some tensor is not row-major.
fn crossing(tensors: &[&Tensor], all: &Orders, width: u64) -> (Dims, bool) {
    let shape = tensors[0].shape();
    let remote: Orders =
        all.iter().zip(tensors).filter(|(_, it)| it.is_remote()).map(|(order, _)| order.clone()).collect();
    let along_remote = grow(shape, &remote, REMOTE_CROSSING_BYTES / width);
    let has_long_runs = |order: &SmallVec<[usize; 4]>| {
        order.first().is_none_or(|&axis| along_remote[axis] >= shape[axis].min(LEAST_RUN_BYTES / width))
    };
    if remote.is_empty() {
        let bits = |(order, it): (&SmallVec<_>, &&Tensor)| {
            it.held_bits().map(|bits| bits.max(LEAST_BITS)).or(is_across(order).then_some(8 * width))
        };
        let bits = all.iter().zip(tensors).filter_map(bits).max().unwrap_or(8 * width);
        (grow(shape, all, 8 * CROSSING_BYTES / bits), false)
    } else if remote.iter().all_equal() && all.iter().all(has_long_runs) {
        (along_remote, false)
    } else if tensors.iter().map(|tensor| tensor.byte_len()).sum::<u64>() <= TASK_BYTES / 2 {
        // One task fetches both whole, and then reads from memory.
        (grow(shape, all, STREAMING_BYTES / width), false)
    } else {
        (grow(shape, all, REMOTE_CROSSING_BYTES / width), true)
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
