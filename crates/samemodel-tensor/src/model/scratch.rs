//! Buffers that each thread reuses, so that the hot path neither allocates nor zeroes.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use itertools::Itertools;

/// The kernel copies faster into memory that starts on a cache line.
const ALIGNMENT: usize = 64;
const SMALL_BYTES: usize = 256 << 10;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub struct Buffer {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

/// A buffer of `len` bytes with arbitrary content.
pub fn buffer(len: usize) -> Buffer {
    // Take the closest fit, or else replace the largest. A small request leaves a large buffer for the next large one.
    let misfit = |memory: &Vec<u8>| memory.len().checked_sub(len + ALIGNMENT).unwrap_or(usize::MAX - memory.len());
    let take = |spare: &mut Vec<Vec<u8>>| {
        let at = spare.iter().map(misfit).position_min()?;
        (spare[at].len() <= SMALL_BYTES.max(4 * len)).then(|| spare.swap_remove(at))
    };
    let mut memory = SPARE.with_borrow_mut(take).unwrap_or_default();
    if memory.len() < len + ALIGNMENT {
        memory = vec![0; len + ALIGNMENT];
    }
    Buffer { start: memory.as_ptr().addr().wrapping_neg() % ALIGNMENT, memory, len }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.memory)));
    }
}
