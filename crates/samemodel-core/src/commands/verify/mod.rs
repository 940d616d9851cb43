//! The `verify` command: checks that a model still matches its receipt.

mod audit;
mod copy;
mod originals;

use std::path::Path;

use samemodel_base::bytes::Place;
use samemodel_base::fault::{Code, Fault};
use samemodel_store::Locator;
use samemodel_tensor::measure::Meter;

use crate::live::LiveModels;
use crate::options::VerifyOptions;
use crate::receipt::Receipt;
use crate::report::{Finding, Gate, Proof, Report, Verdict};

/// State shared by the verification of original files and of copies.
struct Verifier {
    receipt: Receipt,
    locator: Locator,
    live: LiveModels,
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
                return Err(Fault::error(Code::Usage, message));
            }
        };
        let receipt = Receipt::read(&*file)?;
        let Receipt { command, verdict, passed, tool, timings, .. } = &receipt;
        let [version, started] = [&tool["version"], &timings["started"]].map(|it| it.as_str().unwrap_or("unknown"));
        let story = format!("{} records a `{command}` by samemodel {version} at {started}", file.name());
        if !passed {
            let message = format!("{story} that did not pass (verdict {verdict}), so it vouches for nothing.");
            report.findings.push(Finding::different(Code::FailedReceipt, message));
            return Ok(());
        }
        report.findings.push(Finding::note(Code::Receipt, format!("{story}, with the verdict {verdict}.")));
        report.scope.add_options(&receipt.options);
        report.proves(if model.is_some() { [Proof::Weights] } else { [Proof::Files] });
        let verifier =
            Verifier { receipt, locator, live: options.live.clone(), meter: Meter::new(options.progress.clone()) };
        match model {
            Some(location) => verifier.check_copy(location, report),
            None => verifier.check_originals(&folder, report),
        }
    })
}
