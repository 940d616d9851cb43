//! Implements receipts and fingerprints, the two formats of docs/receipts.md.
//!
//! Users keep both indefinitely. Any change to what is hashed, or to what a field means, needs a new format version.

mod evidence;
pub mod files;
pub mod fingerprint;
mod graph;
pub mod location;
mod statement;
mod transcript;

pub use evidence::Evidence;
pub use statement::{FileRecord, Fingerprint, ModelRecord, Receipt};
