//! The pickled `Metadata` object of a checkpoint.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Region, Tensor, checked_product};

use super::lists::{CHUNK, INDEX, Lists, NO_DIMS, STORAGE, field};
use super::{Address, Chunked, Content, Encoding, Entry, Table, contradiction, coverage};
use crate::dtype_names::dtype_named;
use crate::pickle::{self, Heap, Node, Object};
use crate::{Signature, sniff};

pub fn read(file: &Bytes) -> Result<Table> {
    match sniff(file)? {
        Signature::Pickle => {}
        failed @ (Signature::Empty | Signature::LfsPointer | Signature::Html) => {
            return Err(failed.refusal(file.name()));
        }
        _ => return Err(Fault::damaged(file.name(), "it is not the pickle that torch.distributed.checkpoint writes")),
    }
    let mut lists = Lists::new(file.name());
    let (heap, root) = pickle::load_folding(file, &mut |heap, object| lists.fold(heap, object))?;
    Reader { heap: &heap, lists, stored: Vec::new() }.table(root)
}

struct Reader<'a> {
    heap: &'a Heap,
    lists: Lists<'a>,
    /// The numbers of a name and of offsets, with that of their address. Sorted.
    stored: Vec<([u32; 2], u32)>,
}

impl Reader<'_> {
    fn table(mut self, root: Object) -> Result<Table> {
        let heap = self.heap;
        let mapping = |name| field(heap, root, name).and_then(|mapping| heap.mapping(mapping));
        let described = mapping("state_dict_metadata").ok_or_else(|| self.lists.malformed("its list of tensors"))?;
        let Some(Node::Dict(stored)) = field(heap, root, "storage_data").and_then(|stored| heap.node(stored)) else {
            return Err(self.lists.malformed("its list of stored chunks"));
        };
        let paths = mapping("planner_data").unwrap_or_default();
        limits::ENTRIES.check(self.lists.file, described.len() as u64)?;
        let paths: HashMap<_, _> = paths.iter().filter_map(|&[name, path]| Some((heap.text(name)?, path))).collect();

        for &[index, info] in stored.as_chunks().0 {
            self.stored.push((self.lists.folded(heap, index, INDEX)?, self.lists.folded(heap, info, STORAGE)?[0]));
        }
        self.stored.sort_unstable();
        let mut entries = Vec::new();
        for [name, description] in described {
            let name = heap.text(name).ok_or_else(|| self.lists.malformed("a name"))?;
            self.lists.spend(name.len())?;
            let key_start = paths.get(name).and_then(|&path| self.key_start(name, path)).unwrap_or(0);
            entries.push(Entry { name: name.to_owned(), key_start, content: self.content(name, description)? });
        }
        let Lists { dims, addresses, .. } = self.lists;
        let files = addresses.iter().map(|address| &address.file).unique().sorted_by_key(|it| (it.len(), *it));
        Ok(Table { files: files.cloned().collect(), entries, dims, addresses })
    }

    /// `path` holds the keys that were joined to make `name`.
    fn key_start(&self, name: &str, path: Object) -> Option<usize> {
        let &last = self.heap.sequence(path)?.last()?;
        let key = self.heap.text(last).map(str::to_owned).or_else(|| Some(self.heap.count(last)?.to_string()))?;
        name.strip_suffix(&key).filter(|container| container.ends_with('.')).map(str::len)
    }

    /// As in Python, the last of equal keys wins.
    fn address(&self, name: &str, start: u32) -> Result<u32> {
        let key = self.lists.names.get(name).map(|&name| [name, start]);
        let last = self.stored[..self.stored.partition_point(|(it, _)| Some(*it) <= key)].last();
        last.filter(|(it, _)| Some(*it) == key).map(|&(_, address)| address).ok_or_else(|| {
            let chunk = self.lists.dims.get(start as usize).map(|start| format!("the chunk at {start:?} of "));
            contradiction(self.lists.file, format_args!("no file is named for {}{name}", chunk.unwrap_or_default()))
        })
    }

    fn content(&mut self, name: &str, description: Object) -> Result<Content> {
        let class = self.heap.call(description).and_then(|(class, _)| class.rsplit('.').next());
        let content = match class {
            Some("BytesStorageMetadata") => {
                Content::Value(self.lists.addresses[self.address(name, NO_DIMS)? as usize].clone())
            }
            Some("TensorStorageMetadata") => self.tensor(name, description)?,
            Some(other) => Content::Unread(format!("it is described by the unknown class {other:.80}")),
            None => return Err(self.lists.malformed(format_args!("the description of {name}"))),
        };
        let is_known = |address: &Address| address.encoding != Encoding::Unknown;
        let stored = |&(_, address): &([u32; 2], u32)| &self.lists.addresses[address as usize];
        Ok(match &content {
            Content::Value(address) if is_known(address) => content,
            Content::Tensor(tensor) if tensor.chunks.iter().map(stored).all(is_known) => content,
            Content::Unread(_) => content,
            _ => Content::Unread("it was written through an extension other than zstd".to_owned()),
        })
    }

    fn tensor(&mut self, name: &str, description: Object) -> Result<Content> {
        let (heap, file) = (self.heap, self.lists.file);
        let malformed = |what: &str| self.lists.malformed(format_args!("the {what} of {name}"));
        let properties = field(heap, description, "properties");
        // A tuple since PyTorch 2.2, and named fields before.
        let listed = properties.and_then(|it| heap.sequence(heap.instance(it)?.state?)).unwrap_or_default();
        let dtype =
            listed.first().copied().or_else(|| field(heap, properties?, "dtype")).and_then(|it| heap.global(it));
        let dtype = dtype.ok_or_else(|| malformed("dtype"))?;
        let Some(dtype) = dtype_named(dtype) else {
            return Ok(Content::Unread(format!("its dtype {dtype:.80} is not known")));
        };
        let shape = field(heap, description, "size").and_then(|it| heap.dims(it)).ok_or_else(|| malformed("size"))?;
        Tensor::check_shape(file, name, dtype, &shape)?;
        let strides = listed.get(5).and_then(|&strides| heap.dims(strides)).filter(|it| it.len() == shape.len());

        let listed = field(heap, description, "chunks").and_then(|chunks| heap.sequence(chunks));
        let listed = listed.ok_or_else(|| malformed("list of chunks"))?;
        self.lists.spend(2 * size_of_val(&shape[..]) + 64 * listed.len())?;
        let mut chunks = Vec::with_capacity(listed.len());
        for &chunk in listed {
            let numbers = self.lists.folded(heap, chunk, CHUNK)?;
            let [start, extent] = numbers.map(|number| self.lists.dims[number as usize].clone());
            // Ranks that an uneven split leaves with nothing give all sorts of offsets.
            if extent.contains(&0) {
                continue;
            }
            let place = Region { start, extent };
            coverage::check_inside(file, name, &shape, &place)?;
            let number = self.address(name, numbers[0])?;
            // Nothing else marks the choice of safetensors, and an archive is always longer than its elements.
            let bytes = checked_product(&place.extent).map(|elements| elements * dtype.width() as u64);
            let address = &mut self.lists.addresses[number as usize];
            if address.encoding == Encoding::TorchSave && Some(address.length) == bytes {
                address.encoding = Encoding::Safetensors;
            }
            chunks.push((numbers, number));
        }
        Ok(Content::Tensor(Chunked { dtype, shape, strides, chunks }))
    }
}
