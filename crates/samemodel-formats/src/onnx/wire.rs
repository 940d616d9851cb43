//! The protobuf wire format, walked in place: a payload that nobody asks for is never read.

use std::collections::BTreeSet;
use std::ops::Range;

use samemodel_base::bytes::{Bytes, Cursor};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;

const LONGEST_VARINT: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    /// This many bytes follow.
    Delimited(u64),
}

pub struct Wire {
    /// What the specification forbids, but does not stop a file from being read.
    pub irregularities: BTreeSet<&'static str>,
    cursor: Cursor,
    depth: u64,
    /// Memory taken by what has been read, since two bytes of a file can stand for a whole node.
    held: u64,
}

/// The varint at the front of `bytes`, and its length.
pub fn leading_varint(bytes: &[u8]) -> Option<(u64, usize)> {
    let length = 1 + bytes.iter().take(LONGEST_VARINT).position(|byte| byte & 0x80 == 0)?;
    Some((bytes[..length].iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)), length))
}

impl Wire {
    pub fn new(file: &Bytes) -> Self {
        Self { irregularities: BTreeSet::new(), cursor: Cursor::new(file.clone()), depth: 0, held: 0 }
    }

    pub fn file(&self) -> &Bytes {
        self.cursor.blob()
    }

    pub fn damaged(&self, what: &str) -> Fault {
        Fault::damaged(self.file().name(), format_args!("{what} near byte {}", self.cursor.position()))
    }

    /// Where the next `length` bytes lie.
    pub fn span(&self, length: u64) -> Range<u64> {
        self.cursor.position()..self.cursor.position() + length
    }

    /// Calls `visit` with each field of the message in the next `length` bytes, and skips what it leaves unread.
    pub fn message(&mut self, length: u64, mut visit: impl FnMut(&mut Self, u64, Payload) -> Result<()>) -> Result<()> {
        self.depth += 1;
        limits::NESTING.check(self.file().name(), self.depth)?;
        let end = self.span(length).end;
        while self.cursor.position() < end {
            let (number, payload) = self.field()?;
            let following = if let Payload::Delimited(length) = payload { length } else { 0 };
            if self.depth == 1 {
                self.file().check_range(self.cursor.position(), following)?;
            }
            let next = self.cursor.position().saturating_add(following);
            if next > end {
                return Err(self.damaged("a field runs past the end of its message"));
            }
            visit(self, number, payload)?;
            self.cursor.skip(next - self.cursor.position())?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn field(&mut self) -> Result<(u64, Payload)> {
        let tag = self.varint()?;
        let payload = match tag & 7 {
            _ if tag >> 3 == 0 => return Err(self.damaged("a field has no number")),
            0 => Payload::Varint(self.varint()?),
            1 => Payload::Fixed64(u64::from_le_bytes(self.cursor.array()?)),
            2 => Payload::Delimited(self.varint()?),
            5 => Payload::Fixed32(u32::from_le_bytes(self.cursor.array()?)),
            _ => return Err(self.damaged("a field has an unknown encoding")),
        };
        Ok((tag >> 3, payload))
    }

    fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for position in 0..LONGEST_VARINT {
            let byte = self.cursor.byte()?;
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(self.damaged("a number has no end"))
    }

    pub fn hold(&mut self, bytes: u64) -> Result<()> {
        self.held = self.held.saturating_add(bytes);
        limits::GRAPH_BYTES.check(self.file().name(), self.held)
    }

    /// Reads one more element of a repeated field.
    pub fn push<T>(&mut self, list: &mut Vec<T>, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<()> {
        self.hold(size_of::<T>() as u64)?;
        list.push(read(self)?);
        Ok(())
    }

    pub fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        self.hold(length)?;
        Ok(self.cursor.take(length as usize)?.to_vec())
    }

    /// Bytes that are not UTF-8 are escaped, so that different names stay different.
    pub fn text(&mut self, length: u64) -> Result<String> {
        Ok(String::from_utf8(self.bytes(length)?).unwrap_or_else(|error| error.as_bytes().escape_ascii().to_string()))
    }

    /// Adds to a repeated integer field, which a writer may pack or not.
    pub fn integers(&mut self, payload: Payload, list: &mut Vec<i64>) -> Result<()> {
        match payload {
            Payload::Varint(value) => self.push(list, |_| Ok(value as i64)),
            Payload::Delimited(length) => {
                let end = self.span(length).end;
                while self.cursor.position() < end {
                    self.push(list, |wire| Ok(wire.varint()? as i64))?;
                }
                if self.cursor.position() > end { Err(self.damaged("a number has no end")) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    /// Adds to a repeated float field, which a writer may pack or not.
    pub fn floats(&mut self, payload: Payload, list: &mut Vec<f32>) -> Result<()> {
        match payload {
            Payload::Fixed32(bits) => self.push(list, |_| Ok(f32::from_bits(bits))),
            Payload::Delimited(length) if length % 4 != 0 => Err(self.damaged("a list of floats is cut short")),
            Payload::Delimited(length) => {
                (0..length / 4).try_for_each(|_| self.push(list, |wire| wire.cursor.array().map(f32::from_le_bytes)))
            }
            _ => Ok(()),
        }
    }

    /// A message of a key and a value.
    pub fn entry(&mut self, length: u64) -> Result<(String, String)> {
        let mut entry = <(String, String)>::default();
        self.message(length, |wire, number, payload| {
            match (number, payload) {
                (1, Payload::Delimited(length)) => entry.0 = wire.text(length)?,
                (2, Payload::Delimited(length)) => entry.1 = wire.text(length)?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(entry)
    }
}
