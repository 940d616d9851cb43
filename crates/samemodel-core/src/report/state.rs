//! The kinds of state in a training checkpoint.

use serde::{Deserialize, Serialize};

/// What a value of a training checkpoint is, going by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StateKind {
    /// The model's weights and buffers.
    Parameters,
    /// Moments, counters and settings of an optimizer.
    Optimizer,
    /// The learning rate's schedule.
    Scheduler,
    /// The loss scale of mixed precision.
    Scaler,
    /// The state of a random number generator.
    Random,
    /// How far training has come.
    Step,
    /// The order of the data, and the position in it.
    Data,
    /// Paths, timings, logs and progress counters of a known trainer.
    Bookkeeping,
    /// Anything else.
    Other,
}

impl StateKind {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Optimizer => "optimizer state",
            Self::Scheduler => "scheduler",
            Self::Scaler => "scaler",
            Self::Random => "random state",
            Self::Step => "step",
            Self::Data => "data cursor",
            Self::Bookkeeping => "bookkeeping",
            Self::Other => "other state",
        }
    }
}
