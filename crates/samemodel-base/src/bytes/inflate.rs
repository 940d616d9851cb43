//! Random access to a deflate stream in flat memory, by keeping paused inflaters.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};

use super::{Blob, Bytes, Derivation, Prefetch, Provenance};
use crate::fault::{Fault, Result};

const STEP_BYTES: u64 = 64 << 10;
const LANDMARKS_PER_STREAM: u64 = 64;
const MOST_PAUSED: usize = 256;

/// Shared by all streams, so that memory does not grow with their number. Oldest first.
static PAUSED: Mutex<VecDeque<Inflater>> = Mutex::new(VecDeque::new());
static NEXT_STREAM: AtomicU64 = AtomicU64::new(0);

fn paused() -> MutexGuard<'static, VecDeque<Inflater>> {
    PAUSED.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
struct Inflater {
    stream: u64,
    state: Box<InflateState>,
    consumed: u64,
    produced: u64,
    /// A landmark is copied and stays, so that a later jump back need not start over.
    is_landmark: bool,
}

impl Inflater {
    fn pause(self) {
        let mut paused = paused();
        let key = |it: &Self| (it.stream, it.produced, it.is_landmark);
        paused.retain(|other| key(other) != key(&self));
        if paused.len() == MOST_PAUSED {
            paused.pop_front();
        }
        paused.push_back(self);
    }
}

pub struct Inflated {
    id: u64,
    deflated: Bytes,
    len: u64,
}

impl Inflated {
    pub fn blob(deflated: Bytes, len: u64) -> Bytes {
        Arc::new(Self { id: NEXT_STREAM.fetch_add(1, Relaxed), deflated, len })
    }

    fn nearest_before(&self, offset: u64) -> Inflater {
        let mut paused = paused();
        let usable = paused.iter().enumerate().filter(|(_, it)| it.stream == self.id && it.produced <= offset);
        let nearest = usable.max_by_key(|(_, it)| (it.produced, !it.is_landmark)).map(|(index, _)| index);
        let Some(found) = nearest.and_then(|index| paused.remove(index)) else {
            let state = InflateState::new_boxed(DataFormat::Raw);
            return Inflater { stream: self.id, state, consumed: 0, produced: 0, is_landmark: false };
        };
        if found.is_landmark {
            paused.push_back(found.clone());
        }
        Inflater { is_landmark: false, ..found }
    }

    fn fill(&self, inflater: &mut Inflater, mut output: &mut [u8]) -> Result<()> {
        let spacing = (self.len / LANDMARKS_PER_STREAM).max(1 << 20);
        let mut input = Vec::new();
        while !output.is_empty() {
            let wanted = (output.len() as u64 + 512).min(STEP_BYTES);
            input.resize(wanted.min(self.deflated.len() - inflater.consumed) as usize, 0);
            self.deflated.read_at(inflater.consumed, &mut input)?;
            let step = inflate(&mut inflater.state, &input, output, MZFlush::None);
            if step.bytes_written == 0 && (step.bytes_consumed == 0 || step.status.is_err()) {
                return Err(Fault::damaged(self.name(), "a compressed record does not inflate to its stated size"));
            }
            let before = inflater.produced;
            inflater.consumed += step.bytes_consumed as u64;
            inflater.produced += step.bytes_written as u64;
            output = &mut output[step.bytes_written..];
            if before / spacing != inflater.produced / spacing {
                Inflater { is_landmark: true, ..inflater.clone() }.pause();
            }
        }
        Ok(())
    }
}

impl Blob for Inflated {
    fn name(&self) -> &str {
        self.deflated.name()
    }

    fn len(&self) -> u64 {
        self.len
    }

    /// Where a part lies in the stream is unknown, so parts are left to the cache's read-ahead.
    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        let is_whole = range == (0..self.len);
        self.deflated.announce(0..if is_whole { self.deflated.len() } else { 0 }, prefetch);
    }

    fn provenance(&self) -> Option<Provenance> {
        Some(self.deflated.provenance()?.then(Derivation::Inflated))
    }

    /// A zip record's checksum is of its inflated bytes.
    fn checksum(&self) -> Option<u32> {
        self.deflated.checksum()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        let mut inflater = self.nearest_before(offset);
        let mut discarded = Vec::new();
        while inflater.produced < offset {
            discarded.resize((offset - inflater.produced).min(STEP_BYTES) as usize, 0);
            self.fill(&mut inflater, &mut discarded)?;
        }
        self.fill(&mut inflater, buffer)?;
        if inflater.produced < self.len {
            inflater.pause();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytes::Memory;

    #[test]
    fn reads_agree_in_any_order_and_a_short_stream_is_damage() {
        let data: Vec<u8> = (0..3_000_000u64).map(|i| (i * i / 977) as u8).collect();
        let deflated = Memory::blob("x", miniz_oxide::deflate::compress_to_vec(&data, 1));
        let blob = Inflated::blob(deflated, data.len() as u64 + 1);
        for offset in [2_500_000, 17, 1_200_000, 1_300_000, 0, 2_900_000] {
            let mut buffer = vec![0; 100_000];
            blob.read_at(offset as u64, &mut buffer).unwrap();
            assert_eq!(buffer, data[offset..][..100_000]);
        }
        assert_eq!(blob.read_at(2_999_999, &mut [0; 2]).unwrap_err().code, "damaged");
    }
}
