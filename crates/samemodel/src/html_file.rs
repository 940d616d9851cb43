//! The file that `--html` names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use samemodel_core::{Report, Verdict};

/// Saves the page. If that fails the report says so, and a pass becomes an `error`.
pub fn save(report: &mut Report, path: &Path) {
    let Err(error) = refuse_other_content(path).and_then(|()| fs::write(path, report.to_html())) else { return };
    let message = format!("{} cannot be written: {error}. Choose another path for --html.", path.display());
    report.findings.splice(..0, Report::failure(&report.command, "output", &message).findings);
    if report.passed {
        (report.verdict, report.passed) = (Verdict::Error, false);
        report.findings.retain(|finding| finding.code != "merge");
    }
}

/// A slip in the order of the arguments must not cost a model or its settings.
fn refuse_other_content(path: &Path) -> io::Result<()> {
    const PAGE_START: &[u8] = b"<!doctype html>";
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path)?.take(PAGE_START.len() as u64).read_to_end(&mut start)?;
    }
    if start.is_empty() || start.eq_ignore_ascii_case(PAGE_START) {
        return Ok(());
    }
    Err(io::Error::other("it exists and is not an HTML page"))
}
