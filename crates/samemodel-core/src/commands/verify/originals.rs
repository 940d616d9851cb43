//! Verifies the files that a receipt names, at their recorded locations.

use std::path::Path;

use foldhash::HashSet;
use samemodel_base::bytes::{Folder, Place};
use samemodel_base::fault::{Code, Fault, Result};

use super::Verifier;
use super::audit::Audit;
use crate::receipt::{ModelRecord, location};
use crate::report::{Finding, Input, Report};

impl Verifier {
    /// `base` is the receipt's own folder.
    pub(super) fn check_originals(&self, base: &Folder, report: &mut Report) -> Result<()> {
        let mut audit = Audit::default();
        for model in &self.receipt.models {
            let Some(folder) = self.find(model, base, &mut report.findings)? else { continue };
            report.inputs.push(describe(model, &folder));
            model.files.iter().try_for_each(|record| audit.check(&folder, record))?;
            if model.file.is_none() {
                let known: HashSet<_> = model.files.iter().map(|record| &*record.path).collect();
                audit.look_for_additions(&folder, model, |path| known.contains(path))?;
            }
            if let Some((then, now)) = model.commit.as_deref().zip(folder.commit()).filter(|(then, now)| then != now) {
                let message = format!("{} has moved on from commit {then:.12} to {now:.12}.", folder.name());
                report.findings.push(Finding::note(Code::Commit, message));
            }
        }
        report.findings.extend(audit.finish(&self.meter)?);
        Ok(())
    }

    /// The model's folder, or a finding on why it is not read. A release ships without its source, so only the subject
    /// must exist.
    fn find(&self, model: &ModelRecord, base: &Folder, findings: &mut Vec<Finding>) -> Result<Option<Folder>> {
        let (role, is_subject) = (&model.role, self.receipt.is_subject(model));
        let finding = match model.location() {
            None if is_subject => {
                let message = format!("The {role} had no files. Name a saved copy: verify RECEIPT MODEL.");
                return Err(Fault::error(Code::Usage, message));
            }
            None => return Ok(None),
            Some(address) if location::is_address(&address) && !is_subject => {
                Finding::note(Code::RemoteSource, format!("The {role}, {address}, is remote and was not read again."))
            }
            Some(place) => match self.open_folder(model, base) {
                Ok(Some(folder)) => return Ok(Some(folder)),
                Err(fault) if fault.code != Code::NotFound => return Err(fault),
                _ if is_subject => Finding::different(
                    Code::MissingFile,
                    format!(
                        "The {role} is missing: from the receipt's folder, it was at {place}. If it has moved, name \
                         it: verify RECEIPT MODEL."
                    ),
                ),
                _ => Finding::warning(
                    Code::MissingSource,
                    format!("The {role} is no longer at {place}, so its files were not checked."),
                ),
            },
        };
        findings.push(finding);
        Ok(None)
    }

    /// `None` unless some of the model's weights are there.
    fn open_folder(&self, model: &ModelRecord, base: &Folder) -> Result<Option<Folder>> {
        let Some((path, whole)) = model.folder.as_deref().zip(model.location()) else { return Ok(None) };
        let folder = match path {
            _ if location::is_address(path) => self.locator.locate(whole.as_ref())?.folder().clone(),
            "." => base.clone(),
            _ if !path.starts_with("..") && location::on_a_drive(path).is_none() => base.subfolder(path)?,
            _ if location::is_address(&base.name()) => return Ok(None),
            _ => match self.locator.locate(&Path::new(&base.name()).join(path))? {
                Place::Folder(folder) => folder,
                Place::File(..) => return Ok(None),
            },
        };
        // Any remaining file of a subject is enough, so that its missing files are reported one by one.
        let is_telling = |read: bool| read || self.receipt.is_subject(model);
        for record in model.files.iter().filter(|record| is_telling(record.read)) {
            if folder.open_if_present(&record.path)?.is_some() {
                return Ok(Some(folder));
            }
        }
        Ok(None)
    }
}

fn describe(model: &ModelRecord, folder: &Folder) -> Input {
    let name_of = |path: &String| location::join(&folder.name(), path);
    Input {
        role: model.role.clone(),
        location: model.file.as_ref().map_or_else(|| folder.name(), name_of),
        commit: folder.commit().map(str::to_owned),
        format: model.format.clone(),
        files: model.files.iter().map(|record| name_of(&record.path)).collect(),
        key: model.key.clone(),
        tensors: model.fingerprint.as_ref().map_or(0, |fingerprint| fingerprint.tensors),
        bytes: model.files.iter().map(|record| record.bytes).fold(0, u64::saturating_add),
        ..Input::default()
    }
}
