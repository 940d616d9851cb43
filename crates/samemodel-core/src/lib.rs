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

mod commands;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod judge;
#[doc(hidden)]
pub mod live;
mod loaders;
mod mapping;
mod options;
mod package;
mod pairing;
mod parts;
mod predictions;
mod process;
mod receipt;
mod render;
mod report;
mod runners;
mod settings;
mod table;
mod training;

#[doc(hidden)]
pub use commands::{Artifact, export};
pub use commands::{check, compare, convert, inspect, merge, parity, pr, reload, resume, verify};
pub use options::{
    CheckOptions, CompareOptions, ConvertOptions, Float, InspectOptions, MergeOptions, ParityOptions, ReloadOptions,
    Requirement, ResumeOptions, VerifyOptions,
};
pub use render::TextOptions;
pub use report::{
    Cause, Content, Counts, Distance, DistancePart, Entry, Finding, Input, Proof, Quantized, Report, Scope, Severity,
    StateKind, Stats, Status, Step, ValueStats, Verdict,
};
pub use runners::Engine;
#[doc(hidden)]
pub use runners::{prefer_onnx_runtime, prefer_python};
pub use samemodel_base::fault::Code;
pub use samemodel_base::progress::Progress;
