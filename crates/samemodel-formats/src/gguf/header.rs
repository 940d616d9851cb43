//! The front of a GGUF file: its keys and values, and where each tensor lies.

use samemodel_base::bytes::{Bytes, Cursor};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Datum, Dims, Dtype, List, Metadata, Plain, Texts};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// A key's length, a type and one byte.
const LEAST_PAIR_BYTES: u64 = 13;
/// A name's length, a rank, a type and an offset.
const LEAST_TENSOR_BYTES: u64 = 24;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<Described>,
    pub big_endian: bool,
    /// The offset of the padding before the data.
    pub end: u64,
}

pub struct Described {
    pub name: String,
    /// Outermost first, which is the reverse of the stored order.
    pub shape: Dims,
    pub type_id: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub fn read(file: &Bytes) -> Result<Header> {
    let mut reader = Reader { cursor: Cursor::new(file.clone()), file: file.name(), big_endian: false, values: 0 };
    reader.cursor.skip(4)?;
    let stated = reader.u32()?;
    reader.big_endian = stated & 0xffff == 0;
    let version = if reader.big_endian { stated.swap_bytes() } else { stated };
    if !matches!(version, 2 | 3) {
        let detail = format!("this is GGUF version {version}, and only 2 and 3 are read. Convert the model again.");
        return Err(Fault::unsupported(file.name(), detail));
    }
    let tensor_count = reader.count("tensors", LEAST_TENSOR_BYTES)?;
    let pair_count = reader.count("metadata keys", LEAST_PAIR_BYTES)?;
    limits::ENTRIES.check(file.name(), tensor_count.max(pair_count))?;

    let mut metadata = Metadata { file: file.name().to_owned(), ..Metadata::default() };
    for _ in 0..pair_count {
        let (key, kind) = (reader.name()?, reader.u32()?);
        if metadata.values.contains_key(&key) {
            return Err(reader.damaged(format_args!("it has the metadata key {key} twice")));
        }
        let value = reader.value(&key, kind, 0)?;
        metadata.values.insert(key, value);
    }
    let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
    Ok(Header { metadata, tensors, big_endian: reader.big_endian, end: reader.cursor.position() })
}

struct Reader<'a> {
    cursor: Cursor,
    file: &'a str,
    big_endian: bool,
    /// How many items of arrays have been announced.
    values: u64,
}

impl Reader<'_> {
    fn damaged(&self, detail: std::fmt::Arguments) -> Fault {
        Fault::damaged(self.file, detail)
    }

    /// The next `width` bytes, at most eight, in little-endian order.
    fn word(&mut self, width: usize) -> Result<[u8; 8]> {
        let mut word = [0; 8];
        word[..width].copy_from_slice(self.cursor.take(width)?);
        if self.big_endian {
            word[..width].reverse();
        }
        Ok(word)
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u64::from_le_bytes(self.word(4)?) as u32)
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.word(8)?))
    }

    /// A number of things, which the rest of the file must have room for.
    fn count(&mut self, what: &str, least_bytes: u64) -> Result<u64> {
        let count = self.u64()?;
        let left = self.cursor.blob().len() - self.cursor.position();
        if count > left / least_bytes {
            let detail = format!("its header announces {count} {what} where {left} bytes are left");
            // No header was ever that long, so more of the file would not help.
            let is_absurd = count > limits::HEADER_BYTES.most / least_bytes;
            return Err(if is_absurd {
                Fault::damaged(self.file, detail)
            } else {
                Fault::truncated(self.file, detail)
            });
        }
        Ok(count)
    }

    fn bytes(&mut self) -> Result<&[u8]> {
        let length = self.count("bytes of text", 1)?;
        limits::HEADER_BYTES.check(self.file, self.cursor.position() + length)?;
        self.cursor.take(length as usize)
    }

    fn name(&mut self) -> Result<String> {
        let start = self.cursor.position();
        String::from_utf8(self.bytes()?.to_vec())
            .map_err(|_| self.damaged(format_args!("the name at byte {start} is not UTF-8")))
    }

    fn value(&mut self, key: &str, kind: u32, depth: u64) -> Result<Datum> {
        let plain = match (kind, scalar_dtype(kind)) {
            (ARRAY, _) => return self.array(key, depth),
            (STRING, _) => return self.bytes().map(Datum::of_text),
            (_, Some(Dtype::Bool)) => Plain::Bool(self.cursor.byte()? != 0),
            (_, Some(dtype)) => Plain::Number(dtype.number(&self.word(dtype.width())?[..dtype.width()])),
            (_, None) => return Err(self.damaged(format_args!("{key} has the unknown value type {kind}"))),
        };
        Ok(Datum::One(plain))
    }

    fn array(&mut self, key: &str, depth: u64) -> Result<Datum> {
        limits::NESTING.check(self.file, depth)?;
        let kind = self.u32()?;
        let least_bytes = scalar_dtype(kind).map_or(8, |dtype| dtype.width() as u64);
        let count = self.count(&format!("items in {key:.80}"), least_bytes)?;
        self.values += count;
        limits::METADATA_VALUES.check(self.file, self.values)?;
        Ok(Datum::List(match scalar_dtype(kind) {
            None if kind == STRING => {
                let mut texts = Texts::with_capacity(count as usize);
                for _ in 0..count {
                    texts.write(self.bytes()?);
                    texts.end();
                }
                List::Texts(texts)
            }
            Some(dtype) if dtype != Dtype::Bool => {
                let mut bytes = self.cursor.take(count as usize * dtype.width())?.to_vec();
                if self.big_endian {
                    bytes.chunks_exact_mut(dtype.width()).for_each(<[u8]>::reverse);
                }
                List::Numbers(dtype, bytes)
            }
            _ => List::Other((0..count).map(|_| self.value(key, kind, depth + 1)).collect::<Result<_>>()?),
        }))
    }

    fn tensor(&mut self) -> Result<Described> {
        let (name, rank) = (self.name()?, self.u32()?);
        if u64::from(rank) > limits::RANK.most {
            return Err(self.damaged(format_args!("{name} is said to have {rank} dimensions")));
        }
        let mut shape: Dims = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        shape.reverse();
        Ok(Described { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}

fn scalar_dtype(kind: u32) -> Option<Dtype> {
    Some(match kind {
        0 => Dtype::U8,
        1 => Dtype::I8,
        2 => Dtype::U16,
        3 => Dtype::I16,
        4 => Dtype::U32,
        5 => Dtype::I32,
        6 => Dtype::F32,
        7 => Dtype::Bool,
        10 => Dtype::U64,
        11 => Dtype::I64,
        12 => Dtype::F64,
        _ => return None,
    })
}
