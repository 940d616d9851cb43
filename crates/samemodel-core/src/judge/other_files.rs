//! Reports on the files from which `--all-files` could read no values.

use itertools::{EitherOrBoth, Itertools};
use samemodel_base::fault::{Code, Result};
use samemodel_base::{glob, names};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::Tensor;

use crate::package::{OtherFile, Package};
use crate::pairing;
use crate::report::Finding;

/// Pairing sees only values, so it wrongly reports a pattern that names one of these files as unused.
pub fn excuse_patterns(packages: [&Package; 2], ignore: &[String], findings: &mut Vec<Finding>) {
    let files = || packages.iter().flat_map(|package| &package.other_files);
    for pattern in ignore.iter().filter(|pattern| files().any(|file| glob::matches(pattern, &file.path))) {
        findings.retain(|finding| *finding != pairing::unused_pattern("--ignore", pattern));
    }
}

pub fn compare(packages: [&Package; 2], ignore: &[String], with_settings: bool, meter: &Meter) -> Result<Vec<Finding>> {
    let [sources, exports] = packages.map(|package| package.other_files.iter().sorted_by_key(|it| &it.path));
    let (mut findings, mut logs, mut unequal) = (Vec::new(), Vec::new(), Vec::new());
    for pair in sources.merge_join_by(exports, |a, b| a.path.cmp(&b.path)) {
        let file @ OtherFile { path, is_setting, .. } = pair.into_left();
        let is_ignored = ignore.iter().any(|pattern| glob::matches(pattern, path));
        match pair {
            _ if is_ignored || *is_setting && !with_settings => {}
            // The settings stage knows which of a package's files may be left out.
            _ if *is_setting && packages.iter().all(|package| has_settings_beside(package, path)) => {}
            EitherOrBoth::Right(_) if *is_setting => {
                findings.push(Finding::different(Code::Extra, format!("{path}: only in the export")));
            }
            _ if *is_setting => {
                findings.push(Finding::different(Code::Missing, format!("{path}: missing from the export")))
            }
            EitherOrBoth::Both(source, export) if have_same_bytes(source, export, meter)? => {}
            _ if file.is_log() => logs.push(path),
            _ => unequal.push(path),
        }
    }
    if !unequal.is_empty() {
        let message = format!(
            "Neither checkpoints nor JSON, so not judged, but not the same on both sides: {}. Look at them, and \
             name them with --ignore if they hold no state.",
            names::first_few(&unequal)
        );
        findings.push(Finding::error(Code::SkippedFile, message));
    }
    if !logs.is_empty() {
        let message = format!("Logs and notes that differ, and count for nothing: {}.", names::first_few(&logs));
        findings.push(Finding::note(Code::SkippedFile, message));
    }
    Ok(findings)
}

fn has_settings_beside(package: &Package, path: &str) -> bool {
    let folder = |path: &str| path.rsplit_once('/').map_or("", |(folder, _)| folder).to_owned();
    package.other_files.iter().any(|other| other.is_setting && folder(&other.path) == folder(path))
}

fn have_same_bytes(source: &OtherFile, export: &OtherFile, meter: &Meter) -> Result<bool> {
    let claim = Claim::agrees(Tensor::of_bytes(&source.file)?, Tensor::of_bytes(&export.file)?, Tolerance::default());
    Ok(meter.prove(&[claim])? == [true])
}
