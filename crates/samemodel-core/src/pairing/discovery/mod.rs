//! Proposes rules for a port: matches unpaired tensors by content, generalises over layers, and verifies the result.

mod generalise;
mod known_layouts;
mod neighbours;
mod search;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names::{self, counted};
use samemodel_tensor::measure::{Claim, Meter};
use samemodel_tensor::model::{Model, Tensor};
use smallvec::{SmallVec, smallvec};

use super::rules::Rules;
use super::{Plan, Policy, Work};
use crate::mapping::Arrangement;
use crate::report::{Cause, Entry, Finding, Step};

/// How many rules get a finding. The rest appear only in the rules file.
const MOST_LISTED: usize = 200;
/// Each claim holds two tensors, so claims are batched to bound memory.
const CLAIMS_AT_ONCE: usize = 4096;

/// A tensor that found no partner.
#[derive(Clone, Copy)]
struct Unpaired<'m> {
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
    // If one loader reads both models, no rule can apply, so skip the search.
    let classes =
        policy.loaders.map(|side| side.loaded.iter().flat_map(|it| &it.loading).map(|it| &it.class.name).collect_vec());
    if policy.same_loader || !classes[1].is_empty() && classes[0] == classes[1] {
        return Ok(None);
    }
    let (mut sources, mut exports) = (Vec::new(), Vec::new());
    for pair in &plan.pairs {
        let (side, name, value) = match (&pair.work, pair.export) {
            (Work::Missing(value), _) => (&mut sources, pair.sources[0], value),
            (Work::Extra(value), Some(name)) => (&mut exports, name, value),
            _ => continue,
        };
        side.extend(value.tensor().filter(|tensor| tensor.is_readable()).map(|tensor| Unpaired { name, tensor }));
    }
    let config = policy.loaders.iter().rev().flat_map(|side| side.loaded).find_map(|loaded| loaded.config.as_ref());
    let (matches, misfits) = search::by_content(&sources, &exports, config, meter)?;
    let (mut matches, exchanged) = generalise::without_exchanges(matches);
    findings.extend(misfits.into_iter().take(MOST_LISTED));
    findings.extend(exchanged.first().map(|Match { sources, exports, .. }| {
        let (source, export) = (sources[0], exports[0]);
        Finding::different(
            Code::BreaksPattern,
            format!("{export} holds the source's {source}, so layers have changed places."),
        )
    }));
    // A loader requires one layout, and only a non-square tensor can show that the source has another.
    let turned = transposed_in_place(plan, entries);
    let is_oblong = |found: &Match| {
        let shape = models[1].tensors().find(|(name, _)| *name == found.exports[0]).map(|(_, it)| it.shape());
        found.arrangement.transpose && matches!(shape, Some([.., rows, columns]) if rows != columns)
    };
    if classes[1].is_empty() || turned.iter().unique_by(|it| names::template(it.exports[0])).any(is_oblong) {
        matches.extend(turned);
    }
    let (found, outliers) = generalise::rules(&matches, &exports);
    if found.is_empty() {
        return Ok(None);
    }
    let mut rules = policy.rules.clone();
    rules.rules.extend(found.iter().cloned());
    // Discard proposals that conflict with the user's rules.
    let Ok(trial) = super::plan(models, &Policy { rules: &rules, ..*policy }, meter) else { return Ok(None) };

    findings.extend(found.iter().take(MOST_LISTED).map(|rule| {
        Finding::note(Code::ProposedRule, format!("Proposed rule: {rule}. It assumes that {}.", rule.assumption()))
    }));
    let already_paired = plan
        .pairs
        .iter()
        .filter(|pair| matches!(pair.work, Work::Compare { .. }))
        .filter_map(|pair| Some((pair.export?, &pair.via)));
    findings.extend(verdict_on(&trial, &already_paired.collect(), &outliers, found.len(), policy, meter)?);
    Ok(Some(rules))
}

/// Transposed tensors that kept their names. Untransposed tensors of the same role count too, so that one stray layer
/// yields no rule.
fn transposed_in_place<'m>(plan: &Plan<'m>, entries: &[&Entry]) -> Vec<Match<'m>> {
    // A tensor that contradicts one of the user's rules is an error, and needs no second rule.
    let is_by_rule = |entry: &Entry| entry.via.iter().any(|step| !matches!(step, Step::Prefix | Step::Cast));
    let transposed = entries.iter().filter(|entry| entry.cause == Some(Cause::Transposed) && !is_by_rule(entry));
    let transposed: HashSet<_> =
        transposed.filter_map(|entry| entry.source.as_deref().zip(entry.export.as_deref())).collect();
    let kinds: HashSet<_> = transposed.iter().map(|(_, export)| names::template(export)).collect();
    let linked = plan.pairs.iter().filter_map(|pair| pair.sources.first().copied().zip(pair.export));
    let kin = linked.filter(|(_, export)| !kinds.is_empty() && kinds.contains(&names::template(export)));
    kin.map(|(source, export)| {
        let arrangement = Arrangement { transpose: transposed.contains(&(source, export)), ..Arrangement::default() };
        Match { sources: smallvec![source], exports: smallvec![export], arrangement }
    })
    .collect()
}

/// Compares the tensors that the new rules pair, and reports how many they explain.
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
            Code::BreaksPattern,
            format!("{names}: breaks the pattern of the other layers, so look there for the port's fault."),
        )
    });
    Ok(fault.into_iter().chain([Finding::note(Code::Rules, summary)]).collect())
}
