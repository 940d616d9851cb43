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

use itertools::{Itertools, izip};
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Difference, Meter, Reading, Tolerance};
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
        |(task, difference): (&Task, _)| Outcome::of(&pairs[task.pair], Option::as_ref(difference), tolerance, meter);
    let mut outcomes: Vec<_> = tasks.iter().zip(&differences).map(outcome).collect::<Result<_>>()?;
    causes::explain(&mut outcomes, Origins { source, pairs }, tolerance, meter)?;
    let corrupt = checksums::corrupt_records_of(&outcomes, meter)?;
    Ok(izip!(tasks, outcomes, corrupt)
        .map(|(task, outcome, corrupt)| PairResult::new(task, outcome, corrupt))
        .collect())
}

/// Returns the tasks as performed: a share may expand to its whole pair, or be left to another machine.
fn measure(
    pairs: &[Pair],
    tasks: Vec<Task>,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<(Vec<Task>, Vec<Option<Difference>>)> {
    let comparison = |task: &Task| outcome::comparison(&pairs[task.pair], tolerance);
    let whole: Vec<_> = tasks.iter().filter(|task| task.share.is_none()).filter_map(comparison).collect();
    let mut differences = meter.differences(&whole)?.into_iter();
    let measured = |task: Task| {
        Ok(match (comparison(&task), &task.share) {
            (None, _) => Some((task, None)),
            (Some(_), None) => Some((task, differences.next())),
            (Some(comparison), Some(share)) => match meter.share(&comparison, share)? {
                Reading::OfShare(difference) => Some((task, Some(difference))),
                Reading::OfWhole(difference) => Some((Task::whole(task.pair), Some(difference))),
                Reading::LeftToAnother => None,
            },
        })
    };
    tasks.into_iter().map(measured).flatten_ok().collect()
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
