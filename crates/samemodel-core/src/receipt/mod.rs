//! Receipts and fingerprints: the two formats of docs/receipts.md.
//!
//! Users keep both for ever. A change to what is hashed, or to what a field means, is a new version beside this one.

mod evidence;
pub mod files;
pub mod fingerprint;
mod graph;
pub mod location;
mod statement;
mod transcript;

pub use evidence::Evidence;
pub use statement::{FileRecord, Fingerprint, ModelRecord, Receipt, is_receipt};
