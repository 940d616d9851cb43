//! Bounds on what an untrusted file may ask for. Each stands in docs/limits.md.

use crate::fault::{Code, Fault, Result};

const MIB: u64 = 1 << 20;

/// One bound, far above real use.
#[derive(Clone, Copy)]
pub struct Limit {
    pub most: u64,
    what: &'static str,
}

impl Limit {
    const fn new(most: u64, what: &'static str) -> Self {
        Self { most, what }
    }

    #[inline]
    pub fn check(self, file: &str, amount: u64) -> Result<()> {
        if amount > self.most { Err(self.exceeded(file)) } else { Ok(()) }
    }

    #[cold]
    pub fn exceeded(self, file: &str) -> Fault {
        let Self { most, what } = self;
        let advice = "No ordinary model comes near that: treat the file as damaged, or save it in smaller parts";
        Fault::error(Code::Limit, format!("{file} passes the limit of {most} {what}. {advice}."))
    }
}

pub const HEADER_BYTES: Limit = Limit::new(100_000_000, "header bytes");
pub const DOCUMENT_BYTES: Limit = Limit::new(256 * MIB, "bytes in a JSON or text file");
pub const JSON_VALUES: Limit = Limit::new(8_000_000, "values in a JSON file");
pub const PREDICTION_BYTES: Limit = Limit::new(2048 * MIB, "bytes in a text file of predictions");
pub const UNPACKED_ELEMENTS: Limit = Limit::new(16_000_000, "elements in tensors that are compared with text");
pub const PICKLE_OPCODES: Limit = Limit::new(40_000_000, "pickle opcodes");
pub const TABLE_OPCODES: Limit = Limit::new(1_000_000_000, "pickle opcodes in a table of chunks");
pub const PICKLE_OBJECTS: Limit = Limit::new(10_000_000, "pickled objects");
pub const PICKLE_TEXT_BYTES: Limit = Limit::new(256 * MIB, "bytes of text in a pickle");
pub const NESTING: Limit = Limit::new(100, "levels of nesting");
pub const ENTRIES: Limit = Limit::new(2_000_000, "entries");
pub const NAME_BYTES: Limit = Limit::new(256 * MIB, "bytes of names and values");
pub const FOLDER_DEPTH: Limit = Limit::new(16, "levels of subfolders");
pub const GRAPH_BYTES: Limit = Limit::new(512 * MIB, "bytes of graph, not counting weights");
pub const METADATA_VALUES: Limit = Limit::new(4_000_000, "items in metadata arrays");
pub const CHUNK_TABLE_BYTES: Limit = Limit::new(1024 * MIB, "bytes of names and shapes in a table of chunks");
pub const RANKS: Limit = Limit::new(100_000, "ranks");
pub const SHARDED_AXES: Limit = Limit::new(6, "axes along which one tensor is sharded");
pub const RANK: Limit = Limit::new(64, "dimensions");
pub const ONNX_FILE_BYTES: Limit = Limit::new(2048 * MIB, "bytes in an ONNX file that is run");
pub const SIDE_FILE_BYTES: Limit = Limit::new(65_536 * MIB, "bytes in a side file of a model that is run");
pub const INPUT_BYTES: Limit = Limit::new(4096 * MIB, "bytes in one input or recorded output");
pub const HUB_ANSWER_BYTES: Limit = Limit::new(64 * MIB, "bytes in one answer of the Hub's API");
pub const HUB_PAGES: Limit = Limit::new(2000, "pages in a listing");

/// Shared references let a few opcodes describe a tree of any size.
pub fn pickle_visits(opcodes: u64) -> Limit {
    Limit::new((200_000 + 16 * opcodes).min(8_000_000), "values once shared references are expanded")
}

/// Zero strides, shared references and deflate all let a small file describe endless data.
pub fn expansion(file_bytes: u64) -> Limit {
    let most = file_bytes.saturating_mul(256).saturating_add(4096 * MIB);
    Limit::new(most, "bytes of expanded tensors (4 GiB plus 256 times the file's size)")
}
