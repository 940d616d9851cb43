//! The commands: each runs the stages in order and ends in one [`Report`].

mod check;
mod compare;
mod comparer;
pub mod export;
mod inspect;
mod merge;
mod options;
mod output;
mod parity;
mod part;
mod pr;
mod receipt;
mod reload;
mod resume;
mod verify;

use std::path::Path;

pub use check::{CheckOptions, check};
pub use compare::compare;
pub use inspect::{InspectOptions, inspect};
pub use merge::{MergeOptions, merge};
pub use options::{CompareOptions, Requirement};
pub use parity::{ParityOptions, parity};
pub use pr::pr;
pub use reload::{ReloadOptions, reload};
pub use resume::{ResumeOptions, resume};
pub use verify::{VerifyOptions, verify};

use crate::bytes::{self, Locator};
use crate::fault::{Fault, Result};
use crate::measure::Meter;
use crate::package::{Package, Selection};
use crate::report::{Gate, Report, Verdict};

/// Runs `work` on a new report. A fault becomes its last finding, so every path ends in a verdict.
fn run(command: &str, best: Verdict, gate: Gate, work: impl FnOnce(&mut Report) -> Result<()>) -> Report {
    let mut report = Report::open(command);
    if let Err(fault) = work(&mut report) {
        report.findings.push(fault.into());
    }
    report.conclude(best, gate)
}

fn open_with(locator: &Locator, location: &Path, selection: &Selection, meter: &Meter) -> Result<Package> {
    if let Some(package) = crate::live::open(location) {
        return package;
    }
    let place = locator.locate(location)?;
    bytes::with_threads_for(place.folder().is_remote(), || Package::open(place, selection, meter))
}

/// Records in the report what was read.
fn introduce(package: &Package, role: &str, location: &Path, report: &mut Report) {
    report.inputs.push(package.describe(role, bytes::without_secrets(location)));
    report.findings.extend(package.findings.iter().cloned());
}

/// Opens the one model of `check` or `inspect`, and counts its tensors.
fn open_alone(location: &Path, variant: Option<&str>, meter: &Meter, report: &mut Report) -> Result<Package> {
    let package =
        open_with(&Locator::new(true, meter.progress()), location, &Selection { variant, all_files: false }, meter)?;
    introduce(&package, "model", location, report);
    require_variant(variant, &[&package])?;
    let readable = package.model.tensors().filter(|(_, tensor)| tensor.is_readable() || tensor.is_absent());
    report.counts.elements = Some(readable.map(|(_, tensor)| tensor.elements()).fold(0, u64::saturating_add));
    report.counts.tensors = Some(package.model.tensors().count() as u64);
    Ok(package)
}

/// A component or a side without the variant falls back to its default files, but some must have it.
fn require_variant(variant: Option<&str>, packages: &[&Package]) -> Result<()> {
    let mut layouts = packages.iter().filter_map(|package| package.layout.as_ref());
    match variant {
        Some(variant) if !layouts.any(|layout| layout.has_variant(variant)) => Err(Fault::error(
            "no-variant",
            format!("No folder holds weights of the variant `{variant}`, such as model.{variant}.safetensors."),
        )),
        _ => Ok(()),
    }
}
