//! Writes the output files: the HTML report, the receipt and proposed rules.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use samemodel_base::bytes::{self, Blob};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats::receipt;

use crate::receipt::files::Kind;
use crate::report::{Gate, Report};

/// The first line of saved rules ends with a digest of the rest, which tells whether they were edited.
const RULES_HEADER: &str = "# Written by samemodel, which never replaces this file once it is edited. ";
/// The title of a page is within this many bytes of its start.
const PAGE_HEAD: u64 = 1024;
const MOST_LINKS: usize = 40;

/// A kind of output file. It may overwrite only a file of the same kind.
#[derive(Clone, Copy)]
pub enum Artifact {
    /// Written by `--html`.
    Page,
    /// Written by `--receipt`.
    Receipt,
    /// Written by `--write-rules`.
    Rules,
}

impl Artifact {
    /// Removes the output of an earlier run, so that no stale verdict remains if this run fails. Any other file is
    /// kept, and saving over it is refused later.
    pub fn withdraw(self, path: &Path) {
        self.claim(path).ok();
    }

    /// Like `withdraw`, but also fails now, before a long check, if saving would fail afterwards.
    pub(super) fn claim(self, path: &Path) -> Result<()> {
        let target = self.target(path)?;
        if target.exists() {
            // A file in a read-only folder may still be writable.
            let emptied = fs::remove_file(&target).or_else(|_| File::create(&target).map(drop));
            emptied.map_err(|error| refusal(path, error.kind()))?;
        }
        tempfile::tempfile_in(bytes::folder_of(&target)).map(drop).map_err(|error| refusal(path, error.kind()))
    }

    /// Writes `path` atomically.
    pub(super) fn save(self, path: &Path, text: &str) -> Result<()> {
        let signed;
        let text = match self {
            Self::Rules => {
                signed = format!("{}\n{text}", rules_header(text));
                &signed
            }
            Self::Page | Self::Receipt => text,
        };
        replace(&self.target(path)?, text).map_err(|error| refusal(path, error.kind()))
    }

    /// Resolves `path` to the file to write, and fails if that may not be overwritten.
    fn target(self, path: &Path) -> Result<PathBuf> {
        let next = |link: &PathBuf| Some(bytes::folder_of(link).join(link.read_link().ok()?));
        let chain: Vec<_> = std::iter::successors(Some(path.to_owned()), next).take(MOST_LINKS).collect();
        let is_sought = |path: &PathBuf| Kind::of(&path.file_name().unwrap_or_default().to_string_lossy()).is_sought();
        if path.exists() {
            let existing = bytes::open_local(path)?;
            if !existing.is_empty() && !self.is_own(&*existing) {
                return Err(refusal(path, format_args!("it exists and is not {}", self.description())));
            }
        }
        if chain.iter().any(is_sought) {
            return Err(refusal(path, "a loader would take a file of that name for part of a model"));
        }
        chain.into_iter().find(|path| !path.is_symlink()).ok_or_else(|| refusal(path, "its links lead in a circle"))
    }

    fn description(self) -> &'static str {
        match self {
            Self::Page => "an HTML page that samemodel wrote",
            Self::Receipt => "a receipt",
            Self::Rules => "a TOML rules file as samemodel wrote it",
        }
    }

    fn is_own(self, file: &dyn Blob) -> bool {
        let head =
            file.read_vec(0, file.len().min(PAGE_HEAD), samemodel_base::limits::DOCUMENT_BYTES).unwrap_or_default();
        let head = String::from_utf8_lossy(&head);
        match self {
            Self::Page => {
                let title = head.lines().find_map(|line| line.strip_prefix("<title>"));
                head.starts_with("<!doctype html>") && title.is_some_and(|title| title.contains(" · samemodel "))
            }
            Self::Receipt => receipt::is_receipt(file),
            Self::Rules => {
                let is_unedited =
                    |text: String| text.split_once('\n').is_some_and(|(first, rest)| first == rules_header(rest));
                head.starts_with(RULES_HEADER) && file.read_text().is_ok_and(is_unedited)
            }
        }
    }
}

impl Report {
    /// Saves [`Report::to_html`]. If that fails, or `path` holds something else, the returned report says so and does
    /// not pass.
    pub fn save_html(self, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let saved = Artifact::Page.claim(path).and_then(|()| Artifact::Page.save(path, &self.to_html()));
        self.unless_unsaved(saved)
    }

    /// Fails a concluded report if a requested file could not be saved.
    pub(super) fn unless_unsaved(mut self, saved: Result<()>) -> Self {
        let Err(fault) = saved else { return self };
        self.findings.retain(|finding| !finding.is_closing_advice());
        self.findings.push(fault.into());
        let verdict = self.verdict;
        self.conclude(verdict, Gate::default())
    }
}

fn rules_header(rules: &str) -> String {
    format!("{RULES_HEADER}{:08x}", crc32fast::hash(rules.as_bytes()))
}

fn refusal(path: &Path, why: impl Display) -> Fault {
    Fault::error(Code::Output, format!("{} cannot be written: {why}. Choose another path.", path.display()))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    // Opened as an ordinary file, so that its permissions follow the umask.
    let mut staged = tempfile::Builder::new().make_in(bytes::folder_of(path), |path| File::create_new(path))?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    staged.persist(path).map(drop).map_err(io::Error::from)
}
