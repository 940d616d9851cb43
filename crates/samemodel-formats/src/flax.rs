//! Flax's `serialization.to_bytes`: MessagePack whose leaves are arrays in an extension type.

use rmp::Marker;
use samemodel_base::bytes::{Bytes, Cursor, Slice};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Dims, Model, Number, Plain, Tensor, Value};

use crate::npy::ElementType;
use crate::tree::Tree;
use crate::{Format, Parsed, Signature};

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Other("flax"),
    // MessagePack has no magic number, so look for a map whose first key is a name.
    recognises: |head| {
        let ([0x81..=0x8f, key @ 0xa1..=0xbf, rest @ ..] | [0xde, _, _, key @ 0xa1..=0xbf, rest @ ..]) = head else {
            return false;
        };
        let is_name = |name: &[u8]| name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-./~".contains(byte));
        rest.get(..usize::from(key & 0x1f)).is_some_and(is_name)
    },
    read: |file, _| Ok(Parsed::new("flax", read(file)?)),
};

const ARRAY: u8 = 1;
const SCALAR: u8 = 3;
/// The first key of an array over 1 GiB, which is stored in flat pieces.
const CHUNKED: &str = "__msgpack_chunked_array__";

/// One marker, with what belongs to it. The members of a map or a list follow it.
enum Token {
    Plain(Plain),
    Map(u64),
    List(u64),
    Binary(Bytes),
    Extension(u8, Bytes),
}

fn read(file: &Bytes) -> Result<Model> {
    let (mut reader, mut tree) = (Reader::new(file), Tree::new(file.name()));
    reader.visit(String::new(), 0, &mut tree)?;
    if reader.input.position() < file.len() {
        return Err(Fault::unsupported(file.name(), "more data follows its first value, and would not be compared."));
    }
    Ok(tree.into_model())
}

struct Reader {
    input: Cursor,
    text_bytes: u64,
}

impl Reader {
    fn new(bytes: &Bytes) -> Self {
        Self { input: Cursor::new(bytes.clone()), text_bytes: 0 }
    }

    fn malformed(&self) -> Fault {
        Fault::damaged(self.input.blob().name(), "it is not the MessagePack that Flax writes")
    }

    fn visit(&mut self, path: String, depth: u64, tree: &mut Tree) -> Result<()> {
        let (count, is_map) = match self.token()? {
            Token::Map(count @ 1..) => (count, true),
            Token::List(count @ 1..) => (count, false),
            Token::Map(_) | Token::List(_) => return tree.add(path, Value::Plain(Plain::symbol("empty"))),
            Token::Plain(plain) => return tree.add(path, Value::Plain(plain)),
            Token::Binary(bytes) => return tree.add(path, Value::Tensor(Tensor::of_bytes(&bytes)?)),
            Token::Extension(kind, bytes) => {
                let tensor = Self::new(&bytes).array(&path, kind)?;
                return tree.add(path, Value::Tensor(tensor));
            }
        };
        for at in 0..count {
            let key = if is_map { self.key()? } else { at.to_string() };
            if key == CHUNKED && (at, count) == (0, 3) {
                let tensor = self.chunked(&path)?;
                return tree.add(path, Value::Tensor(tensor));
            }
            self.visit(tree.path(&path, &key, depth)?, depth + 1, tree)?;
        }
        Ok(())
    }

    fn key(&mut self) -> Result<String> {
        match self.token()? {
            Token::Plain(Plain::Text(text)) => Ok(text.into()),
            Token::Plain(plain) => Ok(plain.to_string()),
            _ => Err(self.malformed()),
        }
    }

    fn length(&mut self) -> Result<u64> {
        match self.token()? {
            Token::Plain(Plain::Number(Number::Integer(length))) => length.try_into().map_err(|_| self.malformed()),
            _ => Err(self.malformed()),
        }
    }

    /// The members of a list, or of a map whose keys count from 0.
    fn list<T>(&mut self, mut member: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let token = self.token()?;
        let (Token::List(count) | Token::Map(count)) = token else { return Err(self.malformed()) };
        limits::ENTRIES.check(self.input.blob().name(), count)?;
        let next = |at: u64| match token {
            Token::Map(_) if self.key()? != at.to_string() => Err(self.malformed()),
            _ => member(self),
        };
        (0..count).map(next).collect()
    }

    /// An extension's content: the shape, the name of the dtype, and the elements.
    fn array(&mut self, name: &str, kind: u8) -> Result<Tensor> {
        if ![ARRAY, SCALAR].contains(&kind) {
            return Ok(Tensor::unread(format!("its MessagePack extension {kind} is not supported")));
        }
        let Token::List(3) = self.token()? else { return Err(self.malformed()) };
        let (shape, dtype) = (Dims::from_vec(self.list(Self::length)?), self.key()?);
        let Token::Binary(bytes) = self.token()? else { return Err(self.malformed()) };
        let Some(element) = ElementType::named(&dtype) else {
            return Ok(Tensor::unread(format!("its dtype {dtype:.80} is not supported")));
        };
        let tensor = element.array(name, shape, false, bytes.clone(), 0)?;
        if tensor.byte_len() == bytes.len() { Ok(tensor) } else { Err(self.malformed()) }
    }

    fn chunked(&mut self, name: &str) -> Result<Tensor> {
        let chunk = |reader: &mut Self| match reader.token()? {
            Token::Extension(kind, bytes) => Self::new(&bytes).array(name, kind),
            _ => Err(reader.malformed()),
        };
        let (_, _, shape) = (self.token()?, self.key()?, self.list(Self::length)?);
        let (_, chunks) = (self.key()?, self.list(chunk)?);
        if let Some(unread) = chunks.iter().find(|chunk| !chunk.is_readable()) {
            return Ok(unread.clone());
        }
        let flat = Tensor::concatenated(&chunks, 0).ok_or_else(|| self.malformed())?;
        Tensor::check_shape(self.input.blob().name(), name, flat.dtype, &shape)?;
        flat.reshaped(&shape).ok_or_else(|| self.malformed())
    }

    /// A big-endian integer.
    fn unsigned(&mut self, width: usize) -> Result<u64> {
        Ok(self.input.take(width)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn slice(&mut self, length: u64) -> Result<Bytes> {
        let slice = Slice::of(self.input.blob(), self.input.position(), length)?;
        self.input.skip(length).map(|()| slice)
    }

    fn token(&mut self) -> Result<Token> {
        use Marker as M;
        let marker = M::from_u8(self.input.byte()?);
        // The marker's length, count or value.
        let number = match marker {
            M::FixPos(value) | M::FixStr(value) | M::FixArray(value) | M::FixMap(value) => value.into(),
            M::U8 | M::I8 | M::Str8 | M::Bin8 | M::Ext8 => self.unsigned(1)?,
            M::U16 | M::I16 | M::Str16 | M::Bin16 | M::Ext16 | M::Array16 | M::Map16 => self.unsigned(2)?,
            M::U32 | M::I32 | M::Str32 | M::Bin32 | M::Ext32 | M::Array32 | M::Map32 | M::F32 => self.unsigned(4)?,
            M::U64 | M::I64 | M::F64 => self.unsigned(8)?,
            M::FixExt1 | M::FixExt2 | M::FixExt4 | M::FixExt8 | M::FixExt16 => 1 << (marker.to_u8() - 0xd4),
            M::FixNeg(_) | M::Null | M::True | M::False => 0,
            M::Reserved => return Err(self.malformed()),
        };
        let integer = |value: i128| Token::Plain(Plain::Number(Number::Integer(value)));
        Ok(match marker {
            M::Null => Token::Plain(Plain::None),
            M::True | M::False => Token::Plain(Plain::Bool(marker == M::True)),
            M::FixPos(_) | M::U8 | M::U16 | M::U32 | M::U64 => integer(number.into()),
            M::FixNeg(value) => integer(value.into()),
            M::I8 => integer((number as i8).into()),
            M::I16 => integer((number as i16).into()),
            M::I32 => integer((number as i32).into()),
            M::I64 => integer((number as i64).into()),
            M::F32 => Token::Plain(Plain::Number(Number::Real(f32::from_bits(number as u32).into()))),
            M::F64 => Token::Plain(Plain::Number(Number::Real(f64::from_bits(number)))),
            M::FixStr(_) | M::Str8 | M::Str16 | M::Str32 => {
                self.text_bytes += number;
                limits::NAME_BYTES.check(self.input.blob().name(), self.text_bytes)?;
                let text = str::from_utf8(self.input.take(number as usize)?).map(Box::from);
                Token::Plain(Plain::Text(text.map_err(|_| self.malformed())?))
            }
            M::FixArray(_) | M::Array16 | M::Array32 => Token::List(number),
            M::FixMap(_) | M::Map16 | M::Map32 => Token::Map(number),
            M::Bin8 | M::Bin16 | M::Bin32 => Token::Binary(self.slice(number)?),
            _ => Token::Extension(self.input.byte()?, self.slice(number)?),
        })
    }
}
