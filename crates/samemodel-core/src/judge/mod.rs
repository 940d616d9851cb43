//! Gives each pair a status, and each difference a cause and a finding.

mod causes;
mod checksums;
mod findings;
pub mod glance;
pub mod graph;
mod look_alikes;
mod origins;
pub mod other_files;
mod outcome;
mod quantized;
mod ruling;
pub mod soundness;
mod suspect;
pub mod tie_flags;

use itertools::{Itertools, izip};

use crate::fault::Result;
use crate::measure::{Difference, Meter, Reading, Tolerance};
use crate::model::Model;
use crate::names;
use crate::pairing::{Pair, Work};
use crate::report::{Entry, Finding};
use origins::Origins;
use outcome::Outcome;
pub use outcome::{at_least, comparison, stats};
pub use ruling::{Ruling, Task};

pub struct Judgement {
    /// One for each pair, in order, except for incidental values that agree.
    pub entries: Vec<Entry>,
    pub findings: Vec<Finding>,
}

/// Whether the pair fails whatever its values are.
pub fn fails_on_headers(pair: &Pair) -> bool {
    match &pair.work {
        Work::Missing(_) | Work::Extra(_) | Work::Misfit(_) => true,
        _ => outcome::tensors(pair)
            .is_some_and(|(ours, theirs)| ours.is_readable() && theirs.is_readable() && ours.shape() != theirs.shape()),
    }
}

/// `source` is searched for the origin of tensors that changed places.
pub fn judge(pairs: &[Pair], source: &Model, tolerance: Tolerance, meter: &Meter) -> Result<Judgement> {
    rule(pairs, (0..pairs.len()).map(Task::whole).collect(), source, tolerance, meter).map(sum_up)
}

/// Does the reading for some of the pairs. No ruling depends on which other tasks there are.
pub fn rule(
    pairs: &[Pair],
    tasks: Vec<Task>,
    source: &Model,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<Vec<Ruling>> {
    let (tasks, differences) = measure(pairs, tasks, tolerance, meter)?;
    let outcome =
        |(task, difference): (&Task, _)| Outcome::of(&pairs[task.pair], Option::as_ref(difference), tolerance, meter);
    let mut outcomes: Vec<_> = tasks.iter().zip(&differences).map(outcome).collect::<Result<_>>()?;
    causes::explain(&mut outcomes, Origins { source, pairs }, tolerance, meter)?;
    let corrupt = checksums::of_suspects(&outcomes, meter)?;
    Ok(izip!(tasks, outcomes, corrupt).map(|(task, outcome, corrupt)| Ruling::new(task, outcome, corrupt)).collect())
}

/// The tasks as they turned out, since a stretch may grow to its whole pair or fall to another machine.
fn measure(
    pairs: &[Pair],
    tasks: Vec<Task>,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<(Vec<Task>, Vec<Option<Difference>>)> {
    let comparison = |task: &Task| outcome::comparison(&pairs[task.pair], tolerance);
    let whole: Vec<_> = tasks.iter().filter(|task| task.stretch.is_none()).filter_map(comparison).collect();
    let mut differences = meter.differences(&whole)?.into_iter();
    let measured = |task: Task| {
        Ok(match (comparison(&task), &task.stretch) {
            (None, _) => Some((task, None)),
            (Some(_), None) => Some((task, differences.next())),
            (Some(comparison), Some(stretch)) => match meter.stretch(&comparison, stretch)? {
                Reading::OfStretch(difference) => Some((task, Some(difference))),
                Reading::OfWhole(difference) => Some((Task::whole(task.pair), Some(difference))),
                Reading::LeftToAnother => None,
            },
        })
    };
    tasks.into_iter().map(measured).flatten_ok().collect()
}

/// From the rulings on all pairs, in order. Reads nothing.
pub fn sum_up(mut rulings: Vec<Ruling>) -> Judgement {
    rulings.retain(|ruling| !ruling.is_unremarkable);
    let mut findings = checksums::describe(&rulings);
    findings.extend(findings::describe(&rulings));
    let copies = rulings.iter().filter(|ruling| ruling.is_copy).count();
    if copies > 0 {
        let copies = names::counted(copies, "tensor");
        let message = format!("No download was needed for {copies}: the Hub gives both sides' files the same SHA-256.");
        findings.push(Finding::note("same-sha256", message));
    }
    Judgement { entries: rulings.into_iter().map(|ruling| ruling.entry).collect(), findings }
}
