//! Checks the files of a folder against their records in a receipt.

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::measure::Meter;

use crate::receipt::files::{self, Kind};
use crate::receipt::{FileRecord, ModelRecord, location};
use crate::report::Finding;

#[derive(Default)]
pub struct Audit<'r> {
    findings: Vec<Finding>,
    /// Files of the recorded size, which are hashed together at the end.
    to_hash: Vec<(Bytes, &'r FileRecord)>,
}

impl<'r> Audit<'r> {
    /// Returns whether the file exists.
    pub fn check_if_present(&mut self, folder: &Folder, record: &'r FileRecord) -> Result<bool> {
        match folder.open_if_present(&record.path)? {
            None => return Ok(false),
            Some(file) if file.len() == record.bytes => self.to_hash.push((file, record)),
            Some(file) => self.changed(&file, record, &format!("{} bytes, not {}", file.len(), record.bytes)),
        }
        Ok(true)
    }

    pub fn check(&mut self, folder: &Folder, record: &'r FileRecord) -> Result<()> {
        if !self.check_if_present(folder, record)? {
            let name = location::join(&folder.name(), &record.path);
            self.fail(record.kind, Code::MissingFile, format!("{name} is missing."));
        }
        Ok(())
    }

    /// Reports each file of `folder` that is not `known`.
    pub fn look_for_additions(
        &mut self,
        folder: &Folder,
        record: &ModelRecord,
        known: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for (path, file) in files::open_others(folder, known)? {
            let added = format!("{} was added", file.name());
            match Kind::of(&path) {
                // The model's own code may read any file.
                Kind::Other if !record.files.iter().any(|file| file.kind == Kind::Code) => {
                    self.findings.push(Finding::warning(Code::AddedFile, format!("{added}, a file of no known use.")));
                }
                kind => self.fail(kind, Code::AddedFile, format!("{added}: the receipt does not cover it.")),
            }
        }
        Ok(())
    }

    pub fn finish(mut self, meter: &Meter) -> Result<Vec<Finding>> {
        let (files, records): (Vec<_>, Vec<_>) = std::mem::take(&mut self.to_hash).into_iter().unzip();
        for ((file, record), sha256) in files.iter().zip(records).zip(meter.sha256s(&files)?) {
            if sha256 != record.sha256 || file.confirm_unchanged().is_err() {
                self.changed(file, record, "another SHA-256");
            }
        }
        self.findings
            .sort_by(|one, other| (one.code.as_str(), &one.message).cmp(&(other.code.as_str(), &other.message)));
        self.findings.dedup();
        Ok(self.findings)
    }

    fn changed(&mut self, file: &Bytes, record: &FileRecord, how: &str) {
        self.fail(record.kind, Code::ChangedFile, format!("{} has changed: it has {how}.", file.name()));
    }

    fn fail(&mut self, kind: Kind, code: Code, what: String) {
        self.findings.push(match kind {
            Kind::Document => Finding::note(code, format!("{what} No loader reads it.")),
            _ if code == Code::AddedFile => {
                Finding::different(code, format!("{what} Remove it, or run the check again."))
            }
            _ => Finding::different(code, format!("{what} Restore it, or run the check again.")),
        });
    }
}
