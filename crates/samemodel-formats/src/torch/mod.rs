//! PyTorch's files: `torch.save` in its zip and legacy forms, TorchScript, and plain pickles.

mod flatten;
mod legacy;
mod modules;
mod numpy;
mod plain;
mod rebuild;
mod storage;

use samemodel_base::bytes::{Bytes, Cursor};
use samemodel_base::fault::{Fault, Result};
use samemodel_tensor::model::{Model, Tensor};

use super::zip::Archive;
use super::{Parsed, pickle};
use crate::{ArchiveFormat, Format, Signature};
use storage::Storages;

pub(crate) const PICKLE: Format = Format {
    signature: Signature::Pickle,
    recognises: |head| {
        // The number is the first pickle of a legacy checkpoint at protocols 0 and 1.
        let starts: [&[u8]; 4] = [b"L119547037146038801333356", b"ccollections\n", b"ccopy_reg\n", b"ctorch"];
        matches!(head, [0x80, 2..=5, ..] | [b'}' | b']', b'q', ..] | [b'(', b'd' | b'l', b'p', ..])
            || starts.iter().any(|start| head.starts_with(start))
    },
    read: |file, _| read_pickle(file),
};

pub(crate) const ARCHIVE: ArchiveFormat = ArchiveFormat { recognises, read: read_archive };

fn recognises(archive: &Archive) -> bool {
    ["data.pkl", "version", ".data/version", "byteorder"].iter().any(|record| archive.get(&[record]).is_some())
}

pub fn read_archive(archive: &Archive) -> Result<Parsed> {
    let mut model = read_record(archive, "data")?;
    if archive.get(&["constants.pkl"]).is_none() {
        return Ok(Parsed::new("torch", model));
    }
    // Freezing moves the weights here; otherwise these are only literals of the code.
    let mut constants = read_record(archive, "constants")?;
    let is_frozen = model.tensors().next().is_none();
    constants.items.retain(|item| item.tensor().is_some());
    constants.items.iter_mut().for_each(|item| item.incidental = !is_frozen);
    model.absorb("constants.", constants);
    Ok(Parsed::new("torchscript", model))
}

/// Reads `STEM.pkl`, whose storages are in the folder `STEM`.
fn read_record(archive: &Archive, stem: &str) -> Result<Model> {
    let record = archive.get(&[stem, ".pkl"]);
    let record = record.ok_or_else(|| Fault::damaged(archive.name(), format_args!("it has no {stem}.pkl")))?;
    let (heap, root) = pickle::load(&mut Cursor::new(record.clone()))?;
    let storages = Storages::Archive { archive, folder: stem, big_endian: archive.is_big_endian()? };
    flatten::flatten(archive.name(), &heap, root, &storages)
}

pub fn read_live(pickle: Bytes, tensors: &[Tensor]) -> Result<Model> {
    let (heap, root) = pickle::load(&mut Cursor::new(pickle.clone()))?;
    flatten::flatten(pickle.name(), &heap, root, &Storages::Live(tensors))
}

pub fn read_pickle(file: &Bytes) -> Result<Parsed> {
    let legacy::Contents { heap, root, storages, is_legacy } = legacy::read(file)?;
    let model = flatten::flatten(file.name(), &heap, root, &storages)?;
    Ok(Parsed::new(if is_legacy { "torch-legacy" } else { "pickle" }, model))
}
