//! Which part of a nested checkpoint holds the weights.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;

use super::matcher::Matcher;
use super::slot::{Role, Side, Slot};
use super::training_state::{is_among, is_training_state, words};
use super::{Plan, Policy};
use crate::fault::{Fault, Result};
use crate::measure::{Claim, Comparison, Meter, Tolerance};
use crate::model::{Item, Model, Tensor};
use crate::names;
use crate::report::{Finding, Step};

const MOST_CANDIDATES: usize = 32;
const COPY_WORDS: &str =
    "ema swa avg average averaged shadow teacher student target online best last master backup live";
/// Two sets of weights this alike are states of one training run.
const COPY_COSINE: f64 = 0.9;

pub fn select<'m>(
    models: [&'m Model; 2],
    policy: &Policy,
    meter: &Meter,
    plan: &mut Plan,
) -> Result<[Vec<Slot<'m>>; 2]> {
    let keys = [policy.source_key, policy.export_key];
    let mut slots = [under_key(models, Side::Source, keys, policy)?, under_key(models, Side::Export, keys, policy)?];
    plan.keys = keys.map(|key| key.map(str::to_owned));
    let Ok(side) = Side::BOTH.into_iter().filter(|&side| is_nested(&slots[side])).exactly_one() else {
        return Ok(slots);
    };

    let path = best_set(side, &slots, policy, meter)?.map_or("", |set| set.path);
    let inside = within(&slots[side], path, policy);
    let beside = account_for_the_rest(side, &slots[side], path, &inside, meter, &mut plan.findings)?;
    slots[side] = [inside, beside].concat();
    if !path.is_empty() {
        plan.keys[side] = Some(keys[side].into_iter().chain([path]).join("."));
    }
    Ok(slots)
}

/// After a failure under a key: the other part of the checkpoint that the flat model does match.
pub fn hint_at_matching_set(models: [&Model; 2], policy: &Policy, meter: &Meter) -> Result<Option<Finding>> {
    for side in Side::BOTH {
        let mut keys = [policy.source_key, policy.export_key];
        let Some(given) = keys[side].take() else { continue };
        let slots = [under_key(models, Side::Source, keys, policy)?, under_key(models, Side::Export, keys, policy)?];
        if let Some(set) =
            best_set(side, &slots, policy, meter)?.filter(|set| set.path != given && !set.path.is_empty())
            && !set.claims.is_empty()
            && meter.prove(&set.claims)?.iter().all(|&holds| holds)
        {
            let (other, path) = (side.other(), set.path);
            let message = format!(
                "The {other} matches the {side}'s `{path}`, not `{given}`. Pass --{side}-key {path} if that was meant."
            );
            return Ok(Some(Finding::note("weight-set", message)));
        }
    }
    Ok(None)
}

fn under_key<'m>(
    models: [&'m Model; 2],
    side: Side,
    keys: [Option<&str>; 2],
    policy: &Policy,
) -> Result<Vec<Slot<'m>>> {
    let (items, key) = (&models[side].items, keys[side].unwrap_or_default().trim_end_matches('.'));
    let relative = |item: &'m Item| {
        if item.name == key { Some(names::last_segment(&item.name)) } else { names::below(&item.name, key) }
    };
    let slots: Vec<_> = items.iter().filter_map(|item| Some(Slot::new(item, relative(item)?, policy))).collect();
    if slots.is_empty() && !key.is_empty() {
        let top: Vec<_> = items.iter().filter_map(|item| item.name.split('.').next()).unique().collect();
        return Err(Fault::error(
            "no-such-key",
            format!("The {side} has nothing under `{key}`. Its top-level keys are {}.", names::first_few(&top)),
        ));
    }
    Ok(slots)
}

/// A module's `_extra_state` may hold anything, and is still part of a flat state dict.
fn is_nested(slots: &[Slot]) -> bool {
    let is_structure = |slot: &Slot| !slot.container.is_empty() || slot.item.tensor().is_none();
    slots.iter().any(|slot| is_structure(slot) && slot.role == Role::Required && !slot.name.contains("_extra_state"))
}

/// The slots below `path`, named from there. Whatever is not a weight becomes optional.
fn within<'m>(slots: &[Slot<'m>], path: &str, policy: &Policy) -> Vec<Slot<'m>> {
    let relative = |slot: &Slot<'m>| {
        let mut slot = Slot::new(slot.item, names::below(slot.name, path)?, policy);
        let is_member = !path.is_empty() && slot.container.is_empty();
        if slot.item.tensor().is_none() || !is_member && is_training_state(slot.item) {
            slot.role = Role::Optional;
        }
        Some(slot)
    };
    slots.iter().filter_map(relative).collect()
}

struct Candidate<'m> {
    path: &'m str,
    /// More links, more of them by rules, fewer by prefixes, then more tensors held directly.
    fit: (usize, usize, Reverse<usize>, usize),
    items: HashSet<*const Item>,
    claims: Vec<Claim>,
}

/// Names choose first. Values are read only to choose between sets that both fit, such as live and EMA.
fn best_set<'m>(
    side: Side,
    slots: &[Vec<Slot<'m>>; 2],
    policy: &Policy,
    meter: &Meter,
) -> Result<Option<Candidate<'m>>> {
    let candidates = containers(&slots[side]).into_iter().map(|path| try_on(side, path, slots, policy));
    let mut candidates: Vec<_> = candidates.collect::<Result<_>>()?;
    candidates.sort_by_key(|candidate| Reverse(candidate.fit));
    let mut contenders: Vec<Candidate> = Vec::new();
    for candidate in candidates {
        if contenders
            .iter()
            .all(|better| 2 * candidate.fit.0 >= better.fit.0 && !candidate.items.is_subset(&better.items))
        {
            contenders.push(candidate);
        }
    }
    if contenders.len() < 2 {
        return Ok(contenders.pop());
    }
    let agreeing =
        |candidate: &Candidate| Ok(meter.prove(&candidate.claims)?.into_iter().filter(|&holds| holds).count());
    let scores: Vec<_> = contenders.iter().map(agreeing).collect::<Result<_>>()?;
    Ok(contenders.into_iter().zip(scores).min_by_key(|(_, score)| Reverse(*score)).map(|(candidate, _)| candidate))
}

/// The root, and the containers with the most weights below them.
fn containers<'m>(slots: &[Slot<'m>]) -> Vec<&'m str> {
    let mut sizes: HashMap<&str, (usize, usize)> = HashMap::default();
    for (at, slot) in
        slots.iter().enumerate().filter(|(_, slot)| slot.role == Role::Required && !is_training_state(slot.item))
    {
        let ends = slot.container.match_indices('.').map(|(dot, _)| dot).chain([slot.container.len()]);
        ends.for_each(|end| sizes.entry(&slot.container[..end]).or_insert((0, at)).0 += 1);
    }
    let largest = sizes.into_iter().sorted_by_key(|&(path, (size, first))| (Reverse(size), first, path));
    largest.map(|(path, _)| path).take(MOST_CANDIDATES).chain([""]).unique().collect()
}

fn try_on<'m>(side: Side, path: &'m str, slots: &[Vec<Slot<'m>>; 2], policy: &Policy) -> Result<Candidate<'m>> {
    let inside = within(&slots[side], path, policy);
    let direct = inside.iter().filter(|slot| slot.container.is_empty() && slot.role == Role::Required).count();
    let matcher = Matcher::run(side.first_then_other(inside, slots[side.other()].clone()), policy)?;
    let links = || matcher.links.iter().filter(|link| !matcher.slots[Side::Export][link.export].ignored);
    let tolerance = policy.tolerance.or_a_cast();
    let claims = links().filter_map(|link| {
        let (expected, actual) =
            (link.expected.as_ref().ok()?.value().tensor()?, matcher.slots[Side::Export][link.export].item.tensor()?);
        Some(Claim::agrees(expected.clone(), actual.clone(), tolerance))
    });
    let with_step = |test: fn(Step) -> bool| links().filter(|link| link.via.iter().copied().any(test)).count();
    Ok(Candidate {
        path,
        fit: (
            links().count(),
            with_step(|step| step != Step::Prefix),
            Reverse(with_step(|step| step == Step::Prefix)),
            direct,
        ),
        items: links()
            .map(|link| std::ptr::from_ref(matcher.slots[side][[link.sources[0], link.export][side]].item))
            .collect(),
        claims: claims.collect(),
    })
}

/// Names what is left out beside the weight set, and returns the other weights, which must be accounted for.
fn account_for_the_rest<'m>(
    side: Side,
    all: &[Slot<'m>],
    path: &str,
    inside: &[Slot<'m>],
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Slot<'m>>> {
    let outside = all.iter().filter(|slot| names::below(slot.name, path).is_none() && slot.role == Role::Required);
    let (state, weights): (Vec<&Slot>, Vec<_>) =
        outside.partition(|slot| is_training_state(slot.item) && !is_named_as_copy(branch(slot, path), path));
    let optional = inside.iter().filter(|slot| slot.role == Role::Optional && !slot.item.incidental);
    let mut left_out: Vec<_> =
        state.into_iter().chain(optional).map(|slot| slot.name.split('.').next().unwrap_or_default()).collect();
    let mut beside = Vec::new();
    for group in names::group_by(weights, |slot| branch(slot, path)) {
        let branch = branch(group[0], path);
        if is_copy(branch, &group, path, inside, meter)? {
            let message = format!(
                "The {side} holds another copy of these weights, `{branch}`. The one compared is `{path}`, which matches best; --{side}-key chooses."
            );
            findings.push(Finding::warning("weight-set", message));
            continue;
        }
        let (state, weights): (Vec<&Slot>, Vec<_>) = group.into_iter().partition(|slot| is_training_state(slot.item));
        left_out.extend(state.first().map(|_| branch));
        beside.extend(weights.into_iter().map(|slot| Slot { role: Role::Beside, ..*slot }));
    }
    let place = if path.is_empty() { "at its top level".to_owned() } else { format!("under `{path}`") };
    let mut message = format!("The {side}'s weights are {place}.");
    if !left_out.is_empty() {
        message += &format!(
            " Not counted, as training state: {}.",
            names::first_few(&left_out.into_iter().unique().collect_vec())
        );
    }
    findings.push(Finding::note("weight-set", message));
    Ok(beside)
}

/// The slot's container, cut off where it parts from `path`.
fn branch<'m>(slot: &Slot<'m>, path: &str) -> &'m str {
    let shared = slot.container.split('.').zip(path.split('.')).take_while(|(ours, theirs)| ours == theirs).count();
    slot.container.match_indices('.').nth(shared).map_or(slot.container, |(dot, _)| &slot.container[..dot])
}

/// One of the two paths says "ema" or the like, and they name no different networks otherwise.
fn is_named_as_copy(branch: &str, path: &str) -> bool {
    let [(ours, our_rest), (theirs, their_rest)] =
        [branch, path].map(|path| words(path).partition::<HashSet<_>, _>(|word| is_among(COPY_WORDS, word)));
    let specific = |words: HashSet<String>| -> HashSet<_> {
        words
            .into_iter()
            .filter(|word| !is_among("model module net network state dict params parameters weights sd", word))
            .collect()
    };
    let (our_rest, their_rest) = (specific(our_rest), specific(their_rest));
    !branch.is_empty() && ours != theirs && (our_rest.is_subset(&their_rest) || their_rest.is_subset(&our_rest))
}

fn is_copy(branch: &str, group: &[&Slot], path: &str, inside: &[Slot], meter: &Meter) -> Result<bool> {
    let chosen: HashMap<_, _> =
        inside.iter().filter_map(|slot| Some((names::unwrapped(slot.name), slot.item.tensor()?))).collect();
    // Averaging tools keep a few scalars of their own, such as a decay.
    let tensors = || {
        group
            .iter()
            .filter_map(|slot| Some((slot, slot.item.tensor()?)))
            .filter(|(_, tensor)| !tensor.shape().is_empty())
    };
    if is_named_as_copy(branch, path) {
        let mut shapes = chosen.values().map(|tensor| tensor.shape()).counts();
        let mut take =
            |tensor: &Tensor| shapes.get_mut(tensor.shape()).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
        return Ok(tensors().next().is_some() && tensors().all(|(_, tensor)| take(tensor)));
    }
    let twins = tensors().map(|(slot, tensor)| {
        let twin = *chosen.get(&names::unwrapped(names::below(slot.name, branch)?))?;
        let is_alike = twin.shape() == tensor.shape()
            && twin.is_readable()
            && tensor.is_readable()
            && twin.dtype.is_comparable_with(tensor.dtype);
        is_alike.then_some((twin, tensor))
    });
    let Some(twins) = twins.collect::<Option<Vec<_>>>().filter(|twins| 2 * twins.len() >= chosen.len()) else {
        return Ok(false);
    };
    let Some((twin, tensor)) = twins.into_iter().max_by_key(|(twin, _)| twin.elements()) else { return Ok(false) };
    let found = meter.differences(&[Comparison::new(twin, tensor, Tolerance::default())])?;
    Ok(found.iter().all(|found| !found.values_differ || found.sums.cosine() >= COPY_COSINE))
}
