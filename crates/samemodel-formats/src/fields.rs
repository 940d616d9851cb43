//! Reading the fields of a header that is in memory.

use samemodel_base::fault::{Fault, Result};

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    file: &'a str,
    pub rest: &'a [u8],
}

impl<'a> Fields<'a> {
    pub fn new(file: &'a str, bytes: &'a [u8]) -> Self {
        Self { file, rest: bytes }
    }

    pub fn malformed(&self) -> Fault {
        Fault::damaged(self.file, "one of its headers is malformed")
    }

    pub fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        self.rest.split_off(..usize::try_from(count).unwrap_or(usize::MAX)).ok_or_else(|| self.malformed())
    }

    /// The next `count` bytes, as fields of their own.
    pub fn part(&mut self, count: u64) -> Result<Self> {
        Ok(Self { file: self.file, rest: self.take(count)? })
    }

    /// A little-endian integer of up to eight bytes.
    pub fn integer(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.integer(1)?;
            value |= (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.malformed())
    }

    pub fn varints(&mut self, count: u64) -> Result<Vec<u64>> {
        (0..count).map(|_| self.varint()).collect()
    }
}
