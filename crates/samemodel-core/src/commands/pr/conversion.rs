//! Compares each safetensors set in a pull request with the PyTorch weights that it replaces.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::{Folder, Store, with_threads_for};
use samemodel_base::fault::{Code, Result};
use samemodel_store::Snapshot;

use super::changes::{self, Change, Changes};
use crate::commands::comparer::Comparer;
use crate::judge::loadable;
use crate::package::{Family, Package, WeightSet};
use crate::receipt::Evidence;
use crate::report::{Finding, Gate, Report, Verdict};

pub struct Conversion {
    /// The path of the folder in the repository.
    place: String,
    source: (Folder, WeightSet),
    export: (Folder, WeightSet),
    /// Safetensors that the base branch already has, and that loaders read today.
    previous: Option<(Folder, WeightSet)>,
}

fn sets_in(snapshot: &Snapshot, place: &str, family: Family) -> Result<Vec<WeightSet>> {
    let listing = snapshot.list(place)?;
    let files = listing.iter().filter(|listed| !listed.is_folder).map(|listed| listed.name.as_str());
    Ok(WeightSet::among(files, None).into_iter().filter(|set| set.family == family).collect())
}

fn is_loadable(set: &WeightSet) -> bool {
    set.is_index() || !set.is_sharded() && set.files[0].ends_with(".safetensors")
}

/// The weights that a loader reads today, and that `export` will supersede.
fn source_of<'a>(export: &WeightSet, sources: &'a [WeightSet]) -> Option<&'a WeightSet> {
    let usual_stem = export.stem.strip_suffix("model").map(|front| format!("{front}pytorch_model"));
    let is_named_alike = |set: &&WeightSet| set.stem == export.stem || Some(&set.stem) == usual_stem.as_ref();
    // Given both, diffusers takes the shards and transformers the single file.
    let prefers_shards = export.stem.starts_with("diffusion_");
    let rank = |set: &&WeightSet| {
        (set.stem == export.stem, !set.files[0].contains(".bin"), set.is_sharded() != prefers_shards, !set.is_index())
    };
    sources.iter().filter(|set| set.variant == export.variant).filter(is_named_alike).min_by_key(rank)
}

/// The changed safetensors, each with the set that its name puts it in.
fn touched(changes: &Changes) -> impl Iterator<Item = (&str, Change, WeightSet)> {
    let changed = changes.by_path.iter();
    changed.filter_map(|(path, change)| Some((path.as_str(), *change, changes::weights_at(path, Family::Safetensors)?)))
}

impl Conversion {
    /// If a folder has both a single file and an index, loaders disagree on which to read, so both are checked.
    pub fn all_in(changes: &Changes) -> Result<Vec<Self>> {
        let (base, merged) = (changes.base.clone().into_folder(), changes.merged.clone().into_folder());
        let by_place = touched(changes).map(|(path, _, set)| (changes::split(path).0, set)).into_group_map();
        let mut conversions = Vec::new();
        for (place, touched) in by_place.into_iter().sorted_by_key(|(place, _)| *place) {
            let sources = sets_in(&changes.base, place, Family::Torch)?;
            for export in sets_in(&changes.merged, place, Family::Safetensors)? {
                if is_loadable(&export)
                    && touched.iter().any(|set| set.is_kin_of(&export))
                    && let Some(source) = source_of(&export, &sources)
                {
                    let source = (base.subfolder(place)?, source.clone());
                    let previous = sets_in(&changes.base, place, Family::Safetensors)?
                        .into_iter()
                        .find(|set| set.is_kin_of(&export) && is_loadable(set));
                    let previous = previous.map(|set| (source.0.clone(), set));
                    conversions.push(Self {
                        previous,
                        place: place.to_owned(),
                        source,
                        export: (merged.subfolder(place)?, export),
                    });
                }
            }
        }
        Ok(conversions)
    }

    /// Such as `unet/diffusion_pytorch_model.fp16.safetensors`.
    fn path(&self) -> String {
        format!("{}/{}", self.place, self.export.1.files[0]).trim_start_matches('/').to_owned()
    }

    /// A report on this conversion alone, which is never concluded.
    pub fn compare(&self, comparer: &Comparer, evidence: &mut Evidence) -> Result<Report> {
        let open = |(folder, set): &(Folder, WeightSet)| {
            Package::of_component(folder, std::slice::from_ref(set), &comparer.meter)
        };
        let (source, export) = with_threads_for(true, || rayon::join(|| open(&self.source), || open(&self.export)));
        let (source, export) = (source?, export?);
        let mut report = Report::open("pr");
        for (package, role, folder) in [(&source, "source", &self.source.0), (&export, "export", &self.export.0)] {
            crate::commands::introduce(package, role, folder.name().as_ref(), &mut report);
            evidence.add_part(role, package, Some(self.path()));
        }
        if let Some(input) = report.inputs.last().filter(|input| input.format != "safetensors") {
            let message =
                format!("{} leads to weights in the format `{}`, not safetensors.", self.path(), input.format);
            report.findings.push(Finding::different(Code::NotSafetensors, message));
        }
        report.findings.extend(self.index_faults(&source, &export));
        comparer.weights(&source, &export, &mut report)?;
        report.findings.extend(loadable::examine(&export, true, &comparer.meter)?);
        report.findings.extend(loadable::casts(&source, &export, comparer.options.allow_cast, &comparer.meter)?);
        if let Some(previous) = &self.previous {
            let mut against_previous = Report::open("pr");
            comparer.weights(&open(previous)?, &export, &mut against_previous)?;
            if !against_previous.conclude(Verdict::Identical, Gate::default()).passed {
                let message = format!(
                    "The base branch already has {}, with other weights, and loaders read those today. Review \
                     that change by itself.",
                    previous.1.files[0]
                );
                report.findings.push(Finding::different(Code::ReplacesWeights, message));
            }
        }
        Ok(report)
    }

    /// An index must not list unrelated files as shards, or make a loader cast the weights.
    fn index_faults(&self, source: &Package, export: &Package) -> Vec<Finding> {
        let ((folder, set), path) = (&self.export, self.path());
        let (Some(metadata), [_, shards @ ..]) = (&export.index_metadata, &export.files[..]) else { return Vec::new() };
        let inside = format!("{}/", folder.name());
        let is_own = |name: &&str| {
            let file = name.strip_prefix(&inside).filter(|file| !file.contains('/') && file.ends_with(".safetensors"));
            file.and_then(|file| changes::weights_at(file, Family::Safetensors))
                .is_some_and(|shard| shard.is_kin_of(set))
        };
        let foreign = shards.iter().map(|shard| shard.name()).filter(|name| !is_own(name));
        let mut findings = foreign
            .map(|name| {
                Finding::different(
                    Code::ForeignShard,
                    format!("{path} lists {name}, which is not named as one of its shards."),
                )
            })
            .collect_vec();
        findings.extend(export.index_fault());
        let before = source.index_metadata.as_ref().map(|it| &it["dtype"]);
        if !metadata["dtype"].is_null() && Some(&metadata["dtype"]) != before {
            let message = format!(
                "{path} sets the dtype {}, to which a loader may cast the weights. Remove that key.",
                metadata["dtype"]
            );
            findings.push(Finding::different(Code::IndexMetadata, message));
        }
        findings
    }
}

/// Reports the changed safetensors files that are not in `read`.
pub fn account_for_the_rest(changes: &Changes, conversions: &[Conversion], read: &HashSet<&String>) -> Vec<Finding> {
    let finding = |(path, change, set): (&str, Change, WeightSet)| {
        let what = format!("The pull request {} {path}", change.verb());
        let is_successor = |it: &Conversion| it.place == changes::split(path).0 && it.export.1.is_kin_of(&set);
        match change {
            Change::Removed if conversions.iter().any(is_successor) => {
                Finding::note(Code::ChangedFile, format!("{what}, whose place the compared safetensors take."))
            }
            Change::Removed => {
                Finding::different(Code::ChangedFile, format!("{what}, and converts nothing in its place."))
            }
            _ if set.is_sharded() && !set.is_index() => {
                Finding::different(Code::UncheckedFile, format!("{what}, a shard that no compared index lists."))
            }
            _ => Finding::different(
                Code::NoSource,
                format!(
                    "{what}, but the base branch has no PyTorch weights of that name and variant to compare it with."
                ),
            ),
        }
    };
    touched(changes).filter(|(path, ..)| !read.contains(&changes.merged.describe(path))).map(finding).collect()
}

/// Joins the reports of the conversions. With several, each name and message says which it is about.
pub fn gather(conversions: &[Conversion], mut parts: Vec<Report>, whole: &mut Report) {
    // A pattern need only match in one of the conversions.
    let is_idle_pattern = |finding: &mut Finding| finding.code == Code::UnusedPattern;
    let idle = parts.iter_mut().map(|part| part.findings.extract_if(.., is_idle_pattern).collect_vec());
    let idle_in_all = idle.reduce(|kept, more| kept.into_iter().filter(|finding| more.contains(finding)).collect());
    whole.findings.extend(idle_in_all.into_iter().flatten());

    for (conversion, mut part) in conversions.iter().zip(parts) {
        if conversions.len() > 1 {
            let path = conversion.path();
            for entry in &mut part.entries {
                let names = entry.source.iter_mut().chain(&mut entry.export).chain(&mut entry.sources);
                names.for_each(|name| *name = format!("{path}:{name}"));
            }
            part.findings.iter_mut().for_each(|finding| finding.message = format!("{path}: {}", finding.message));
        }
        whole.inputs.append(&mut part.inputs);
        whole.entries.append(&mut part.entries);
        whole.findings.append(&mut part.findings);
    }
}
