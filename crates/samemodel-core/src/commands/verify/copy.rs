//! Verifies another copy of a receipt's model, in any format or sharding.

use std::path::Path;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::{Place, with_threads_for};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::Model;

use super::Verifier;
use super::audit::Audit;
use crate::commands::{self, stale_copies};
use crate::judge::loadable;
use crate::package::{Package, Selection};
use crate::pairing::{self};
use crate::receipt::files::{self, Kind};
use crate::receipt::fingerprint::{Hashed, name_under};
use crate::receipt::{Fingerprint, ModelRecord, location};
use crate::report::{Finding, Report};

impl Verifier {
    pub(super) fn check_copy(&self, location: &Path, report: &mut Report) -> Result<()> {
        let options = &self.receipt.options;
        let (variant, all_files) = (options["variant"].as_str(), options["all_files"] == true);
        for record in self.receipt.subjects() {
            let weights = record.files.iter().filter(|file| file.kind == Kind::Weights || file.kind == Kind::Other);
            let recorded = weights.map(|file| (&*file.path, file.read)).collect_vec();
            let selection = Selection { variant, all_files, recorded: &recorded };
            if let Some(copy) = self.live.open(location).transpose()? {
                commands::introduce(&copy, "model", location, report);
                let others = record.files.iter().filter(|it| it.kind != Kind::Weights && it.kind.is_sought());
                let others = others.map(|it| &it.path).collect_vec();
                let message = format!(
                    "A model in memory has no {}, so only its weights were checked.",
                    names::first_few(&others)
                );
                report.findings.extend((!others.is_empty()).then(|| Finding::warning(Code::MissingFile, message)));
                self.check_fingerprint(record, &copy.model, report)?;
                continue;
            }
            let place = self.locator.locate(location)?;
            let is_folder = matches!(place, Place::Folder(_));
            let Some(place) = self.part_of(place, record, &mut report.findings)? else { continue };
            let copy = with_threads_for(place.folder().is_remote(), || Package::open(place, &selection, &self.meter))?;
            commands::introduce(&copy, "model", location, report);
            // The receipt guarantees tensor names and settings only if it covers the settings files too.
            if record.file.is_some() || record.folder.is_none() {
                report.findings.extend(copy.loaded.iter().flat_map(|loaded| loaded.faults(|_| false)));
                report.findings.extend(loadable::examine(&copy, true, &self.meter)?);
            } else {
                report.findings.extend(copy.unloadable.iter().cloned());
            }
            report.findings.extend(stale_copies::stale(&copy, false, self.meter.progress())?);
            self.check_other_files(record, &copy, is_folder, &mut report.findings)?;
            self.check_fingerprint(record, &copy.model, report)?;
            copy.confirm_unchanged()?;
        }
        Ok(())
    }

    /// A pull request's conversions are each at their own path of a repository.
    fn part_of(&self, place: Place, record: &ModelRecord, findings: &mut Vec<Finding>) -> Result<Option<Place>> {
        let Some(part) = &record.part else { return Ok(Some(place)) };
        if let Place::Folder(root) = &place
            && let Some(file) = root.open_if_present(part)?
        {
            let folder = part.rsplit_once('/').map_or(Ok(root.clone()), |(path, _)| root.subfolder(path))?;
            return Ok(Some(Place::File(file, folder)));
        }
        if self.receipt.subjects().count() == 1 {
            return Ok(Some(place));
        }
        let message = format!("{part} is missing. The receipt covers several conversions: name the whole repository.");
        findings.push(Finding::different(Code::MissingFile, message));
        Ok(None)
    }

    /// The fingerprint covers the weight files that are read. Every other file must be identical.
    fn check_other_files(
        &self,
        record: &ModelRecord,
        copy: &Package,
        is_folder: bool,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        let Some(folder) = &copy.home else { return Ok(()) };
        let read: HashSet<_> = copy.files.iter().map(|file| location::within(&folder.name(), file.name())).collect();
        if record.folder.is_none() || record.file.is_some() {
            let paths = if is_folder { files::paths_in(folder)? } else { Vec::new() };
            let others = paths.into_iter().filter(|it| Kind::of(it).is_sought() && !read.contains(it)).collect_vec();
            let message =
                format!("The receipt is of weights alone, and says nothing of {}.", names::first_few(&others));
            findings.extend((!others.is_empty()).then(|| Finding::warning(Code::UncoveredFile, message)));
            return Ok(());
        }
        let mut audit = Audit::default();
        for file in &record.files {
            if file.kind != Kind::Weights {
                audit.check(folder, file)?;
            } else if is_folder && !read.contains(&file.path) && !audit.check_if_present(folder, file)? && !file.read {
                let message = format!("The copy lacks {}, weights that the check did not read either.", file.path);
                findings.push(Finding::warning(Code::MissingFile, message));
            }
        }
        if is_folder {
            let recorded: HashSet<_> = record.files.iter().map(|file| &*file.path).collect();
            let is_read_as_weights = |path: &str| read.contains(path) && Kind::of_read(path) == Kind::Weights;
            audit.look_for_additions(folder, record, |path| recorded.contains(path) || is_read_as_weights(path))?;
        }
        findings.extend(audit.finish(&self.meter)?);
        Ok(())
    }

    fn check_fingerprint(&self, record: &ModelRecord, copy: &Model, report: &mut Report) -> Result<()> {
        let Some(expected) = record.fingerprint.as_ref().filter(|it| it.version == Fingerprint::VERSION) else {
            let message = "The receipt holds no fingerprint that this release can use. Verify the files that it \
                names, without a MODEL.";
            return Err(Fault::error(Code::NoFingerprint, message));
        };
        let key = key_in(copy, record);
        if let Some(input) = report.inputs.last_mut().filter(|_| !key.is_empty()) {
            input.key = Some(key.to_owned());
            report.findings.push(Finding::note(Code::WeightSet, format!("Only what is under `{key}` was checked.")));
        }
        let mut hashed = Hashed::read(copy, key, &self.meter)?;
        follow_head_ties(&mut hashed, copy, record);
        let found = hashed.fingerprint();
        let mut differs = |code, what: &str| {
            let message = format!("{what}. `compare` with the original says how.");
            report.findings.push(Finding::different(code, message));
        };
        if found.blake3 != expected.blake3 {
            differs(
                Code::Fingerprint,
                &format!("The fingerprint is not the receipt's{}", what_changed(&hashed, record)),
            );
        }
        if found.values != expected.values {
            differs(Code::Values, "The values beside the tensors, such as a step or a rate, are not the receipt's");
        }
        if found.graph != expected.graph {
            differs(Code::Graph, "The ONNX graph is not the receipt's, or only one of the two has a graph");
        }
        if found.metadata != expected.metadata {
            differs(
                Code::Metadata,
                "The GGUF settings and tokenizer are not the receipt's, or only one of the two has any",
            );
        }
        Ok(())
    }
}

/// The key under which the copy holds the recorded model: the root, the key that was checked, or the only container
/// that is not training state.
fn key_in<'a>(copy: &'a Model, record: &'a ModelRecord) -> &'a str {
    let weights = copy.items.iter().filter(|item| !pairing::is_training_state(item));
    let only_container = weights.map(|item| item.container()).all_equal_value().ok();
    let recorded_names = |key: &&str| {
        let names = copy.tensors().filter_map(|(name, _)| name_under(copy, name, key));
        std::cmp::Reverse(names.filter(|name| record.tensors.contains_key(*name)).count())
    };
    [Some(""), record.key.as_deref(), only_container].into_iter().flatten().min_by_key(recorded_names).unwrap_or("")
}

/// Where a config ties the head to the embedding, some formats store the head and others drop it.
fn follow_head_ties<'a>(hashed: &mut Hashed<'a>, copy: &Model, record: &'a ModelRecord) {
    for tie in copy.head_ties.iter().filter(|tie| tie.tied) {
        let is = |test: fn(&str) -> bool, name: &str| name.strip_prefix(&tie.scope).is_some_and(test);
        let embeddings = hashed.tensors.iter().filter(|(name, _)| is(names::is_embedding, name));
        let embeddings = embeddings.map(|(_, hashed)| *hashed).unique_by(|(_, values)| *values);
        let Some(embedding) = embeddings.exactly_one().ok() else { continue };
        hashed.tensors.retain(|name, (tensor, values)| {
            let is_embedding =
                (tensor.dtype, tensor.shape(), *values) == (embedding.0.dtype, embedding.0.shape(), embedding.1);
            !(is_embedding && is(names::is_head, name) && !record.tensors.contains_key(*name))
        });
        for head in record.tensors.keys().filter(|name| is(names::is_head, name)) {
            hashed.tensors.entry(head).or_insert(embedding);
        }
    }
}

/// Such as `; changed: a.weight; missing: b.bias`.
fn what_changed(hashed: &Hashed, record: &ModelRecord) -> String {
    let (found, expected) = (hashed.marks(), &record.tensors);
    let changed = found.iter().filter(|(name, mark)| expected.get(*name).is_some_and(|it| it != *mark));
    let groups = [
        ("changed", changed.map(|(name, _)| &**name).collect_vec()),
        ("missing", expected.keys().filter(|name| !found.contains_key(*name)).map(String::as_str).collect()),
        ("extra", found.keys().filter(|name| !expected.contains_key(*name)).map(String::as_str).collect()),
    ];
    let groups = groups.iter().filter(|(_, names)| !names.is_empty());
    groups.map(|(how, names)| format!("; {how}: {}", names::summary(names))).collect()
}
