//! Separates the state that a resumed run did not restore from the state that drifted as a result.
//!
//! Counters, cursors and random states do not depend on the weights, so a difference there is a cause. Weights and the
//! optimizer's moments follow from every cause, and are blamed only when nothing else differs.

use itertools::Itertools;
use samemodel_base::names::{self, counted, figure};

use super::kinds::LIGHTNING_KEY;
use crate::pairing::training_state::is_among;
use crate::report::{Entry, StateKind, Status};

const COUNTERS: &str = "step steps t count iterations";
const RATES: &str = "lr learning_rate";
/// The state of a scheduler that depends on the loss.
const FOLLOWS_THE_LOSS: &str = "best num_bad_epochs cooldown_counter";

pub struct Diagnosis {
    /// A sentence or two on each cause.
    pub causes: Vec<String>,
    pub consequences: Option<String>,
}

/// `None` when no labelled entry differs.
pub fn diagnose(entries: &[Entry]) -> Option<Diagnosis> {
    let state = State(entries);
    let differing =
        entries.iter().filter(|it| it.has_failed() && it.kind.is_some_and(|it| it != StateKind::Bookkeeping));
    let (mut blamed, mut rest): (Vec<_>, Vec<_>) = differing.partition(|entry| state.is_cause(entry));
    if blamed.is_empty() && !state.has_diverged() {
        blamed = std::mem::take(&mut rest);
    }
    let mut causes: Vec<_> = by_kind(&blamed).map(|(kind, entries)| not_restored(kind, &entries)).collect();
    if blamed.iter().any(|it| it.kind == Some(StateKind::Random)) && state.of(StateKind::Data).next().is_none() {
        causes.push(
            "The checkpoint holds no data cursor, and a loader that starts afresh draws other random numbers too."
                .to_owned(),
        );
    }
    if causes.is_empty() && !rest.is_empty() {
        causes.push(state.hypotheses());
    }
    let drifted = by_kind(&rest).map(|(kind, entries)| format!("{} ({})", kind.label(), extent(&entries))).join(", ");
    let consequences = (!drifted.is_empty()).then(|| format!("Drifted as a result: {drifted}."));
    (!causes.is_empty()).then_some(Diagnosis { causes, consequences })
}

struct State<'a>(&'a [Entry]);

impl State<'_> {
    fn of(&self, kind: StateKind) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(move |entry| entry.kind == Some(kind))
    }

    /// The optimizer's accumulated state, as opposed to its hyperparameters.
    fn moments(&self) -> impl Iterator<Item = &Entry> {
        let is_learnt = |entry: &&Entry| !is_hyperparameter(entry) && !entry.name().ends_with(".state");
        self.of(StateKind::Optimizer).filter(is_learnt).filter(|entry| entry.status != Status::Ignored)
    }

    /// Whether the gradients differed. If the moments agree they did not, and weights that differ, such as a moving
    /// average, were themselves not restored.
    fn has_diverged(&self) -> bool {
        self.of(StateKind::Parameters).any(Entry::has_failed)
            && (self.moments().next().is_none() || self.moments().any(Entry::has_failed))
    }

    fn is_cause(&self, entry: &Entry) -> bool {
        let last = names::last_segment(entry.name());
        match entry.kind {
            _ if entry.status != Status::Different => true,
            Some(StateKind::Optimizer) if is_hyperparameter(entry) => {
                !self.of(StateKind::Scheduler).any(Entry::has_failed)
                    && !self.of(StateKind::Step).any(Entry::has_failed)
            }
            Some(StateKind::Optimizer) => is_among(COUNTERS, last),
            Some(StateKind::Scheduler) => !is_among(FOLLOWS_THE_LOSS, last),
            Some(StateKind::Scaler | StateKind::Random | StateKind::Data | StateKind::Step) => true,
            _ => false,
        }
    }

    /// Possible causes when only the weights and the state derived from them differ.
    fn hypotheses(&self) -> String {
        let lacks = |kind| self.of(kind).next().is_none();
        let has_counter = self.moments().any(|entry| is_among(COUNTERS, names::last_segment(entry.name())));
        let moments: Vec<_> = self.moments().filter(|it| !has_counter && it.has_failed()).map(Entry::name).collect();
        let is_lightning = self.0.iter().any(|entry| entry.name().ends_with(LIGHTNING_KEY));
        let mut hypotheses = Vec::new();
        if is_lightning && lacks(StateKind::Random) {
            hypotheses.push(
                "The random state, which Lightning does not save: dropout and shuffling start afresh. Keep \
                 torch.get_rng_state() in a callback's state_dict"
                    .to_owned(),
            );
        }
        if !moments.is_empty() {
            hypotheses.push(format!("The optimizer state, which differs in {}", names::summary(&moments)));
        }
        let unsaved = [StateKind::Random, StateKind::Data, StateKind::Optimizer].into_iter().filter(|&it| lacks(it));
        let unsaved = unsaved.filter(|&it| !is_lightning || it != StateKind::Random).map(StateKind::label).join(" or ");
        if !unsaved.is_empty() {
            hypotheses.push(format!("Something that is never saved: the checkpoint holds no {unsaved}"));
        }
        if hypotheses.is_empty() {
            hypotheses
                .push("Something that is never saved, such as a worker's seed or half-summed gradients".to_owned());
        }
        format!(
            "Every counter agrees, yet the weights differ. Most likely not restored: {}.",
            hypotheses.join(". Or: ")
        )
    }
}

fn is_hyperparameter(entry: &Entry) -> bool {
    entry.name().contains("param_groups") || is_among(RATES, names::last_segment(entry.name()))
}

fn by_kind<'a>(entries: &[&'a Entry]) -> impl Iterator<Item = (StateKind, Vec<&'a Entry>)> {
    let groups = entries.iter().filter_map(|&entry| Some((entry.kind?, entry))).into_group_map();
    groups.into_iter().sorted_by_key(|(kind, _)| *kind)
}

fn not_restored(kind: StateKind, entries: &[&Entry]) -> String {
    let names: Vec<_> = entries.iter().map(|entry| entry.name()).collect();
    let (label, advice) = match kind {
        StateKind::Optimizer if names.iter().all(|name| is_among(RATES, names::last_segment(name))) => {
            ("learning rate", " Save and load the scheduler, and plan it for the same total in every run.")
        }
        StateKind::Scheduler => (kind.label(), " Load it, and plan it for the same total in every run."),
        StateKind::Random => (kind.label(), " Load it last, after all that draws random numbers while setting up."),
        StateKind::Step => (kind.label(), " Load it, and check how many steps each run takes."),
        StateKind::Other => (kind.label(), " If that is no state, such as the run's arguments, name it with --ignore."),
        _ => (kind.label(), ""),
    };
    format!("Not restored: the {label} ({}).{advice}", names::summary(&names))
}

/// How many values differ, and by how much at most.
pub fn extent(entries: &[&Entry]) -> String {
    let largest = entries.iter().filter_map(|entry| entry.stats.as_ref()?.max_abs).reduce(f64::max);
    let largest = largest.map(|largest| format!(", by up to {}", figure(largest))).unwrap_or_default();
    counted(entries.len(), "value") + &largest
}
