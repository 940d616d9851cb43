//! Proposing the rules of a port: match unpaired tensors by content, generalise over layers, prove.

mod generalise;
mod neighbours;
mod search;

use foldhash::HashSet;
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::rules::{Arrangement, Rules};
use super::{Plan, Policy, Work};
use crate::fault::Result;
use crate::measure::{Claim, Meter};
use crate::model::{Model, Tensor};
use crate::names::{self, counted};
use crate::report::{Cause, Entry, Finding, Step};

/// Findings for rules; the rest stand only in the rules file.
const MOST_LISTED: usize = 200;
/// A claim holds two tensors, so a model's worth of them would outweigh the model.
const CLAIMS_AT_ONCE: usize = 4096;

/// A tensor that found no partner.
#[derive(Clone, Copy)]
struct Loose<'m> {
    name: &'m str,
    tensor: &'m Tensor,
}

/// Source tensors that seem to have become these export tensors.
#[derive(Clone)]
struct Match<'m> {
    sources: SmallVec<[&'m str; 1]>,
    exports: SmallVec<[&'m str; 1]>,
    arrangement: Arrangement,
}

/// The rules in force followed by new ones, if any were found. `entries` include all whose cause is `transposed`.
pub fn propose(
    plan: &Plan,
    entries: &[&Entry],
    models: [&Model; 2],
    policy: &Policy,
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<Option<Rules>> {
    // One loader reads both models, so no rule could apply, and the search would read tensors for nothing.
    if policy.same_loader {
        return Ok(None);
    }
    let (mut sources, mut exports) = (Vec::new(), Vec::new());
    for pair in &plan.pairs {
        let (side, name, value) = match (&pair.work, pair.export) {
            (Work::Missing(value), _) => (&mut sources, pair.sources[0], value),
            (Work::Extra(value), Some(name)) => (&mut exports, name, value),
            _ => continue,
        };
        side.extend(value.tensor().filter(|tensor| tensor.is_readable()).map(|tensor| Loose { name, tensor }));
    }
    let mut matches = search::by_content(&sources, &exports, meter)?;
    matches.extend(transposed_in_place(plan, entries));
    let (found, outliers) = generalise::rules(&matches, &exports);
    if found.is_empty() {
        return Ok(None);
    }
    let mut rules = policy.rules.clone();
    rules.rules.extend(found.iter().cloned());
    // Rules that cannot stand together with the user's own are no help.
    let Ok(trial) = super::plan(models, &Policy { rules: &rules, ..*policy }, meter) else { return Ok(None) };

    findings.extend(
        found.iter().take(MOST_LISTED).map(|rule| Finding::note("proposed-rule", format!("Proposed rule: {rule}"))),
    );
    let already_paired = plan
        .pairs
        .iter()
        .filter(|pair| matches!(pair.work, Work::Compare { .. }))
        .filter_map(|pair| Some((pair.export?, &pair.via)));
    findings.extend(verdict_on(&trial, &already_paired.collect(), &outliers, found.len(), policy, meter)?);
    Ok(Some(rules))
}

/// Tensors that kept their names. Their untransposed kin count too, so that one stray layer makes no rule.
fn transposed_in_place<'m>(plan: &Plan<'m>, entries: &[&Entry]) -> Vec<Match<'m>> {
    // A tensor that goes against one of the user's own rules is a fault, and needs no second rule.
    let is_by_rule = |entry: &Entry| entry.via.iter().any(|step| !matches!(step, Step::Prefix | Step::Cast));
    let transposed = entries.iter().filter(|entry| entry.cause == Some(Cause::Transposed) && !is_by_rule(entry));
    let transposed: HashSet<_> =
        transposed.filter_map(|entry| entry.source.as_deref().zip(entry.export.as_deref())).collect();
    let kinds: HashSet<_> = transposed.iter().map(|(_, export)| names::template(export)).collect();
    let linked = plan.pairs.iter().filter_map(|pair| pair.sources.first().copied().zip(pair.export));
    let kin = linked.filter(|(_, export)| !kinds.is_empty() && kinds.contains(&names::template(export)));
    kin.map(|(source, export)| {
        let arrangement = Arrangement { transpose: transposed.contains(&(source, export)), axis: 0 };
        Match { sources: smallvec![source], exports: smallvec![export], arrangement }
    })
    .collect()
}

/// Reads what the new rules pair, and says how much they explain.
fn verdict_on(
    trial: &Plan,
    already_paired: &HashSet<(&str, &Vec<Step>)>,
    outliers: &[&Match],
    rules: usize,
    policy: &Policy,
    meter: &Meter,
) -> Result<Vec<Finding>> {
    let (mut names, mut tensors, mut faulty, mut unpaired) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for pair in &trial.pairs {
        let name = pair.export.unwrap_or_else(|| pair.sources[0]);
        match &pair.work {
            Work::Compare { expected, actual, .. } if !already_paired.contains(&(name, &pair.via)) => {
                let Some((expected, actual)) = expected.value().tensor().zip(actual.tensor()) else { continue };
                names.push(name);
                tensors.push((expected, actual));
            }
            Work::Misfit(_) => faulty.push(name),
            Work::Missing(_) | Work::Extra(_) => unpaired.push(name),
            _ => {}
        }
    }
    let claim = |&(expected, actual): &(&Tensor, &Tensor)| {
        Claim::agrees(expected.clone(), actual.clone(), policy.tolerance.or_a_cast())
    };
    let truths: Vec<_> = tensors
        .chunks(CLAIMS_AT_ONCE)
        .map(|some| meter.prove(&some.iter().map(claim).collect_vec()))
        .flatten_ok()
        .try_collect()?;
    faulty.extend(names.iter().zip(&truths).filter(|(_, holds)| !**holds).map(|(name, _)| *name));
    let is_new = |name: &&str| !faulty.contains(name);
    let strays: Vec<_> = outliers
        .iter()
        .take(MOST_LISTED)
        .flat_map(|outlier| outlier.exports.iter().copied())
        .filter(|name| unpaired.contains(name))
        .filter(is_new)
        .collect();
    faulty.extend(strays);

    let explained = counted(truths.iter().filter(|holds| **holds).count(), "tensor");
    let cast = if tensors.iter().any(|(expected, actual)| expected.dtype != actual.dtype)
        && !policy.tolerance.allow_rounding
    {
        " and --allow-cast"
    } else {
        ""
    };
    let mut summary = format!(
        "{} would explain {explained}. Save with --write-rules FILE, read them, then pass --rules FILE{cast}.",
        counted(rules, "rule")
    );
    if !unpaired.is_empty() {
        summary += &format!(" Still unpaired: {}.", names::summary(&unpaired));
    }
    let fault = (!faulty.is_empty()).then(|| {
        let names = names::summary(&faulty.into_iter().unique().collect_vec());
        Finding::different(
            "breaks-pattern",
            format!("{names}: breaks the pattern of the other layers, so look there for the port's fault."),
        )
    });
    Ok(fault.into_iter().chain([Finding::note("rules", summary)]).collect())
}
