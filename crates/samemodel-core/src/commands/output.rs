//! Writing the files that the user asks for.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::bytes::{self, Blob};
use crate::fault::{Fault, Result};
use crate::pairing::rules::Rules;
use crate::receipt::files::Kind;
use crate::receipt::{self, Receipt, location};
use crate::report::{Gate, Report};

const PAGE_START: &[u8; 15] = b"<!doctype html>";

impl Report {
    /// Saves [`Report::to_html`]. If that fails, or `path` holds something else, the returned report says so and does
    /// not pass.
    pub fn save_html(self, path: impl AsRef<Path>) -> Self {
        let is_page =
            |file: &dyn Blob| file.read_array(0).is_ok_and(|start: [u8; 15]| start.eq_ignore_ascii_case(PAGE_START));
        let saved = write(path.as_ref(), &self.to_html(), "an HTML page", is_page);
        self.unless_unsaved(saved)
    }

    /// A concluded report no longer passes if a file that was asked for could not be saved.
    pub(super) fn unless_unsaved(mut self, saved: Result<()>) -> Self {
        let Err(fault) = saved else { return self };
        self.findings.retain(|finding| !finding.is_closing_advice());
        self.findings.push(fault.into());
        let verdict = self.verdict;
        self.conclude(verdict, Gate::default())
    }
}

pub fn save_rules(path: &Path, toml: &str) -> Result<()> {
    let is_toml = |file: &dyn Blob| file.read_text().is_ok_and(|text| !text.trim_start().starts_with('{'));
    write(path, toml, "a TOML rules file", |file| is_toml(file) && Rules::read(file).is_ok())
}

pub fn save_receipt(path: &Path, receipt: &Receipt) -> Result<()> {
    write(path, &receipt.to_json(), "a receipt", receipt::is_receipt)
}

/// Tells before a long check what `save_receipt` would say after it.
pub fn check_receipt_path(path: &Path) -> Result<()> {
    check_replaceable(path, "a receipt", receipt::is_receipt)?;
    if Kind::of(&path.file_name().unwrap_or_default().to_string_lossy()).is_sought() {
        return Err(refusal(path, "a loader would take a file of that name for part of a model"));
    }
    tempfile::tempfile_in(location::folder_of(path)).map(drop).map_err(|error| refusal(path, error.kind()))
}

/// Replaces `path` whole or not at all.
fn write(path: &Path, text: &str, kind: &str, is_of_kind: impl Fn(&dyn Blob) -> bool) -> Result<()> {
    check_replaceable(path, kind, is_of_kind)?;
    replace(path, text).map_err(|error| refusal(path, error.kind()))
}

/// A slip in the order of the arguments must not cost a model or its settings, so only a file of the same `kind` is
/// replaced.
fn check_replaceable(path: &Path, kind: &str, is_of_kind: impl Fn(&dyn Blob) -> bool) -> Result<()> {
    if path.exists() {
        let existing = bytes::open_local(path)?;
        if existing.len() > 0 && !is_of_kind(&*existing) {
            return Err(refusal(path, format_args!("it exists and is not {kind}")));
        }
    }
    Ok(())
}

fn refusal(path: &Path, why: impl Display) -> Fault {
    Fault::error("output", format!("{} cannot be written: {why}. Choose another path.", path.display()))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = location::folder_of(path);
    // Opened as an ordinary file, so that its permissions follow the umask.
    let mut staged = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    staged.persist(path).map(drop).map_err(io::Error::from)
}
