//! Every format, and how it is found: by its first bytes, by its extension, or by the names in a folder.

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::Result;
use samemodel_tensor::model::Item;

use crate::model_parallel::{megatron, meta};
use crate::zip::Archive;
use crate::{
    Parsed, Signature, distributed, flax, gguf, keras, nemo, npy, onnx, orbax, pt2, safetensors, torch, zero, zip,
};

/// Tried in this order. safetensors is first, because the length of its header can begin like any other signature.
const REGISTRY: &[Row] = &[
    Row::File(safetensors::FORMAT, Family::Safetensors, &["safetensors", "sft"]),
    Row::File(zip::FORMAT, Family::Torch, &[]),
    Row::Archive(pt2::FORMAT, Family::Torch, &["pt2"]),
    Row::Archive(torch::ARCHIVE, Family::Torch, &["bin", "pt", "pth", "ckpt"]),
    Row::Archive(npy::ARCHIVE, Family::Numpy, &["npz"]),
    Row::Archive(keras::ARCHIVE, Family::Other, &["keras"]),
    Row::File(keras::HDF5, Family::Other, &["h5", "hdf5"]),
    Row::NamedFile(nemo::FORMAT, Family::Other, &["nemo"]),
    Row::File(npy::FORMAT, Family::Numpy, &["npy"]),
    Row::File(torch::PICKLE, Family::Torch, &["pkl"]),
    Row::File(gguf::FORMAT, Family::Gguf, &["gguf"]),
    Row::File(onnx::FORMAT, Family::Onnx, &["onnx"]),
    Row::File(flax::FORMAT, Family::Other, &["msgpack"]),
    Row::Folder(distributed::FORMAT),
    Row::Folder(zero::FORMAT),
    Row::Folder(megatron::FORMAT),
    Row::Folder(meta::FORMAT),
    Row::Folder(orbax::FORMAT),
];

/// A format with the extensions by which a folder's files are taken for weights, and their family.
enum Row {
    File(Format, Family, &'static [&'static str]),
    /// Its first bytes are those of any archive, so it must have the extension too.
    NamedFile(Format, Family, &'static [&'static str]),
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
    /// Of a framework whose files no PyTorch loader reads.
    Other,
    /// Read only from a folder that holds nothing else.
    Onnx,
    /// Read only from a folder that holds nothing else.
    Gguf,
}

impl Family {
    pub fn of_extension(extension: &str) -> Option<Self> {
        REGISTRY.iter().find_map(|row| match row {
            Row::File(_, family, extensions)
            | Row::NamedFile(_, family, extensions)
            | Row::Archive(_, family, extensions) => {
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
    /// Those that the file at `path` may have.
    pub fn possible_for(path: &str) -> impl Iterator<Item = &'static Self> {
        let extension = path.rsplit('.').next().unwrap_or_default();
        REGISTRY.iter().filter_map(move |row| match row {
            Row::File(format, ..) => Some(format),
            Row::NamedFile(format, _, extensions) => extensions.contains(&extension).then_some(format),
            Row::Archive(..) | Row::Folder(_) => None,
        })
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
    /// From the name of a file, or that of a subfolder with a slash after it.
    pub(crate) role: fn(&str) -> Option<Role>,
    /// Whether an entry that stands alone in its folder is of this format, since other programs use such names too.
    pub is_entry: fn(&Bytes, &Folder) -> Result<bool>,
    /// Takes the names that have a role, with any entry first. The result's side files are all that were read.
    pub read: fn(&Folder, &[String], MayVary) -> Result<Parsed>,
    /// Its subfolders are its own files, or other steps of the run.
    pub owns_subfolders: bool,
    /// Reading it gives the optimizer's state too. Otherwise `--all-files` reads each rank's file by itself.
    pub holds_all_state: bool,
}

impl FolderFormat {
    /// The format that the file at `path` is part of, going by its name.
    pub fn of(path: &str) -> Option<(&'static Self, Role)> {
        let name = &path[path.trim_end_matches('/').rfind(['/', '\\']).map_or(0, |slash| slash + 1)..];
        REGISTRY.iter().find_map(|row| if let Row::Folder(it) = row { Some((it, (it.role)(name)?)) } else { None })
    }
}
