//! One reader for each format. Readers take in headers, never weights.

pub mod distributed;
pub mod gguf;
pub mod json;
pub mod json_state;
mod npy;
pub mod onnx;
pub mod pickle;
mod pt2;
pub mod safetensors;
pub mod sentencepiece;
mod sniff;
pub mod torch;
mod zip;

use foldhash::{HashSet, HashSetExt};

pub use onnx::whole_byte_dtype as onnx_dtype;
pub use sniff::{Signature, sniff};

use crate::bytes::{Bytes, Folder};
use crate::fault::Result;
use crate::limits;
use crate::model::{Model, Tensor, Value};

/// What one file holds.
pub struct Parsed {
    pub format: &'static str,
    pub model: Model,
    /// Parts of the file that carry a checksum.
    pub records: Vec<Bytes>,
    /// Other files that hold its values.
    pub side_files: Vec<Bytes>,
}

impl Parsed {
    fn new(format: &'static str, model: Model) -> Self {
        Self { format, model, records: Vec::new(), side_files: Vec::new() }
    }

    /// The steps that every format ends with. `own_bytes` are those stored outside the side files.
    fn finished(mut self, name: &str, own_bytes: u64) -> Result<Self> {
        let model = &mut self.model;
        limits::ENTRIES.check(name, model.items.len() as u64)?;
        let expanded = model.tensors().filter(|(_, tensor)| tensor.is_readable()).map(|(_, tensor)| tensor.byte_len());
        let stored = self.side_files.iter().fold(own_bytes, |sum, side| sum.saturating_add(side.len()));
        limits::expansion(stored).check(name, expanded.fold(0, u64::saturating_add))?;
        normalise(model);
        Ok(self)
    }
}

pub fn read(file: &Bytes) -> Result<Parsed> {
    read_in(file, None)
}

/// As `read`, for a file that may name side files in its `folder`.
pub fn read_in(file: &Bytes, folder: Option<&Folder>) -> Result<Parsed> {
    let parsed = match sniff(file)? {
        Signature::Safetensors => Parsed::new("safetensors", safetensors::read(file)?),
        Signature::Zip => read_zip(file)?,
        Signature::Pickle => torch::read_pickle(file)?,
        Signature::Npy => Parsed::new("npy", npy::read_array(file)?),
        Signature::Onnx => onnx::read(file, folder)?,
        Signature::Gguf => Parsed::new("gguf", gguf::read(file)?),
        other => return Err(other.refusal(file.name())),
    };
    parsed.finished(file.name(), file.len())
}

/// What every reader's model needs before it is used.
pub fn normalise(model: &mut Model) {
    for item in &mut model.items {
        if let Some(unpacked) = item.tensor().and_then(Tensor::unpacked) {
            item.value = Value::Tensor(unpacked);
        }
    }
    make_names_unique(model);
}

fn read_zip(file: &Bytes) -> Result<Parsed> {
    let archive = zip::Archive::open(file)?;
    let parsed = if pt2::recognises(&archive) {
        Parsed::new("pt2", pt2::read(&archive)?)
    } else if torch::recognises(&archive) {
        torch::read_archive(&archive)?
    } else if npy::recognises(&archive) {
        Parsed::new("npz", npy::read_archive(&archive)?)
    } else {
        return Err(Signature::Zip.refusal(file.name()));
    };
    Ok(Parsed { records: archive.into_checksummed_records(), ..parsed })
}

/// `{"a.b": x, "a": {"b": y}}` gives one path twice, and neither value may be lost.
pub fn make_names_unique(model: &mut Model) {
    loop {
        let mut seen = HashSet::with_capacity(model.items.len());
        let repeats: Vec<_> = (0..model.items.len()).filter(|&at| !seen.insert(&model.items[at].name)).collect();
        if repeats.is_empty() {
            return;
        }
        for (at, number) in repeats.into_iter().zip(2..) {
            model.items[at].name += &format!("#{number}");
        }
    }
}
