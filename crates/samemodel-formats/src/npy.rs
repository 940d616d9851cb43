//! NumPy's .npy files and .npz archives.

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Dims, Dtype, Item, Model, Plain, Storage, Tensor, Value, View, row_major_strides};

use super::zip::Archive;
use crate::{ArchiveFormat, Format, Parsed, Signature};

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Npy,
    recognises: |head| head.starts_with(b"\x93NUMPY"),
    read: |file, _| Ok(Parsed::new("npy", read_array(file)?)),
};

pub(crate) const ARCHIVE: ArchiveFormat =
    ArchiveFormat { recognises, read: |archive| Ok(Parsed::new("npz", read_archive(archive)?)) };

#[derive(Clone, Copy)]
pub struct ElementType {
    pub dtype: Dtype,
    big_endian: bool,
}

impl ElementType {
    /// From a descriptor such as `<f4`.
    pub fn parse(descriptor: &str) -> Option<Self> {
        let dtype = match descriptor.trim_start_matches(['<', '>', '|', '=']) {
            "b1" => Dtype::Bool,
            "u1" => Dtype::U8,
            "u2" => Dtype::U16,
            "u4" => Dtype::U32,
            "u8" => Dtype::U64,
            "i1" => Dtype::I8,
            "i2" => Dtype::I16,
            "i4" => Dtype::I32,
            "i8" => Dtype::I64,
            "f2" => Dtype::F16,
            "f4" => Dtype::F32,
            "f8" => Dtype::F64,
            "c8" => Dtype::C64,
            "c16" => Dtype::C128,
            "ml_dtypes.bfloat16" => Dtype::Bf16,
            _ => return None,
        };
        Some(Self { dtype, big_endian: descriptor.starts_with('>') })
    }

    /// From a name such as `float32`, which NumPy, JAX and PyTorch spell alike.
    pub fn named(name: &str) -> Option<Self> {
        crate::dtype_names::dtype_named(&format!("torch.{name}")).map(|dtype| Self { dtype, big_endian: false })
    }

    pub fn array(self, name: &str, shape: Dims, is_fortran: bool, bytes: Bytes, offset: u64) -> Result<Tensor> {
        let reversed = |dims: &[u64]| -> Dims { dims.iter().rev().copied().collect() };
        let strides =
            if is_fortran { reversed(&row_major_strides(&reversed(&shape))) } else { row_major_strides(&shape) };
        let storage = Storage { big_endian: self.big_endian, ..Storage::little_endian(bytes) };
        Tensor::stored(name, self.dtype, shape, View { storage, offset, strides })
    }
}

fn recognises(archive: &Archive) -> bool {
    archive.records().next().is_some() && archive.records().all(|(path, _)| path.ends_with(".npy"))
}

fn read_archive(archive: &Archive) -> Result<Model> {
    let mut text_bytes = 0;
    let item = |(path, record): (&str, &Bytes)| {
        let name = path.strip_suffix(".npy").unwrap_or(path);
        let value = read_value(name, record)?;
        text_bytes += if value.tensor().is_none() { record.len() } else { 0 };
        limits::NAME_BYTES.check(archive.name(), text_bytes).map(|()| Item::new(name.to_owned(), value))
    };
    archive.records().map(item).collect::<Result<_>>().map(Model::of)
}

/// The one array of a .npy file has no name.
fn read_array(file: &Bytes) -> Result<Model> {
    Ok(Model::of(vec![Item::new(String::new(), read_value("the array", file)?)]))
}

fn read_value(name: &str, file: &Bytes) -> Result<Value> {
    let damaged = || Fault::damaged(file.name(), format_args!("the NumPy header of {name} cannot be read"));
    let (header_start, header_len) = match file.read_array::<12>(0)? {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, low, high, ..] => (10, u16::from_le_bytes([low, high]).into()),
        [0x93, b'N', b'U', b'M', b'P', b'Y', 2 | 3, _, length @ ..] => (12, u32::from_le_bytes(length).into()),
        _ => return Err(damaged()),
    };
    let header = file.read_vec(header_start, header_len, limits::HEADER_BYTES)?;
    let header = String::from_utf8_lossy(&header).replace('"', "'");
    let (descriptor, is_fortran, shape) = parse_header(&header).ok_or_else(damaged)?;
    let data_start = header_start + header_len;
    let Some(element) = ElementType::parse(descriptor) else {
        if descriptor.get(1..2).is_some_and(|kind| "US".contains(kind)) {
            let mut text = file.read_vec(data_start, file.len() - data_start, limits::NAME_BYTES)?;
            if descriptor.starts_with(">U") {
                text.chunks_exact_mut(4).for_each(<[u8]>::reverse);
            }
            let descriptor = descriptor.replace(">U", "<U");
            let layout = format!("{descriptor} {is_fortran} {shape:?}").into_bytes();
            return Ok(Value::Plain(Plain::Bytes([layout, text].concat().into())));
        }
        return Ok(Value::Tensor(Tensor::unread(format!("its NumPy dtype {descriptor} is not supported"))));
    };
    Tensor::check_shape(file.name(), name, element.dtype, &shape)?;
    let data_len = shape.iter().product::<u64>() * element.dtype.width() as u64;
    file.check_range(data_start, data_len)?;
    if data_start + data_len < file.len() {
        return Err(Fault::unsupported(
            file.name(),
            format_args!("more data follows {name}, and would not be compared. Save one array to a file."),
        ));
    }
    element.array(name, shape, is_fortran, file.clone(), data_start).map(Value::Tensor)
}

/// The header is a Python dict literal with three keys.
fn parse_header(header: &str) -> Option<(&str, bool, Dims)> {
    let value = |key: &str| Some(header.rsplit_once(key)?.1.trim_start().strip_prefix(':')?.trim_start());
    let descriptor =
        value("'descr'")?.strip_prefix('\'').map_or(Some("(structured)"), |rest| rest.split('\'').next())?;
    let dims = value("'shape'")?.strip_prefix('(')?.split_once(')')?.0;
    let dims = dims.split(',').map(|dim| dim.trim().trim_end_matches('L')).filter(|dim| !dim.is_empty());
    Some((
        descriptor,
        value("'fortran_order'")?.starts_with("True"),
        dims.map(|dim| dim.parse().ok()).collect::<Option<_>>()?,
    ))
}
