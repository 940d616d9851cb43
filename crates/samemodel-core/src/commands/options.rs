//! What the user allows in a comparison.

use std::path::PathBuf;

use smart_default::SmartDefault;

use crate::bytes;
use crate::fault::{Fault, Result};
use crate::measure::Tolerance;
use crate::pairing::rules::Rules;
use crate::progress::Progress;
use crate::report::{Gate, Verdict};

/// The weakest verdict that may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requirement {
    /// Only `identical`.
    Identical,
    /// `identical` or `equivalent`.
    Equivalent,
}

impl Requirement {
    pub(super) fn verdict(self) -> Verdict {
        if self == Self::Identical { Verdict::Identical } else { Verdict::Equivalent }
    }
}

/// The options of [`compare`], named after the command's flags. The default is an exact comparison.
#[derive(Clone, Debug, SmartDefault)]
#[non_exhaustive]
pub struct CompareOptions {
    /// Floats pass when |export − source| ≤ `atol` + `rtol` · |source|.
    pub rtol: f64,
    /// See `rtol`.
    pub atol: f64,
    /// Pass a float of another dtype that is the source rounded to nearest even.
    pub allow_cast: bool,
    /// Pass a quantised tensor whose every block is as near the source as its type can be expected to get.
    pub allow_quantized: bool,
    /// Patterns of names to leave out on both sides; `*` spans dots.
    pub ignore: Vec<String>,
    /// Patterns of names that the export may lack.
    pub allow_missing: Vec<String>,
    /// `OLD=NEW` pairs of a source name and an export name; each `*` carries over.
    pub rename: Vec<String>,
    /// A file of TOML rules, or a JSON table of source name to export name.
    pub rules: Option<PathBuf>,
    /// Where to save the rules in force, with those that would explain the unpaired tensors.
    pub write_rules: Option<PathBuf>,
    /// Use only this part of a nested source.
    pub source_key: Option<String>,
    /// Use only this part of a nested export.
    pub export_key: Option<String>,
    /// A LoRA adapter to merge into the source first.
    pub adapter: Option<PathBuf>,
    /// Compare every checkpoint and JSON file of two folders, not only what a loader reads.
    pub all_files: bool,
    /// Leave out all settings.
    pub weights_only: bool,
    /// Keys of settings to leave out.
    pub ignore_setting: Vec<String>,
    /// Read `model.NAME.safetensors` and its kin.
    pub variant: Option<String>,
    /// Do not pass with a warning.
    pub strict: bool,
    /// Do not pass with a weaker verdict.
    pub require: Option<Requirement>,
    /// Where to save a receipt, which [`verify`](crate::verify) can check later.
    pub receipt: Option<PathBuf>,
    /// `(i, n)` has `compare` do share `i` of `n`, counted from 1. Its report is no verdict on the model, but its JSON
    /// is an input of [`merge`](crate::merge). Other commands do all the work.
    pub part: Option<(u32, u32)>,
    /// Use the user's Hugging Face token, if there is one, and the cache that it may have filled. On by default.
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    pub progress: Progress,
}

impl CompareOptions {
    pub(super) fn gate(&self) -> Gate {
        Gate { strict: self.strict, require: self.require.map(Requirement::verdict) }
    }

    pub(super) fn tolerance(&self) -> Result<Tolerance> {
        if ![self.rtol, self.atol].iter().all(|value| value.is_finite() && *value >= 0.0) {
            return Err(Fault::error("usage", "--rtol and --atol must be finite and not negative."));
        }
        Ok(Tolerance {
            absolute: self.atol,
            relative: self.rtol,
            allow_rounding: self.allow_cast,
            allow_quantized: self.allow_quantized,
        })
    }

    pub(super) fn read_rules(&self) -> Result<Rules> {
        let from_file = self.rules.as_deref().map(|path| Rules::read(&*bytes::open_local(path)?)).transpose()?;
        from_file.unwrap_or_default().with_renames(&self.rename)
    }
}
