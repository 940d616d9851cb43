//! The serialisable result of comparing one pair.

use samemodel_tensor::measure::Share;
use serde::{Deserialize, Serialize};

use super::checksums::CorruptRecord;
use super::outcome::Outcome;
use crate::report::{Entry, Status};

/// One pair to judge, or one share of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// Its index in the plan.
    pub pair: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Box<Share>>,
}

impl Task {
    pub fn whole(pair: usize) -> Self {
        Self { pair, share: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairResult {
    pub task: Task,
    pub entry: Entry,
    /// What is wrong, phrased to follow the tensor's name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) remark: String,
    /// Set for tensors that were compared element by element and differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) largest_error: Option<LargestError>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) corrupt: Vec<CorruptRecord>,
    /// Known to be equal without being read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_copy: bool,
    /// It gets no entry in the report.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_unremarkable: bool,
}

/// Capped at the largest finite number, since JSON has no infinity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LargestError {
    pub absolute: f64,
    pub relative: f64,
}

impl PairResult {
    pub(super) fn new(task: Task, outcome: Outcome, corrupt: Vec<CorruptRecord>) -> Self {
        let difference = outcome.difference.filter(|_| outcome.entry.status == Status::Different);
        Self {
            task,
            largest_error: difference.map(|it| LargestError {
                absolute: it.max_absolute.min(f64::MAX),
                relative: it.max_relative.min(f64::MAX),
            }),
            corrupt,
            is_copy: outcome.tensors().is_some_and(|(expected, actual)| actual.is_copy_of(expected)),
            is_unremarkable: outcome.is_unremarkable(),
            entry: outcome.entry,
            remark: outcome.remark,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.entry.has_failed()
    }
}
