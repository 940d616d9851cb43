//! Proves that a converted ML model is still the same model, and says what changed when it is not.

mod bytes;
mod fault;
mod formats;
mod glob;
mod limits;
mod measure;
mod model;
mod progress;
mod report;
mod settings;

pub use progress::Progress;
pub use report::{
    Cause, Content, Counts, Entry, Finding, Input, Report, Severity, Stats, Status, Step, ValueStats, Verdict,
};
