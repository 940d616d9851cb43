//! The one reading loop: work is split by tile, so one huge tensor uses every core.

use std::ops::Range;

use rayon::prelude::*;
use samemodel_base::bytes::{Prefetch, with_threads_for};
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use smallvec::SmallVec;

use super::shared_comparison::Share;
use super::tiling::Tiling;
use crate::model::{Region, Tensor};

/// The size of one thread's task: a range of a large tensor, or a batch of small ones.
pub(super) const TASK_BYTES: u64 = 16 << 20;
/// The fixed cost of a job, as the bytes that could be read in that time.
const JOB_OVERHEAD_BYTES: u64 = 8 << 10;

pub type Operands<'a> = SmallVec<[&'a Tensor; 3]>;

/// A computation over one or more tensors of the same shape.
pub trait Job: Sync {
    type Total: Default + Send;

    fn operands(&self) -> Operands<'_>;

    fn tiling(&self, operands: &[&Tensor]) -> Tiling {
        Tiling::new(operands)
    }

    /// The tiles to visit, when not all.
    fn share(&self) -> Option<&Share> {
        None
    }

    /// `data` holds `tile` of each operand.
    fn visit(&self, tile: &Region, data: &[&[u8]], total: &mut Self::Total);

    /// Adds the total of later tiles.
    fn merge(total: &mut Self::Total, later: Self::Total);

    /// Whether the remaining tiles can no longer change the answer.
    fn is_settled(&self) -> bool {
        false
    }
}

fn byte_len(job: &impl Job) -> u64 {
    let whole = job.operands().iter().map(|tensor| tensor.byte_len()).sum();
    job.share().map_or(whole, |share| whole / share.of * (share.end - share.start))
}

/// Maps on all cores if there are many items. With 100,000 tensors, a pass over their headers mostly waits for memory.
pub fn in_order<I, T: Send>(items: I, map: impl Fn(I::Item) -> T + Send + Sync) -> Vec<T>
where
    I: IntoParallelIterator<Iter: IndexedParallelIterator>,
{
    items.into_par_iter().with_min_len(2048).map(map).collect()
}

pub fn run<J: Job>(jobs: &[J], progress: &Progress) -> Result<Vec<J::Total>> {
    let surveyed = in_order(jobs, |job| (byte_len(job), job.operands().iter().any(|tensor| tensor.is_remote())));
    progress.add_work(surveyed.iter().map(|(bytes, _)| *bytes).fold(0, u64::saturating_add));
    let is_remote = surveyed.iter().any(|(_, is_remote)| *is_remote);
    let mut totals = jobs.iter().map(|_| J::Total::default()).collect::<Vec<_>>();
    let mut batches = Vec::new();
    let (mut jobs, mut slots) = (jobs, &mut totals[..]);
    while !jobs.is_empty() {
        let mut bytes = 0;
        let fits = |(own, _): &&(u64, _)| {
            bytes += own + JOB_OVERHEAD_BYTES;
            bytes <= TASK_BYTES
        };
        let count = surveyed[surveyed.len() - jobs.len()..].iter().take_while(fits).count().max(1);
        batches.extend(jobs.split_off(..count).zip(slots.split_off_mut(..count)));
    }
    let run_all = |(jobs, slots)| run_batch(jobs, slots, is_remote, progress);
    with_threads_for(is_remote, || batches.into_par_iter().with_max_len(1).try_for_each(run_all))?;
    Ok(totals)
}

fn run_batch<J: Job>(jobs: &[J], slots: &mut [J::Total], is_remote: bool, progress: &Progress) -> Result<()> {
    let sweeps = || jobs.iter().map(|job| Sweep::new(job, is_remote, progress));
    if let [job] = jobs {
        let sweep = Sweep::new(job, is_remote, progress);
        let announce = |prefetch: &mut Prefetch| sweep.announce(sweep.tiles(), prefetch);
        let _on_disk = sweep.tiling.needs_download.then(|| Prefetch::download(announce)).transpose()?;
        slots[0] = sweep.split(sweep.tiles())?;
    } else {
        let announce = |prefetch: &mut Prefetch| sweeps().for_each(|sweep| sweep.announce(sweep.tiles(), prefetch));
        let _held = is_remote.then(|| Prefetch::fetch(announce)).transpose()?;
        for (sweep, slot) in sweeps().zip(slots) {
            *slot = sweep.read(sweep.tiles())?;
        }
    }
    progress.advance(jobs.iter().map(byte_len).filter(|&bytes| bytes <= TASK_BYTES).sum());
    Ok(())
}

struct Sweep<'a, J> {
    job: &'a J,
    operands: Operands<'a>,
    tiling: Tiling,
    is_remote: bool,
    progress: &'a Progress,
}

impl<'a, J: Job> Sweep<'a, J> {
    fn new(job: &'a J, is_remote: bool, progress: &'a Progress) -> Self {
        let operands = job.operands();
        Self { job, tiling: job.tiling(&operands), operands, is_remote, progress }
    }

    fn tiles(&self) -> Range<u64> {
        self.job.share().map_or(0..self.tiling.count(), |share| share.start..share.end)
    }

    fn element_bytes(&self) -> u64 {
        self.operands.iter().map(|tensor| tensor.dtype.width() as u64).sum()
    }

    /// Splits in half at fixed points, so that totals merge in the same order on any number of threads.
    fn split(&self, tiles: Range<u64>) -> Result<J::Total> {
        let count = tiles.end - tiles.start;
        if count > 1 && count * self.tiling.elements_per_tile() * self.element_bytes() > TASK_BYTES {
            let middle = tiles.start + count / 2;
            let halves = (|| self.split(tiles.start..middle), || self.split(middle..tiles.end));
            let (earlier, later) = match self.operands.iter().any(|tensor| tensor.is_sequential()) {
                true => (Ok(halves.0()?), halves.1()),
                false => rayon::join(halves.0, halves.1),
            };
            let mut total = earlier?;
            J::merge(&mut total, later?);
            return Ok(total);
        }
        let announce = |prefetch: &mut Prefetch| self.announce(tiles.clone(), prefetch);
        let _held = (self.is_remote && !self.tiling.needs_download).then(|| Prefetch::fetch(announce)).transpose()?;
        self.read(tiles)
    }

    fn announce(&self, tiles: Range<u64>, prefetch: &mut Prefetch) {
        for tile in tiles.take_while(|_| !self.job.is_settled()).map(|index| self.tiling.tile(index)) {
            self.operands.iter().for_each(|tensor| tensor.announce(&tile, prefetch));
        }
    }

    fn read(&self, tiles: Range<u64>) -> Result<J::Total> {
        self.progress.check_not_cancelled()?;
        let (mut total, mut elements) = (J::Total::default(), 0);
        for tile in tiles.map(|index| self.tiling.tile(index)) {
            elements += tile.elements();
            if !self.job.is_settled() {
                self.visit(&tile, &mut total)?;
            }
        }
        if byte_len(self.job) > TASK_BYTES {
            self.progress.advance(elements * self.element_bytes());
        }
        Ok(total)
    }

    /// An operand that is not row-major is read a whole tile at a time: as its stored parts, if those are smaller. The
    /// others are read in bands that fit the cache.
    fn visit(&self, tile: &Region, total: &mut J::Total) -> Result<()> {
        let (mut held, mut whole): (SmallVec<[_; 3]>, SmallVec<[_; 3]>) = Default::default();
        let is_crossing = self.tiling.across().contains(&true);
        for (tensor, &is_across) in self.operands.iter().zip(self.tiling.across()) {
            let has_parts = is_crossing && tensor.held_bits().is_some();
            held.push(has_parts.then(|| tensor.held(tile)).transpose()?);
            whole.push((is_across && !has_parts).then(|| tensor.read_buffer(tile)).transpose()?);
        }
        for (band, start) in self.tiling.bands(tile) {
            let mut streamed: SmallVec<[_; 3]> = SmallVec::new();
            for (at, tensor) in self.operands.iter().enumerate().filter(|(at, _)| whole[*at].is_none()) {
                streamed.push(held[at].as_ref().unwrap_or(tensor).read_buffer(&band)?);
            }
            let mut streamed = streamed.iter().map(|buffer| &**buffer);
            let data = self.operands.iter().zip(&whole).filter_map(|(tensor, whole)| {
                let bytes = |elements: u64| elements as usize * tensor.dtype.width();
                whole.as_ref().map(|whole| &whole[bytes(start)..][..bytes(band.elements())]).or_else(|| streamed.next())
            });
            self.job.visit(&band, &data.collect::<SmallVec<[_; 3]>>(), total);
        }
        Ok(())
    }
}
