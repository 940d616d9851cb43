//! Every option, declared once. A field is the flag of that name, and its comment the flag's help. A receipt and the
//! scope of a pass record each field that serde does not skip, so only paths and what cannot bear on a verdict are.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use samemodel_base::progress::Progress;
use serde::Serialize;
use smart_default::SmartDefault;

use crate::live::LiveModels;
use crate::runners::Engine;

/// The weakest verdict that may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Requirement {
    /// Only `identical`
    Identical,
    /// `identical` or `equivalent`
    Equivalent,
}

/// The options of [`compare`](crate::compare). The default is an exact comparison.
#[derive(Clone, Debug, SmartDefault, Args, Serialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct CompareOptions {
    /// Floats pass when |export - source| <= A + R * |source|
    #[arg(long, value_name = "R", default_value_t, hide_default_value = true, help_heading = "Values")]
    pub rtol: f64,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", default_value_t, hide_default_value = true, help_heading = "Values")]
    pub atol: f64,
    /// Pass a float of another dtype that is exactly the source rounded to nearest even
    #[arg(long, help_heading = "Values")]
    pub allow_cast: bool,
    /// Pass a quantised tensor whose every block is as near the source as its type can be expected to get
    #[arg(long, help_heading = "Values")]
    pub allow_quantized: bool,
    /// Merge this LoRA adapter into the source first
    #[arg(long, value_name = "DIR", help_heading = "Values")]
    #[serde(skip)]
    pub adapter: Option<PathBuf>,
    /// Leave these names out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    pub ignore: Vec<String>,
    /// The export may lack these names; any that it holds is compared
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    pub allow_missing: Vec<String>,
    /// Source name to export name; each * carries over
    #[arg(long, value_name = "OLD=NEW", help_heading = "Names")]
    pub rename: Vec<String>,
    /// TOML rules, or a JSON table of source name to export name
    #[arg(long, value_name = "FILE", help_heading = "Names")]
    #[serde(skip)]
    pub rules: Option<PathBuf>,
    /// Save the rules in force, with those that would explain the unpaired tensors
    #[arg(long, value_name = "FILE", help_heading = "Names")]
    #[serde(skip)]
    pub write_rules: Option<PathBuf>,
    /// Use only this part of a nested source
    #[arg(long, value_name = "PATH", help_heading = "Names")]
    pub source_key: Option<String>,
    /// Use only this part of a nested export
    #[arg(long, value_name = "PATH", help_heading = "Names")]
    pub export_key: Option<String>,
    /// Read model.NAME.safetensors and the like, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME", help_heading = "Folders")]
    pub variant: Option<String>,
    /// Compare every checkpoint and JSON file, not only what a loader reads
    #[arg(long, conflicts_with = "variant", help_heading = "Folders")]
    pub all_files: bool,
    /// Do not compare configs or tokenizers
    #[arg(long, help_heading = "Folders")]
    pub weights_only: bool,
    /// Leave this setting out
    #[arg(long, value_name = "KEY", help_heading = "Folders")]
    pub ignore_setting: Vec<String>,
    /// Do only share I of N, counted from 1; the JSON reports of all N are the input of `merge`
    #[arg(long, value_name = "I/N", value_parser = part, help_heading = "On a cluster")]
    #[serde(skip)]
    pub part: Option<(u32, u32)>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    #[serde(skip)]
    pub strict: bool,
    /// Do not pass with a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    #[serde(skip)]
    pub require: Option<Requirement>,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    pub receipt: Option<PathBuf>,
    /// Use the user's Hugging Face token, if there is one, and the cache that it may have filled. On by default.
    #[arg(skip = true)]
    #[serde(skip)]
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    #[arg(skip)]
    #[serde(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    #[serde(skip)]
    pub live: LiveModels,
}

/// A dtype that [`convert`](crate::convert) can cast to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Float {
    /// bfloat16
    #[value(alias = "bfloat16")]
    Bf16,
    /// float16
    #[value(aliases = ["fp16", "float16"])]
    F16,
    /// float32
    #[value(aliases = ["fp32", "float32"])]
    F32,
}

/// The options of [`convert`](crate::convert). The default changes no value.
#[derive(Clone, Debug, SmartDefault, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// Cast floats to this dtype, rounding to nearest even
    #[arg(long)]
    pub dtype: Option<Float>,
    /// The most bytes of tensors in one file of a folder, such as 5GB or 500MiB
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "50GB")]
    #[default(50_000_000_000)]
    pub max_shard_size: u64,
    /// Merge this LoRA adapter into the source first
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// TOML rules, or a JSON table of source name to export name
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,
    /// Use only this part of a nested source
    #[arg(long, value_name = "PATH")]
    pub source_key: Option<String>,
    /// Read model.NAME.safetensors and the like, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    pub strict: bool,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub receipt: Option<PathBuf>,
    /// Use the user's Hugging Face token, if there is one, and the cache that it may have filled. On by default.
    #[arg(skip = true)]
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    #[arg(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    pub live: LiveModels,
}

/// The options of [`check`](crate::check).
#[derive(Clone, Debug, Default, Args, Serialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Read model.NAME.safetensors and the like, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    #[serde(skip)]
    pub strict: bool,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    pub receipt: Option<PathBuf>,
    /// Watches or cancels the job.
    #[arg(skip)]
    #[serde(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    #[serde(skip)]
    pub live: LiveModels,
}

/// The options of [`inspect`](crate::inspect).
#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct InspectOptions {
    /// Read model.NAME.safetensors and the like, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Read every value, for its range, mean and spread. Otherwise only headers are read
    #[arg(long)]
    pub stats: bool,
    /// Watches or cancels the job.
    #[arg(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    pub live: LiveModels,
}

/// The options of [`parity`](crate::parity).
#[derive(Clone, Debug, SmartDefault, Args, Serialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ParityOptions {
    /// Run two ONNX models on the inputs in this file, instead of seeded ones
    #[arg(long, value_name = "FILE", help_heading = "Running")]
    #[serde(skip)]
    pub inputs: Option<PathBuf>,
    /// What runs the models. By default onnxruntime, if it is installed
    #[arg(long, value_name = "NAME", help_heading = "Running")]
    #[serde(skip)]
    pub engine: Option<Engine>,
    /// Run language models on this text, instead of the built-in one
    #[arg(long, value_name = "FILE", help_heading = "Language models")]
    #[serde(skip)]
    pub text: Option<PathBuf>,
    /// Also run one sequence this long. By default one that passes a sliding window and tries rope scaling
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=1 << 21), help_heading = "Language models")]
    pub tokens: Option<u32>,
    /// The most that quantisation may cost, as the mean KL divergence of the predictions
    #[arg(long, value_name = "KL", value_parser = bound, help_heading = "Language models")]
    pub max_kl: Option<f64>,
    /// Let transformers run the code that a model brings with it
    #[arg(long, help_heading = "Language models")]
    pub trust_remote_code: bool,
    /// End a runner that takes longer over one answer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "900", help_heading = "Language models")]
    #[serde(skip)]
    #[default(Duration::from_secs(900))]
    pub timeout: Duration,
    /// Floats pass when |model - reference| <= A + R * |reference|. Both default to 1e-4, or more for half precision
    #[arg(long, value_name = "R", help_heading = "Outputs")]
    pub rtol: Option<f64>,
    /// The absolute part of the tolerance. If only one part is given, the other is 0
    #[arg(long, value_name = "A", help_heading = "Outputs")]
    pub atol: Option<f64>,
    /// Leave these outputs out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Outputs")]
    pub ignore: Vec<String>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    #[serde(skip)]
    pub strict: bool,
    /// Do not pass with a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    #[serde(skip)]
    pub require: Option<Requirement>,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    pub receipt: Option<PathBuf>,
    /// Use the user's Hugging Face token, if there is one, and the cache that it may have filled. On by default.
    #[arg(skip = true)]
    #[serde(skip)]
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    #[arg(skip)]
    #[serde(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    #[serde(skip)]
    pub live: LiveModels,
}

/// The options of [`reload`](crate::reload). The default is an exact comparison of every field.
#[derive(Clone, Debug, Default, Args, Serialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ReloadOptions {
    /// Pair rows by this field. By default `id` if the rows have it, and otherwise their position
    #[arg(long, value_name = "NAME", help_heading = "Predictions")]
    pub id_field: Option<String>,
    /// Compare only these fields; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    pub field: Vec<String>,
    /// Leave these fields out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    pub ignore: Vec<String>,
    /// Numbers pass when |output - expected| <= A + R * |expected|. Two integers must be equal
    #[arg(long, value_name = "R", default_value_t, hide_default_value = true, help_heading = "Predictions")]
    pub rtol: f64,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", default_value_t, hide_default_value = true, help_heading = "Predictions")]
    pub atol: f64,
    /// The file in {out} that holds them. By default the one named like the expected file, or the only one
    #[arg(long, value_name = "GLOB", help_heading = "Predictions")]
    pub saved: Option<String>,
    /// End the command, with all that it started, when one run takes longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Running")]
    #[serde(skip)]
    pub timeout: Option<Duration>,
    /// Make the work folder in here, and not in the system's temporary folder
    #[arg(long, value_name = "DIR", help_heading = "Running")]
    #[serde(skip)]
    pub work_dir: Option<PathBuf>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    #[serde(skip)]
    pub strict: bool,
    /// Do not pass with a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    #[serde(skip)]
    pub require: Option<Requirement>,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    pub receipt: Option<PathBuf>,
    /// Watches or cancels the job.
    #[arg(skip)]
    #[serde(skip)]
    pub progress: Progress,
}

/// The options of [`resume`](crate::resume). Set `steps` and `stop_after`.
#[derive(Clone, Debug, Default, Args, Serialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// How many steps to train in all
    #[arg(long, value_name = "N")]
    pub steps: u64,
    /// After how many of them to interrupt
    #[arg(long, value_name = "K")]
    pub stop_after: u64,
    /// The step of the starting checkpoint, from which {stop} and {total} count
    #[arg(long, value_name = "STEP", default_value_t)]
    pub start_step: u64,
    /// Pick the checkpoint out of {out}; the highest-numbered match is taken
    #[arg(long, value_name = "GLOB")]
    pub saved: Option<String>,
    /// Require a value in the final checkpoint, such as '*step=203'
    #[arg(long, value_name = "GLOB=VALUE", help_heading = "State")]
    pub assert: Vec<String>,
    /// Floats pass when |resumed - uninterrupted| <= A + R * |uninterrupted|
    #[arg(long, value_name = "R", default_value_t, hide_default_value = true, help_heading = "State")]
    pub rtol: f64,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", default_value_t, hide_default_value = true, help_heading = "State")]
    pub atol: f64,
    /// Leave these names out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "State")]
    pub ignore: Vec<String>,
    /// The resumed run's checkpoint may lack these names
    #[arg(long, value_name = "GLOB", help_heading = "State")]
    pub allow_missing: Vec<String>,
    /// Do not compare configs or tokenizers
    #[arg(long, help_heading = "State")]
    pub weights_only: bool,
    /// Leave this setting out
    #[arg(long, value_name = "KEY", help_heading = "State")]
    pub ignore_setting: Vec<String>,
    /// End the command, with all that it started, when one run takes longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Running")]
    #[serde(skip)]
    pub timeout: Option<Duration>,
    /// Make the work folder in here, and not in the system's temporary folder
    #[arg(long, value_name = "DIR", help_heading = "Running")]
    #[serde(skip)]
    pub work_dir: Option<PathBuf>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    #[serde(skip)]
    pub strict: bool,
    /// Do not pass with a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    #[serde(skip)]
    pub require: Option<Requirement>,
    /// Also save a receipt, which `verify` can check later
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    pub receipt: Option<PathBuf>,
    /// Watches or cancels the job.
    #[arg(skip)]
    #[serde(skip)]
    pub progress: Progress,
}

/// The options of [`verify`](crate::verify).
#[derive(Clone, Debug, SmartDefault, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    pub strict: bool,
    /// Use the user's Hugging Face token, if there is one, and the cache that it may have filled. On by default.
    #[arg(skip = true)]
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    #[arg(skip)]
    pub progress: Progress,
    #[doc(hidden)]
    #[arg(skip)]
    pub live: LiveModels,
}

/// The options of [`merge`](crate::merge). The parts' own `strict` and `require` are in force too.
#[derive(Clone, Debug, Default, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct MergeOptions {
    /// Save the rules in force, with those that would explain the unpaired tensors
    #[arg(long, value_name = "FILE")]
    pub write_rules: Option<PathBuf>,
    /// Do not pass with a warning
    #[arg(long, help_heading = "For CI")]
    pub strict: bool,
    /// Do not pass with a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    pub require: Option<Requirement>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number of seconds above 0")
}

fn bound(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0).ok_or("give a number above 0")
}

fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("", 1.0), ("B", 1.0), ("KB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12)];
    let binary = [("KiB", 1), ("MiB", 2), ("GiB", 3), ("TiB", 4)].map(|(unit, power)| (unit, 1024f64.powi(power)));
    let unit = units.into_iter().chain(binary).find(|(known, _)| known.eq_ignore_ascii_case(unit));
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, (_, unit))| (number * unit) as u64);
    bytes.filter(|&bytes| bytes > 0).ok_or("give a size above 0, such as 5GB or 500MiB")
}

fn part(text: &str) -> Result<(u32, u32), &'static str> {
    let numbers = text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
    numbers.ok_or("expected this part's number, from 1, and the number of parts, such as 1/4")
}
