//! The parts of a table that it has for every chunk, each held in a few bytes.

use std::sync::Arc;

use foldhash::HashMap;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::Dims;

use super::{Address, Encoding};
use crate::pickle::{Heap, Node, Object};

/// More than any class here has. A shared object with endless fields would cost time at each reference.
const MOST_FIELDS: usize = 32;
/// Stands for the offset of a value, which has none.
pub const NO_DIMS: u32 = u32::MAX;

// The kinds of `Object::Folded`.
/// The numbers of a chunk's offsets and of its sizes.
pub const CHUNK: u8 = 0;
/// The numbers of a name and of offsets.
pub const INDEX: u8 = 1;
/// The number of an address.
pub const STORAGE: u8 = 2;

#[derive(Default)]
pub struct Lists<'a> {
    pub file: &'a str,
    pub dims: Vec<Dims>,
    pub addresses: Vec<Address>,
    /// Of tensors and of files.
    pub names: HashMap<Arc<str>, u32>,
    numbers: HashMap<Dims, u32>,
    /// Bytes held so far, which shared references can multiply.
    spent: u64,
}

pub fn field(heap: &Heap, object: Object, name: &str) -> Option<Object> {
    let Node::Dict(fields) = heap.node(heap.instance(object)?.state?)? else { return None };
    let fields = fields.as_chunks().0;
    heap.field(&fields[..fields.len().min(MOST_FIELDS)], name).filter(|value| *value != Object::None)
}

impl<'a> Lists<'a> {
    pub fn new(file: &'a str) -> Self {
        Self { file, ..Self::default() }
    }

    pub fn malformed(&self, what: impl std::fmt::Display) -> Fault {
        Fault::damaged(self.file, format_args!("{what} is missing or malformed"))
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes as u64;
        limits::CHUNK_TABLE_BYTES.check(self.file, self.spent)
    }

    /// Takes an object of one of the three classes into the lists.
    pub fn fold(&mut self, heap: &Heap, object: Object) -> Result<Option<Object>> {
        let get = |name| field(heap, object, name);
        let (kind, numbers) = match heap.call(object).and_then(|(class, _)| class.rsplit('.').next()) {
            Some("ChunkStorageMetadata") => (CHUNK, [self.dims(heap, get("offsets"))?, self.dims(heap, get("sizes"))?]),
            Some("MetadataIndex") => {
                let start = get("offset").map_or(Ok(NO_DIMS), |start| self.dims(heap, Some(start)))?;
                (INDEX, [self.name(heap, get("fqn"), "the name of a stored chunk")?.1, start])
            }
            Some("_StorageInfo") => (STORAGE, [self.address(heap, object)?, 0]),
            _ => return Ok(None),
        };
        Ok(Some(Object::Folded(kind, numbers)))
    }

    /// An object that the pickle refers to twice has stayed as it was.
    pub fn folded(&mut self, heap: &Heap, object: Object, kind: u8) -> Result<[u32; 2]> {
        match self.fold(heap, object)?.unwrap_or(object) {
            Object::Folded(found, numbers) if found == kind => Ok(numbers),
            _ => Err(self.malformed("a chunk")),
        }
    }

    fn dims(&mut self, heap: &Heap, object: Option<Object>) -> Result<u32> {
        let dims =
            object.and_then(|it| heap.dims(it)).ok_or_else(|| self.malformed("a size or an offset of a chunk"))?;
        limits::RANK.check(self.file, dims.len() as u64)?;
        if let Some(&number) = self.numbers.get(&dims) {
            return Ok(number);
        }
        self.spend(2 * (size_of::<Dims>() + size_of_val(&dims[..])))?;
        self.numbers.insert(dims.clone(), self.dims.len() as u32);
        self.dims.push(dims);
        Ok(self.dims.len() as u32 - 1)
    }

    fn name(&mut self, heap: &Heap, object: Option<Object>, what: &str) -> Result<(Arc<str>, u32)> {
        let text = object.and_then(|object| heap.text(object)).ok_or_else(|| self.malformed(what))?;
        if let Some((name, &number)) = self.names.get_key_value(text) {
            return Ok((name.clone(), number));
        }
        self.spend(text.len() + 64)?;
        let (name, number) = (Arc::<str>::from(text), self.names.len() as u32);
        self.names.insert(name.clone(), number);
        Ok((name, number))
    }

    fn address(&mut self, heap: &Heap, info: Object) -> Result<u32> {
        let get = |name| field(heap, info, name);
        let (file, _) = self.name(heap, get("relative_path"), "the file of a stored chunk")?;
        let count = |name| get(name).and_then(|count| heap.count(count));
        let (offset, length) =
            count("offset").zip(count("length")).ok_or_else(|| self.malformed("the place of a stored chunk"))?;
        let is_zstd = |transform| heap.text(transform).and_then(|it| it.split('.').nth(1)) == Some("zstd/1");
        let encoding = match get("transform_descriptors").map_or(Some(&[][..]), |it| heap.sequence(it)) {
            Some([]) => Encoding::TorchSave,
            Some(&[only]) if is_zstd(only) => Encoding::Zstd,
            _ => Encoding::Unknown,
        };
        self.spend(size_of::<Address>())?;
        self.addresses.push(Address { file, offset, length, encoding });
        Ok(self.addresses.len() as u32 - 1)
    }
}
