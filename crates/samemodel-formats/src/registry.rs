//! Every format, and how it is found: by its first bytes, by its extension, or by the names in a folder.

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::Result;
use samemodel_tensor::model::Item;

use crate::zip::Archive;
use crate::{Parsed, Signature, distributed, gguf, npy, onnx, pt2, safetensors, torch, zip};

/// Tried in this order. safetensors is first, because the length of its header can begin like any other signature.
const REGISTRY: &[Row] = &[
    Row::File(safetensors::FORMAT, Family::Safetensors, &["safetensors", "sft"]),
    Row::File(zip::FORMAT, Family::Torch, &[]),
    Row::Archive(pt2::FORMAT, Family::Torch, &["pt2"]),
    Row::Archive(torch::ARCHIVE, Family::Torch, &["bin", "pt", "pth", "ckpt"]),
    Row::Archive(npy::ARCHIVE, Family::Numpy, &["npz"]),
    Row::File(npy::FORMAT, Family::Numpy, &["npy"]),
    Row::File(torch::PICKLE, Family::Torch, &["pkl"]),
    Row::File(gguf::FORMAT, Family::Gguf, &["gguf"]),
    Row::File(onnx::FORMAT, Family::Onnx, &["onnx"]),
    Row::Folder(distributed::FORMAT),
];

/// A format with the extensions by which a folder's files are taken for weights, and their family.
enum Row {
    File(Format, Family, &'static [&'static str]),
    Archive(ArchiveFormat, Family, &'static [&'static str]),
    Folder(FolderFormat),
}

/// Formats that one loader reads alike, in the order in which loaders prefer them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// All the files of a [`FolderFormat`], as one set.
    Distributed,
    Safetensors,
    Torch,
    Numpy,
    /// Read only from a folder that holds nothing else.
    Onnx,
    /// Read only from a folder that holds nothing else.
    Gguf,
}

impl Family {
    pub fn of_extension(extension: &str) -> Option<Self> {
        REGISTRY.iter().find_map(|row| match row {
            Row::File(_, family, extensions) | Row::Archive(_, family, extensions) => {
                extensions.iter().any(|known| known.eq_ignore_ascii_case(extension)).then_some(*family)
            }
            Row::Folder(_) => None,
        })
    }
}

/// One file.
pub(crate) struct Format {
    pub signature: Signature,
    /// From the first bytes of a file.
    pub recognises: fn(&[u8]) -> bool,
    /// The folder is where the file's side files are.
    pub read: fn(&Bytes, Option<&Folder>) -> Result<Parsed>,
}

impl Format {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        REGISTRY.iter().filter_map(|row| if let Row::File(format, ..) = row { Some(format) } else { None })
    }
}

/// The records of a zip archive.
pub(crate) struct ArchiveFormat {
    pub recognises: fn(&Archive) -> bool,
    pub read: fn(&Archive) -> Result<Parsed>,
}

impl ArchiveFormat {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        REGISTRY.iter().filter_map(|row| if let Row::Archive(format, ..) = row { Some(format) } else { None })
    }
}

/// What a file is to a checkpoint of many files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// It leads to the others, so naming it opens the checkpoint.
    Entry,
    /// It cannot be read without the others.
    Part,
    /// One rank's share, in a format of its own.
    Share,
}

/// Says which tensors a rank may keep to itself, under a name that the others use too.
pub type MayVary = fn(&Item) -> bool;

/// A checkpoint of many files.
pub struct FolderFormat {
    pub name: &'static str,
    /// From a file's name.
    pub(crate) role: fn(&str) -> Option<Role>,
    /// Whether an entry that stands alone in its folder is of this format, since other programs use such names too.
    pub is_entry: fn(&Bytes, &Folder) -> Result<bool>,
    /// Takes the names that have a role, with any entry first. The result's side files are all that were read.
    pub read: fn(&Folder, &[String], MayVary) -> Result<Parsed>,
}

impl FolderFormat {
    /// The format that the file at `path` is part of, going by its name.
    pub fn of(path: &str) -> Option<(&'static Self, Role)> {
        let name = path.rsplit(['/', '\\']).next()?;
        REGISTRY.iter().find_map(|row| if let Row::Folder(it) = row { Some((it, (it.role)(name)?)) } else { None })
    }
}
