//! The command line. The flags are the fields of the library's options.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, Parser, Subcommand};
use samemodel_core::{
    CheckOptions, CompareOptions, ConvertOptions, InspectOptions, MergeOptions, ParityOptions, ReloadOptions,
    ResumeOptions, VerifyOptions,
};

use crate::output::Output;

const RELOAD_HELP: &str = "In COMMAND, {model} becomes the model and {out} a new, empty folder for the predictions:\n  \
    samemodel reload --model final --expect saved.csv -- python predict.py {model} {out}/new.csv";
const RESUME_HELP: &str = "\
Placeholders in COMMAND:
  {checkpoint}  the checkpoint to start from; empty in a run that starts from nothing
  {out}         a new, empty folder to save into
  {steps}       how many more steps to train
  {stop}        or: the step at which to stop and save
  {total}       the last step of all runs; build the schedule from it

Example:
  samemodel resume --steps 6 --stop-after 2 -- python train.py {checkpoint} {steps} {out}";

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
        /// The original: a file, a shard index, a folder, hf://owner/name, an s3://, gs:// or az:// key, or a web address
        source: PathBuf,
        /// What was made from it
        export: PathBuf,
        #[command(flatten)]
        options: CompareOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Write a model as safetensors, and keep it only if it compares equal
    Convert {
        /// A file, a shard index, a folder, hf://owner/name, an s3://, gs:// or az:// key, or a web address
        source: PathBuf,
        /// A new folder, or a new file whose name ends in .safetensors
        out: PathBuf,
        #[command(flatten)]
        options: ConvertOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Is this one model whole and consistent?
    Check {
        /// A file, a shard index, a folder, hf://owner/name, an s3://, gs:// or az:// key, or a web address
        model: PathBuf,
        #[command(flatten)]
        options: CheckOptions,
        #[command(flatten)]
        output: Output,
    },
    /// What is in this model?
    Inspect {
        /// A file, a shard index, a folder, hf://owner/name, an s3://, gs:// or az:// key, or a web address
        model: PathBuf,
        #[command(flatten)]
        options: InspectOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Is this Hugging Face conversion pull request safe to merge?
    #[command(mut_args = hide_unless_for_pr)]
    Pr {
        /// owner/name, or the address of the pull request
        repository: String,
        /// The number of the pull request, unless the address holds it
        number: Option<u64>,
        #[command(flatten)]
        options: CompareOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Does the model compute the same outputs?
    Parity {
        /// The original: a transformers folder, a GGUF or ONNX file, a server's address, or a recording
        reference: PathBuf,
        /// The export: a transformers folder, a GGUF or ONNX file, or a server's address
        model: PathBuf,
        #[command(flatten)]
        options: ParityOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Does a fresh process give the saved predictions?
    #[command(after_help = RELOAD_HELP)]
    Reload {
        /// The file or folder that the command loads
        #[arg(long, value_name = "PATH")]
        model: PathBuf,
        /// The saved predictions: JSON, JSON Lines, CSV, plain text or tensors
        #[arg(long, value_name = "FILE")]
        expect: PathBuf,
        /// The program and its arguments, with placeholders. It runs without a shell
        #[arg(last = true, required = true, value_name = "COMMAND", help_heading = "Arguments")]
        command: Vec<OsString>,
        #[command(flatten)]
        options: ReloadOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Does interrupted training end where uninterrupted training does?
    #[command(after_help = RESUME_HELP)]
    Resume {
        /// The checkpoint that every run starts from. Without it, training starts from nothing
        #[arg(long, value_name = "CKPT")]
        from: Option<PathBuf>,
        /// Always in force; accepted so that the flags of `compare` carry over
        #[arg(long, hide = true)]
        all_files: bool,
        /// The program and its arguments, with placeholders. It runs without a shell
        #[arg(last = true, required = true, value_name = "COMMAND", help_heading = "Arguments")]
        command: Vec<OsString>,
        #[command(flatten)]
        options: ResumeOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Is this still the model that passed?
    Verify {
        /// The file that --receipt wrote
        receipt: PathBuf,
        /// Another copy of the model, in any format or sharding [default: the files that the receipt names]
        model: Option<PathBuf>,
        #[command(flatten)]
        options: VerifyOptions,
        #[command(flatten)]
        output: Output,
    },
    /// What is the verdict of a comparison that ran in parts?
    Merge {
        /// What `compare --part I/N --json` printed, for every part, in any order
        #[arg(value_name = "PART.json", required = true)]
        parts: Vec<PathBuf>,
        #[command(flatten)]
        options: MergeOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Offer pr and compare for Hugging Face models as a web page
    #[cfg(feature = "serve")]
    Serve(crate::serve::ServeArguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// `pr` refuses the flags of `compare` that would change a loader's view of the model.
fn hide_unless_for_pr(argument: Arg) -> Arg {
    let is_of_compare = matches!(argument.get_help_heading(), Some("Values" | "Names" | "Folders" | "On a cluster"));
    let applies = ["rtol", "atol", "allow_cast", "ignore", "allow_missing"].contains(&argument.get_id().as_str());
    argument.hide(is_of_compare && !applies)
}
