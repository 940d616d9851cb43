//! Access to a deflate stream in flat memory, by keeping paused inflaters. A jump back starts over.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zlib_rs::{Inflate, InflateFlush};

use super::{Blob, Bytes, Derivation, Prefetch, Provenance};
use crate::fault::{Fault, Result};

const STEP_BYTES: u64 = 64 << 10;
const WINDOW_BITS: u8 = 15;
const MOST_PAUSED: usize = 256;

/// Shared by all streams, so that memory does not grow with their number. Oldest first.
static PAUSED: Mutex<VecDeque<Inflater>> = Mutex::new(VecDeque::new());
static NEXT_STREAM: AtomicU64 = AtomicU64::new(0);

fn paused() -> MutexGuard<'static, VecDeque<Inflater>> {
    PAUSED.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Inflater {
    stream: u64,
    state: Inflate,
}

impl Inflater {
    fn produced(&self) -> u64 {
        self.state.total_out()
    }

    fn pause(self) {
        let mut paused = paused();
        paused.retain(|other| (other.stream, other.produced()) != (self.stream, self.produced()));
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
        let usable = paused.iter().enumerate().filter(|(_, it)| it.stream == self.id && it.produced() <= offset);
        let nearest = usable.max_by_key(|(_, it)| it.produced()).map(|(index, _)| index);
        let found = nearest.and_then(|index| paused.remove(index));
        found.unwrap_or_else(|| Inflater { stream: self.id, state: Inflate::new(false, WINDOW_BITS) })
    }

    fn fill(&self, Inflater { state, .. }: &mut Inflater, mut output: &mut [u8]) -> Result<()> {
        let mut input = Vec::new();
        while !output.is_empty() {
            let (consumed, produced) = (state.total_in(), state.total_out());
            let wanted = (output.len() as u64 + 512).min(STEP_BYTES);
            input.resize(wanted.min(self.deflated.len() - consumed) as usize, 0);
            self.deflated.read_at(consumed, &mut input)?;
            let has_failed = state.decompress(&input, output, InflateFlush::NoFlush).is_err();
            if has_failed || (state.total_in(), state.total_out()) == (consumed, produced) {
                return Err(Fault::damaged(self.name(), "a compressed record does not inflate to its stated size"));
            }
            output = &mut output[(state.total_out() - produced) as usize..];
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
        prefetch.is_sequential = true;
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
        while inflater.produced() < offset {
            discarded.resize((offset - inflater.produced()).min(STEP_BYTES) as usize, 0);
            self.fill(&mut inflater, &mut discarded)?;
        }
        self.fill(&mut inflater, buffer)?;
        if inflater.produced() < self.len {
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
        let (mut deflater, mut deflated) = (zlib_rs::Deflate::new(1, false, WINDOW_BITS), vec![0; 2 * data.len()]);
        deflater.compress(&data, &mut deflated, zlib_rs::DeflateFlush::Finish).unwrap();
        deflated.truncate(deflater.total_out() as usize);
        let deflated = Memory::blob("x", deflated);
        let blob = Inflated::blob(deflated, data.len() as u64 + 1);
        for offset in [2_500_000, 17, 1_200_000, 1_300_000, 0, 2_900_000] {
            let mut buffer = vec![0; 100_000];
            blob.read_at(offset as u64, &mut buffer).unwrap();
            assert_eq!(buffer, data[offset..][..100_000]);
        }
        assert_eq!(blob.read_at(2_999_999, &mut [0; 2]).unwrap_err().code, "damaged");
    }
}
