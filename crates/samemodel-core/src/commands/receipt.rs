//! Runs a command and writes its receipt, if one was requested.
//!
//! A command joins by calling [`run`] instead of [`super::run`], and [`Evidence::add`] for each model that it opens.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use jiff::Timestamp;
use samemodel_base::bytes;
use samemodel_base::fault::{Code, Result};
use samemodel_base::progress::Progress;
use samemodel_tensor::measure::Meter;
use serde_json::{Value, json};

use super::{Artifact, CompareOptions};
use crate::package::{Package, Selection};
use crate::receipt::{Evidence, Receipt};
use crate::report::{Finding, Gate, Report, Verdict};

/// The options of a run, and the path of its receipt.
pub struct Request<'a> {
    path: Option<&'a Path>,
    progress: &'a Progress,
    options: Result<Value>,
}

impl<'a> Request<'a> {
    /// `options` is a JSON object of everything besides the gate that affects the verdict. It must hold no path or
    /// secret.
    pub fn new(path: &'a Option<PathBuf>, progress: &'a Progress, options: Result<Value>) -> Self {
        Self { path: path.as_deref(), progress, options }
    }
}

/// Like [`super::run`], but writes a receipt whatever the verdict.
pub fn run(
    command: &str,
    best: Verdict,
    gate: Gate,
    Request { path, progress, options }: Request,
    work: impl FnOnce(&mut Report, &mut Evidence) -> Result<()>,
) -> Report {
    let work = |report: &mut Report, evidence: &mut Evidence| {
        report.scope.add_options(&options.clone()?);
        work(report, evidence)
    };
    let Some(path) = path else {
        return super::run(command, best, gate, |report| work(report, &mut Evidence::default()));
    };
    if let Err(fault) = Artifact::Receipt.claim(path) {
        return super::run(command, best, gate, |_| Err(fault));
    }
    let (mut models, mut timings) = (Vec::new(), Value::Null);
    let report = super::run(command, best, gate, |report| {
        let (mut evidence, started, clock) = (Evidence::new(path), Timestamp::now(), Instant::now());
        if let Err(fault) = work(report, &mut evidence) {
            report.findings.push(fault.into());
        }
        let checking = clock.elapsed();
        models = evidence.into_records(&Meter::new(progress.clone()), report);
        let [check, hash] = [checking, clock.elapsed() - checking].map(|time| time.as_millis() as u64);
        timings = json!({"started": format!("{started:.0}"), "check_ms": check, "hash_ms": hash});
        Ok(())
    });

    let mut options = options.unwrap_or_else(|_| json!({}));
    (options["strict"], options["require"]) = (json!(gate.strict), json!(gate.require));
    let mut tool = json!({"name": "samemodel", "version": env!("CARGO_PKG_VERSION")});
    if let Some(engine) = &report.engine {
        tool["engine"] = json!(engine);
    }
    let receipt = Receipt {
        tool,
        command: command.to_owned(),
        verdict: report.verdict.to_string(),
        passed: report.passed,
        counts: json!(report.counts),
        findings: tally(&report),
        options,
        timings,
        models,
    };
    report.unless_unsaved(Artifact::Receipt.save(path, &receipt.to_json()))
}

/// Records the model that a user's command loads. It may be in any format, so one that cannot be parsed is covered only
/// by its file hashes.
pub fn cover_loaded(model: &Path, progress: &Progress, evidence: &mut Evidence, report: &mut Report) -> Result<()> {
    match Package::open(bytes::locate_local(model)?, &Selection::default(), &Meter::new(progress.clone())) {
        Ok(package) => evidence.add("model", &package),
        Err(fault) => {
            let message = format!("The receipt holds only the files of the model. {}", fault.message);
            report.findings.push(Finding::note(Code::NoFingerprint, message));
            evidence.add_files("model", bytes::locate_local(model)?);
        }
    }
    Ok(())
}

fn tally(report: &Report) -> BTreeMap<String, BTreeMap<String, u64>> {
    let mut tally: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for finding in &report.findings {
        *tally.entry(finding.severity.to_string()).or_default().entry(finding.code.to_string()).or_default() += 1;
    }
    tally
}

impl CompareOptions {
    pub(super) fn request(&self) -> Request<'_> {
        Request::new(&self.receipt, &self.progress, self.in_force())
    }

    /// Rules are recorded by their content.
    pub(super) fn in_force(&self) -> Result<Value> {
        let mut options = json!(self);
        options["rules"] =
            json!(self.rules.as_ref().map(|_| self.read_rules()).transpose()?.map(|rules| rules.to_toml()));
        Ok(options)
    }
}
