//! Writing the files that the user asks for.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::bytes::{self, Blob};
use crate::fault::{Fault, Result};
use crate::pairing::rules::Rules;
use crate::report::{Gate, Report};

const PAGE_START: &[u8; 15] = b"<!doctype html>";

impl Report {
    /// Saves [`Report::to_html`]. If that fails, or `path` holds something else, the returned report says so and does
    /// not pass.
    pub fn save_html(mut self, path: impl AsRef<Path>) -> Self {
        let is_page =
            |file: &dyn Blob| file.read_array(0).is_ok_and(|start: [u8; 15]| start.eq_ignore_ascii_case(PAGE_START));
        let Err(fault) = write(path.as_ref(), &self.to_html(), "an HTML page", is_page) else { return self };
        self.findings.retain(|finding| !finding.is_closing_advice());
        self.findings.push(fault.into());
        let verdict = self.verdict;
        self.conclude(verdict, Gate::default())
    }
}

pub fn save_rules(path: &Path, rules: &Rules) -> Result<()> {
    let is_toml = |file: &dyn Blob| file.read_text().is_ok_and(|text| !text.trim_start().starts_with('{'));
    write(path, &rules.to_toml(), "a TOML rules file", |file| is_toml(file) && Rules::read(file).is_ok())
}

/// Replaces `path` whole or not at all. A slip in the order of the arguments must not cost a model or its settings, so
/// only a file of the same `kind` is replaced.
fn write(path: &Path, text: &str, kind: &str, is_of_kind: impl Fn(&dyn Blob) -> bool) -> Result<()> {
    let refusal = |why: String| {
        Fault::error("output", format!("{} cannot be written: {why}. Choose another path.", path.display()))
    };
    if path.exists() {
        let existing = bytes::open_local(path)?;
        if existing.len() > 0 && !is_of_kind(&*existing) {
            return Err(refusal(format!("it exists and is not {kind}")));
        }
    }
    replace(path, text).map_err(|error| refusal(error.kind().to_string()))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Opened as an ordinary file, so that its permissions follow the umask.
    let mut staged = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    staged.persist(path).map(drop).map_err(io::Error::from)
}
