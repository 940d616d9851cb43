//! `torch.distributed.checkpoint`: tables that say which chunk of which tensor lies where in the ranks' files.

mod chunk;
mod coverage;
mod deferred;
mod folder;
mod lists;
mod metadata;
mod ranks;
pub(crate) mod replicas;
mod self_described;
mod values;

use std::sync::Arc;

use deferred::{Deferred, Recent};
use itertools::Itertools;
pub use metadata::read as read_metadata;
use ranks::Ranks;
use rayon::prelude::*;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dims, Dtype, Item, Model, Region, Tensor, Value};

use super::shards::contradiction;
use super::{MayVary, Parsed};
pub(crate) use folder::FORMAT;

/// A chunk that is set up takes about a kilobyte. With more than this, they are set up only while they are read.
const MOST_CHUNKS_HELD: usize = 50_000;

/// What one metadata file says.
pub struct Table {
    entries: Vec<Entry>,
    files: Vec<Arc<str>>,
    /// The offsets and sizes of chunks, each once.
    dims: Vec<Dims>,
    /// Every range that it claims.
    addresses: Vec<Address>,
}

impl Table {
    pub fn files(&self) -> impl Iterator<Item = Arc<str>> {
        self.files.iter().cloned()
    }
}

struct Entry {
    name: String,
    /// See [`Item::key_start`].
    key_start: usize,
    content: Content,
}

enum Content {
    Tensor(Chunked),
    /// Any other object, saved whole by `torch.save`.
    Value(Address),
    Unread(String),
}

struct Chunked {
    dtype: Dtype,
    shape: Dims,
    /// Those of one rank's chunk, if they were recorded. Only speed depends on them.
    strides: Option<Dims>,
    /// The table's numbers for the offsets, the sizes and the address of each chunk that is not empty.
    chunks: Vec<([u32; 2], u32)>,
}

#[derive(Clone)]
struct Address {
    file: Arc<str>,
    offset: u64,
    length: u64,
    encoding: Encoding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    TorchSave,
    Zstd,
    /// All tensors of the file share one safetensors section, which starts at the offset and ends with the file.
    Safetensors,
    Unknown,
}

/// One model from the table of all ranks, or from a table of each. `files` are those that the tables name.
pub fn join(folder: &str, tables: Vec<Table>, files: Vec<(Arc<str>, Bytes)>, may_vary: MayVary) -> Result<Parsed> {
    let is_huge = tables.iter().map(|table| table.addresses.len()).sum::<usize>() > MOST_CHUNKS_HELD;
    let (ranks, recent) = (Arc::new(Ranks::open(folder, tables, &files, is_huge)?), Arc::<Recent>::default());
    let places = ranks.tables.iter().enumerate().flat_map(|(rank, it)| (0..it.entries.len()).map(move |at| (rank, at)));
    let copies = names::group_by(places, |&(rank, at)| &ranks.tables[rank].entries[at].name);
    let budget = values::Budget::new(folder);
    let read = |(number, places): (usize, Vec<(usize, usize)>)| {
        let copies = ranks.entries(&places);
        if copies.iter().all(|(_, entry)| entry.address().is_some()) {
            return values::read(&copies, &ranks, &budget);
        }
        let mut items = tensor_items(&copies, &ranks, may_vary)?;
        if let [Item { value: Value::Tensor(tensor), .. }] = &mut items[..]
            && is_huge
            && tensor.is_readable()
        {
            let ranks = ranks.clone();
            let build = move || {
                let items = tensor_items(&ranks.entries(&places), &ranks, may_vary)?;
                Ok(items[0].tensor().expect("it was a tensor the first time").clone())
            };
            *tensor = Tensor::computed(
                tensor.dtype,
                tensor.shape().into(),
                Deferred { recent: recent.clone(), number, build },
            );
        }
        Ok((items, Vec::new()))
    };
    let mut parsed = Parsed::new(FORMAT.name, Model { hides_ties: true, ..Model::default() });
    for read in copies.into_par_iter().enumerate().map(read).collect::<Vec<_>>() {
        let (items, records) = read?;
        parsed.model.items.extend(items);
        parsed.records.extend(records);
    }
    parsed.side_files = files.into_iter().map(|(_, file)| file).collect();
    parsed.finished(folder, 0)
}

impl Entry {
    fn address(&self) -> Option<&Address> {
        if let Content::Value(address) = &self.content { Some(address) } else { None }
    }

    fn item(&self, value: Value) -> Item {
        Item { key_start: self.key_start, ..Item::new(self.name.clone(), value) }
    }
}

/// The name of what a rank holds where it differs from the first.
fn of_rank(item: Item, rank: usize) -> Item {
    Item { name: format!("{}#{rank}", item.name), ..item }
}

fn tensor_items(copies: &[(usize, &Entry)], ranks: &Ranks, may_vary: MayVary) -> Result<Vec<Item>> {
    let (folder, entry) = (&*ranks.folder, copies[0].1);
    let (mut pieces, mut forms) = (Vec::new(), Vec::new());
    for (rank, Entry { name, content, .. }) in copies {
        let chunked = match content {
            Content::Tensor(chunked) => chunked,
            Content::Unread(reason) => return Ok(vec![entry.item(Value::Tensor(Tensor::unread(&**reason)))]),
            Content::Value(_) => return Err(disagreement(folder, name)),
        };
        forms.push((chunked.dtype, &chunked.shape));
        pieces.push(ranks.chunks(*rank, name, chunked)?);
    }
    let &(dtype, shape) = forms.iter().all_equal_value().map_err(|_| disagreement(folder, &entry.name))?;
    let whole = |pieces| Ok(entry.item(Value::Tensor(coverage::assemble(folder, &entry.name, dtype, shape, pieces)?)));
    let item = whole(replicas::merge(folder, &entry.name, &pieces))?;
    let is_whole = |pieces: &Vec<(Region, Tensor)>| matches!(&pieces[..], [(place, _)] if place.extent == *shape);
    if pieces.len() == 1 || !pieces.iter().all(is_whole) || !may_vary(&item) {
        return Ok(vec![item]);
    }
    let (first, mut items) = (&pieces[0][0].1, vec![whole(pieces[0].clone())?]);
    for ((rank, _), own) in copies.iter().zip(&pieces).skip(1) {
        if !replicas::are_small_and_equal(first, &own[0].1)? {
            items.push(of_rank(whole(own.clone())?, *rank));
        }
    }
    Ok(items)
}

fn disagreement(folder: &str, name: &str) -> Fault {
    contradiction(folder, format_args!("its ranks give {name} different types or shapes"))
}
