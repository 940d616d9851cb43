//! Labels the state in training checkpoints, and diagnoses differences after a resumed run.

mod diagnosis;
mod kinds;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_tensor::model::{Item, Model};

pub use diagnosis::{diagnose, extent};
pub use kinds::{bookkeeping, is_about_the_file, is_an_option, is_named_as_state, is_text_of_state, kind_of, trained};

use crate::report::{Entry, Finding, StateKind, Status};

/// Whether the model holds state that only training needs.
pub fn is_checkpoint(model: &Model) -> bool {
    let is_nested = |item: &&Item| !item.incidental && (item.key_start > 0 || item.tensor().is_none());
    let kinds = model.items.iter().filter(is_nested).map(kind_of);
    kinds.into_iter().any(|kind| !matches!(kind, StateKind::Parameters | StateKind::Other))
}

/// Gives each entry the kind of its value. The entries must have the items' full names.
pub fn label<'a>(entries: impl IntoIterator<Item = &'a mut Entry>, [source, export]: [&Model; 2]) {
    let items: HashMap<&str, &Item> = export.items.iter().chain(&source.items).map(|it| (&*it.name, it)).collect();
    for entry in entries {
        entry.kind = items.get(entry.source.as_deref().unwrap_or(entry.name())).copied().map(kind_of);
    }
}

/// For `compare`, which cannot know how the two checkpoints came about.
pub fn notes(entries: &[Entry]) -> Vec<Finding> {
    let guess = |diagnosis: diagnosis::Diagnosis| {
        let sentences = diagnosis.causes.into_iter().chain(diagnosis.consequences).join(" ");
        Finding::note(Code::NotRestored, format!("If these are the same run, once resumed and once not: {sentences}"))
    };
    summary(entries).into_iter().chain(diagnose(entries).map(guess)).collect()
}

/// One line on each kind of state, if the entries have kinds.
pub fn summary(entries: &[Entry]) -> Option<Finding> {
    let judged = entries.iter().filter(|entry| !matches!(entry.status, Status::Ignored | Status::Unread));
    let by_kind = judged.filter_map(|entry| Some((entry.kind?, entry.has_failed()))).into_group_map();
    let line = |(kind, outcomes): (StateKind, Vec<bool>)| match outcomes.iter().filter(|&&differs| differs).count() {
        0 => format!("{} same ({})", kind.label(), outcomes.len()),
        differing => format!("{} DIFFERENT ({differing} of {})", kind.label(), outcomes.len()),
    };
    let lines = by_kind.into_iter().sorted().map(line).join(", ");
    (!lines.is_empty()).then(|| Finding::note(Code::State, format!("By kind of state: {lines}.")))
}
