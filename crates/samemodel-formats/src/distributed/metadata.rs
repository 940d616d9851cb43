//! The pickled `Metadata` object of a checkpoint.

use std::sync::Arc;

use foldhash::HashMap;
use samemodel_base::bytes::{Bytes, Cursor};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Dims, Dtype, Region, Tensor, checked_product};

use super::{Address, Chunked, Content, Encoding, Entry, Table};
use crate::pickle::{self, Heap, Node, Object};
use crate::torch::dtype_named;
use crate::{Signature, sniff};

/// More than any class here has. A shared object with endless fields would cost time at each reference.
const MOST_FIELDS: usize = 32;

pub fn read(file: &Bytes) -> Result<Table> {
    match sniff(file)? {
        Signature::Pickle => {}
        failed @ (Signature::Empty | Signature::LfsPointer | Signature::Html) => {
            return Err(failed.refusal(file.name()));
        }
        _ => return Err(Fault::damaged(file.name(), "it is not the pickle that torch.distributed.checkpoint writes")),
    }
    let (heap, root) = pickle::load(&mut Cursor::new(file.clone()))?;
    Reader { file: file.name(), heap: &heap, addresses: HashMap::default(), spent: 0 }.table(root)
}

struct Reader<'a> {
    file: &'a str,
    heap: &'a Heap,
    /// By name and, for a chunk, its first index.
    addresses: HashMap<(&'a str, Option<Dims>), Address>,
    /// Numbers and bytes of names so far, which shared references can multiply.
    spent: u64,
}

impl<'a> Reader<'a> {
    fn table(mut self, root: Object) -> Result<Table> {
        let heap = self.heap;
        let mapping = |name| self.field(root, name).and_then(|mapping| heap.mapping(mapping));
        let described = mapping("state_dict_metadata").ok_or_else(|| self.malformed("its list of tensors"))?;
        let stored = mapping("storage_data").ok_or_else(|| self.malformed("its list of stored chunks"))?;
        let paths = mapping("planner_data").unwrap_or_default();
        limits::ENTRIES.check(self.file, described.len().max(stored.len()) as u64)?;
        let paths: HashMap<_, _> = paths.iter().filter_map(|&[name, path]| Some((heap.text(name)?, path))).collect();

        self.note_addresses(&stored)?;
        let mut entries = Vec::new();
        for [name, description] in described {
            let name = self.text(Some(name), "a name")?;
            let key_start = paths.get(name).and_then(|&path| self.key_start(name, path)).unwrap_or(0);
            entries.push(Entry { name: name.to_owned(), key_start, content: self.content(name, description)? });
        }
        let mut files: HashMap<Arc<str>, Vec<Address>> = HashMap::default();
        for address in self.addresses.into_values() {
            files.entry(address.file.clone()).or_default().push(address);
        }
        let mut files = Vec::from_iter(files);
        files.sort_by(|(one, _), (other, _)| (one.len(), one).cmp(&(other.len(), other)));
        Ok(Table { entries, files })
    }

    fn malformed(&self, what: impl std::fmt::Display) -> Fault {
        Fault::damaged(self.file, format_args!("{what} is missing or malformed"))
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes as u64;
        limits::CHUNK_TABLE_BYTES.check(self.file, self.spent)
    }

    fn field(&self, object: Object, name: &str) -> Option<Object> {
        let Node::Dict(fields) = self.heap.node(self.heap.instance(object)?.state?)? else { return None };
        let fields = fields.as_chunks().0;
        self.heap.field(&fields[..fields.len().min(MOST_FIELDS)], name).filter(|value| *value != Object::None)
    }

    fn text(&mut self, object: Option<Object>, what: &str) -> Result<&'a str> {
        let text = object.and_then(|object| self.heap.text(object)).ok_or_else(|| self.malformed(what))?;
        self.spend(text.len()).map(|()| text)
    }

    fn dims(&mut self, object: Option<Object>, name: &str) -> Result<Dims> {
        let dims = object.and_then(|object| self.heap.dims(object));
        let dims = dims.ok_or_else(|| self.malformed(format_args!("a size or an offset of {name}")))?;
        self.spend(size_of::<Dims>() + size_of_val(&dims[..])).map(|()| dims)
    }

    fn note_addresses(&mut self, stored: &[[Object; 2]]) -> Result<()> {
        let (heap, mut files) = (self.heap, HashMap::<&str, Arc<str>>::default());
        for &[index, info] in stored {
            let name = self.text(self.field(index, "fqn"), "the name of a stored chunk")?;
            let start = self.field(index, "offset").map(|start| self.dims(Some(start), name)).transpose()?;
            let file = self.text(self.field(info, "relative_path"), "the file of a stored chunk")?;
            let count = |field| self.field(info, field).and_then(|count| heap.count(count));
            let (offset, length) = count("offset")
                .zip(count("length"))
                .ok_or_else(|| self.malformed(format_args!("the place of {name}")))?;
            let transforms = self.field(info, "transform_descriptors").map_or(Some(&[][..]), |it| heap.sequence(it));
            let is_zstd = |transform| heap.text(transform).and_then(|it| it.split('.').nth(1)) == Some("zstd/1");
            let encoding = match transforms {
                Some([]) => Encoding::TorchSave,
                Some(&[only]) if is_zstd(only) => Encoding::Zstd,
                _ => Encoding::Unknown,
            };
            let file = files.entry(file).or_insert_with(|| file.into()).clone();
            self.addresses.insert((name, start), Address { file, offset, length, encoding });
        }
        Ok(())
    }

    /// `path` holds the keys that were joined to make `name`.
    fn key_start(&self, name: &str, path: Object) -> Option<usize> {
        let &last = self.heap.sequence(path)?.last()?;
        let key = self.heap.text(last).map(str::to_owned).or_else(|| Some(self.heap.count(last)?.to_string()))?;
        name.strip_suffix(&key).filter(|container| container.ends_with('.')).map(str::len)
    }

    fn address(&mut self, name: &'a str, start: Option<Dims>) -> Result<&mut Address> {
        self.spend(name.len())?;
        let (file, key) = (self.file, (name, start));
        self.addresses.get_mut(&key).ok_or_else(|| {
            let chunk = key.1.as_ref().map(|start| format!("the chunk at {start:?} of ")).unwrap_or_default();
            super::contradiction(file, format_args!("no file is named for {chunk}{name}"))
        })
    }

    fn content(&mut self, name: &'a str, description: Object) -> Result<Content> {
        let class = self.heap.call(description).and_then(|(class, _)| class.rsplit('.').next());
        let content = match class {
            Some("BytesStorageMetadata") => Content::Value(self.address(name, None)?.clone()),
            Some("TensorStorageMetadata") => self.tensor(name, description)?,
            Some(other) => Content::Unread(format!("it is described by the unknown class {other:.80}")),
            None => return Err(self.malformed(format_args!("the description of {name}"))),
        };
        let is_unknown = |address: &Address| address.encoding == Encoding::Unknown;
        Ok(match &content {
            Content::Value(address) if !is_unknown(address) => content,
            Content::Tensor(tensor) if !tensor.chunks.iter().any(|(_, address)| is_unknown(address)) => content,
            Content::Unread(_) => content,
            _ => Content::Unread("it was written through an extension other than zstd".to_owned()),
        })
    }

    fn tensor(&mut self, name: &'a str, description: Object) -> Result<Content> {
        let heap = self.heap;
        let properties = self.field(description, "properties");
        // A tuple since PyTorch 2.2, and named fields before.
        let listed = properties.and_then(|it| heap.sequence(heap.instance(it)?.state?)).unwrap_or_default();
        let dtype = listed.first().copied().or_else(|| self.field(properties?, "dtype")).and_then(|it| heap.global(it));
        let dtype = dtype.ok_or_else(|| self.malformed(format_args!("the dtype of {name}")))?;
        let Some(dtype) = dtype_named(dtype) else {
            return Ok(Content::Unread(format!("its dtype {dtype:.80} is not known")));
        };
        let shape = self.dims(self.field(description, "size"), name)?;
        Tensor::check_shape(self.file, name, dtype, &shape)?;
        let strides = listed.get(5).and_then(|&strides| heap.dims(strides)).filter(|it| it.len() == shape.len());

        let listed = self.field(description, "chunks").and_then(|chunks| heap.sequence(chunks));
        let mut chunks = Vec::new();
        for &chunk in listed.ok_or_else(|| self.malformed(format_args!("the list of chunks of {name}")))? {
            let start = self.dims(self.field(chunk, "offsets"), name)?;
            let place = Region { start, extent: self.dims(self.field(chunk, "sizes"), name)? };
            // Ranks that an uneven split leaves with nothing give all sorts of offsets.
            if !place.extent.contains(&0) {
                super::coverage::check_inside(self.file, name, &shape, &place)?;
                chunks.push((place.clone(), self.chunk_address(name, dtype, place)?));
            }
        }
        Ok(Content::Tensor(Chunked { dtype, shape, strides, chunks }))
    }

    fn chunk_address(&mut self, name: &'a str, dtype: Dtype, place: Region) -> Result<Address> {
        let address = self.address(name, Some(place.start))?;
        // Nothing else marks the choice of safetensors, and an archive is always longer than its elements.
        let bytes = checked_product(&place.extent).map(|elements| elements * dtype.width() as u64);
        if address.encoding == Encoding::TorchSave && Some(address.length) == bytes {
            address.encoding = Encoding::Safetensors;
        }
        Ok(address.clone())
    }
}
