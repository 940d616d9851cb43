//! One chunk: a whole `torch.save` archive inside a rank's file, opened when it is first read.

use std::sync::{Arc, OnceLock};

use samemodel_base::bytes::{Bytes, Prefetch, Room};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Compute, Dims, Dtype, Region, StandIn, Tensor};
use smallvec::SmallVec;

use crate::zip::Archive;
use crate::{Parsed, shards, torch};

/// PyTorch puts less than this before the elements of an archive, and less than this after them.
const END_BYTES: u64 = 2 << 10;

pub enum Packing {
    None,
    Zstd(Room),
}

pub struct Chunk {
    name: Arc<str>,
    dtype: Dtype,
    shape: Dims,
    /// From the innermost in storage outwards, going by the table.
    likely_axes: SmallVec<[usize; 4]>,
    range: Bytes,
    packing: Packing,
    tests_checksum: bool,
    stored: OnceLock<Result<Box<Tensor>>>,
}

impl Chunk {
    pub fn tensor(
        name: Arc<str>,
        dtype: Dtype,
        shape: &Dims,
        strides: Option<&[u64]>,
        range: Bytes,
        packing: Packing,
        tests_checksum: bool,
    ) -> Tensor {
        let mut likely_axes: SmallVec<[usize; 4]> = (0..shape.len()).rev().collect();
        likely_axes.sort_by_key(|&axis| strides.map(|strides| strides[axis]));
        let stored = OnceLock::new();
        let chunk = Self { name, dtype, shape: shape.clone(), likely_axes, range, packing, tests_checksum, stored };
        Tensor::computed(dtype, shape.clone(), chunk)
    }

    fn open(&self) -> Result<Box<Tensor>> {
        let archive = match &self.packing {
            Packing::None => self.range.clone(),
            Packing::Zstd(room) => room.unpack(self.range.clone())?,
        };
        let model = read_archive(&archive, &self.name)?.model;
        let stored = model.items.first().filter(|item| item.name.is_empty()).and_then(|item| item.tensor());
        let stored = confirm(self.range.name(), &self.name, self.dtype, &self.shape, stored)?;
        match shards::record(stored).filter(|_| self.tests_checksum) {
            Some(record) if record.checksum() != Some(shards::checksum(&record)?) => {
                let (file, name) = (record.name(), &self.name);
                let message = format!("{file}: the zip checksum fails for {name}. Download or copy it again.");
                Err(Fault::broken(Code::Checksum, message))
            }
            _ => Ok(Box::new(stored.clone())),
        }
    }

    fn opened(&self) -> Option<&Tensor> {
        self.stored.get()?.as_deref().ok()
    }

    /// Where the element at `index` probably lies among the others, in bytes.
    fn likely_offset(&self, index: impl Fn(usize) -> u64) -> u64 {
        let position = self.likely_axes.iter().rev().fold(0, |outer, &axis| outer * self.shape[axis] + index(axis));
        position * self.dtype.width() as u64
    }
}

impl Compute for Chunk {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.stored.get_or_init(|| self.open()).as_ref().map_err(Fault::clone)?.read(region, out)
    }

    /// Before the header is known, asks for it along with a guess, so that it costs no round trip of its own.
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        let len = self.range.len();
        match (self.opened(), &self.packing) {
            (_, Packing::Zstd(_)) => self.range.announce(0..0, prefetch),
            (Some(stored), _) => stored.announce(region, prefetch),
            (None, _) => {
                let first = self.likely_offset(|axis| region.start[axis]);
                let last = self.likely_offset(|axis| region.start[axis] + region.extent[axis] - 1);
                for range in [len.saturating_sub(END_BYTES)..len, 0..END_BYTES, first..last + END_BYTES] {
                    self.range.announce(range.start.min(len)..range.end.min(len), prefetch);
                }
            }
        }
    }

    fn stand_in(&self) -> Option<StandIn<'_>> {
        Some(StandIn { likely_axes: &self.likely_axes, stored: self.opened() })
    }
}

/// Reads the archive that the table promises for `name`.
pub fn read_archive(range: &Bytes, name: &str) -> Result<Parsed> {
    let damaged = |what: &str| Fault::damaged(range.name(), format_args!("what it stores for {name} {what}"));
    let archive = Archive::open_with(range, END_BYTES as usize).map_err(|fault| match fault.code {
        Code::Truncated => damaged("is not where the checkpoint's metadata says"),
        _ => fault,
    })?;
    // A change to the strides in the pickle would pass for other values.
    if let Some(pickle) = archive.get(&["data.pkl"])
        && let Some(stored) = pickle.checksum()
        && stored != crc32fast::hash(&pickle.read_vec(0, pickle.len(), limits::DOCUMENT_BYTES)?)
    {
        return Err(damaged("fails its zip checksum"));
    }
    let parsed = torch::read_archive(&archive)?;
    Ok(Parsed { records: archive.into_checksummed_records(), ..parsed })
}

/// Passes `stored` on if it is what the table says.
pub fn confirm<'t>(
    file: &str,
    name: &str,
    dtype: Dtype,
    shape: &[u64],
    stored: Option<&'t Tensor>,
) -> Result<&'t Tensor> {
    let found = match stored {
        Some(stored) if stored.is_absent() => "a meta tensor, without values".to_owned(),
        Some(stored) => match stored.why_unread() {
            Some(reason) => {
                return Err(Fault::error(Code::Unread, format!("{name} in {file} cannot be read: {reason}.")));
            }
            None if stored.dtype == dtype && stored.shape() == shape => return Ok(stored),
            None => format!("{} {:?}", stored.dtype, stored.shape()),
        },
        None => "no tensor".to_owned(),
    };
    Err(Fault::broken(
        Code::Chunks,
        format!(
            "{file} holds {found} where the checkpoint's metadata has a chunk of {name} that is {dtype} {shape:?}. \
             The files may come from different saves: copy or save the checkpoint again."
        ),
    ))
}
