//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use samemodel_core::{CheckOptions, CompareOptions, InspectOptions, Progress, Requirement};

use crate::merge::{MergeArguments, parse_part};
use crate::output::{Output, Receipt};
use crate::parity::ParityArguments;
use crate::pr::PrArguments;
use crate::reload::ReloadArguments;
use crate::resume::ResumeArguments;
use crate::serve::ServeArguments;
use crate::verify::VerifyArguments;

/// Proves that a converted, reloaded or resumed ML model is still the same model, or says what changed.
#[derive(Parser)]
#[command(name = "samemodel", version, max_term_width = 110)]
#[command(after_help = "Exit status: 0 passed, 1 different or broken, 2 no verdict.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Does the export hold the same weights and settings as the source?
    Compare {
        /// The original: a file, a shard index, a folder, hf://owner/name, s3://bucket/key or a web address
        source: PathBuf,
        /// What was made from it
        export: PathBuf,
        #[command(flatten)]
        options: Box<CompareArguments>,
        #[command(flatten)]
        output: Output,
    },
    /// Is this one model whole and consistent?
    Check {
        /// A file, a shard index, a folder, hf://owner/name, s3://bucket/key or a web address
        model: PathBuf,
        #[command(flatten)]
        options: CheckArguments,
        #[command(flatten)]
        output: Output,
    },
    /// What is in this model?
    Inspect {
        /// A file, a shard index, a folder, hf://owner/name, s3://bucket/key or a web address
        model: PathBuf,
        #[command(flatten)]
        options: InspectArguments,
        #[command(flatten)]
        output: Output,
    },
    /// Is this Hugging Face conversion pull request safe to merge?
    Pr {
        #[command(flatten)]
        arguments: PrArguments,
        #[command(flatten)]
        output: Output,
    },
    /// Does the ONNX model compute the same outputs?
    Parity {
        #[command(flatten)]
        arguments: ParityArguments,
        #[command(flatten)]
        output: Output,
    },
    /// Does a fresh process give the saved predictions?
    Reload {
        #[command(flatten)]
        arguments: ReloadArguments,
        #[command(flatten)]
        output: Output,
    },
    /// Does interrupted training end where uninterrupted training does?
    Resume {
        #[command(flatten)]
        arguments: Box<ResumeArguments>,
        #[command(flatten)]
        output: Output,
    },
    /// Is this still the model that passed?
    Verify {
        #[command(flatten)]
        arguments: VerifyArguments,
        #[command(flatten)]
        output: Output,
    },
    /// What is the verdict of a comparison that ran in parts?
    Merge {
        #[command(flatten)]
        arguments: MergeArguments,
        #[command(flatten)]
        output: Output,
    },
    /// Offer pr and compare for Hugging Face models as a web page
    Serve(ServeArguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Required {
    Identical,
    Equivalent,
}

impl From<Required> for Requirement {
    fn from(required: Required) -> Self {
        match required {
            Required::Identical => Self::Identical,
            Required::Equivalent => Self::Equivalent,
        }
    }
}

#[derive(Args)]
pub struct Gate {
    /// Exit with 1 on a warning
    #[arg(long, help_heading = "For CI")]
    strict: bool,
    /// Exit with 1 on a weaker verdict
    #[arg(long, value_name = "VERDICT", help_heading = "For CI")]
    require: Option<Required>,
}

impl Gate {
    /// The options `strict` and `require`.
    pub fn resolve(self) -> (bool, Option<Requirement>) {
        (self.strict, self.require.map(Into::into))
    }
}

#[derive(Args)]
pub struct CompareArguments {
    /// Floats pass when |export - source| <= A + R * |source|
    #[arg(long, value_name = "R", help_heading = "Values")]
    rtol: Option<f64>,
    /// The absolute part of the tolerance
    #[arg(long, value_name = "A", help_heading = "Values")]
    atol: Option<f64>,
    /// Pass a float of another dtype that is exactly the source rounded to nearest even
    #[arg(long, help_heading = "Values")]
    allow_cast: bool,
    /// Pass a quantised tensor whose every block is as near the source as its type can be expected to get
    #[arg(long, help_heading = "Values")]
    allow_quantized: bool,
    /// Merge this LoRA adapter into the source first
    #[arg(long, value_name = "DIR", help_heading = "Values")]
    adapter: Option<PathBuf>,

    /// Leave these names out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    ignore: Vec<String>,
    /// The export may lack these names; any that it holds is compared
    #[arg(long, value_name = "GLOB", help_heading = "Names")]
    allow_missing: Vec<String>,
    /// Source name to export name; each * carries over
    #[arg(long, value_name = "OLD=NEW", help_heading = "Names")]
    rename: Vec<String>,
    /// TOML rules, or a JSON table of source name to export name
    #[arg(long, value_name = "FILE", help_heading = "Names")]
    rules: Option<PathBuf>,
    /// Save the rules that would explain the unpaired tensors
    #[arg(long, value_name = "FILE", help_heading = "Names")]
    write_rules: Option<PathBuf>,
    /// Use only this part of a nested source
    #[arg(long, value_name = "PATH", help_heading = "Names")]
    source_key: Option<String>,
    /// Use only this part of a nested export
    #[arg(long, value_name = "PATH", help_heading = "Names")]
    export_key: Option<String>,

    /// Read model.NAME.safetensors and its kin, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME", help_heading = "Folders")]
    variant: Option<String>,
    /// Compare every checkpoint and JSON file, not only what a loader reads
    #[arg(long, conflicts_with = "variant", help_heading = "Folders")]
    all_files: bool,
    /// Do not compare configs or tokenizers
    #[arg(long, help_heading = "Folders")]
    weights_only: bool,
    /// Leave this setting out
    #[arg(long, value_name = "KEY", help_heading = "Folders")]
    ignore_setting: Vec<String>,

    #[command(flatten)]
    gate: Gate,
    #[command(flatten)]
    receipt: Receipt,

    /// Do only share I of N, counted from 1; the --json reports of all N are the input of `merge`
    #[arg(long, value_name = "I/N", value_parser = parse_part, help_heading = "On a cluster")]
    part: Option<(u32, u32)>,
}

impl CompareArguments {
    pub fn resolve(self, progress: Progress) -> CompareOptions {
        let mut options = CompareOptions::default();
        options.rtol = self.rtol.unwrap_or_default();
        options.atol = self.atol.unwrap_or_default();
        options.allow_cast = self.allow_cast;
        options.allow_quantized = self.allow_quantized;
        options.adapter = self.adapter;
        options.ignore = self.ignore;
        options.allow_missing = self.allow_missing;
        options.rename = self.rename;
        options.rules = self.rules;
        options.write_rules = self.write_rules;
        options.source_key = self.source_key;
        options.export_key = self.export_key;
        options.variant = self.variant;
        options.all_files = self.all_files;
        options.weights_only = self.weights_only;
        options.ignore_setting = self.ignore_setting;
        (options.strict, options.require) = self.gate.resolve();
        options.receipt = self.receipt.path;
        options.part = self.part;
        options.progress = progress;
        options
    }
}

#[derive(Args)]
pub struct CheckArguments {
    /// Read model.NAME.safetensors and its kin, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Exit with 1 on a warning
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    receipt: Receipt,
}

impl CheckArguments {
    pub fn resolve(self, progress: Progress) -> CheckOptions {
        let mut options = CheckOptions::default();
        (options.variant, options.strict, options.progress) = (self.variant, self.strict, progress);
        options.receipt = self.receipt.path;
        options
    }
}

#[derive(Args)]
pub struct InspectArguments {
    /// Read model.NAME.safetensors and its kin, or the GGUF model with NAME in its path
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Read every value, for its range, mean and spread
    #[arg(long)]
    stats: bool,
}

impl InspectArguments {
    pub fn resolve(self, progress: Progress) -> InspectOptions {
        let mut options = InspectOptions::default();
        (options.variant, options.stats, options.progress) = (self.variant, self.stats, progress);
        options
    }
}
