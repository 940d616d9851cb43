//! What the formats that spread a model over many files share.

use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::bytes::{Bytes, Cursor, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Item, Model, Number, Tensor, Value};

use crate::Parsed;

/// Runs in parallel, but returns the first error in input order, so that reports are deterministic.
pub fn in_order<T: Sync, U: Send>(inputs: &[T], work: impl Fn(&T) -> Result<U> + Sync + Send) -> Result<Vec<U>> {
    inputs.par_iter().map(work).collect::<Vec<_>>().into_iter().collect()
}

/// `model-00001-of-00003` gives `model` and 3.
pub fn without_shard_number(part: &str) -> Option<(&str, u32)> {
    let (front, count) = part.rsplit_once("-of-")?;
    let (rest, number) = front.rsplit_once('-')?;
    number.parse::<u32>().ok().and(count.parse().ok()).map(|count| (rest, count))
}

/// Opens the ranks' files, or names all that are lost.
pub(crate) fn open_ranks(folder: &Folder, names: &[impl AsRef<str> + Sync]) -> Result<Vec<Bytes>> {
    let opened = in_order(names, |name| folder.open_if_present(name.as_ref()))?;
    let (files, lost): (Vec<_>, Vec<_>) =
        names.iter().zip(opened).map(|(name, file)| file.ok_or(name)).partition_result();
    if lost.is_empty() { Ok(files) } else { Err(lost_rank(folder, &lost)) }
}

pub(crate) fn lost_rank(folder: &Folder, files: &[impl AsRef<str>]) -> Fault {
    let (folder, files) = (folder.name(), names::first_few(files));
    let advice = "Copy the files of every rank into it; each node may have saved to its own disk";
    Fault::broken(Code::LostShard, format!("{folder} has lost a rank: it lacks {files}. {advice}."))
}

pub(crate) fn contradiction(folder: &str, detail: impl std::fmt::Display) -> Fault {
    let advice = "Its files may come from different saves: copy or save the checkpoint again";
    Fault::broken(Code::Chunks, format!("{folder} contradicts itself: {detail}. {advice}."))
}

pub(crate) fn training_state_unread(folder: &Folder) -> (Code, String) {
    let message = format!("Not read in {}: the training state. `compare --all-files` reads it.", folder.name());
    (Code::SkippedFile, message)
}

/// A whole number that is not negative. A flag is 0 or 1.
pub(crate) fn count_of(item: &Item) -> Option<u64> {
    match &item.value {
        Value::Plain(plain) if let Some(Number::Integer(count)) = plain.number() => count.try_into().ok(),
        _ => None,
    }
}

pub(crate) fn count_at(model: &Model, name: &str) -> Option<u64> {
    count_of(model.items.iter().find(|item| item.name == name)?)
}

/// The bytes that a tensor views, if they carry a checksum.
pub(crate) fn record(tensor: &Tensor) -> Option<Bytes> {
    tensor.storage().filter(|record| record.checksum().is_some()).cloned()
}

/// The CRC-32 of a blob that is read outside the `Meter`.
pub(crate) fn checksum(file: &Bytes) -> Result<u32> {
    let (mut input, mut hasher) = (Cursor::new(file.clone()), crc32fast::Hasher::new());
    while input.position() < file.len() {
        hasher.update(input.take((file.len() - input.position()).min(64 << 10) as usize)?);
    }
    Ok(hasher.finalize())
}

impl Parsed {
    pub(crate) fn note_uncounted_ranks(&mut self, folder: &Folder, count: usize) {
        let message = format!(
            "{} holds the files of {}. They do not record how many ranks saved, so a later one may be lost.",
            folder.name(),
            names::counted(count, "rank")
        );
        self.notes.push((Code::UncountedRanks, message));
    }
}
