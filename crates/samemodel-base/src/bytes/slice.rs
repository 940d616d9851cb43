//! Blobs that are part of another, or already in memory.

use std::ops::Range;
use std::sync::Arc;

use super::{Blob, Bytes, Derivation, Prefetch, Provenance};
use crate::fault::Result;

pub struct Slice {
    whole: Bytes,
    start: u64,
    len: u64,
}

impl Slice {
    pub fn of(whole: &Bytes, start: u64, len: u64) -> Result<Bytes> {
        whole.check_range(start, len)?;
        Ok(Arc::new(Self { whole: whole.clone(), start, len }))
    }
}

impl Blob for Slice {
    fn name(&self) -> &str {
        self.whole.name()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        self.whole.read_at(self.start + offset, buffer)
    }

    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        self.whole.announce(self.start + range.start..self.start + range.end, prefetch);
    }

    fn provenance(&self) -> Option<Provenance> {
        Some(self.whole.provenance()?.then(Derivation::From(self.start)))
    }
}

pub struct Memory {
    name: String,
    data: Vec<u8>,
}

impl Memory {
    pub fn blob(name: &str, data: Vec<u8>) -> Bytes {
        Arc::new(Self { name: name.to_owned(), data })
    }
}

impl Blob for Memory {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.data.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        buffer.copy_from_slice(&self.data[offset as usize..][..buffer.len()]);
        Ok(())
    }
}
