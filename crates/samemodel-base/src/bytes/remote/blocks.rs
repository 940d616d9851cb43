//! A small cache with read-ahead, for the reads that nobody announced: mostly headers.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{RemoteFile, Source};
use crate::fault::Result;

const CACHE_BYTES: usize = 16 << 20;
const LEAST_FETCH: u64 = 64 << 10;
const MOST_FETCH: u64 = 2 << 20;

struct Block {
    source: Arc<dyn Source>,
    start: u64,
    data: Vec<u8>,
}

impl Block {
    fn end(&self) -> u64 {
        self.start + self.data.len() as u64
    }
}

/// Shared by all files of a command, so that memory does not grow with their number. Oldest first.
#[derive(Default)]
pub struct Blocks(Mutex<VecDeque<Arc<Block>>>);

impl Blocks {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Block>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, file: &RemoteFile, offset: u64) -> Option<Arc<Block>> {
        let holds = |block: &&Arc<Block>| {
            Arc::ptr_eq(&block.source, &file.source) && (block.start..block.end()).contains(&offset)
        };
        self.lock().iter().rev().find(holds).cloned()
    }

    /// Whether a small file is here whole, so that its tensors need no request.
    pub(super) fn holds(&self, file: &RemoteFile, range: &Range<u64>) -> bool {
        file.len <= LEAST_FETCH && self.find(file, range.start).is_some_and(|block| range.end <= block.end())
    }

    pub(super) fn read(&self, file: &RemoteFile, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let wanted = offset..offset + buffer.len() as u64;
            let block = match self.find(file, offset) {
                Some(block) => block,
                None if buffer.len() as u64 > MOST_FETCH => {
                    return file.source.clone().open(wanted)?.read_at(offset, buffer);
                }
                None => self.fetch(file, wanted)?,
            };
            let available = &block.data[(offset - block.start) as usize..];
            let (filled, rest) = buffer.split_at_mut(available.len().min(buffer.len()));
            filled.copy_from_slice(&available[..filled.len()]);
            (offset, buffer) = (offset + filled.len() as u64, rest);
        }
        Ok(())
    }

    /// A read that continues a block fetches four times as much as that block holds.
    fn fetch(&self, file: &RemoteFile, wanted: Range<u64>) -> Result<Arc<Block>> {
        let before = wanted.start.checked_sub(1).and_then(|offset| self.find(file, offset));
        let ahead = before.map_or(0, |block| 4 * block.data.len() as u64).clamp(LEAST_FETCH, MOST_FETCH);
        let end = wanted.end.max(wanted.start.saturating_add(ahead)).min(file.len);
        // A zip archive is read from its end backwards.
        let start = wanted.start.min(end.saturating_sub(LEAST_FETCH));
        let mut data = vec![0; (end - start) as usize];
        file.source.clone().open(start..end)?.read_at(start, &mut data)?;

        let block = Arc::new(Block { source: file.source.clone(), start, data });
        let mut blocks = self.lock();
        blocks.push_back(block.clone());
        while blocks.iter().map(|block| block.data.len().max(LEAST_FETCH as usize)).sum::<usize>() > CACHE_BYTES {
            blocks.pop_front();
        }
        Ok(block)
    }
}
