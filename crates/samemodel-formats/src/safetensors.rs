//! safetensors: a length, a JSON header, then the tensors with no gaps.
//!
//! The header is read here and not by the `safetensors` crate, which drops a repeated key without
//! a word and refuses a whole file for one unknown dtype.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use crate::{Format, Parsed, Signature};
use foldhash::{HashSet, HashSetExt};
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{DeclaredTie, Dims, Dtype, Item, Model, Tensor, Value, checked_product};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::json;

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Safetensors,
    recognises: |head| head.get(4..8) == Some(&[0; 4]) && head[8..].trim_ascii_start().starts_with(b"{"),
    read: |file, _| Ok(Parsed::new("safetensors", read(file)?)),
};

/// The metadata that changes what diffusers, ComfyUI or a trainer makes of the tensors.
const SETTINGS: [&str; 7] = [
    "lora_adapter_metadata",
    "lora_alpha",
    "ss_network_alpha",
    "modelspec.prediction_type",
    "modelspec.predict_key",
    "_quantization_metadata",
    "config",
];

/// Those of whole bytes.
const DTYPES: [(&str, Dtype); 19] = [
    ("BOOL", Dtype::Bool),
    ("U8", Dtype::U8),
    ("U16", Dtype::U16),
    ("U32", Dtype::U32),
    ("U64", Dtype::U64),
    ("I8", Dtype::I8),
    ("I16", Dtype::I16),
    ("I32", Dtype::I32),
    ("I64", Dtype::I64),
    ("F16", Dtype::F16),
    ("BF16", Dtype::Bf16),
    ("F32", Dtype::F32),
    ("F64", Dtype::F64),
    ("C64", Dtype::C64),
    ("F8_E4M3", Dtype::F8E4m3),
    ("F8_E4M3FNUZ", Dtype::F8E4m3Uz),
    ("F8_E5M2", Dtype::F8E5m2),
    ("F8_E5M2FNUZ", Dtype::F8E5m2Uz),
    ("F8_E8M0", Dtype::F8E8m0),
];

#[derive(Deserialize)]
struct Described<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Dims,
    data_offsets: (u64, u64),
}

#[derive(Default)]
struct Header<'a> {
    tensors: Vec<(String, Described<'a>)>,
    metadata: BTreeMap<String, String>,
}

impl<'a> Visitor<'a> for Header<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of tensors")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> std::result::Result<Self, M::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.tensors.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}

pub fn read(file: &Bytes) -> Result<Model> {
    read_with_metadata(file).map(|(model, _)| model)
}

pub fn read_with_metadata(file: &Bytes) -> Result<(Model, BTreeMap<String, String>)> {
    let name = file.name();
    let header_len = u64::from_le_bytes(file.read_array(0)?);
    let text = file.read_vec(8, header_len, limits::HEADER_BYTES)?;
    let mut parser = serde_json::Deserializer::from_slice(&text);
    let header = parser.deserialize_map(Header::default()).and_then(|header| parser.end().map(|()| header));
    let Header { mut tensors, metadata } =
        header.map_err(|error| Fault::damaged(name, format_args!("in its header, {error}")))?;
    let mut seen = HashSet::with_capacity(tensors.len());
    if let Some((repeated, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
        let message =
            format!("{name} holds two tensors named {repeated}, and loaders disagree on which wins. Save it again.");
        return Err(Fault::broken(Code::DuplicateName, message));
    }
    tensors.sort_by_key(|(_, described)| described.data_offsets);
    let data_start = 8 + header_len;
    check_coverage(file, data_start, &tensors)?;

    let declared_ties = declared_ties(&metadata, &tensors);
    let item = |(name, described): (String, Described)| {
        let tensor = tensor(file, data_start, &name, described)?;
        Ok(Item::new(name, Value::Tensor(tensor)))
    };
    let settings = metadata.iter().filter(|(key, _)| SETTINGS.contains(&key.as_str()));
    let settings = settings.map(|(key, value)| (key.clone(), value.clone())).collect();
    Ok((
        Model { declared_ties, settings, ..Model::of(tensors.into_iter().map(item).collect::<Result<_>>()?) },
        metadata,
    ))
}

/// Writers record a dropped name as metadata whose value is the name that they kept.
fn declared_ties(metadata: &BTreeMap<String, String>, tensors: &[(String, Described)]) -> Vec<DeclaredTie> {
    if metadata.keys().all(|key| key == "format") {
        return Vec::new();
    }
    let stored: HashSet<_> = tensors.iter().map(|(name, _)| name).collect();
    let ties = metadata.iter().filter(|(dropped, kept)| stored.contains(kept) && !stored.contains(dropped));
    ties.map(|(dropped, kept)| DeclaredTie { dropped: dropped.clone(), kept: kept.clone() }).collect()
}

fn check_coverage(file: &Bytes, data_start: u64, tensors: &[(String, Described)]) -> Result<()> {
    let (stored, mut covered) = (file.len() - data_start, 0);
    for (name, Described { data_offsets: (start, end), .. }) in tensors {
        if *start != covered || end < start {
            return Err(Fault::damaged(file.name(), format_args!("there is a gap or an overlap at {name}")));
        }
        covered = *end;
    }
    if let Some((name, _)) = tensors.iter().find(|(_, described)| described.data_offsets.1 > stored) {
        return Err(Fault::truncated(
            file.name(),
            format_args!("{} bytes are missing, from {name} on", covered - stored),
        ));
    }
    if covered < stored {
        return Err(Fault::damaged(file.name(), format_args!("{} bytes follow its last tensor", stored - covered)));
    }
    Ok(())
}

fn tensor(file: &Bytes, data_start: u64, name: &str, described: Described) -> Result<Tensor> {
    let Described { dtype: spelling, mut shape, data_offsets: (start, end) } = described;
    let Some((dtype, bits)) = dtype(&spelling) else {
        return Ok(Tensor::unread(format!("its dtype {spelling} is not known")));
    };
    let stated_bits = checked_product(&shape).and_then(|elements| elements.checked_mul(bits));
    if stated_bits.is_none() || stated_bits != (end - start).checked_mul(8) {
        let detail = format!("{name} is {spelling} of shape {shape:?}, which is not the {} bytes stored", end - start);
        return Err(Fault::damaged(file.name(), detail));
    }
    // Packed types count whole bytes along the last axis, as PyTorch does.
    match shape.last_mut() {
        _ if bits >= 8 => {}
        Some(last) if (*last % 8 * bits).is_multiple_of(8) => *last = (u128::from(*last) * u128::from(bits) / 8) as u64,
        _ => return Ok(Tensor::unread(format!("its rows of {spelling} do not fill whole bytes"))),
    }
    Tensor::contiguous(name, dtype, shape, file.clone(), data_start + start)
}

/// The dtype and its bits per stated element.
fn dtype(spelling: &str) -> Option<(Dtype, u64)> {
    match spelling {
        "F4" => Some((Dtype::F4Pairs, 4)),
        "F6_E2M3" => Some((Dtype::F6E2m3Bytes, 6)),
        "F6_E3M2" => Some((Dtype::F6E3m2Bytes, 6)),
        _ => DTYPES.iter().find(|(known, _)| *known == spelling).map(|&(_, it)| (it, 8 * it.width() as u64)),
    }
}

/// What comes before the bytes of `tensors`, if those follow in this order.
pub fn header(tensors: &[(&str, Tensor)], metadata: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let (mut header, mut end) = (json!({"__metadata__": metadata}), 0);
    for (name, tensor) in tensors {
        let refusal = || Fault::unsupported(name, format_args!("its dtype, {}, cannot be written.", tensor.dtype));
        let (dtype, _) = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype).ok_or_else(refusal)?;
        let start = end;
        end += tensor.byte_len();
        header[*name] = json!({"dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, end]});
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
