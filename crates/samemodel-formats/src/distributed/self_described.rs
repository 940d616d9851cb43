//! The files of `HuggingFaceStorageWriter(save_distributed=True)`: safetensors whose headers place their own chunks.

use foldhash::HashMap;
use rayon::prelude::*;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dims, Item, Model, Region, Tensor, Value};
use serde::Deserialize;

use super::{FORMAT, coverage, disagreement, replicas};
use crate::{Parsed, safetensors};

#[derive(Deserialize)]
struct Placement {
    saved_offsets: Dims,
}

type Piece = (String, Region, Tensor);

pub fn read(folder: &str, files: Vec<Bytes>) -> Result<Parsed> {
    let pieces: Vec<_> = files.par_iter().map(pieces_of).collect::<Vec<_>>().into_iter().collect::<Result<_>>()?;
    let item = |pieces: Vec<&Piece>| Ok(Item::new(pieces[0].0.clone(), Value::Tensor(join(folder, &pieces)?)));
    let by_name = names::group_by(pieces.iter().flatten(), |&(name, ..)| name);
    let model = Model { hides_ties: true, ..Model::of(by_name.into_iter().map(item).collect::<Result<_>>()?) };
    Parsed { side_files: files, ..Parsed::new(FORMAT.name, model) }.finished(folder, 0)
}

fn pieces_of(file: &Bytes) -> Result<Vec<Piece>> {
    let (model, metadata) = safetensors::read_with_metadata(file)?;
    let placements = metadata.get("DCP_SHARDING_INFO").and_then(|text| serde_json::from_str(text).ok());
    let mut placements: HashMap<String, Placement> = placements.unwrap_or_default();
    let piece = |(name, tensor): (&str, &Tensor)| {
        let start = placements.remove(name).map(|placement| placement.saved_offsets);
        let start = start.filter(|start| start.len() == tensor.shape().len() || !tensor.is_readable());
        let start = start.ok_or_else(|| Fault::damaged(file.name(), format_args!("it does not place {name}")))?;
        Ok((name.to_owned(), Region { start, extent: tensor.shape().into() }, tensor.clone()))
    };
    model.tensors().map(piece).collect()
}

/// No file states the whole shape, so it ends where the last chunk does.
fn join(folder: &str, pieces: &[&Piece]) -> Result<Tensor> {
    if let Some((.., unread)) = pieces.iter().find(|(.., tensor)| !tensor.is_readable()) {
        return Ok(unread.clone());
    }
    let (name, _, first) = pieces[0];
    let (mut shape, mut filled) = (Dims::from(first.shape()), Vec::new());
    for (_, place, tensor) in pieces {
        if tensor.dtype != first.dtype || place.start.len() != shape.len() {
            return Err(disagreement(folder, name));
        }
        for (axis, length) in shape.iter_mut().enumerate() {
            *length = place.start[axis].saturating_add(place.extent[axis]).max(*length);
        }
        filled.extend((tensor.elements() > 0).then(|| vec![(place.clone(), tensor.clone())]));
    }
    Tensor::check_shape(folder, name, first.dtype, &shape)?;
    coverage::assemble(folder, name, first.dtype, &shape, replicas::merge(folder, name, &filled))
}
