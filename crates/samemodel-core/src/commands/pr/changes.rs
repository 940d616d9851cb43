//! Lists and reviews the file changes of a pull request.

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_store::{HubFile, PullRequest, Snapshot};

use crate::package::{Family, WeightSet};
use crate::report::Finding;

/// Files that no loader reads, by extension or, where they have none, by name.
const FOR_PEOPLE: [&str; 10] =
    ["md", "gitattributes", "license", "licence", "notice", "png", "jpg", "jpeg", "gif", "webp"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Added,
    Edited,
    Removed,
}

impl Change {
    pub fn verb(self) -> &'static str {
        match self {
            Self::Added => "adds",
            Self::Edited => "changes",
            Self::Removed => "removes",
        }
    }
}

pub struct Changes {
    pub base: Snapshot,
    /// The base branch as it will be after the merge.
    pub merged: Snapshot,
    pub by_path: BTreeMap<String, Change>,
    /// Other changes to the base branch since the pull request was opened.
    moved: Vec<String>,
    conflicts: Vec<String>,
    status: String,
}

fn change(before: Option<&HubFile>, after: Option<&HubFile>) -> Option<Change> {
    match (before, after) {
        (None, Some(_)) => Some(Change::Added),
        (Some(_), None) => Some(Change::Removed),
        (Some(before), Some(after)) if !before.has_content_of(after) => Some(Change::Edited),
        _ => None,
    }
}

fn between(before: &Snapshot, after: &Snapshot) -> BTreeMap<String, Change> {
    let paths = before.files.keys().chain(after.files.keys());
    paths.filter_map(|path| Some((path.clone(), change(before.files.get(path), after.files.get(path))?))).collect()
}

/// A path's folder and file name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The weight set that a file belongs to by name, if it is of this family.
pub fn weights_at(path: &str, family: Family) -> Option<WeightSet> {
    WeightSet::among([split(path).1].into_iter(), None).pop().filter(|set| set.family == family)
}

fn is_for_people(path: &str) -> bool {
    let name = split(path).1.to_ascii_lowercase();
    name == "license.txt" || name.rsplit('.').next().is_some_and(|ending| FOR_PEOPLE.contains(&ending))
}

impl Changes {
    pub fn of(PullRequest { status, base, fork, head }: PullRequest) -> Self {
        let by_path = between(&fork, &head);
        let (mut conflicts, moved): (Vec<_>, _) =
            between(&fork, &base).into_keys().partition(|path| by_path.contains_key(path));
        conflicts.retain(|path| !is_for_people(path) && change(base.files.get(path), head.files.get(path)).is_some());
        let mut merged = head;
        merged.files.retain(|path, _| by_path.contains_key(path));
        let untouched = base.files.iter().filter(|(path, _)| !by_path.contains_key(*path));
        merged.files.extend(untouched.map(|(path, file)| (path.clone(), file.clone())));
        Self { base, merged, by_path, moved, conflicts, status }
    }

    /// Findings on all changed files except safetensors, which are compared by content.
    pub fn findings(&self) -> Vec<Finding> {
        let others = self.by_path.iter().filter(|(path, _)| weights_at(path, Family::Safetensors).is_none());
        let mut findings = others.map(|(path, change)| other_file(path, *change)).collect_vec();
        if !self.conflicts.is_empty() {
            let files = names::first_few(&self.conflicts);
            let message =
                format!("The base branch has also changed {files} since the pull request began. Convert it again.");
            findings.push(Finding::different(Code::Conflict, message));
        }
        if !self.moved.is_empty() {
            let files = names::first_few(&self.moved);
            let message = format!(
                "The base branch has changed {files} since the pull request began; its present files were used."
            );
            findings.push(Finding::note(Code::BaseMoved, message));
        }
        findings.extend(
            match self.status.as_str() {
                "merged" => {
                    Some("The pull request is already merged, so it was compared with the commit at which it began.")
                }
                "closed" => Some("The pull request is closed."),
                "draft" => Some("The pull request is a draft, and may still change."),
                _ => None,
            }
            .map(|message| Finding::note(Code::Status, message)),
        );
        findings
    }
}

fn other_file(path: &str, change: Change) -> Finding {
    let what = format!("The pull request {} {path}", change.verb());
    if is_for_people(path) {
        return Finding::note(Code::ChangedFile, format!("{what}, which no loader reads."));
    }
    let kind = match path.rsplit('.').next() {
        _ if weights_at(path, Family::Torch).is_some() => "PyTorch weights",
        Some("py" | "sh" | "ipynb" | "js") => "code",
        Some("json" | "yaml" | "yml" | "toml" | "jinja") => "settings",
        _ => "other files",
    };
    Finding::different(
        Code::ChangedFile,
        format!("{what}, but a conversion leaves {kind} alone. Review that change by itself."),
    )
}
