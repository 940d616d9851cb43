//! One reader for each format. Readers take in headers, never weights.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

pub mod distributed;
pub mod dtype_names;
mod fields;
mod flax;
pub mod foreign;
pub mod gguf;
mod hdf5;
pub mod json;
pub mod json_state;
mod keras;
mod model_parallel;
mod nemo;
mod npy;
pub mod onnx;
mod orbax;
pub mod pickle;
mod pt2;
pub mod receipt;
mod registry;
pub mod safetensors;
pub mod sentencepiece;
mod settings;
mod shards;
mod sniff;
pub mod torch;
mod tree;
mod zero;
mod zip;

use foldhash::{HashSet, HashSetExt};
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Model, Tensor, Value};

pub use model_parallel::megatron;
pub use onnx::whole_byte_dtype as onnx_dtype;
use registry::{ArchiveFormat, Format};
pub use registry::{Family, FolderFormat, MayVary, Role};
pub use shards::{in_order, without_shard_number};
use shards::{lost_rank, open_ranks};
pub use sniff::{Signature, sniff};

/// What one file, or one checkpoint of many, holds.
pub struct Parsed {
    pub format: &'static str,
    pub model: Model,
    /// Parts of the file that carry a checksum.
    pub records: Vec<Bytes>,
    /// Other files that hold its values.
    pub side_files: Vec<Bytes>,
    /// What the user should know of how it was read.
    pub notes: Vec<(Code, String)>,
}

impl Parsed {
    fn new(format: &'static str, model: Model) -> Self {
        Self { format, model, records: Vec::new(), side_files: Vec::new(), notes: Vec::new() }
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
    let format = Format::possible_for(file.name()).find(|format| format.signature == signature);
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
