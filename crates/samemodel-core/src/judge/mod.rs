//! Gives each pair a status, and each difference a cause and a finding.

mod causes;
mod checksums;
mod findings;
pub mod graph;
mod hypotheses;
pub mod loadable;
mod look_alikes;
pub mod noise_schedule;
mod origins;
pub mod other_files;
mod outcome;
mod pair_result;
mod quantized;
pub mod sample;
pub mod soundness;
pub mod tie_flags;

use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Difference, Meter, Reading, Tolerance, in_order};
use samemodel_tensor::model::Model;

use crate::pairing::{Pair, Work};
use crate::report::{Entry, Finding};
use origins::Origins;
use outcome::Outcome;
pub use outcome::{at_least, comparison, stats};
pub use pair_result::{PairResult, Task};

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

/// `source` is searched for the origin of swapped tensors.
pub fn judge(pairs: &[Pair], source: &Model, tolerance: Tolerance, meter: &Meter) -> Result<Judgement> {
    judge_tasks(pairs, (0..pairs.len()).map(Task::whole).collect(), source, tolerance, meter).map(sum_up)
}

/// Measures and judges some of the pairs. Each result is independent of the other tasks.
pub fn judge_tasks(
    pairs: &[Pair],
    tasks: Vec<Task>,
    source: &Model,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<Vec<PairResult>> {
    let (tasks, differences) = measure(pairs, tasks, tolerance, meter)?;
    let outcome =
        |(task, at): &Measured| Outcome::of(&pairs[task.pair], at.map(|at| &differences[at]), tolerance, meter);
    let mut outcomes = in_order(&tasks, outcome).into_iter().collect::<Result<Vec<_>>>()?;
    causes::explain(&mut outcomes, Origins { source, pairs }, tolerance, meter)?;
    let corrupt = checksums::corrupt_records_of(&outcomes, meter)?;
    let result = |((task, _), outcome, corrupt)| PairResult::new(task, outcome, corrupt);
    Ok(in_order((tasks, outcomes, corrupt), result))
}

/// A task, and the index of its difference.
type Measured = (Task, Option<usize>);

/// Returns the tasks as performed: a share may expand to its whole pair, or be left to another machine.
fn measure(
    pairs: &[Pair],
    tasks: Vec<Task>,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<(Vec<Measured>, Vec<Difference>)> {
    let comparisons = in_order(&tasks, |task| outcome::comparison(&pairs[task.pair], tolerance));
    let whole =
        tasks.iter().zip(&comparisons).filter_map(|(task, it)| it.filter(|_| task.share.is_none())).collect_vec();
    let (mut differences, mut of_whole) = (meter.differences(&whole)?, 0..whole.len());
    let mut measured = Vec::with_capacity(tasks.len());
    for (task, comparison) in tasks.into_iter().zip(comparisons) {
        let Some((comparison, share)) = comparison.as_ref().zip(task.share.as_ref()) else {
            measured.push((task, comparison.and_then(|_| of_whole.next())));
            continue;
        };
        let (task, difference) = match meter.share(comparison, share)? {
            Reading::OfShare(difference) => (task, difference),
            Reading::OfWhole(difference) => (Task::whole(task.pair), difference),
            Reading::LeftToAnother => continue,
        };
        measured.push((task, Some(differences.len())));
        differences.push(difference);
    }
    Ok((measured, differences))
}

/// Combines the results of all pairs, in order. Reads no tensor data.
pub fn sum_up(mut results: Vec<PairResult>) -> Judgement {
    results.retain(|result| !result.is_unremarkable);
    let mut findings = checksums::describe(&results);
    findings.extend(findings::describe(&results));
    let copies = results.iter().filter(|result| result.is_copy).count();
    if copies > 0 {
        let copies = names::counted(copies, "tensor");
        let message = format!("No download was needed for {copies}: the Hub gives both sides' files the same SHA-256.");
        findings.push(Finding::note(Code::SameSha256, message));
    }
    Judgement { entries: results.into_iter().map(|result| result.entry).collect(), findings }
}
