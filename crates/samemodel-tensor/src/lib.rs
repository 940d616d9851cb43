//! Lazy tensors, and the one loop that reads them. Knows no file formats and no verdicts.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

pub mod measure;
pub mod model;
