//! The ranks' files, checked against the tables.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Slice, Spools};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Region, Tensor};

use super::chunk::{self, Chunk, Packing};
use super::{Address, Chunked, Encoding, Entry, Table, contradiction};
use crate::safetensors;

/// Room for what `torch.save` puts around the elements of a tensor, many times over.
const ARCHIVE_OVERHEAD: u64 = 64 << 10;

pub struct Ranks {
    pub folder: String,
    pub tables: Vec<Table>,
    files: HashMap<Arc<str>, RankFile>,
    /// Nothing outside can see the chunks, so each tests its own checksum.
    are_deferred: bool,
    spools: Arc<Spools>,
}

struct RankFile {
    bytes: Bytes,
    /// The tensors of its safetensors section, if it has one.
    section: HashMap<String, Tensor>,
}

impl Ranks {
    pub fn open(folder: &str, tables: Vec<Table>, files: &[(Arc<str>, Bytes)], are_deferred: bool) -> Result<Self> {
        let claims = tables.iter().flat_map(|table| &table.addresses).into_group_map_by(|address| &address.file);
        let open = |(name, bytes): &(Arc<str>, Bytes)| {
            Ok((name.clone(), RankFile::open(bytes, claims.get(name).into_iter().flatten().copied())?))
        };
        let files = crate::in_order(files, open)?.into_iter().collect();
        Ok(Self { folder: folder.to_owned(), tables, files, are_deferred, spools: Arc::default() })
    }

    /// From the numbers of a rank and of an entry in its table.
    pub fn entries(&self, places: &[(usize, usize)]) -> Vec<(usize, &Entry)> {
        places.iter().map(|&(rank, at)| (rank, &self.tables[rank].entries[at])).collect()
    }

    fn range(&self, address: &Address) -> Result<Bytes> {
        Slice::of(&self.files[&*address.file].bytes, address.offset, address.length)
    }

    /// What `torch.save` wrote for a value.
    pub fn value(&self, address: &Address) -> Result<Bytes> {
        match address.encoding {
            Encoding::Zstd => self.spools.group().reserve(limits::DOCUMENT_BYTES.most).unpack(self.range(address)?),
            _ => self.range(address),
        }
    }

    /// Reads nothing: a chunk's own header waits for its first use.
    pub fn chunks(&self, rank: usize, name: &str, tensor: &Chunked) -> Result<Vec<(Region, Tensor)>> {
        let (shared_name, mut group) = (Arc::<str>::from(name), self.spools.group());
        let mut sections = HashSet::default();
        let mut open = |place: &Region, address: &'_ Address| {
            let (dtype, file) = (tensor.dtype, &self.files[&*address.file]);
            let packing = match address.encoding {
                Encoding::Safetensors => {
                    // A section has one tensor of each name, so a second chunk was lost when it was written.
                    let stored = file.section.get(name).filter(|_| sections.insert(address.file.clone()));
                    return chunk::confirm(file.bytes.name(), name, dtype, &place.extent, stored).cloned();
                }
                Encoding::Zstd => {
                    Packing::Zstd(group.reserve(place.elements() * dtype.width() as u64 + ARCHIVE_OVERHEAD))
                }
                _ => Packing::None,
            };
            let (range, strides) = (self.range(address)?, tensor.strides.as_deref());
            Ok(Chunk::tensor(shared_name.clone(), dtype, &place.extent, strides, range, packing, self.are_deferred))
        };
        let Table { dims, addresses, .. } = &self.tables[rank];
        let chunk = |&(numbers, address): &([u32; 2], u32)| {
            let [start, extent] = numbers.map(|number| dims[number as usize].clone());
            let place = Region { start, extent };
            open(&place, &addresses[address as usize]).map(|chunk| (place, chunk))
        };
        tensor.chunks.iter().map(chunk).collect()
    }
}

impl RankFile {
    fn open<'c>(bytes: &Bytes, claims: impl Iterator<Item = &'c Address>) -> Result<Self> {
        let (name, stored) = (bytes.name(), bytes.len());
        let (sections, ranges): (Vec<&Address>, Vec<_>) = claims.partition(|it| it.encoding == Encoding::Safetensors);
        let start = sections.iter().map(|address| address.offset).min();
        let ranges = ranges.iter().map(|address| (address.offset, address.offset + address.length));
        let ranges = ranges.filter(|(start, end)| start < end).chain(start.map(|start| (start, stored.max(start))));
        let ranges = ranges.sorted().collect_vec();
        if let Some(needed) = ranges.iter().map(|&(_, end)| end).max().filter(|&needed| needed > stored) {
            return Err(Fault::truncated(name, format_args!("its chunks take {needed} bytes, and it has {stored}")));
        }
        if let Some([_, (start, _)]) = ranges.array_windows().find(|[(_, end), (start, _)]| start < end) {
            return Err(contradiction(name, format_args!("two chunks overlap at byte {start}")));
        }
        let model = start.map(|start| safetensors::read(&Slice::of(bytes, start, stored - start)?)).transpose()?;
        let section = model.iter().flat_map(|model| model.tensors());
        Ok(Self { bytes: bytes.clone(), section: section.map(|(name, it)| (name.to_owned(), it.clone())).collect() })
    }
}
