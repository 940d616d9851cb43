//! `torch.distributed.checkpoint`: tables that say which chunk of which tensor lies where in the ranks' files.

mod chunk;
mod coverage;
mod folder;
mod metadata;
mod ranks;
mod replicas;
mod self_described;
mod values;

use std::sync::Arc;

use itertools::Itertools;
pub use metadata::read as read_metadata;
use ranks::Ranks;
use rayon::prelude::*;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dims, Dtype, Item, Model, Region, Tensor, Value};

use super::{MayVary, Parsed};
pub(crate) use folder::FORMAT;

/// What one metadata file says.
pub struct Table {
    entries: Vec<Entry>,
    /// Each file that it names, with every range that it claims there.
    files: Vec<(Arc<str>, Vec<Address>)>,
}

impl Table {
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|(name, _)| &**name)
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
    /// Without the empty ones.
    chunks: Vec<(Region, Address)>,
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
pub fn join(folder: &str, tables: &[Table], files: Vec<(&str, Bytes)>, may_vary: MayVary) -> Result<Parsed> {
    let ranks = Ranks::open(tables, &files)?;
    let entries = tables.iter().enumerate().flat_map(|(rank, table)| table.entries.iter().map(move |it| (rank, it)));
    let copies = names::group_by(entries, |&(_, entry)| &entry.name);
    let budget = values::Budget::new(folder);
    let read = |copies: &Vec<(usize, &Entry)>| match copies.iter().all(|(_, entry)| entry.address().is_some()) {
        true => values::read(copies, &ranks, &budget),
        false => Ok((tensor_items(folder, copies, &ranks, may_vary)?, Vec::new())),
    };
    let mut parsed = Parsed::new(FORMAT.name, Model { hides_ties: true, ..Model::default() });
    for read in copies.par_iter().map(read).collect::<Vec<_>>() {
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

fn tensor_items(folder: &str, copies: &[(usize, &Entry)], ranks: &Ranks, may_vary: MayVary) -> Result<Vec<Item>> {
    let entry = copies[0].1;
    let (mut pieces, mut forms) = (Vec::new(), Vec::new());
    for (_, Entry { name, content, .. }) in copies {
        let chunked = match content {
            Content::Tensor(chunked) => chunked,
            Content::Unread(reason) => return Ok(vec![entry.item(Value::Tensor(Tensor::unread(&**reason)))]),
            Content::Value(_) => return Err(disagreement(folder, name)),
        };
        forms.push((chunked.dtype, &chunked.shape));
        pieces.push(ranks.chunks(name, chunked)?);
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

fn contradiction(folder: &str, detail: impl std::fmt::Display) -> Fault {
    let advice = "Its files may come from different saves: copy or save the checkpoint again";
    Fault::broken(Code::Chunks, format!("{folder} contradicts itself: {detail}. {advice}."))
}
