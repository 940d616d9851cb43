//! Proves that a converted ML model is still the same model, and says what changed when it is not.
//!
//! ```
//! use samemodel_core::{CompareOptions, Verdict, compare};
//!
//! let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/quickstart");
//! let options = CompareOptions::default();
//! let report = compare(format!("{folder}/checkpoint.pt"), format!("{folder}/model.safetensors"), &options);
//! assert_eq!(report.verdict, Verdict::Equivalent, "{report}");
//! ```
//!
//! The modules are the stages that docs/architecture.md describes.

mod bytes;
mod commands;
mod fault;
mod formats;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod glob;
mod judge;
mod limits;
#[doc(hidden)]
pub mod live;
mod measure;
mod model;
mod names;
mod package;
mod pairing;
mod parts;
mod predictions;
mod process;
mod progress;
mod receipt;
mod render;
mod report;
mod runtime;
mod settings;
mod training;

pub use commands::{
    CheckOptions, CompareOptions, InspectOptions, MergeOptions, ParityOptions, ReloadOptions, Requirement,
    ResumeOptions, VerifyOptions, check, compare, inspect, merge, parity, pr, reload, resume, verify,
};
pub use progress::Progress;
pub use render::TextOptions;
pub use report::{
    Cause, Content, Counts, Entry, Finding, Input, Quantized, Report, Severity, StateKind, Stats, Status, Step,
    ValueStats, Verdict,
};
pub use runtime::Engine;
