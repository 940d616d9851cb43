//! Running a command that may leave a receipt.
//!
//! A command joins by calling [`run`] instead of [`super::run`], and [`Evidence::add`] for each model that it opens.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{CompareOptions, output};
use crate::bytes;
use crate::fault::Result;
use crate::measure::Meter;
use crate::package::{Package, Selection};
use crate::progress::Progress;
use crate::receipt::{Evidence, Receipt};
use crate::report::{Finding, Gate, Report, Verdict};

/// The wish for a receipt.
pub struct Request<'a> {
    path: &'a Path,
    progress: &'a Progress,
    options: Result<Value>,
}

impl<'a> Request<'a> {
    /// `options` gives a JSON object of all that bears on the verdict besides the gate: no path, and no secret.
    pub fn new(path: &'a Option<PathBuf>, progress: &'a Progress, options: impl Fn() -> Result<Value>) -> Option<Self> {
        path.as_deref().map(|path| Self { path, progress, options: options() })
    }
}

/// As [`super::run`]. Any verdict gets its receipt, so that an older pass never stays in its place.
pub fn run(
    command: &str,
    best: Verdict,
    gate: Gate,
    request: Option<Request>,
    work: impl FnOnce(&mut Report, &mut Evidence) -> Result<()>,
) -> Report {
    let Some(Request { path, progress, options }) = request else {
        return super::run(command, best, gate, |report| work(report, &mut Evidence::default()));
    };
    if let Err(fault) = output::check_receipt_path(path) {
        return super::run(command, best, gate, |_| Err(fault));
    }
    let (mut models, mut timings) = (Vec::new(), Value::Null);
    let report = super::run(command, best, gate, |report| {
        let (mut evidence, started, clock) = (Evidence::new(path), Timestamp::now(), Instant::now());
        if let Err(fault) = options.clone().and_then(|_| work(report, &mut evidence)) {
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
    report.unless_unsaved(output::save_receipt(path, &receipt))
}

/// For the model that a user's command loads. That may be in any format, so one that cannot be read here is covered by
/// the hashes of its files alone.
pub fn cover_loaded(model: &Path, progress: &Progress, evidence: &mut Evidence, report: &mut Report) -> Result<()> {
    match Package::open(bytes::locate_local(model)?, &Selection::default(), &Meter::new(progress.clone())) {
        Ok(package) => evidence.add("model", &package),
        Err(fault) => {
            let message = format!("The receipt holds only the files of the model. {}", fault.message);
            report.findings.push(Finding::note("no-fingerprint", message));
            evidence.add_files("model", bytes::locate_local(model)?);
        }
    }
    Ok(())
}

fn tally(report: &Report) -> BTreeMap<String, BTreeMap<String, u64>> {
    let mut tally: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for finding in &report.findings {
        *tally.entry(finding.severity.to_string()).or_default().entry(finding.code.clone()).or_default() += 1;
    }
    tally
}

impl CompareOptions {
    pub(super) fn request(&self) -> Option<Request<'_>> {
        Request::new(&self.receipt, &self.progress, || self.in_force())
    }

    /// Every field is named, so that a new option cannot be left out of receipts by oversight.
    pub(super) fn in_force(&self) -> Result<Value> {
        let Self {
            rtol,
            atol,
            allow_cast,
            allow_quantized,
            ignore,
            allow_missing,
            rename,
            rules,
            source_key,
            export_key,
            all_files,
            weights_only,
            ignore_setting,
            variant,
            // Recorded as a model and as the gate.
            adapter: _,
            strict: _,
            require: _,
            // A part has no receipt.
            part: _,
            // No verdict depends on these.
            write_rules: _,
            receipt: _,
            use_token: _,
            progress: _,
        } = self;
        Ok(json!({
            "rtol": rtol,
            "atol": atol,
            "allow_cast": allow_cast,
            "allow_quantized": allow_quantized,
            "ignore": ignore,
            "allow_missing": allow_missing,
            "rename": rename,
            "rules": rules.as_ref().map(|_| self.read_rules()).transpose()?.map(|rules| rules.to_toml()),
            "source_key": source_key,
            "export_key": export_key,
            "all_files": all_files,
            "weights_only": weights_only,
            "ignore_setting": ignore_setting,
            "variant": variant,
        }))
    }
}
