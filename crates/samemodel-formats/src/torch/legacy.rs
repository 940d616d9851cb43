//! The format before PyTorch 1.6: five pickles, then each storage behind its count.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use samemodel_base::bytes::{Blob, Bytes, Cursor, Derivation, Prefetch, Provenance, Slice};
use samemodel_base::fault::{Fault, Result};

use super::storage::{StorageId, Storages};
use crate::pickle::{self, Heap, Node, Object};

const MAGIC_NUMBER: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
const COUNT_BYTES: u64 = 8;

pub struct Contents {
    pub heap: Heap,
    pub root: Object,
    pub storages: Storages<'static>,
    /// False for a plain pickle.
    pub is_legacy: bool,
}

pub fn read(file: &Bytes) -> Result<Contents> {
    let mut input = Cursor::new(file.clone());
    let (heap, root) = pickle::load(&mut input)?;
    if !matches!(heap.node(root), Some(Node::BigInt(bytes)) if bytes.starts_with(&MAGIC_NUMBER)) {
        if input.position() < file.len() {
            let detail = "more data follows its first pickle, and would not be compared. Save it as one object.";
            return Err(Fault::unsupported(file.name(), detail));
        }
        return Ok(Contents { heap, root, storages: Storages::Listed(HashMap::default()), is_legacy: false });
    }
    let (_version, _system) = (pickle::load(&mut input)?, pickle::load(&mut input)?);
    let (heap, root) = pickle::load(&mut input)?;
    let storages = locate_storages(&heap, &mut input)?;
    Ok(Contents { heap, root, storages: Storages::Listed(storages), is_legacy: true })
}

/// Sizes come from the persistent ids, so no storage is touched until it is read.
fn locate_storages(heap: &Heap, input: &mut Cursor) -> Result<HashMap<String, Bytes>> {
    let file = input.blob().clone();
    let damaged = || Fault::damaged(file.name(), "its list of storages does not match its tensors");
    let ids: HashMap<_, _> =
        heap.persistent_ids().filter_map(|id| StorageId::parse(heap, id)).map(|id| (id.key, id)).collect();
    let (key_heap, keys) = pickle::load(input)?;
    let mut storages = HashMap::default();
    let mut offset = input.position();
    for &key in key_heap.sequence(keys).ok_or_else(damaged)? {
        let id = key_heap.text(key).and_then(|key| ids.get(key)).ok_or_else(damaged)?;
        let stored = Slice::of(&file, offset, id.byte_len().saturating_add(COUNT_BYTES))?;
        offset += stored.len();
        let counted = Counted { stored, count: id.count, confirmed: OnceLock::new() };
        storages.insert(id.key.to_owned(), Arc::new(counted) as Bytes);
    }
    Ok(storages)
}

struct Counted {
    stored: Bytes,
    count: u64,
    confirmed: OnceLock<()>,
}

impl Blob for Counted {
    fn name(&self) -> &str {
        self.stored.name()
    }

    fn len(&self) -> u64 {
        self.stored.len() - COUNT_BYTES
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.confirmed.get().is_none() {
            if u64::from_le_bytes(self.stored.read_array(0)?) != self.count {
                return Err(Fault::damaged(self.name(), "a storage is not as long as its tensors say"));
            }
            self.confirmed.get_or_init(|| ());
        }
        self.stored.read_at(COUNT_BYTES + offset, buffer)
    }

    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        if self.confirmed.get().is_none() {
            self.stored.announce(0..COUNT_BYTES, prefetch);
        }
        self.stored.announce(COUNT_BYTES + range.start..COUNT_BYTES + range.end, prefetch);
    }

    fn provenance(&self) -> Option<Provenance> {
        Some(self.stored.provenance()?.then(Derivation::From(COUNT_BYTES)))
    }
}
