//! Listing a folder and reading a range. Knows nothing of formats.

mod cursor;
mod folder;
mod inflate;
pub mod local;
mod provenance;
pub mod remote;
mod slice;
mod spool;

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use cursor::Cursor;
pub use folder::{Folder, Listed, Store};
pub use inflate::Inflated;
pub use local::{folder_of, locate as locate_local};
pub use provenance::{Derivation, Provenance};
pub use remote::{Prefetch, with_threads_for};
pub use slice::{Memory, Slice};
pub use spool::{Room, Spools};

use crate::fault::{Code, Fault, Result};
use crate::limits::{self, Limit};

/// A run of bytes that any thread can read at any offset.
pub trait Blob: Send + Sync {
    /// The file that holds these bytes, as the user would name it.
    fn name(&self) -> &str;

    fn len(&self) -> u64;

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `buffer` whole, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Says that `range` is about to be read. Only speed depends on it, and only behind a network.
    fn announce(&self, _range: Range<u64>, _prefetch: &mut Prefetch) {}

    fn provenance(&self) -> Option<Provenance> {
        None
    }

    /// The CRC-32 that was stored with the bytes, if any.
    fn checksum(&self) -> Option<u32> {
        None
    }

    /// Of a whole file, if its store tells.
    fn version(&self) -> Result<Option<Version>> {
        Ok(None)
    }

    /// Fails if the bytes may have changed since they were opened.
    fn confirm_unchanged(&self) -> Result<()> {
        Ok(())
    }
}

/// What tells one content of a file from another without reading it.
pub enum Version {
    /// A hash, or a server's tag.
    Named(String),
    Dated {
        /// Its distance from the epoch.
        modified: Option<Duration>,
        /// Names the file's path and this machine.
        path: String,
        /// Changes whenever the file at that path is replaced or written to, whatever is done to its date.
        inode: String,
        /// Its real path and, where the system has one, its number. Two machines that read one file, or each its own
        /// copy in the same place, have one of these in common.
        aliases: Vec<String>,
    },
}

pub type Bytes = Arc<dyn Blob>;

impl dyn Blob + '_ {
    /// Fails unless `length` bytes at `offset` lie inside the blob.
    pub fn check_range(&self, offset: u64, length: u64) -> Result<()> {
        let (end, size) = (offset.saturating_add(length), self.len());
        if end > size {
            return Err(Fault::truncated(self.name(), format_args!("{end} bytes are needed where {size} are stored")));
        }
        Ok(())
    }

    /// Allocates only once the range is known to exist and to be within `limit`.
    pub fn read_vec(&self, offset: u64, length: u64, limit: Limit) -> Result<Vec<u8>> {
        self.check_range(offset, length)?;
        limit.check(self.name(), length)?;
        let mut buffer = vec![0; length as usize];
        self.read_at(offset, &mut buffer)?;
        Ok(buffer)
    }

    pub fn read_array<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        let mut buffer = [0; N];
        self.check_range(offset, N as u64)?;
        self.read_at(offset, &mut buffer)?;
        Ok(buffer)
    }

    /// The whole of a document, as UTF-8 or whatever its byte order mark says.
    pub fn read_text(&self) -> Result<String> {
        self.read_text_within(limits::DOCUMENT_BYTES)
    }

    pub fn read_text_within(&self, limit: Limit) -> Result<String> {
        let bytes = self.read_vec(0, self.len(), limit)?;
        match encoding_rs::UTF_8.decode(&bytes) {
            // A tokenizer's file is tens of megabytes, so it is not copied.
            (Cow::Borrowed(text), ..) if text.len() == bytes.len() => Ok(String::from_utf8(bytes).unwrap_or_default()),
            (text, _, false) => Ok(text.into_owned()),
            _ => Err(Fault::broken(Code::Encoding, format!("{} is not UTF-8 text. Save it as UTF-8.", self.name()))),
        }
    }
}

/// What a location points at.
pub enum Place {
    Folder(Folder),
    /// A file, with the folder against which the names inside it resolve.
    File(Bytes, Folder),
}

impl Place {
    pub fn folder(&self) -> &Folder {
        let (Self::Folder(folder) | Self::File(_, folder)) = self;
        folder
    }
}

/// Opens a file that the user named in an option.
pub fn open_local(path: &Path) -> Result<Bytes> {
    local::open(path)
}
