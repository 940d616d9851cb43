//! Is this still the model that passed?

mod audit;
mod copy;
mod originals;

use std::path::Path;

use smart_default::SmartDefault;

use crate::bytes::{Locator, Place};
use crate::fault::Fault;
use crate::measure::Meter;
use crate::progress::Progress;
use crate::receipt::Receipt;
use crate::report::{Finding, Gate, Report, Verdict};

/// The options of [`verify`].
#[derive(Clone, Debug, SmartDefault)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// Do not pass with a warning, such as a source that is no longer there.
    pub strict: bool,
    /// Send the user's Hugging Face token, if there is one, to the Hub. On by default.
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    pub progress: Progress,
}

/// What both ways of verifying work with.
struct Verifier {
    receipt: Receipt,
    locator: Locator,
    meter: Meter,
}

/// Hashes again the files that a receipt names or, given a `model`, checks that copy against the receipt's
/// fingerprint and its settings, tokenizer and code. Every failure is in the report.
pub fn verify(receipt: impl AsRef<Path>, model: Option<&Path>, options: &VerifyOptions) -> Report {
    super::run("verify", Verdict::Sound, Gate { strict: options.strict, require: None }, |report| {
        let locator = Locator::new(options.use_token, &options.progress);
        let (file, folder) = match locator.locate(receipt.as_ref())? {
            Place::File(file, folder) => (file, folder),
            Place::Folder(folder) => {
                let message = format!("{} is a folder. Name the file that --receipt wrote first.", folder.name());
                return Err(Fault::error("usage", message));
            }
        };
        let receipt = Receipt::read(&*file)?;
        let Receipt { command, verdict, passed, tool, timings, .. } = &receipt;
        let [version, started] = [&tool["version"], &timings["started"]].map(|it| it.as_str().unwrap_or("unknown"));
        let story = format!("{} records a `{command}` by samemodel {version} at {started}", file.name());
        if !passed {
            let message = format!("{story} that did not pass (verdict {verdict}), so it vouches for nothing.");
            report.findings.push(Finding::different("failed-receipt", message));
            return Ok(());
        }
        report.findings.push(Finding::note("receipt", format!("{story}, with the verdict {verdict}.")));
        let verifier = Verifier { receipt, locator, meter: Meter::new(options.progress.clone()) };
        match model {
            Some(location) => verifier.check_copy(location, report),
            None => verifier.check_originals(&folder, report),
        }
    })
}
