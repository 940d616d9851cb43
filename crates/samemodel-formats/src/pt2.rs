//! The weights of a `torch.export` archive.

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_tensor::model::{Dims, Dtype, Item, Model, Storage, Tensor, Value, View};
use serde::Deserialize;

use super::zip::Archive;
use super::{json, torch};
use crate::{ArchiveFormat, Parsed};

#[derive(Deserialize)]
struct Payload {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<Meta>,
}

#[derive(Deserialize)]
struct Meta {
    dtype: u32,
    sizes: Vec<Dim>,
    strides: Vec<Dim>,
    storage_offset: Dim,
}

#[derive(Deserialize)]
struct Dim {
    as_int: u64,
}

pub(crate) const FORMAT: ArchiveFormat =
    ArchiveFormat { recognises, read: |archive| Ok(Parsed::new("pt2", read(archive)?)) };

fn recognises(archive: &Archive) -> bool {
    archive.get(&["archive_format"]).is_some()
}

fn read(archive: &Archive) -> Result<Model> {
    let mut parts = Vec::new();
    for (path, record) in archive.records() {
        let Some((_, file)) = path.split_once("/data/") else { continue };
        let Some((kind @ ("weights" | "constants"), file)) = file.split_once('/') else { continue };
        let (program, mut part) = if let Some(program) = file.strip_suffix(&format!("_{kind}_config.json")) {
            (program, read_config(archive, kind, record)?)
        } else if let Some(program) = file.strip_suffix(".pt") {
            (program, read_saved(record)?)
        } else {
            continue;
        };
        // Constants are the non-persistent buffers and plain attributes, which no state dict holds.
        part.items.iter_mut().for_each(|item| item.incidental |= kind == "constants");
        parts.push((program, part));
    }
    let has_several_programs = parts.iter().any(|(program, _)| *program != parts[0].0);
    let mut model = Model::default();
    for (program, part) in parts {
        model.absorb(&if has_several_programs { format!("{program}.") } else { String::new() }, part);
    }
    Ok(model)
}

fn read_saved(record: &Bytes) -> Result<Model> {
    Ok(torch::read_archive(&Archive::open(record)?)?.model)
}

fn read_config(archive: &Archive, kind: &str, record: &Bytes) -> Result<Model> {
    let damaged = |detail: String| Fault::damaged(archive.name(), detail);
    let config = json::read(&**record)?;
    let table = config["config"].as_object().ok_or_else(|| damaged(format!("its table of {kind} is missing")))?;
    let item = |(name, payload): (&String, &serde_json::Value)| {
        let payload =
            Payload::deserialize(payload).map_err(|error| damaged(format!("in the entry for {name}, {error}")))?;
        let data = archive.get(&["data/", kind, "/", &payload.path_name]);
        let data = data.ok_or_else(|| damaged(format!("the record that holds {name} is missing")))?;
        let tensor = match payload.tensor_meta {
            Some(meta) if !payload.use_pickle => raw_tensor(name, &meta, data, archive.is_big_endian()?)?,
            Some(_) => read_saved(data)?
                .tensors()
                .next()
                .map_or_else(|| Tensor::unread("its record holds no tensor"), |(_, it)| it.clone()),
            None => Tensor::unread("it is a custom object"),
        };
        Ok(Item::new(name.clone(), Value::Tensor(tensor)))
    };
    table.iter().map(item).collect::<Result<_>>().map(Model::of)
}

fn raw_tensor(name: &str, meta: &Meta, data: &Bytes, big_endian: bool) -> Result<Tensor> {
    let Some(dtype) = dtype(meta.dtype) else {
        return Ok(Tensor::unread(format!("its dtype number {} is not known", meta.dtype)));
    };
    let dims = |dims: &[Dim]| -> Dims { dims.iter().map(|dim| dim.as_int).collect() };
    let storage = Storage { big_endian, ..Storage::little_endian(data.clone()) };
    let offset = meta.storage_offset.as_int.saturating_mul(dtype.width() as u64);
    Tensor::stored(name, dtype, dims(&meta.sizes), View { storage, offset, strides: dims(&meta.strides) })
}

fn dtype(number: u32) -> Option<Dtype> {
    use Dtype::*;
    match number {
        1..=13 => Some([U8, I8, I16, I32, I64, F16, F32, F64, C32, C64, C128, Bool, Bf16][number as usize - 1]),
        28..=35 => Some([U16, F8E4m3, F8E5m2, F8E4m3Uz, F8E5m2Uz, F8E8m0, U32, U64][number as usize - 28]),
        _ => None,
    }
}
