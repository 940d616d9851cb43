//! Zarr arrays of versions 2 and 3, as Orbax writes them: a grid of chunks, raw or compressed with zstd.

use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Prefetch, Room, Slice, Spools};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Compute, Dims, Region, Tensor, checked_product, unravel};
use serde_json::{Value as Json, json};

use crate::fields::Fields;
use crate::json;
use crate::npy::ElementType;

/// The value of a key below the array's own.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Result<Option<Bytes>>;

struct Grid {
    element: ElementType,
    shape: Dims,
    chunk: Dims,
    is_compressed: bool,
    /// What a chunk's key starts with, and what stands between its indices.
    key: (&'static str, String),
    /// Each stored value is a shard of chunks of this shape, followed by their index.
    inner: Option<Dims>,
}

/// `None` if there is no array. With `is_dense`, every chunk was written, so one that is absent is lost.
pub fn read(name: &str, get: Lookup, is_dense: bool, spools: &Arc<Spools>) -> Result<Option<Tensor>> {
    let Some(file) = get(".zarray").transpose().or_else(|| get("zarr.json").transpose()).transpose()? else {
        return Ok(None);
    };
    let Some(grid) = Grid::of(&json::read(&*file)?) else {
        return Ok(Some(Tensor::unread("its Zarr dtype, codec or grid is not supported")));
    };
    let (dtype, inner) = (grid.element.dtype, grid.inner.as_ref().unwrap_or(&grid.chunk));
    [&grid.shape, &grid.chunk, inner]
        .into_iter()
        .try_for_each(|it| Tensor::check_shape(file.name(), name, dtype, it))?;
    let (mut pieces, mut group, mut count) = (Vec::new(), spools.group(), 0);
    for (index, outer) in cells(file.name(), &grid.shape, &grid.chunk)? {
        let stored = get(&grid.key_of(&index))?;
        let parts = cells(file.name(), &grid.chunk, inner)?.map(|(_, part)| part.moved_by(&outer.start)).collect_vec();
        let stored = match (stored, &grid.inner) {
            (Some(shard), Some(_)) => unshard(&shard, parts.len() as u64)?,
            (stored, _) => vec![stored; parts.len()],
        };
        for (place, stored) in parts.iter().zip(stored).filter_map(|(part, it)| Some((part.intersection(&outer)?, it)))
        {
            let whole = match stored {
                Some(packed) if grid.is_compressed => {
                    let room = group.reserve(inner.iter().product::<u64>() * dtype.width() as u64);
                    let (element, shape) = (grid.element, inner.clone());
                    Tensor::computed(
                        dtype,
                        inner.clone(),
                        Packed { element, shape, packed, room, opened: OnceLock::new() },
                    )
                }
                Some(raw) => grid.element.array(name, inner.clone(), false, raw, 0)?,
                None if !is_dense => Tensor::zeros(dtype, inner.clone()),
                None => {
                    let message = format!(
                        "No chunk holds {name} at {:?}. A process's share was lost or never saved; copy or save the \
                         checkpoint again.",
                        place.start
                    );
                    return Err(Fault::broken(Code::Chunks, message));
                }
            };
            // A chunk at an edge is stored whole.
            pieces.push((place.clone(), whole.window(&Region::whole(&place.extent))));
        }
        count += parts.len() as u64;
        limits::ENTRIES.check(file.name(), count)?;
    }
    Ok(Some(Tensor::of_pieces(dtype, grid.shape, pieces)))
}

/// The cells of a grid in row-major order, each with its index and cut off at the edges.
fn cells<'a>(file: &str, shape: &'a [u64], cell: &'a [u64]) -> Result<impl Iterator<Item = (Dims, Region)> + use<'a>> {
    let counts: Dims = shape.iter().zip(cell).map(|(length, &step)| length.div_ceil(step)).collect();
    let count = checked_product(&counts).unwrap_or(u64::MAX);
    limits::ENTRIES.check(file, count)?;
    Ok((0..count).map(move |at| {
        let index = unravel(at, &counts);
        let start: Dims = index.iter().zip(cell).map(|(at, step)| at * step).collect();
        let extent = (0..shape.len()).map(|axis| cell[axis].min(shape[axis] - start[axis])).collect();
        (index, Region { start, extent })
    }))
}

/// The chunks of a shard, from the offsets, lengths and checksum at its end.
fn unshard(shard: &Bytes, count: u64) -> Result<Vec<Option<Bytes>>> {
    let length = 16 * count + 4;
    let index = shard.read_vec(shard.len().saturating_sub(length), length, limits::HEADER_BYTES)?;
    let mut checksum = Fields::new(shard.name(), &index);
    let mut places = checksum.part(16 * count)?;
    if u64::from(crc32c::crc32c(places.rest)) != checksum.integer(4)? {
        return Err(Fault::damaged(shard.name(), "the index of a Zarr shard fails its checksum"));
    }
    let chunk = |_| match (places.integer(8)?, places.integer(8)?) {
        (u64::MAX, _) => Ok(None),
        (offset, length) => Slice::of(shard, offset, length).map(Some),
    };
    (0..count).map(chunk).collect()
}

impl Grid {
    fn of(metadata: &Json) -> Option<Self> {
        let grid = if metadata["zarr_format"] == 2 { Self::second(metadata) } else { Self::third(metadata) }?;
        let fits = |cell: &Dims| cell.len() == grid.shape.len() && !cell.contains(&0);
        let fill = &metadata["fill_value"];
        let is_zero = fill.is_null() || fill == false || fill.as_f64() == Some(0.0);
        (fits(&grid.chunk) && grid.inner.iter().all(fits) && is_zero).then_some(grid)
    }

    fn second(metadata: &Json) -> Option<Self> {
        let (dtype, compressor) = (metadata["dtype"].as_str()?, &metadata["compressor"]);
        let is_plain = metadata["order"] == "C" && metadata["filters"].is_null();
        (is_plain && (compressor.is_null() || compressor["id"] == "zstd")).then_some(Self {
            element: ElementType::parse(dtype).or_else(|| ElementType::named(dtype))?,
            shape: dims(&metadata["shape"])?,
            chunk: dims(&metadata["chunks"])?,
            is_compressed: !compressor.is_null(),
            key: ("", metadata["dimension_separator"].as_str().unwrap_or(".").to_owned()),
            inner: None,
        })
    }

    fn third(metadata: &Json) -> Option<Self> {
        fn names(codecs: &Json) -> Option<Vec<&str>> {
            let name = |codec| Json::as_str(codec).or(codec["name"].as_str());
            let is_little = |codec: &&Json| codec["configuration"]["endian"] != "big";
            codecs.as_array()?.iter().map(|codec| Some(codec).filter(is_little).and_then(name)).collect()
        }
        let (mut codecs, mut inner) = (&metadata["codecs"], None);
        if names(codecs)? == ["sharding_indexed"] {
            let sharding = &codecs[0]["configuration"];
            (names(&sharding["index_codecs"])? == ["bytes", "crc32c"] && sharding["index_location"] != "start")
                .then_some(())?;
            (codecs, inner) = (&sharding["codecs"], Some(dims(&sharding["chunk_shape"])?));
        }
        let (encoding, codecs) = (&metadata["chunk_key_encoding"], names(codecs)?);
        let is_plain = encoding["name"] == "default" && metadata["chunk_grid"]["name"] == "regular";
        let is_untransformed = metadata.get("storage_transformers").is_none_or(|it| *it == json!([]));
        (is_plain && is_untransformed && matches!(codecs[..], ["bytes"] | ["bytes", "zstd"])).then_some(Self {
            element: ElementType::named(metadata["data_type"].as_str()?)?,
            shape: dims(&metadata["shape"])?,
            chunk: dims(&metadata["chunk_grid"]["configuration"]["chunk_shape"])?,
            is_compressed: codecs.len() == 2,
            key: ("c", encoding["configuration"]["separator"].as_str().unwrap_or("/").to_owned()),
            inner,
        })
    }

    fn key_of(&self, index: &[u64]) -> String {
        let (start, separator) = &self.key;
        let parts =
            (!start.is_empty()).then(|| (*start).to_owned()).into_iter().chain(index.iter().map(u64::to_string));
        Some(parts.format(separator).to_string()).filter(|key| !key.is_empty()).unwrap_or_else(|| "0".to_owned())
    }
}

fn dims(json: &Json) -> Option<Dims> {
    json.as_array()?.iter().map(Json::as_u64).collect()
}

/// A compressed chunk, which is unpacked when it is first read.
struct Packed {
    element: ElementType,
    shape: Dims,
    packed: Bytes,
    room: Room,
    opened: OnceLock<Result<Tensor>>,
}

impl Compute for Packed {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let open =
            || self.element.array("a chunk", self.shape.clone(), false, self.room.unpack(self.packed.clone())?, 0);
        self.opened.get_or_init(open).as_ref().map_err(Fault::clone)?.read(region, out)
    }

    fn announce(&self, _: &Region, prefetch: &mut Prefetch) {
        self.packed.announce(0..0, prefetch);
    }
}
