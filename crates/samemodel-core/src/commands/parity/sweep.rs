//! Finds seeded cases that the reference can run, at several sizes of every dynamic axis.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::measure::{Meter, Survey};
use samemodel_tensor::model::graph::Dim;

use super::trial::{self, LoadedModel, Named, Pending, Trial};
use crate::report::{Finding, Report};
use crate::runners::seeded::{self, Axes, Sizes, Unvaried};
use crate::runners::{Feed, Program};

/// What one round found: the case that ran, if any, and the attempts before it that did not.
struct Round {
    case: Option<(Sizes, [Feed; 2], Named)>,
    /// The attempt's number, and its inputs with the engine's error message.
    failures: Vec<(usize, String)>,
    attempts_made: usize,
    met_nan: bool,
}

fn search(runner: &mut LoadedModel, programs: [&Program; 2], axes: &Axes, meter: &Meter) -> Result<Vec<Round>> {
    let one_round = |round| {
        let mut found = Round { case: None, failures: Vec::new(), attempts_made: 0, met_nan: false };
        for (number, attempt) in seeded::attempts().enumerate() {
            let sizes = axes.sizes(round, attempt);
            let feeds = seeded::feeds(programs, &sizes, round, attempt)?;
            found.attempts_made += 1;
            match runner.run(&feeds[0])? {
                Ok(expected) if has_nan(&expected, meter)? => {
                    found.met_nan = true;
                    found.case.get_or_insert((sizes, feeds, expected));
                }
                Ok(expected) => return Ok(Round { case: Some((sizes, feeds, expected)), ..found }),
                Err(words) => found.failures.push((number, format!("{}: {words}", trial::describe(&feeds[0])))),
            }
        }
        Ok(found)
    };
    (0..seeded::ROUNDS).map(one_round).collect()
}

/// Attempts vary every size except the batch size, so a round in which none ran identifies a failing batch size.
fn failing_batch(rounds: &[Round]) -> Option<&str> {
    let failed = rounds.iter().find(|round| round.case.is_none())?;
    failed.failures.first().map(|(_, failure)| &**failure).filter(|_| rounds.iter().any(|round| round.case.is_some()))
}

/// Reports the sizes that the search had to skip, which remain untested.
fn detours(rounds: &[Round], reference: &Program) -> impl Iterator<Item = Finding> {
    let name = reference.name();
    let ran_elsewhere =
        |number: usize| rounds.iter().any(|round| round.case.is_some() && round.attempts_made == number + 1);
    let limit = rounds.iter().flat_map(|round| &round.failures).find(|(number, _)| ran_elsewhere(*number));
    let limit = limit.map(|(_, failure)| {
        Finding::warning(Code::SizeLimit, format!("Smaller sizes were used, since {name} fails on {failure}"))
    });
    let message = format!(
        "{name} gives NaN on some seeded inputs, so only positive ones were compared. Pass --inputs for others."
    );
    limit
        .into_iter()
        .chain(rounds.iter().any(|round| round.met_nan).then(|| Finding::warning(Code::MildInputs, message)))
}

/// A static reference cannot show whether the model runs at the other sizes that it declares.
fn run_alone(trial: &Trial) -> Result<Option<Finding>> {
    let (model, programs) = (trial.model, [trial.model; 2]);
    let rounds = search(&mut trial.load(model, model.output_names())?, programs, &Axes::of(programs)?, trial.meter)?;
    let message = |failure| format!("{} fails on a shape that it declares, {failure}", model.name());
    Ok(failing_batch(&rounds).map(|failure| Finding::different(Code::RunFails, message(failure))))
}

pub fn run<'a>(trial: &mut Trial<'a>, reference: &'a Program, report: &mut Report) -> Result<()> {
    let programs = [reference, trial.model];
    let axes = Axes::of(programs)?;
    let rounds = search(&mut trial.load(reference, reference.output_names())?, programs, &axes, trial.meter)?;
    let first_failure = rounds.iter().flat_map(|round| &round.failures).next().map(|(_, failure)| failure.clone());
    match failing_batch(&rounds) {
        Some(failure) => {
            let message = format!("{} fails on a shape that it declares, {failure}", reference.name());
            report.findings.push(Finding::error(Code::ReferenceFails, message));
        }
        None => report.findings.extend(detours(&rounds, reference)),
    }
    if axes.is_any_pinned() {
        report.findings.extend(run_alone(trial)?);
    }
    let mut tried = Vec::new();
    for (round, (sizes, feeds, expected)) in rounds.into_iter().filter_map(|round| round.case).enumerate() {
        let mut name = axes.describe(&sizes);
        if name.is_empty() || tried.contains(&sizes) {
            name = [name, format!("seed={round}")].iter().filter(|part| !part.is_empty()).join(",");
        }
        trial.cases.push(Pending { name, feeds, expected });
        tried.push(sizes);
    }
    let failure = first_failure.map(|it| format!(" {} fails on {it}", reference.name())).unwrap_or_default();
    if tried.is_empty() {
        return Err(Fault::error(Code::NoInputs, format!("No seeded inputs could be run. Pass --inputs.{failure}")));
    }
    for Unvaried { name, size, is_excused } in axes.unvaried(&tried) {
        let message = format!("The axis {name} is declared dynamic, but both models run only at {size}.");
        report.findings.push(if is_excused {
            Finding::warning(Code::OneSize, message)
        } else {
            Finding::error(Code::OneSize, format!("{message} If other sizes are valid, pass --inputs.{failure}"))
        });
    }
    for name in axes.channels() {
        let message =
            format!("The axis {name} was not varied, since weights usually fix it. Pass --inputs to vary it.");
        report.findings.push(Finding::note(Code::OneSize, message));
    }
    report.findings.extend(frozen_batch(trial, &axes, &tried));
    Ok(())
}

fn has_nan(outputs: &Named, meter: &Meter) -> Result<bool> {
    let readable = outputs.iter().map(|(_, tensor)| tensor).filter(|tensor| tensor.is_readable());
    let surveys = readable.map(|tensor| Survey { tensor, moments: false, checksum: false }).collect_vec();
    Ok(meter.profiles(&surveys)?.iter().any(|profile| profile.nans > 0))
}

/// Two models with the same hard-coded batch size agree with each other, but contradict their declared shapes.
fn frozen_batch(trial: &Trial, axes: &Axes, tried: &[Sizes]) -> Option<Finding> {
    trial.model.graph.outputs.iter().find_map(|output| {
        let Dim::Symbolic(axis) = output.declared_shape()?.first()? else { return None };
        let batches: Vec<_> = tried.iter().map(|sizes| axes.batch_size(axis, sizes)).collect::<Option<_>>()?;
        let given = trial.cases.iter().flat_map(|case| &case.expected).filter(|(name, _)| *name == output.name);
        let rows = given.map(|(_, tensor)| tensor.shape().first()).all_equal_value().ok()??;
        let message = format!(
            "{output} is declared to follow {axis}, but the reference's has the size {rows} there for each of \
             {batches:?}. A batch size is baked in: export again without a loop over it."
        );
        (!batches.iter().all_equal()).then(|| Finding::different(Code::BakedSize, message))
    })
}
