//! One reader for each format. Readers take in headers, never weights.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

pub mod distributed;
pub mod gguf;
pub mod json;
pub mod json_state;
mod npy;
pub mod onnx;
pub mod pickle;
mod pt2;
pub mod receipt;
pub mod safetensors;
pub mod sentencepiece;
mod sniff;
pub mod torch;
mod zip;

use foldhash::{HashSet, HashSetExt};
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Model, Tensor, Value};

pub use onnx::whole_byte_dtype as onnx_dtype;
pub use sniff::{Signature, sniff};

/// What one file holds.
struct Format {
    signature: Signature,
    /// From the first bytes of a file.
    recognises: fn(&[u8]) -> bool,
    /// The folder is where the file's side files are.
    read: fn(&Bytes, Option<&Folder>) -> Result<Parsed>,
}

/// safetensors is first, because the length of its header can begin with the bytes of any other signature.
const FORMATS: [Format; 6] = [safetensors::FORMAT, ZIP, npy::FORMAT, torch::PICKLE, gguf::FORMAT, onnx::FORMAT];

const ZIP: Format = Format {
    signature: Signature::Zip,
    recognises: |head| matches!(head, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]),
    read: |file, _| read_zip(file),
};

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
    let signature = sniff(file)?;
    let format = FORMATS.iter().find(|format| format.signature == signature);
    let parsed = (format.ok_or_else(|| signature.refusal(file.name()))?.read)(file, folder)?;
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
