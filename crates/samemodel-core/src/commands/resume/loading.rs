//! Checks that a trainer loads the starting checkpoint as it was saved.
//!
//! Every run loads that checkpoint, so a fault of loading can be the same in all of them.

use std::time::Duration;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::model::Item;

use super::assertion::single_value;
use super::checkpoint::Checkpoint;
use super::trial::Trial;
use crate::report::{Entry, Finding, StateKind, Status};
use crate::training;

impl Trial<'_> {
    /// Runs the command for no steps, and compares what it saves with what it was given.
    pub fn check_loading(&self, start: &Checkpoint, limit: Duration) -> Result<Finding> {
        let unchecked = |why: &str| {
            let advice = "Leave out --from, so that only the resumed run loads anything";
            Finding::note(Code::Skipped, format!("Not checked: whether --from is loaded whole, since {why}. {advice}."))
        };
        let loaded = match self.train("loaded", Some(&start.path), 0..0, Some(limit)) {
            Err(fault) if matches!(fault.code, Code::CommandFailed | Code::NothingSaved | Code::Timeout) => {
                return Ok(unchecked("the command saves nothing when it is given no steps"));
            }
            loaded => loaded?,
        };
        // A run may have written the same bytes to it again.
        let start = &Checkpoint::open(start.path.clone(), Some(&start.path), 0, &self.options.progress)?;
        let entries = self.compare(start, &loaded)?.entries;
        let is_state = |entry: &&Entry| !matches!(entry.kind, Some(StateKind::Other | StateKind::Bookkeeping));
        let changed = entries.iter().filter(|it| it.status == Status::Different).filter(is_state).collect_vec();
        if has_trained(&changed, [start, &loaded])? {
            return Ok(unchecked("the command trains even when it is given no steps"));
        }
        if entries.iter().all(|entry| entry.source.is_none() || entry.export.is_none()) {
            return Ok(unchecked("the command saves under other names"));
        }
        let names = names::summary(&changed.iter().map(|entry| entry.name()).collect_vec());
        Ok(match changed.iter().filter_map(|entry| Some(entry.kind?.label())).unique().join(" and the ") {
            _ if changed.is_empty() => Finding::note(Code::Runs, "A run of no steps saved what it was given."),
            kinds => Finding::different(
                Code::NotRestored,
                format!(
                    "Not loaded as it was saved: the {kinds} ({names}). A run of no steps changed {}.",
                    training::extent(&changed)
                ),
            ),
        })
    }
}

/// Whether a count of steps went up.
fn has_trained(changed: &[&Entry], checkpoints: [&Checkpoint; 2]) -> Result<bool> {
    let items = checkpoints
        .map(|it| it.package.model.items.iter().map(|item| (&*item.name, item)).collect::<HashMap<_, &Item>>());
    for entry in changed.iter().filter(|it| it.kind == Some(StateKind::Step) || it.name().ends_with(".step")) {
        let value = |side: usize| {
            let value = items[side].get(entry.name()).map(|item| single_value(item, &checkpoints[side].meter));
            value.transpose().map(|value| Some(value??.number()?.parts().0))
        };
        if value(0)?.zip(value(1)?).is_some_and(|(before, after)| after > before) {
            return Ok(true);
        }
    }
    Ok(false)
}
