//! Is this one model whole and consistent?

use std::path::{Path, PathBuf};

use serde_json::json;

use super::CompareOptions;
use super::comparer::Comparer;
use super::receipt::{self, Request};
use crate::fault::{Fault, Result};
use crate::judge::soundness;
use crate::measure::Meter;
use crate::package::{Component, Package};
use crate::progress::Progress;
use crate::report::{Finding, Gate, Report, Status, Verdict};
use crate::{names, settings};

/// The options of [`check`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Read `model.NAME.safetensors` and its kin.
    pub variant: Option<String>,
    /// Do not pass with a warning.
    pub strict: bool,
    /// Where to save a receipt, which [`verify`](crate::verify) can check later.
    pub receipt: Option<PathBuf>,
    /// Watches or cancels the job.
    pub progress: Progress,
}

/// Reads all of one model, and reports what is damaged or contradictory.
pub fn check(model: impl AsRef<Path>, options: &CheckOptions) -> Report {
    let request = Request::new(&options.receipt, &options.progress, || Ok(json!({"variant": options.variant})));
    let gate = Gate { strict: options.strict, require: None };
    receipt::run("check", Verdict::Sound, gate, request, |report, evidence| {
        let meter = Meter::new(options.progress.clone());
        let package = super::open_alone(model.as_ref(), options.variant.as_deref(), &meter, report)?;
        evidence.add("model", &package);
        if report.counts.tensors == Some(0) && package.model.graph.is_none() {
            return Err(Fault::error(
                "nothing-checked",
                format!("{} holds no tensors, so there is no verdict.", model.as_ref().display()),
            ));
        }
        // A comparison can go on with a stale index, but a package that has one contradicts itself.
        for finding in report.findings.iter_mut().filter(|finding| finding.code == "unlisted") {
            *finding = Finding::broken("stale-index", &finding.message);
        }
        report.findings.extend(soundness::examine(&package.model, &package.records, &meter)?);
        report.findings.extend(settings::gguf::check(&package.model));
        if let Some(layout) = &package.layout {
            report.findings.extend(settings::check(&layout.root)?);
            for component in &layout.components {
                report.findings.extend(stale_rivals(component, options)?);
            }
        }
        package.confirm_unchanged()
    })
}

/// A folder may hold the same weights in several forms, and then they must agree.
fn stale_rivals(component: &Component, options: &CheckOptions) -> Result<Vec<Finding>> {
    let options = CompareOptions { allow_cast: true, progress: options.progress.clone(), ..CompareOptions::default() };
    let comparer = Comparer::new(&options)?;
    let mut findings = Vec::new();
    for rival in component.rivals() {
        let (folder, preferred_name, rival_name) =
            (component.folder.name(), &component.chosen[0].files[0], &rival.files[0]);
        let preferred = Package::of_sets(&component.folder, &component.chosen, &comparer.meter)?;
        let other = match Package::of_sets(&component.folder, std::slice::from_ref(rival), &comparer.meter) {
            Ok(other) => other,
            // Downloads often take one format and leave only the other's index or pointer.
            Err(fault) if ["lost-shard", "not-a-model"].contains(&fault.code) => {
                findings.push(Finding::warning(
                    fault.code,
                    format!("Beside the weights that were checked: {}", fault.message),
                ));
                continue;
            }
            Err(fault) => return Err(fault),
        };
        let mut comparison = Report::open("compare");
        // Either may be the narrower copy of the other.
        let [wider, narrower] =
            if widest(&preferred) > widest(&other) { [&preferred, &other] } else { [&other, &preferred] };
        comparer.weights(wider, narrower, &mut comparison)?;
        let named = |wanted: &[Status]| {
            comparison
                .entries
                .iter()
                .filter(|entry| wanted.contains(&entry.status))
                .map(|entry| entry.name())
                .collect::<Vec<_>>()
        };
        let (differing, unpaired) = (named(&[Status::Different]), named(&[Status::Missing, Status::Extra]));
        let unread = named(&[Status::Unread]);
        let both = format!("{preferred_name} and {rival_name} in {folder}");
        findings.extend(comparison.findings.iter().filter(|it| it.verdict == Some(Verdict::Broken)).cloned());
        if !unread.is_empty() {
            findings.push(Finding::warning(
                "unread",
                format!("{both} could not be compared in {}.", names::summary(&unread)),
            ));
        }
        if !differing.is_empty() || unpaired.len() == comparison.entries.len() {
            let names = names::summary(if differing.is_empty() { &unpaired } else { &differing });
            findings.push(Finding::broken(
                "stale-weights",
                format!(
                    "{both} hold different weights ({names}), and a loader takes one without a word. Remove the old \
                 one."
                ),
            ));
        } else if !unpaired.is_empty() {
            findings.push(Finding::note(
                "stale-weights",
                format!("{both} agree, but only one holds {}.", names::summary(&unpaired)),
            ));
        }
    }
    Ok(findings)
}

fn widest(package: &Package) -> Option<usize> {
    package.model.tensors().max_by_key(|(_, tensor)| tensor.elements()).map(|(_, tensor)| tensor.dtype.width())
}
