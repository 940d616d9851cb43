//! Finds the objects that a pickle refers to again. Python memoises every object, and fetches few.

use foldhash::HashSet;
use samemodel_base::bytes::Cursor;
use samemodel_base::fault::Result;
use samemodel_base::limits;

/// The memo indices that are fetched. `None` for a pickle with opcodes of protocol 0, which have no stated length.
pub fn scan(mut input: Cursor) -> Result<Option<HashSet<u64>>> {
    let (file, mut fetched) = (input.blob().clone(), HashSet::default());
    for _ in 0..limits::TABLE_OPCODES.most {
        let opcode = input.byte()?;
        let mut unsigned =
            |width| input.take(width).map(|bytes| bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)));
        let skipped = match opcode {
            b'.' => return Ok(Some(fetched)),
            b'h' | b'j' => {
                fetched.insert(unsigned(if opcode == b'h' { 1 } else { 4 })?);
                limits::PICKLE_OBJECTS.check(file.name(), fetched.len() as u64)?;
                0
            }
            0x80 | b'q' | b'K' => 1,
            b'M' => 2,
            b'r' | b'J' => 4,
            0x95 | b'G' => 8,
            0x8a | 0x8c | b'U' | b'C' => unsigned(1)?,
            0x8b | b'X' | b'T' | b'B' => unsigned(4)?,
            0x8d | 0x8e | 0x96 => unsigned(8)?,
            b'c' | b'i' | b'p' | b'g' | b'I' | b'L' | b'F' | b'S' | b'V' | b'P' | 0x82..=0x84 => return Ok(None),
            _ => 0,
        };
        if skipped > 0 {
            input.skip(skipped)?;
        }
    }
    Err(limits::TABLE_OPCODES.exceeded(file.name()))
}
