//! Tensors: their element types, and the field or side file that holds their values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use samemodel_base::bytes::{Bytes, Folder, Memory, Slice};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::graph::{Initializer, Metadata};
use samemodel_tensor::model::{Dims, Dtype, Plain, SparseLayout, Tensor, Value, densified};

use super::packed::{SubBytes, Varints};
use super::wire::Payload::{self, Delimited, Fixed32, Fixed64, Varint};
use super::wire::Wire;

const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const RAW_DATA: u64 = 9;
const DOUBLE_DATA: u64 = 10;
const UINT64_DATA: u64 = 11;
const STRING_TYPE: u64 = 8;
/// A graph has thousands of tiny constants. Keeping them saves a read, or a request, for each.
const KEPT_BYTES: u64 = 256;

/// How one element is stored: its dtype, its bits, and the typed field that may hold it.
fn element(code: u64) -> Option<(Dtype, u64, u64)> {
    let whole = |dtype: Dtype, field| Some((dtype, 8 * dtype.width() as u64, field));
    match code {
        1 => whole(Dtype::F32, FLOAT_DATA),
        2 => whole(Dtype::U8, INT32_DATA),
        3 => whole(Dtype::I8, INT32_DATA),
        4 => whole(Dtype::U16, INT32_DATA),
        5 => whole(Dtype::I16, INT32_DATA),
        6 => whole(Dtype::I32, INT32_DATA),
        7 => whole(Dtype::I64, INT64_DATA),
        9 => whole(Dtype::Bool, INT32_DATA),
        10 => whole(Dtype::F16, INT32_DATA),
        11 => whole(Dtype::F64, DOUBLE_DATA),
        12 => whole(Dtype::U32, UINT64_DATA),
        13 => whole(Dtype::U64, UINT64_DATA),
        14 => whole(Dtype::C64, FLOAT_DATA),
        15 => whole(Dtype::C128, DOUBLE_DATA),
        16 => whole(Dtype::Bf16, INT32_DATA),
        17 => whole(Dtype::F8E4m3, INT32_DATA),
        18 => whole(Dtype::F8E4m3Uz, INT32_DATA),
        19 => whole(Dtype::F8E5m2, INT32_DATA),
        20 => whole(Dtype::F8E5m2Uz, INT32_DATA),
        21 => Some((Dtype::U8, 4, INT32_DATA)),
        22 => Some((Dtype::I8, 4, INT32_DATA)),
        23 => Some((Dtype::F4, 4, INT32_DATA)),
        24 => whole(Dtype::F8E8m0, INT32_DATA),
        25 => Some((Dtype::U8, 2, INT32_DATA)),
        26 => Some((Dtype::I8, 2, INT32_DATA)),
        _ => None,
    }
}

pub fn whole_byte_dtype(code: u64) -> Option<Dtype> {
    element(code).filter(|(_, bits, _)| *bits >= 8).map(|(dtype, ..)| dtype)
}

/// The files of external data, each opened once.
pub struct SideFiles<'a> {
    folder: Option<&'a Folder>,
    opened: BTreeMap<String, Bytes>,
}

impl<'a> SideFiles<'a> {
    pub fn new(folder: Option<&'a Folder>) -> Self {
        Self { folder, opened: BTreeMap::new() }
    }

    /// In the order of `into_files`.
    pub fn locations(&self) -> Vec<String> {
        self.opened.keys().cloned().collect()
    }

    pub fn into_files(self) -> Vec<Bytes> {
        self.opened.into_values().collect()
    }

    /// The bytes that `entries` point at. Without a length, they are the `needed` ones.
    fn data(&mut self, model: &str, tensor: &str, entries: &Metadata, needed: u64) -> Result<Bytes> {
        let entry = |key: &str| entries.iter().rfind(|(found, _)| found == key).map(|(_, value)| value);
        let damaged =
            |key: &str| Fault::damaged(model, format_args!("the external data of {tensor} has no valid {key}"));
        let number = |key: &str, default| entry(key).map_or(Ok(default), |it| it.parse().map_err(|_| damaged(key)));
        let location = entry("location").filter(|it| !it.is_empty()).ok_or_else(|| damaged("location"))?;
        if !self.opened.contains_key(location) {
            let file = self.folder.map(|folder| folder.open_if_present(location)).transpose()?.flatten();
            let lost = || {
                let message = format!(
                    "{model} keeps {tensor} in the side file {location}, which is not in its folder. Copy or \
                     download the two together."
                );
                Fault::broken(Code::LostSideFile, message)
            };
            self.opened.insert(location.clone(), file.ok_or_else(lost)?);
        }
        Slice::of(&self.opened[location], number("offset", 0)?, number("length", needed)?)
    }
}

/// The payload of a data field: left in the file if it is one large run, and otherwise gathered.
enum Data {
    InFile(Range<u64>),
    Gathered(Vec<u8>),
}

#[derive(Default)]
struct Fields {
    name: String,
    dims: Vec<i64>,
    code: u64,
    data: BTreeMap<u64, Data>,
    strings: Vec<Vec<u8>>,
    external: Metadata,
    is_external: bool,
}

pub fn dense(wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<Initializer> {
    let mut fields = Fields::default();
    wire.message(length, |wire, number, payload| {
        match (number, payload) {
            (1, _) => wire.integers(payload, &mut fields.dims)?,
            (2, Varint(code)) => fields.code = code,
            (6, Delimited(length)) => wire.push(&mut fields.strings, |wire| wire.bytes(length))?,
            (8, Delimited(length)) => fields.name = wire.text(length)?,
            (13, Delimited(length)) => wire.push(&mut fields.external, |wire| wire.entry(length))?,
            (14, Varint(location)) => fields.is_external = location == 1,
            (FLOAT_DATA, Delimited(_) | Fixed32(_))
            | (DOUBLE_DATA, Delimited(_) | Fixed64(_))
            | (INT32_DATA | INT64_DATA | UINT64_DATA, Delimited(_) | Varint(_))
            | (RAW_DATA, Delimited(_)) => fields.add_data(wire, number, payload)?,
            _ => {}
        }
        Ok(())
    })?;
    let holds_data = |data: &&Data| !matches!(data, Data::Gathered(bytes) if bytes.is_empty());
    if fields.data.values().filter(holds_data).count() > 1 {
        wire.irregularities.insert("A tensor holds its values in more than one field");
    }
    Ok(Initializer { value: fields.value(wire.file(), sides)?, name: fields.name })
}

impl Fields {
    fn add_data(&mut self, wire: &mut Wire, number: u64, payload: Payload) -> Result<()> {
        // Typed fields add up, but the last raw_data wins.
        let earlier = self.data.remove(&number).filter(|_| number != RAW_DATA);
        let mut gathered = match (earlier, payload) {
            (None, Delimited(length)) if length > KEPT_BYTES => {
                self.data.insert(number, Data::InFile(wire.span(length)));
                return Ok(());
            }
            (None, _) => Vec::new(),
            (Some(Data::Gathered(bytes)), _) => bytes,
            (Some(Data::InFile(Range { start, end })), _) => {
                wire.hold(end - start)?;
                wire.file().read_vec(start, end - start, samemodel_base::limits::GRAPH_BYTES)?
            }
        };
        wire.hold(8)?;
        match payload {
            Delimited(length) => gathered.append(&mut wire.bytes(length)?),
            Fixed32(bits) => gathered.extend(bits.to_le_bytes()),
            Fixed64(bits) => gathered.extend(bits.to_le_bytes()),
            Varint(mut value) => {
                while value >= 0x80 {
                    gathered.push(value as u8 | 0x80);
                    value >>= 7;
                }
                gathered.push(value as u8);
            }
        }
        self.data.insert(number, Data::Gathered(gathered));
        Ok(())
    }

    fn value(&mut self, file: &Bytes, sides: &mut SideFiles) -> Result<Value> {
        let name = if self.name.is_empty() { "a tensor without a name" } else { &self.name };
        let damaged = |detail: String| Fault::damaged(file.name(), format_args!("{name} {detail}"));
        let shape: Dims = self.dims.iter().map(|&length| length as u64).collect();
        let element = element(self.code);
        Tensor::check_shape(file.name(), name, element.map_or(Dtype::U8, |(dtype, ..)| dtype), &shape)?;
        let count: u64 = shape.iter().product();
        let Some((dtype, bits, typed_field)) = element else {
            return match self.code {
                0 => Err(damaged("has no element type".to_owned())),
                STRING_TYPE if self.strings.len() as u64 == count => Ok(strings(&shape, &self.strings)),
                STRING_TYPE => Err(damaged(format!("holds {} strings for the shape {shape:?}", self.strings.len()))),
                code => Ok(Value::Tensor(Tensor::unread(format!("its ONNX element type {code} is not supported")))),
            };
        };
        let needed = (count * bits).div_ceil(8);
        let field = if self.data.contains_key(&RAW_DATA) { RAW_DATA } else { typed_field };
        let mut bytes = match self.data.remove(&field) {
            _ if self.is_external => sides.data(file.name(), name, &self.external, needed)?,
            Some(Data::InFile(Range { start, end })) => Slice::of(file, start, end - start)?,
            Some(Data::Gathered(bytes)) => Memory::blob(file.name(), bytes),
            None => Memory::blob(file.name(), Vec::new()),
        };
        let (stored, width) = (bytes.len(), dtype.width() as u64);
        let is_varints = !self.is_external && matches!(field, INT32_DATA | INT64_DATA | UINT64_DATA);
        if is_varints && (needed / width..=(needed / width).saturating_mul(10)).contains(&stored) {
            bytes = Varints::blob(name, bytes, needed / width, width);
        } else if is_varints || stored != needed {
            return Err(damaged(format!("is {dtype} {shape:?}, which does not fit the {stored} bytes stored for it")));
        }
        if bits < 8 {
            bytes = Arc::new(SubBytes { packed: bytes, count, bits, is_signed: dtype == Dtype::I8 });
        }
        let mut tensor = Tensor::contiguous(name, dtype, shape, bytes, 0)?;
        tensor.encoding = (bits < 8 && dtype != Dtype::F4).then_some(if bits == 4 { "4-bit" } else { "2-bit" });
        Ok(Value::Tensor(tensor))
    }
}

/// Equal exactly when the shapes and all strings are.
pub fn strings(shape: &[u64], strings: &[Vec<u8>]) -> Value {
    let counted = strings.iter().flat_map(|text| text.len().to_le_bytes().into_iter().chain(text.iter().copied()));
    Value::Plain(Plain::Bytes(format!("{shape:?}").bytes().chain(counted).collect()))
}

pub fn sparse(wire: &mut Wire, length: u64, sides: &mut SideFiles) -> Result<Initializer> {
    let (mut values, mut indices, mut dims) = (None, None, Vec::new());
    wire.message(length, |wire, number, payload| match (number, payload) {
        (1, Delimited(length)) => dense(wire, length, sides).map(|it| values = Some(it)),
        (2, Delimited(length)) => dense(wire, length, sides).map(|it| indices = Some(it.value)),
        (3, _) => wire.integers(payload, &mut dims),
        _ => Ok(()),
    })?;
    let Initializer { name, value } = values.ok_or_else(|| wire.damaged("a sparse tensor has no values"))?;
    let (file, shape): (_, Dims) = (wire.file().name(), dims.into_iter().map(|length| length as u64).collect());
    let indices = indices.unwrap_or_else(|| Value::Tensor(Tensor::zeros(Dtype::I64, [0][..].into())));
    let tensor = match (value, indices) {
        (Value::Tensor(values), Value::Tensor(indices)) if values.shape().len() == 1 => {
            Tensor::check_shape(file, &name, values.dtype, &shape)?;
            let layout = match indices.shape() {
                [_] => SparseLayout::Positions(indices),
                _ => SparseLayout::Coordinates(indices.transposed()),
            };
            densified(format!("{name} in {file}"), layout, values, shape)
        }
        _ => Err("its sparse values are not a list of numbers"),
    };
    Ok(Initializer { name, value: Value::Tensor(tensor.unwrap_or_else(Tensor::unread)) })
}
