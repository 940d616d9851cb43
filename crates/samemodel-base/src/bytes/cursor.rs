//! Buffered reading from front to back, for headers.

use super::Bytes;
use crate::fault::Result;

const BUFFER_BYTES: u64 = 64 << 10;

pub struct Cursor {
    blob: Bytes,
    buffer: Vec<u8>,
    /// Offset in the blob of the buffer's first byte.
    start: u64,
    consumed: usize,
}

impl Cursor {
    pub fn new(blob: Bytes) -> Self {
        Self { blob, buffer: Vec::new(), start: 0, consumed: 0 }
    }

    pub fn blob(&self) -> &Bytes {
        &self.blob
    }

    pub fn position(&self) -> u64 {
        self.start + self.consumed as u64
    }

    /// The next `count` bytes. The caller bounds `count`, since that much is buffered.
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        if self.buffer.len() - self.consumed < count {
            self.refill(count as u64)?;
        }
        self.consumed += count;
        Ok(&self.buffer[self.consumed - count..self.consumed])
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    pub fn skip(&mut self, count: u64) -> Result<()> {
        let position = self.position();
        self.blob.check_range(position, count)?;
        if count <= (self.buffer.len() - self.consumed) as u64 {
            self.consumed += count as usize;
        } else {
            self.buffer.clear();
            (self.start, self.consumed) = (position + count, 0);
        }
        Ok(())
    }

    #[cold]
    fn refill(&mut self, needed: u64) -> Result<()> {
        let position = self.position();
        self.blob.check_range(position, needed)?;
        // Keeping the unread tail means that a stream is never asked to go back.
        self.buffer.drain(..self.consumed);
        let kept = self.buffer.len();
        (self.start, self.consumed) = (position, 0);
        self.buffer.resize(needed.max(BUFFER_BYTES).min(self.blob.len() - position) as usize, 0);
        self.blob.read_at(position + kept as u64, &mut self.buffer[kept..])
    }
}
