//! Elements that are stored as varints or in parts of a byte, presented as plain little-endian ones.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use samemodel_base::bytes::{Blob, Bytes, Prefetch};
use samemodel_base::fault::{Fault, Result};
use samemodel_tensor::model::scratch;

use super::wire::leading_varint;

/// The offset of one varint in this many is remembered.
const RUN: u64 = 1024;
const SCAN_BYTES: u64 = 64 << 10;

pub struct Varints {
    tensor: String,
    encoded: Bytes,
    count: u64,
    /// Bytes kept of each value.
    width: u64,
    /// Where each run starts, and where the last ends.
    runs: OnceLock<Result<Vec<u64>>>,
}

impl Varints {
    pub fn blob(tensor: &str, encoded: Bytes, count: u64, width: u64) -> Bytes {
        Arc::new(Self { tensor: tensor.to_owned(), encoded, count, width, runs: OnceLock::new() })
    }

    fn damaged(&self) -> Fault {
        let (tensor, count) = (&self.tensor, self.count);
        Fault::damaged(self.name(), format_args!("{tensor} does not hold the {count} values that its shape needs"))
    }

    fn find_runs(&self) -> Result<Vec<u64>> {
        let (mut runs, mut seen, length) = (vec![0], 0, self.encoded.len());
        for start in (0..length).step_by(SCAN_BYTES as usize) {
            let mut bytes = scratch::buffer(SCAN_BYTES.min(length - start) as usize);
            self.encoded.read_at(start, &mut bytes)?;
            for (_, end) in bytes.iter().zip(start + 1..).filter(|(byte, _)| *byte & 0x80 == 0) {
                seen += 1;
                runs.extend((seen % RUN == 0 || seen == self.count).then_some(end));
            }
        }
        let is_bounded = runs.windows(2).all(|run| run[1] - run[0] <= 10 * RUN);
        if seen == self.count && runs.last() == Some(&length) && is_bounded { Ok(runs) } else { Err(self.damaged()) }
    }
}

impl Blob for Varints {
    fn name(&self) -> &str {
        self.encoded.name()
    }

    fn len(&self) -> u64 {
        self.count * self.width
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        let runs = self.runs.get_or_init(|| self.find_runs()).as_ref().map_err(Fault::clone)?;
        let run_bytes = RUN * self.width;
        let (first, last) = (offset / run_bytes, (offset + buffer.len() as u64).div_ceil(run_bytes));
        let (start, end) = (runs[first as usize], runs[last as usize]);
        let mut encoded = scratch::buffer((end - start) as usize);
        self.encoded.read_at(start, &mut encoded)?;
        let (mut rest, mut decoded) = (&encoded[..], Vec::with_capacity(((last - first) * run_bytes) as usize));
        while let Some((value, length)) = leading_varint(rest) {
            decoded.extend_from_slice(&value.to_le_bytes()[..self.width as usize]);
            rest = &rest[length..];
        }
        let wanted = decoded.get((offset % run_bytes) as usize..).and_then(|tail| tail.get(..buffer.len()));
        buffer.copy_from_slice(wanted.ok_or_else(|| self.damaged())?);
        Ok(())
    }
}

/// One byte for each element of `bits` bits, which are packed from the low end.
pub struct SubBytes {
    pub packed: Bytes,
    pub count: u64,
    pub bits: u64,
    pub is_signed: bool,
}

impl SubBytes {
    fn packed_range(&self, range: Range<u64>) -> Range<u64> {
        range.start * self.bits / 8..(range.end * self.bits).div_ceil(8)
    }
}

impl Blob for SubBytes {
    fn name(&self) -> &str {
        self.packed.name()
    }

    fn len(&self) -> u64 {
        self.count
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        let range = self.packed_range(offset..offset + buffer.len() as u64);
        let mut packed = scratch::buffer((range.end - range.start) as usize);
        self.packed.read_at(range.start, &mut packed)?;
        let unused = 8 - self.bits;
        for (element, bit) in buffer.iter_mut().zip((offset * self.bits % 8..).step_by(self.bits as usize)) {
            let at_top = packed[(bit / 8) as usize] >> (bit % 8) << unused;
            *element = if self.is_signed { (at_top as i8 >> unused) as u8 } else { at_top >> unused };
        }
        Ok(())
    }

    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        self.packed.announce(self.packed_range(range), prefetch);
    }
}
