//! Finds seeded cases that the reference can run, at several sizes of every dynamic axis.

use itertools::Itertools;

use super::trial::{self, Named, Pending, Trial};
use crate::fault::{Fault, Result};
use crate::measure::{Meter, Survey};
use crate::model::graph::Dim;
use crate::report::{Finding, Report};
use crate::runtime::Program;
use crate::runtime::seeded::{self, Axes, Sizes, Unvaried};

pub fn run<'a>(trial: &mut Trial<'a>, reference: &'a Program, report: &mut Report) -> Result<()> {
    let programs = [reference, trial.model];
    let axes = Axes::of(programs)?;
    let mut runner = trial.load(reference, reference.output_names())?;
    let (mut tried, mut first_failure) = (Vec::new(), None);
    for round in 0..seeded::ROUNDS {
        let mut best = None;
        for attempt in seeded::attempts() {
            let sizes = axes.sizes(round, attempt);
            let feeds = seeded::feeds(programs, &sizes, round, attempt)?;
            match runner.run(&feeds[0])? {
                Ok(expected) => {
                    let is_usable = !has_nan(&expected, trial.meter)?;
                    if is_usable || best.is_none() {
                        best = Some((sizes, feeds, expected));
                    }
                    if is_usable {
                        break;
                    }
                }
                Err(words) => _ = first_failure.get_or_insert(format!("{}: {words}", trial::describe(&feeds[0]))),
            }
        }
        let Some((sizes, feeds, expected)) = best else { continue };
        let mut name = axes.describe(&sizes);
        if name.is_empty() || tried.contains(&sizes) {
            name = [name, format!("seed={round}")].iter().filter(|part| !part.is_empty()).join(",");
        }
        trial.cases.push(Pending { name, feeds, expected });
        tried.push(sizes);
    }
    let failure = first_failure.map(|it| format!(" {} fails on {it}", reference.name())).unwrap_or_default();
    if tried.is_empty() {
        return Err(Fault::error("no-inputs", format!("No seeded inputs could be run. Pass --inputs.{failure}")));
    }
    for Unvaried { name, size, is_excused } in axes.unvaried(&tried) {
        let message = format!("The axis {name} is declared dynamic, but both models run only at {size}.");
        report.findings.push(if is_excused {
            Finding::warning("one-size", message)
        } else {
            Finding::error("one-size", format!("{message} If other sizes are valid, pass --inputs.{failure}"))
        });
    }
    report.findings.extend(frozen_batch(trial, &axes, &tried));
    Ok(())
}

fn has_nan(outputs: &Named, meter: &Meter) -> Result<bool> {
    let readable = outputs.iter().map(|(_, tensor)| tensor).filter(|tensor| tensor.is_readable());
    let surveys = readable.map(|tensor| Survey { tensor, moments: false, checksum: false }).collect_vec();
    Ok(meter.profiles(&surveys)?.iter().any(|profile| profile.nans > 0))
}

/// Two models that share a baked-in batch size agree with each other, but not with what they declare.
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
        (!batches.iter().all_equal()).then(|| Finding::different("baked-size", message))
    })
}
