//! The commands: each runs the stages in order and ends in one [`Report`].

mod check;
mod compare;
mod comparer;
mod convert;
pub mod export;
mod graph_outputs;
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
mod stale_copies;
mod verify;

use std::path::Path;

use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::Locator;
use samemodel_tensor::measure::Meter;

pub use check::check;
pub use compare::compare;
pub use convert::convert;
pub use inspect::inspect;
pub use merge::merge;
pub use output::Artifact;
pub use parity::parity;
pub use pr::pr;
pub use reload::reload;
pub use resume::resume;
pub use verify::verify;

use crate::live::LiveModels;
use crate::options::CompareOptions;
use crate::package::{Package, Selection};
use crate::report::{Gate, Report, Verdict};

/// Runs `work` on a new report. An error becomes its last finding, so every path ends in a verdict.
fn run(command: &str, best: Verdict, gate: Gate, work: impl FnOnce(&mut Report) -> Result<()>) -> Report {
    let mut report = Report::open(command);
    if let Err(fault) = work(&mut report) {
        report.findings.push(fault.into());
    }
    report.conclude(best, gate)
}

fn open_with(
    locator: &Locator,
    live: &LiveModels,
    location: &Path,
    selection: &Selection,
    meter: &Meter,
) -> Result<Package> {
    if let Some(package) = live.open(location) {
        return package;
    }
    let place = locator.locate(location)?;
    bytes::with_threads_for(place.folder().is_remote(), || Package::open(place, selection, meter))
}

/// Records the input in the report.
fn introduce(package: &Package, role: &str, location: &Path, report: &mut Report) {
    report.inputs.push(package.describe(role, samemodel_store::without_secrets(location)));
    report.findings.extend(package.findings.iter().cloned());
}

/// Opens the one model of `check` or `inspect`, and counts its tensors.
fn open_alone(
    locator: &Locator,
    live: &LiveModels,
    location: &Path,
    variant: Option<&str>,
    meter: &Meter,
    report: &mut Report,
) -> Result<Package> {
    let package = open_with(locator, live, location, &Selection { variant, ..Selection::default() }, meter)?;
    introduce(&package, "model", location, report);
    require_variant(variant, &[&package])?;
    let readable = package.model.tensors().filter(|(_, tensor)| tensor.is_readable() || tensor.is_absent());
    report.counts.elements = Some(readable.map(|(_, tensor)| tensor.elements()).fold(0, u64::saturating_add));
    report.counts.tensors = Some(package.model.tensors().count() as u64);
    Ok(package)
}

/// A component or side without the variant falls back to its default files, but at least one must have it.
fn require_variant(variant: Option<&str>, packages: &[&Package]) -> Result<()> {
    let mut layouts = packages.iter().filter_map(|package| package.layout.as_ref());
    match variant {
        Some(variant) if !layouts.any(|layout| layout.has_variant(variant)) => Err(Fault::error(
            Code::NoVariant,
            format!("No folder holds weights of the variant `{variant}`, such as model.{variant}.safetensors."),
        )),
        _ => Ok(()),
    }
}
