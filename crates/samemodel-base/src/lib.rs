//! What every layer of samemodel shares: bytes, faults, limits, progress and the names of tensors.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

pub mod bytes;
mod code;
pub mod fault;
pub mod glob;
pub mod limits;
pub mod names;
pub mod progress;
