//! GGUF: typed metadata, a table of tensors, then their data, each padded to one alignment.

mod header;

use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::{BlockType, Dtype, Item, Model, Storage, Tensor, Value, View, row_major_strides};

use self::header::{Described, Header};
use crate::{Format, Parsed, Signature};

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Gguf,
    recognises: |head| head.starts_with(b"GGUF"),
    read: |file, _| Ok(Parsed::new("gguf", read(file)?)),
};

const USUAL_ALIGNMENT: u64 = 32;

pub fn read(file: &Bytes) -> Result<Model> {
    let Header { metadata, tensors, big_endian, end } = header::read(file)?;
    let alignment = match metadata.get("general.alignment") {
        None => USUAL_ALIGNMENT,
        Some(stated) => {
            stated.count().filter(|it| it.is_power_of_two() && *it <= u32::MAX.into()).ok_or_else(|| {
                Fault::damaged(file.name(), format_args!("general.alignment is {stated}, which is no power of two"))
            })?
        }
    };
    if let Some(repeated) = tensors.iter().map(|tensor| &tensor.name).duplicates().next() {
        let message = format!("{} holds two tensors named {repeated}. Convert the model again.", file.name());
        return Err(Fault::broken(Code::DuplicateName, message));
    }
    let start = end.next_multiple_of(alignment);
    let mut data = Data { file, start, alignment, big_endian, next: 0, is_next_known: true };
    let item = |described: Described| Ok(Item::new(described.name.clone(), Value::Tensor(data.tensor(described)?)));
    let items = tensors.into_iter().map(item).collect::<Result<_>>()?;
    Ok(Model { metadata: Some(Arc::new(metadata)), ..Model::of(items) })
}

#[derive(Clone, Copy)]
enum Encoding {
    Plain(Dtype),
    Blocks(BlockType),
}

impl Encoding {
    fn of(type_id: u32) -> Option<Self> {
        let dtype = match type_id {
            0 => Dtype::F32,
            1 => Dtype::F16,
            24 => Dtype::I8,
            25 => Dtype::I16,
            26 => Dtype::I32,
            27 => Dtype::I64,
            28 => Dtype::F64,
            30 => Dtype::Bf16,
            _ => return BlockType::of_ggml_id(type_id).map(Self::Blocks),
        };
        Some(Self::Plain(dtype))
    }

    fn bytes_for(self, elements: u64) -> u64 {
        match self {
            Self::Plain(dtype) => elements * dtype.width() as u64,
            Self::Blocks(kind) => elements / kind.elements() * kind.bytes(),
        }
    }
}

/// The data section, taken from front to back.
struct Data<'a> {
    file: &'a Bytes,
    start: u64,
    alignment: u64,
    big_endian: bool,
    /// Where the next tensor starts or, after one of an unknown size, the earliest that it may.
    next: u64,
    is_next_known: bool,
}

impl Data<'_> {
    fn tensor(&mut self, Described { name, shape, type_id, offset }: Described) -> Result<Tensor> {
        let (file, encoding) = (self.file.name(), Encoding::of(type_id));
        // As in ggml, which loads no file with a gap or an overlap.
        if offset < self.next || self.is_next_known && offset > self.next {
            let detail = format!("{name} is said to start at byte {offset} of the data, not at {}", self.next);
            return Err(Fault::damaged(file, detail));
        }
        Tensor::check_shape(file, &name, Dtype::F64, &shape)?;
        let length = encoding.map_or(0, |encoding| encoding.bytes_for(shape.iter().product()));
        let first = self.start.saturating_add(offset);
        if first.saturating_add(length) > self.file.len() {
            let detail = format!("it ends at byte {}, before the end of {name}", self.file.len());
            return Err(Fault::truncated(file, detail));
        }
        (self.next, self.is_next_known) = ((offset + length).next_multiple_of(self.alignment), encoding.is_some());

        match encoding {
            None => Ok(Tensor::unread(format!("its ggml type {type_id} is not known"))),
            Some(Encoding::Blocks(kind)) if self.big_endian => {
                Ok(Tensor::unread(format!("its {} blocks are big-endian", kind.name)))
            }
            Some(Encoding::Blocks(kind)) => Tensor::of_blocks(&name, kind, shape, self.file.clone(), first),
            Some(Encoding::Plain(dtype)) => {
                let storage = Storage { big_endian: self.big_endian, ..Storage::little_endian(self.file.clone()) };
                let view = View { storage, offset: first, strides: row_major_strides(&shape) };
                Tensor::stored(&name, dtype, shape, view)
            }
        }
    }
}
