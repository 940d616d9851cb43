//! HDF5's superblock, object headers and groups.

use foldhash::HashMap;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;

use crate::fields::Fields;

pub const UNDEFINED: u64 = u64::MAX;

// The types of an object header's messages.
pub const DATASPACE: u64 = 0x01;
const LINK_INFO: u64 = 0x02;
pub const DATATYPE: u64 = 0x03;
const LINK: u64 = 0x06;
pub const EXTERNAL_FILES: u64 = 0x07;
pub const LAYOUT: u64 = 0x08;
pub const ATTRIBUTE: u64 = 0x0c;
const CONTINUATION: u64 = 0x10;
const SYMBOL_TABLE: u64 = 0x11;
const ATTRIBUTE_INFO: u64 = 0x15;

pub struct Message {
    pub kind: u64,
    /// Its body only points to one that other objects use too.
    pub is_shared: bool,
    pub body: Vec<u8>,
}

/// A name in a group, and the address of its object. That is undefined for a link to another path or file.
pub type Link = (String, u64);

pub struct File<'a> {
    pub bytes: &'a Bytes,
    pub root: u64,
    /// Bytes read so far. Addresses can lead in a circle.
    spent: u64,
    heaps: HashMap<u64, HashMap<u64, Vec<u8>>>,
}

impl<'a> File<'a> {
    pub fn open(bytes: &'a Bytes) -> Result<Self> {
        let block: [u8; 96] = bytes.read_array(0)?;
        let at = |offset: usize| u64::from_le_bytes(std::array::from_fn(|index| block[offset + index]));
        let (widths, base, root) = match block[8] {
            0 => (13, 24, 64),
            1 => (13, 28, 68),
            _ => (9, 12, 36),
        };
        if block[8] > 3 || block[widths..][..2] != [8, 8] || at(base) != 0 {
            return Err(unsupported(bytes, "a superblock of an unusual kind"));
        }
        bytes.check_range(0, at(base + 16))?;
        Ok(Self { bytes, root: at(root), spent: 0, heaps: HashMap::default() })
    }

    pub fn fields<'b>(&self, body: &'b [u8]) -> Fields<'b>
    where
        'a: 'b,
    {
        Fields::new(self.bytes.name(), body)
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes).saturating_add(64);
        limits::HEADER_BYTES.check(self.bytes.name(), self.spent)
    }

    fn read(&mut self, address: u64, length: u64) -> Result<Vec<u8>> {
        self.bytes.check_range(address, length)?;
        self.spend(length)?;
        self.bytes.read_vec(address, length, limits::HEADER_BYTES)
    }

    /// The `length` bytes that follow a signature.
    fn signed(&mut self, address: u64, signature: &[u8; 4], length: u64) -> Result<Vec<u8>> {
        let mut block = self.read(address, length.saturating_add(4))?;
        if block.starts_with(signature) { Ok(block.split_off(4)) } else { Err(self.fields(&[]).malformed()) }
    }

    pub fn messages(&mut self, address: u64) -> Result<Vec<Message>> {
        let prefix = self.read(address, 16)?;
        let is_old = prefix[0] == 1;
        let (first, header_bytes) = if is_old {
            (self.read(address + 16, self.fields(&prefix[8..]).integer(4)?)?, 8)
        } else {
            let flags = u64::from(self.signed(address, b"OHDR", 2)?[1]);
            let (start, width) = (address + 6 + (flags & 0x20) / 2 + (flags & 0x10) / 4, 1 << (flags & 3));
            let length = self.read(start, width)?;
            (self.read(start + width, self.fields(&length).integer(width)?)?, 4 + (flags & 4) / 2)
        };
        let (mut blocks, mut messages) = (vec![first], Vec::new());
        while let Some(block) = blocks.pop() {
            let mut fields = self.fields(&block);
            while fields.rest.len() as u64 >= header_bytes {
                let mut header = fields.part(header_bytes)?;
                let (kind, length) = (header.integer(if is_old { 2 } else { 1 })?, header.integer(2)?);
                let (is_shared, mut body) = (header.integer(1)? & 2 != 0, fields.part(length)?);
                self.spend(0)?;
                match kind {
                    CONTINUATION if is_old => blocks.push(self.read(body.integer(8)?, body.integer(8)?)?),
                    // The length includes the signature and a checksum.
                    CONTINUATION => {
                        blocks.push(self.signed(body.integer(8)?, b"OCHK", body.integer(8)?.saturating_sub(8))?);
                    }
                    LINK_INFO | ATTRIBUTE_INFO => {
                        let is_ordered = body.take(2)?[1] & 1;
                        body.take(u64::from(is_ordered) * if kind == LINK_INFO { 8 } else { 2 })?;
                        if body.integer(8)? != UNDEFINED {
                            return Err(unsupported(self.bytes, "a group in dense storage"));
                        }
                    }
                    _ => messages.push(Message { kind, is_shared, body: body.rest.to_vec() }),
                }
            }
        }
        Ok(messages)
    }

    pub fn links(&mut self, messages: &[Message]) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for message in messages {
            let mut body = self.fields(&message.body);
            if message.kind == SYMBOL_TABLE {
                let (tree, heap) = (body.integer(8)?, self.signed(body.integer(8)?, b"HEAP", 28)?);
                let length = self.fields(&heap[4..]).integer(8)?;
                let names = self.read(self.fields(&heap[20..]).integer(8)?, length)?;
                self.add_symbols(tree, &names, 0, &mut links)?;
            } else if message.kind == LINK {
                let flags = u64::from(body.take(2)?[1]);
                let is_hard = body.integer((flags & 8) / 8)? == 0;
                body.take((flags & 4) * 2 + (flags & 0x10) / 0x10)?;
                let length = body.integer(1 << (flags & 3))?;
                links.push((text(body.take(length)?), if is_hard { body.integer(8)? } else { UNDEFINED }));
            }
        }
        Ok(links)
    }

    /// Walks a version 1 B-tree, whose leaves point to lists of symbols.
    fn add_symbols(&mut self, node: u64, names: &[u8], depth: u64, links: &mut Vec<Link>) -> Result<()> {
        limits::NESTING.check(self.bytes.name(), depth)?;
        let head = self.signed(node, b"TREE", 4)?;
        let keys_and_children = self.read(node + 24, 16 * self.fields(&head[2..]).integer(2)?)?;
        for pair in keys_and_children.chunks_exact(16) {
            let child = self.fields(&pair[8..]).integer(8)?;
            if head[1] > 0 {
                self.add_symbols(child, names, depth + 1, links)?;
                continue;
            }
            let head = self.signed(child, b"SNOD", 4)?;
            for symbol in self.read(child + 8, 40 * self.fields(&head[2..]).integer(2)?)?.chunks_exact(40) {
                let (mut symbol, mut name) = (self.fields(symbol), self.fields(names));
                name.take(symbol.integer(8)?)?;
                let name = text(name.rest);
                self.spend(name.len() as u64)?;
                links.push((name, symbol.integer(8)?));
            }
        }
        Ok(())
    }

    /// A string of variable length, which lies in a global heap.
    pub fn string(&mut self, mut reference: Fields) -> Result<String> {
        let (length, heap, index) = (reference.integer(4)?, reference.integer(8)?, reference.integer(4)?);
        if length == 0 {
            return Ok(String::new());
        }
        if !self.heaps.contains_key(&heap) {
            let head = self.signed(heap, b"GCOL", 12)?;
            let collection = self.read(heap + 16, self.fields(&head[4..]).integer(8)?.saturating_sub(16))?;
            let (mut fields, mut objects) = (self.fields(&collection), HashMap::default());
            // The free space comes last, as object 0.
            while fields.rest.len() >= 16
                && let index @ 1.. = fields.part(8)?.integer(2)?
            {
                let length = fields.integer(8)?;
                objects.insert(index, fields.take(length)?.to_vec());
                fields.take(length.wrapping_neg() % 8)?;
            }
            self.heaps.insert(heap, objects);
        }
        let string = text(self.heaps[&heap].get(&index).ok_or_else(|| reference.malformed())?);
        self.spend(string.len() as u64).map(|()| string)
    }
}

/// Up to the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn unsupported(file: &Bytes, what: &str) -> Fault {
    Fault::unsupported(file.name(), format_args!("this HDF5 file has {what}. Save it with h5py's defaults."))
}
