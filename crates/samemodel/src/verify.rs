//! The arguments of `verify`.

use std::path::PathBuf;

use clap::Args;
use samemodel_core::{Progress, Report, VerifyOptions};

#[derive(Args)]
pub struct VerifyArguments {
    /// The file that --receipt wrote
    receipt: PathBuf,
    /// Another copy of the model, in any format or sharding [default: the files that the receipt names]
    model: Option<PathBuf>,
    /// Exit with 1 on a warning, such as a source that is no longer there
    #[arg(long)]
    strict: bool,
}

impl VerifyArguments {
    pub fn run(self, progress: Progress) -> Report {
        let mut options = VerifyOptions::default();
        (options.strict, options.progress) = (self.strict, progress);
        samemodel_core::verify(&self.receipt, self.model.as_deref(), &options)
    }
}
