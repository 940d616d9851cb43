//! Knowing two runs of bytes to be equal without reading them.

use std::sync::Arc;

use smallvec::SmallVec;

/// One way in which a blob is made from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Derivation {
    From(u64),
    /// The zip record whose header is at this offset.
    Record(u64),
    Inflated,
}

/// A file's published SHA-256 and the way from that file to a blob. Blobs with equal provenance agree at every offset.
#[derive(Clone, PartialEq, Eq)]
pub struct Provenance {
    sha256: Arc<str>,
    steps: SmallVec<[Derivation; 2]>,
}

impl Provenance {
    pub fn of_file(sha256: &str) -> Option<Self> {
        let is_digest = sha256.len() == 64 && sha256.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_digest.then(|| Self { sha256: sha256.into(), steps: SmallVec::new() })
    }

    /// Of a whole file, in lower case.
    pub fn published_sha256(&self) -> Option<String> {
        self.steps.is_empty().then(|| self.sha256.to_ascii_lowercase())
    }

    pub fn then(mut self, step: Derivation) -> Self {
        self.steps.push(step);
        self
    }
}
