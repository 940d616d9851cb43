//! The one reading loop: work is split by tile, so one huge tensor uses every core.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::tiling::Tiling;
use crate::bytes::{Wants, with_threads_for};
use crate::fault::Result;
use crate::model::{Region, Tensor};
use crate::progress::Progress;

/// What one thread does in one go: a stretch of a large tensor, or a batch of small ones.
const TASK_BYTES: u64 = 16 << 20;
/// The fixed cost of a job, as the bytes that could be read in that time.
const JOB_OVERHEAD_BYTES: u64 = 8 << 10;

pub type Operands<'a> = SmallVec<[&'a Tensor; 3]>;

/// Something to learn from one or more tensors of the same shape.
pub trait Job: Sync {
    type Total: Default + Send;

    fn operands(&self) -> Operands<'_>;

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
    job.operands().iter().map(|tensor| tensor.byte_len()).sum()
}

pub fn run<J: Job>(jobs: &[J], progress: &Progress) -> Result<Vec<J::Total>> {
    progress.add_work(jobs.iter().map(byte_len).fold(0, u64::saturating_add));
    let mut totals: Vec<J::Total> = jobs.iter().map(|_| J::Total::default()).collect();
    let is_remote = jobs.iter().any(|job| job.operands().iter().any(|tensor| tensor.is_remote()));
    let mut batches = Vec::new();
    let (mut jobs, mut slots) = (jobs, &mut totals[..]);
    while !jobs.is_empty() {
        let mut bytes = 0;
        let fits = |job: &&J| {
            bytes += byte_len(*job) + JOB_OVERHEAD_BYTES;
            bytes <= TASK_BYTES
        };
        let count = jobs.iter().take_while(fits).count().max(1);
        batches.extend(jobs.split_off(..count).zip(slots.split_off_mut(..count)));
    }
    let run_all = |(jobs, slots)| run_batch(jobs, slots, is_remote, progress);
    with_threads_for(is_remote, || batches.into_par_iter().with_max_len(1).try_for_each(run_all))?;
    Ok(totals)
}

fn run_batch<J: Job>(jobs: &[J], slots: &mut [J::Total], is_remote: bool, progress: &Progress) -> Result<()> {
    // Small jobs share their requests. A job that is alone makes its own, task by task.
    let is_shared = is_remote && jobs.len() > 1;
    let mut wants = Wants::default();
    if is_shared {
        for operands in jobs.iter().map(J::operands) {
            let tiling = Tiling::new(&operands);
            announce(&operands, &tiling, 0..tiling.count(), &mut wants);
        }
    }
    let _held = is_shared.then(|| wants.fetch()).transpose()?;
    for (job, slot) in jobs.iter().zip(slots) {
        let operands = job.operands();
        let tiling = Tiling::new(&operands);
        *slot = Sweep {
            job,
            operands,
            tiling: &tiling,
            fetches: is_remote && !is_shared,
            is_split: jobs.len() == 1,
            progress,
        }
        .run(0..tiling.count())?;
    }
    progress.advance(jobs.iter().map(byte_len).filter(|&bytes| bytes <= TASK_BYTES).sum());
    Ok(())
}

fn announce(operands: &[&Tensor], tiling: &Tiling, tiles: Range<u64>, wants: &mut Wants) {
    for tile in tiles.map(|index| tiling.tile(index)) {
        operands.iter().for_each(|tensor| tensor.announce(&tile, wants));
    }
}

struct Sweep<'a, J> {
    job: &'a J,
    operands: Operands<'a>,
    tiling: &'a Tiling,
    fetches: bool,
    /// Jobs of a batch stay on the thread that holds their bytes.
    is_split: bool,
    progress: &'a Progress,
}

impl<J: Job> Sweep<'_, J> {
    /// Halves at fixed points, so that totals merge in the same order on any number of threads.
    fn run(&self, tiles: Range<u64>) -> Result<J::Total> {
        let count = tiles.end - tiles.start;
        let element_bytes: u64 = self.operands.iter().map(|tensor| tensor.dtype.width() as u64).sum();
        if self.is_split && count > 1 && count * self.tiling.elements_per_tile() * element_bytes > TASK_BYTES {
            let middle = tiles.start + count / 2;
            let (earlier, later) = rayon::join(|| self.run(tiles.start..middle), || self.run(middle..tiles.end));
            let mut total = earlier?;
            J::merge(&mut total, later?);
            return Ok(total);
        }
        self.progress.check_not_cancelled()?;
        let mut wants = Wants::default();
        if self.fetches && !self.job.is_settled() {
            announce(&self.operands, self.tiling, tiles.clone(), &mut wants);
        }
        let _held = wants.is_remote().then(|| wants.fetch()).transpose()?;
        let (mut total, mut elements) = (J::Total::default(), 0);
        for tile in tiles.map(|index| self.tiling.tile(index)) {
            elements += tile.elements();
            if !self.job.is_settled() {
                self.visit(&tile, &mut total)?;
            }
        }
        if byte_len(self.job) > TASK_BYTES {
            self.progress.advance(elements * element_bytes);
        }
        Ok(total)
    }

    fn visit(&self, tile: &Region, total: &mut J::Total) -> Result<()> {
        let buffers = self.operands.iter().map(|tensor| tensor.read_buffer(tile));
        let buffers: SmallVec<[_; 3]> = buffers.collect::<Result<_>>()?;
        let data: SmallVec<[&[u8]; 3]> = buffers.iter().map(|buffer| &**buffer).collect();
        self.job.visit(tile, &data, total);
        Ok(())
    }
}
