//! The `check` command: validates that one model is complete and consistent.

use std::path::Path;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault};
use samemodel_store::Locator;
use samemodel_tensor::measure::Meter;
use serde_json::json;

use super::receipt::{self, Request};
use super::stale_copies;
use crate::judge::{loadable, soundness};
use crate::loaders::llama_cpp;
use crate::options::CheckOptions;
use crate::report::{Finding, Gate, Proof, Report, Verdict};

/// Reads all of one model, and reports what is damaged or contradictory.
pub fn check(model: impl AsRef<Path>, options: &CheckOptions) -> Report {
    let request = Request::new(&options.receipt, &options.progress, Ok(json!(options)));
    let gate = Gate { strict: options.strict, require: None };
    receipt::run("check", Verdict::Sound, gate, request, |report, evidence| {
        let meter = Meter::new(options.progress.clone());
        let package = super::open_alone(
            &Locator::new(true, meter.progress()),
            &options.live,
            model.as_ref(),
            options.variant.as_deref(),
            &meter,
            report,
        )?;
        evidence.add("model", &package);
        report.proves([Proof::Weights].into_iter().chain(package.config().map(|_| Proof::Settings)));
        if report.counts.tensors == Some(0) && package.model.graph.is_none() {
            return Err(Fault::error(
                Code::NothingChecked,
                format!("{} holds no tensors, so there is no verdict.", model.as_ref().display()),
            ));
        }
        // `compare` tolerates a stale index, but for `check` it means that the model is inconsistent.
        for finding in report.findings.iter_mut().filter(|finding| finding.code == Code::Unlisted) {
            *finding = Finding::broken(Code::StaleIndex, &finding.message);
        }
        let mut findings = soundness::examine(&package.model, &package.records, &meter)?;
        findings.extend(soundness::wrapper(&package.model).filter(|_| package.loaded.is_empty()));
        findings.extend(llama_cpp::check(&package.model));
        findings.extend(loadable::examine(&package, true, &meter)?);
        findings
            .extend(package.loaded.iter().flat_map(|loaded| [loaded.faults(|_| false), loaded.caveats()]).flatten());
        let releases = package.loaded.iter().filter_map(|loaded| loaded.release.as_ref());
        findings.extend(releases.flat_map(|release| release.faults.clone()).map(Finding::from));
        findings.extend(stale_copies::stale(&package, true, &options.progress)?);
        report.findings.extend(findings.into_iter().unique_by(|finding| finding.message.clone()));
        package.confirm_unchanged()
    })
}
