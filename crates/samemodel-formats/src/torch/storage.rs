//! Persistent ids, and PyTorch's names for dtypes.

use foldhash::HashMap;
use samemodel_base::bytes::Bytes;
use samemodel_tensor::model::{Dtype, Storage, Tensor};

use crate::pickle::{Heap, Object};
use crate::zip::Archive;

/// Where the storages of one pickle are.
pub enum Storages<'a> {
    Archive {
        archive: &'a Archive,
        folder: &'a str,
        big_endian: bool,
    },
    Listed(HashMap<String, Bytes>),
    /// Of a model in memory, whose persistent ids are the numbers of whole tensors.
    Live(&'a [Tensor]),
}

impl Storages<'_> {
    pub fn get(&self, key: &str) -> Option<Storage> {
        match self {
            Self::Archive { archive, folder, big_endian } => {
                let bytes = archive.get(&[folder, "/", key])?.clone();
                Some(Storage { big_endian: *big_endian, ..Storage::little_endian(bytes) })
            }
            Self::Listed(storages) => storages.get(key).cloned().map(Storage::little_endian),
            Self::Live(_) => None,
        }
    }
}

pub struct StorageId<'a> {
    pub key: &'a str,
    /// The class without its module, such as `FloatStorage`.
    pub class: &'a str,
    pub count: u64,
    /// For a legacy view of a larger storage, where it starts, in elements.
    pub first: u64,
}

impl<'a> StorageId<'a> {
    pub fn parse(heap: &'a Heap, id: Object) -> Option<Self> {
        let [kind, class, key, _device, count, view @ ..] = heap.sequence(id)? else { return None };
        let first = match view.first().and_then(|&view| heap.sequence(view)) {
            Some(&[_key, first, _count]) => heap.count(first)?,
            _ => 0,
        };
        let class = heap.global(*class)?.rsplit('.').next()?;
        (heap.text(*kind)? == "storage").then_some(Self {
            key: heap.text(*key)?,
            class,
            count: heap.count(*count)?,
            first,
        })
    }

    /// The type of the stored elements; for a quantised storage, of its integers.
    pub fn dtype(&self) -> Option<Dtype> {
        Some(match self.class.strip_suffix("Storage")? {
            "Double" => Dtype::F64,
            "Float" => Dtype::F32,
            "Half" => Dtype::F16,
            "BFloat16" => Dtype::Bf16,
            "Long" => Dtype::I64,
            "Int" | "QInt32" => Dtype::I32,
            "Short" => Dtype::I16,
            "Char" | "QInt8" => Dtype::I8,
            "Byte" | "QUInt8" | "Untyped" | "_Untyped" => Dtype::U8,
            "Bool" => Dtype::Bool,
            "ComplexFloat" => Dtype::C64,
            "ComplexDouble" => Dtype::C128,
            _ => return None,
        })
    }

    pub fn byte_len(&self) -> u64 {
        self.count.saturating_mul(self.dtype().map_or(1, |dtype| dtype.width() as u64))
    }
}
