//! What a checkpoint holds besides its tensors: steps, learning rates, and any pickled object.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Item, Plain, Value};

use super::ranks::Ranks;
use super::{Entry, chunk, of_rank, replicas};

/// The limits of one pickle, applied to all of a checkpoint's together.
pub struct Budget<'a> {
    folder: &'a str,
    items: AtomicU64,
    bytes: AtomicU64,
}

impl<'a> Budget<'a> {
    pub fn new(folder: &'a str) -> Self {
        Self { folder, items: AtomicU64::new(0), bytes: AtomicU64::new(0) }
    }

    fn spend(&self, item: Item) -> Result<Item> {
        let bytes = item.name.len() + if let Value::Plain(plain) = &item.value { plain.size() } else { 0 };
        limits::ENTRIES.check(self.folder, self.items.fetch_add(1, Relaxed))?;
        limits::NAME_BYTES.check(self.folder, self.bytes.fetch_add(bytes as u64, Relaxed)).map(|()| item)
    }
}

/// The items of one value and its checksummed records. Where a rank's copy differs from the first, both are kept.
pub fn read(copies: &[(usize, &Entry)], ranks: &Ranks, budget: &Budget) -> Result<(Vec<Item>, Vec<Bytes>)> {
    let (mut items, mut records) = (Vec::<Item>::new(), Vec::new());
    let mut of_first = HashMap::default();
    let addressed = copies.iter().filter_map(|&(rank, entry)| Some((rank, entry, entry.address()?)));
    for (turn, (rank, entry, address)) in addressed.enumerate() {
        let mut parsed = chunk::read_archive(&ranks.value(address)?, &entry.name)?;
        records.append(&mut parsed.records);
        if parsed.model.items.is_empty() {
            parsed.model.items.push(Item::new(String::new(), Value::Plain(Plain::symbol("empty"))));
        }
        for item in parsed.model.items.into_iter().map(|item| placed(entry, item)) {
            if turn == 0 {
                of_first.extend((copies.len() > 1).then(|| (item.name.clone(), items.len())));
                items.push(budget.spend(item)?);
            } else if !of_first.get(&item.name).map_or(Ok(false), |&at| are_equal(&items[at].value, &item.value))? {
                items.push(budget.spend(of_rank(item, rank))?);
            }
        }
    }
    Ok((items, records))
}

fn placed(entry: &Entry, item: Item) -> Item {
    match item.name.is_empty() {
        true => Item { name: entry.name.clone(), key_start: entry.key_start, ..item },
        false => {
            let key_start = entry.name.len() + 1 + item.key_start;
            Item { name: format!("{}.{}", entry.name, item.name), key_start, ..item }
        }
    }
}

fn are_equal(one: &Value, other: &Value) -> Result<bool> {
    match (one, other) {
        (Value::Plain(one), Value::Plain(other)) => Ok(one == other),
        (Value::Tensor(one), Value::Tensor(other)) if one.dtype == other.dtype && one.lines_up_with(other) => {
            replicas::are_small_and_equal(one, other)
        }
        _ => Ok(false),
    }
}
