//! Random access to bytes that protocol 2 stored as Latin-1 text in UTF-8, without holding them.

use std::sync::Arc;

use samemodel_base::bytes::{Blob, Bytes};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;

const PAGE_BYTES: u64 = 32 << 10;

struct Latin1 {
    utf8: Bytes,
    /// How many characters start before each page, and then their total.
    characters_before: Vec<u64>,
}

pub fn decode(utf8: Bytes) -> Result<Bytes> {
    let mut characters_before = vec![0];
    let mut total = 0;
    for page in 0..utf8.len().div_ceil(PAGE_BYTES) {
        total += read_page(&utf8, page)?.len() as u64;
        characters_before.push(total);
    }
    Ok(Arc::new(Latin1 { utf8, characters_before }))
}

/// The characters that start in a page. The last may end one byte into the next.
fn read_page(utf8: &Bytes, page: u64) -> Result<Vec<u8>> {
    let start = page * PAGE_BYTES;
    let text = utf8.read_vec(start, (utf8.len() - start).min(PAGE_BYTES + 1), limits::HEADER_BYTES)?;
    let mut decoded = vec![0; PAGE_BYTES as usize + 1];
    let (mut count, mut is_latin1) = (0, true);
    // No branches: on the bytes of floats they would be mispredicted half of the time.
    for (at, &byte) in text.iter().enumerate().take(PAGE_BYTES as usize) {
        let next = text.get(at + 1).copied().unwrap_or_default();
        let (is_lead, is_tail) = (byte >= 0xc0, byte & 0xc0 == 0x80);
        is_latin1 &= !is_lead | ((byte & 0xfe == 0xc2) & (next & 0xc0 == 0x80));
        decoded[count] = std::hint::select_unpredictable(is_lead, byte << 6 | next & 0x3f, byte);
        count += usize::from(!is_tail);
    }
    if !is_latin1 {
        return Err(Fault::damaged(utf8.name(), "pickled bytes hold a character beyond Latin-1"));
    }
    decoded.truncate(count);
    Ok(decoded)
}

impl Blob for Latin1 {
    fn name(&self) -> &str {
        self.utf8.name()
    }

    fn len(&self) -> u64 {
        self.characters_before.last().copied().unwrap_or_default()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        while !buffer.is_empty() {
            let page = self.characters_before.partition_point(|&before| before <= offset) - 1;
            let decoded = read_page(&self.utf8, page as u64)?;
            let wanted =
                decoded.get((offset - self.characters_before[page]) as usize..).filter(|rest| !rest.is_empty());
            let wanted = wanted
                .ok_or_else(|| Fault::error(Code::Changed, format!("{} changed while it was read.", self.name())))?;
            let count = wanted.len().min(buffer.len());
            buffer[..count].copy_from_slice(&wanted[..count]);
            (offset, buffer) = (offset + count as u64, &mut buffer[count..]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use samemodel_base::bytes::Memory;

    #[test]
    fn characters_may_straddle_pages() {
        let data: Vec<u8> = (0..200_000u64).map(|i| (i * i / 7) as u8).collect();
        let text: String = data.iter().map(|&byte| char::from(byte)).collect();
        let blob = decode(Memory::blob("x", text.into())).unwrap();
        assert_eq!(blob.len(), 200_000);
        assert_eq!(blob.read_vec(3, 199_990, limits::HEADER_BYTES).unwrap(), data[3..199_993]);
    }
}
