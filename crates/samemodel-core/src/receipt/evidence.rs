//! Tracks the files and models that a command reads, until its receipt is written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use samemodel_base::bytes::{Bytes, Folder, Place};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::Model;

use super::files::{self, Kind};
use super::fingerprint::Hashed;
use super::{FileRecord, ModelRecord, Receipt, location};
use crate::package::Package;
use crate::report::{Finding, Report};
use crate::settings;

/// Does nothing unless a receipt was asked for.
#[derive(Default)]
pub struct Evidence {
    receipt: Option<PathBuf>,
    exhibits: Vec<Result<Exhibit>>,
}

struct Exhibit {
    /// The record, still without hashes.
    record: ModelRecord,
    /// `None` for files that were not read as a model.
    model: Option<Model>,
    /// The same handles that the check reads, by path.
    weights: BTreeMap<String, Bytes>,
    /// Set when the whole folder is covered.
    folder: Option<Folder>,
    /// Opened before the check reads them, so that a change from then on is noticed.
    settings: BTreeMap<String, Bytes>,
}

impl Evidence {
    pub fn new(receipt: &Path) -> Self {
        Self { receipt: Some(receipt.to_owned()), exhibits: Vec::new() }
    }

    /// Call this before the model or its settings are judged. The receipt vouches for the role `model` or, without
    /// one, for `export`.
    pub fn add(&mut self, role: &str, package: &Package) {
        self.add_part(role, package, None);
    }

    /// As `add`, for the weights at `part` of a repository. Their whole folder is covered.
    pub fn add_part(&mut self, role: &str, package: &Package, part: Option<String>) {
        if let Some(receipt) = &self.receipt {
            self.exhibits.push(Exhibit::new(receipt, role, package, part));
        }
    }

    /// Covers a file or folder of any format, without a fingerprint.
    pub fn add_files(&mut self, role: &str, place: Place) {
        if let Some(receipt) = &self.receipt {
            self.exhibits.push(Exhibit::of_files(Some(receipt), role, place));
        }
    }

    /// Records the hash of a file that will not be kept, and so has no folder in which `verify` would look.
    pub fn add_transient(&mut self, role: &str, place: Place) {
        if self.receipt.is_some() {
            self.exhibits.push(Exhibit::of_files(None, role, place));
        }
    }

    /// As `add_transient`, for a model.
    pub fn add_transient_model(&mut self, role: &str, package: &Package) {
        self.add(role, package);
        if let Some(Ok(exhibit)) = self.exhibits.last_mut() {
            exhibit.record.folder = None;
        }
    }

    /// Hashes everything. A model that cannot be hashed is left out, and is an error in `report`.
    pub fn into_records(self, meter: &Meter, report: &mut Report) -> Vec<ModelRecord> {
        let mut exhibits = Vec::new();
        for exhibit in self.exhibits {
            exhibit.map_or_else(|fault| report.findings.push(fault.into()), |exhibit| exhibits.push(exhibit));
        }
        let mut inputs: Vec<_> = report.inputs.iter().collect();
        for Exhibit { record, .. } in &mut exhibits {
            let input = inputs.iter().position(|input| input.role == record.role).map(|at| inputs.remove(at));
            record.key = input.and_then(|input| input.key.clone());
        }
        let subject = Receipt::subject_role(exhibits.iter().map(|exhibit| &*exhibit.record.role));
        let mut records = Vec::new();
        for hashed in exhibits.into_par_iter().map(|exhibit| exhibit.hash(subject, meter)).collect::<Vec<_>>() {
            match hashed {
                Ok((record, note)) => {
                    records.push(record);
                    report.findings.extend(note);
                }
                Err(fault) if report.findings.iter().any(|known| known.message == fault.message) => {}
                Err(fault) => report.findings.push(fault.into()),
            }
        }
        records
    }
}

impl Exhibit {
    fn new(receipt: &Path, role: &str, package: &Package, part: Option<String>) -> Result<Self> {
        let input = package.describe(role, String::new());
        let mut record =
            ModelRecord { role: input.role, format: input.format, commit: input.commit, part, ..Default::default() };
        let (mut weights, mut settings, mut folder) = (BTreeMap::new(), BTreeMap::new(), None);
        if let Some((home, first)) = package.home.as_ref().zip(package.files.first()) {
            let path_of = |file: &Bytes| location::within(&home.name(), file.name());
            record.folder = Some(location::from_receipt(receipt, &home.name())?);
            weights.extend(package.files.iter().map(|file| (path_of(file), file.clone())));
            if package.layout.is_some() || record.part.is_some() {
                settings = files::open_others(home, |path| !settings::is_settings_file(path))?;
                folder = Some(home.clone());
            } else {
                record.file = Some(path_of(first));
            }
        }
        Ok(Self { record, model: Some(package.model.clone()), weights, folder, settings })
    }

    fn of_files(receipt: Option<&Path>, role: &str, place: Place) -> Result<Self> {
        let home = place.folder().name();
        let way = receipt.map(|receipt| location::from_receipt(receipt, &home)).transpose()?;
        let mut record = ModelRecord { role: role.to_owned(), folder: way, ..Default::default() };
        let (weights, settings, folder) = match place {
            Place::File(file, _) => {
                let path = record.file.insert(location::within(&home, file.name())).clone();
                ([(path, file)].into(), BTreeMap::new(), None)
            }
            Place::Folder(folder) => (BTreeMap::new(), files::open_others(&folder, |_| false)?, Some(folder)),
        };
        Ok(Self { record, model: None, weights, folder, settings })
    }

    /// Every file that is covered, by path.
    fn files(&self) -> Result<BTreeMap<String, Bytes>> {
        let mut files = self.settings.clone();
        files.extend(self.weights.clone());
        if let Some(folder) = &self.folder {
            let others = files::open_others(folder, |path| files.contains_key(path))?;
            if let Some((_, new)) = others.iter().find(|(path, _)| settings::is_settings_file(path)) {
                let message = format!("{} appeared during the check. Wait for its writer, then run again.", new.name());
                return Err(Fault::error(Code::Changed, message));
            }
            files.extend(others);
        }
        Ok(files)
    }

    /// The finished record, and a note if it has no fingerprint.
    fn hash(mut self, subject: &str, meter: &Meter) -> Result<(ModelRecord, Option<Finding>)> {
        let (paths, files): (Vec<_>, Vec<_>) = self.files()?.into_iter().unzip();
        let key = self.record.key.as_deref().unwrap_or_default();
        let fingerprint = || self.model.as_ref().map(|model| Hashed::read(model, key, meter)).transpose();
        let (digests, hashed) = rayon::join(|| meter.sha256s(&files), fingerprint);
        for ((path, file), sha256) in paths.into_iter().zip(&files).zip(digests?) {
            let read = self.weights.contains_key(&path);
            let kind = match (read, &self.model) {
                (true, Some(_)) => Kind::of_read(&path),
                (true, None) => Kind::Other,
                (false, _) => Kind::of(&path),
            };
            // A log file may grow during the check.
            if kind != Kind::Document {
                file.confirm_unchanged()?;
            }
            self.record.files.push(FileRecord { path, kind, read, bytes: file.len(), sha256 });
        }
        let mut note = None;
        match hashed {
            Ok(None) => {}
            Ok(Some(hashed)) => {
                self.record.fingerprint = Some(hashed.fingerprint());
                self.record.tensors = if self.record.role == subject { hashed.marks() } else { BTreeMap::new() };
            }
            Err(fault) if fault.code == Code::Unread && !files.is_empty() => {
                let message =
                    format!("The receipt holds only the files of the {}. {}", self.record.role, fault.message);
                note = Some(Finding::note(Code::NoFingerprint, message));
            }
            Err(fault) => return Err(fault),
        }
        Ok((self.record, note))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::package::Selection;
    use samemodel_base::progress::Progress;
    use samemodel_store::Locator;

    #[test]
    fn a_file_written_between_the_check_and_the_hashing_is_an_error() {
        let weights = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/quickstart/model.safetensors");
        for (written, is_error) in
            [("model.safetensors", true), ("config.json", true), ("vocab.txt", true), ("README.md", false)]
        {
            let (folder, meter) = (tempfile::tempdir().unwrap(), Meter::new(Progress::default()));
            fs::copy(weights, folder.path().join("model.safetensors")).unwrap();
            fs::write(folder.path().join("config.json"), "{}").unwrap();
            let place = Locator::new(false, meter.progress()).locate(folder.path()).unwrap();
            let mut evidence = Evidence::new(&folder.path().join("receipt.json"));
            evidence.add("model", &Package::open(place, &Selection::default(), &meter).unwrap());

            fs::write(folder.path().join(written), vec![b' '; 1 << 16]).unwrap();
            let mut report = Report::open("check");
            assert_eq!(evidence.into_records(&meter, &mut report).is_empty(), is_error, "{written}");
            assert_eq!(report.findings.iter().any(|finding| finding.code == Code::Changed), is_error, "{written}");
        }
    }
}
