//! Gives each pair a status, and each difference a cause and a finding.

mod causes;
mod checksums;
mod findings;
pub mod graph;
mod origins;
pub mod other_files;
mod outcome;
pub mod soundness;
mod suspect;
pub mod tie_flags;

use crate::fault::Result;
use crate::measure::{Comparison, Meter, Tolerance};
use crate::model::Model;
use crate::names;
use crate::pairing::{Pair, Work};
use crate::report::{Entry, Finding};
use outcome::Outcome;
pub use outcome::{at_least, stats};

pub struct Judgement {
    /// One for each pair, in order, except for incidental values that agree.
    pub entries: Vec<Entry>,
    pub findings: Vec<Finding>,
}

/// How many pairs fail whatever their values are.
pub fn failed_on_headers(pairs: &[Pair]) -> usize {
    let fails = |pair: &&Pair| match &pair.work {
        Work::Missing(_) | Work::Extra(_) | Work::Misfit(_) => true,
        _ => outcome::tensors(pair)
            .is_some_and(|(ours, theirs)| ours.is_readable() && theirs.is_readable() && ours.shape() != theirs.shape()),
    };
    pairs.iter().filter(fails).count()
}

/// `source` is searched for the origin of tensors that changed places.
pub fn judge(pairs: &[Pair], source: &Model, tolerance: Tolerance, meter: &Meter) -> Result<Judgement> {
    let comparisons: Vec<Option<Comparison>> = pairs.iter().map(|pair| outcome::comparison(pair, tolerance)).collect();
    let differences = meter.differences(&comparisons.iter().flatten().copied().collect::<Vec<_>>())?;
    let mut measured = differences.iter();
    let differences: Vec<_> = comparisons.iter().map(|comparison| comparison.and_then(|_| measured.next())).collect();

    let outcome = |(pair, difference)| Outcome::of(pair, difference, tolerance, meter);
    let mut outcomes: Vec<_> = pairs.iter().zip(differences).map(outcome).collect::<Result<_>>()?;
    outcomes.retain(|outcome| !outcome.is_unremarkable());
    causes::explain(&mut outcomes, source, tolerance, meter)?;
    let mut findings = checksums::of_suspects(&outcomes, meter)?;
    findings.extend(findings::describe(&outcomes));
    let copies = comparisons.iter().flatten().filter(|it| it.actual.is_copy_of(it.expected)).count();
    if copies > 0 {
        let copies = names::counted(copies, "tensor");
        let message = format!("No download was needed for {copies}: the Hub gives both sides' files the same SHA-256.");
        findings.push(Finding::note("same-sha256", message));
    }
    Ok(Judgement { entries: outcomes.into_iter().map(|outcome| outcome.entry).collect(), findings })
}
