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

/// A dtype by its name in Python, such as `torch.float32`.
pub fn dtype_named(name: &str) -> Option<Dtype> {
    Some(match name.strip_prefix("torch.")? {
        "bool" => Dtype::Bool,
        "uint8" => Dtype::U8,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        "int8" => Dtype::I8,
        "int16" => Dtype::I16,
        "int32" => Dtype::I32,
        "int64" => Dtype::I64,
        "float16" => Dtype::F16,
        "bfloat16" => Dtype::Bf16,
        "float32" => Dtype::F32,
        "float64" => Dtype::F64,
        "float8_e4m3fn" => Dtype::F8E4m3,
        "float8_e4m3fnuz" => Dtype::F8E4m3Uz,
        "float8_e5m2" => Dtype::F8E5m2,
        "float8_e5m2fnuz" => Dtype::F8E5m2Uz,
        "float8_e5m3fnu" => Dtype::F8E5m3,
        "float8_e8m0fnu" => Dtype::F8E8m0,
        "float4_e2m1fn_x2" => Dtype::F4Pairs,
        "complex32" => Dtype::C32,
        "bcomplex32" => Dtype::Bc32,
        "complex64" => Dtype::C64,
        "complex128" => Dtype::C128,
        "bits8" => Dtype::Bits8,
        "bits16" => Dtype::Bits16,
        "bits1x8" => Dtype::Bits1x8,
        "bits2x4" => Dtype::Bits2x4,
        "bits4x2" => Dtype::Bits4x2,
        _ => return None,
    })
}
