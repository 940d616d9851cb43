//! Chooses the part of a nested checkpoint that holds the weights.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Claim, Meter};
use samemodel_tensor::model::{Item, Model};

use super::matcher::{Link, Matcher};
use super::slot::{Role, Side, Slot};
use super::training_state::{AVERAGING_COUNTER, is_training_state, words};
use super::{Plan, Policy, non_weights};
use crate::report::{Finding, Step};

const MOST_CANDIDATES: usize = 32;

pub fn select<'m>(
    models: [&'m Model; 2],
    policy: &Policy,
    meter: &Meter,
    plan: &mut Plan,
) -> Result<[Vec<Slot<'m>>; 2]> {
    let keys = [policy.source_key, policy.export_key];
    let mut slots = [under_key(models, Side::Source, keys, policy)?, under_key(models, Side::Export, keys, policy)?];
    plan.keys = keys.map(|key| key.map(str::to_owned));
    choose_among_dotless(&mut slots, policy, meter, &mut plan.findings)?;
    let nested = Side::BOTH.into_iter().filter(|&side| !policy.is_whole && is_nested(&slots[side]));
    let Ok(side) = nested.exactly_one() else {
        if models.iter().all(|model| model.holds_modules) {
            slots.iter_mut().flatten().for_each(require_structure);
        }
        return Ok(slots);
    };
    let path = if policy.same_loader {
        // The one container that loaders and the Hub's converter unwrap.
        if slots[side].iter().any(|slot| slot.container == "state_dict") { "state_dict" } else { "" }
    } else {
        part_averages(&mut slots[side]);
        best_set(side, &slots, policy, meter)?.map_or("", |set| set.path)
    };
    let inside = within(&slots[side], path, policy);
    let beside = non_weights::account(side, &slots[side], path, &inside, meter, &mut plan.findings)?;
    slots[side] = [inside, beside].concat();
    if !path.is_empty() {
        plan.keys[side] = Some(keys[side].into_iter().chain([path]).join("."));
    }
    Ok(slots)
}

/// Latent diffusion keeps the average of `model.a.b` as `model_ema.ab`, among the other weights.
fn choose_among_dotless(
    slots: &mut [Vec<Slot>; 2],
    policy: &Policy,
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    const AVERAGE: &str = "model_ema.";
    let [sources, exports] = &*slots;
    let averages = sources
        .iter()
        .filter(|slot| !slot.ignored)
        .filter_map(|slot| Some((slot.name.split_once(AVERAGE)?, slot.item)));
    let averages: HashMap<_, _> = averages.collect();
    if averages.is_empty() || policy.is_whole || exports.iter().any(|slot| slot.name.contains(AVERAGE)) {
        return Ok(());
    }
    let average_of = |slot: &Slot| {
        let (place, name) = slot.name.split_once("model.").filter(|(_, name)| name.contains('.'))?;
        averages.get(&(place, name.replace('.', "").as_str())).copied()
    };
    let (live, own): (Vec<_>, Vec<_>) = sources.iter().partition(|slot| slot.ignored || !slot.name.contains(AVERAGE));
    let is_counter = |slot: &&Slot| slot.item.tensor().is_none_or(|tensor| tensor.shape().is_empty());
    let paired = live.iter().filter_map(average_of).count();
    if paired == 0 || paired < own.iter().filter(|slot| !is_counter(slot)).count() {
        return Ok(());
    }
    let averaged = live.iter().map(|slot| Slot { item: average_of(slot).unwrap_or(slot.item), ..*slot }).collect_vec();
    let agreeing = |sources: &[Slot]| {
        let slots = [sources.to_vec(), exports.clone()];
        let claims = best_set(Side::Source, &slots, policy, meter)?.map(|set| set.claims).unwrap_or_default();
        Ok::<_, Fault>(meter.prove(&claims)?.into_iter().filter(|&holds| holds).count())
    };
    let is_live = agreeing(&live)? > agreeing(&averaged)?;
    findings.push(match is_live {
        true => Finding::error(
            Code::WeightSet,
            "The source holds averaged weights, `model_ema`, but the export is most like `model`. Export the average or, \
             if that is meant, pass --ignore 'model_ema.*' (--source-key model compares that network alone).",
        ),
        false => Finding::note(Code::WeightSet, "The source's averaged weights, `model_ema`, stand for those of `model`."),
    });
    slots[Side::Source] = if is_live { live } else { averaged };
    Ok(())
}

/// Two pickled modules must have the same layers and tensors. Their other attributes vary with the version.
fn require_structure(slot: &mut Slot) {
    if slot.item.tensor().is_some() || names::last_segment(slot.name) == "__class__" {
        slot.role = Role::Required;
    }
}

/// A state dict with `model.…` and `ema_model.…` holds two weight sets, so its first segments count as containers.
fn part_averages(slots: &mut [Slot]) {
    fn with_first_segment<'m>(slot: &Slot<'m>) -> Option<&'m str> {
        let key = names::below(slot.name, slot.container)?;
        Some(&slot.name[..slot.name.len() - key.len() + key.find('.')?])
    }
    let is_average = |slot: &&Slot| {
        with_first_segment(slot)
            .is_some_and(|path| words(names::last_segment(path)).any(|word| word == "ema" || word == "swa"))
    };
    let mixed: HashSet<_> = slots.iter().filter(is_average).map(|slot| slot.container).collect();
    for slot in slots.iter_mut().filter(|slot| mixed.contains(slot.container)) {
        slot.container = with_first_segment(slot).unwrap_or(slot.container);
    }
}

/// After a failure under a key, suggests another part of the checkpoint that the flat model does match.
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
            return Ok(Some(Finding::note(Code::WeightSet, message)));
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
            Code::NoSuchKey,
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
        let name = names::below(slot.name, path)?;
        let container = slot.container.get(slot.name.len() - name.len()..).unwrap_or_default();
        let mut slot = Slot { container, ..Slot::new(slot.item, name, policy) };
        let is_member = !path.is_empty() && slot.container.is_empty();
        if slot.item.tensor().is_none()
            || (!is_member || slot.name == AVERAGING_COUNTER) && is_training_state(slot.item)
        {
            slot.role = Role::Optional;
        }
        Some(slot)
    };
    slots.iter().filter_map(relative).collect()
}

/// How well a container's names fit the flat model's. Earlier fields decide first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    links: usize,
    by_rules: usize,
    by_prefixes: Reverse<usize>,
    held_directly: usize,
}

struct Candidate<'m> {
    path: &'m str,
    fit: Fit,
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
            .all(|better| 2 * candidate.fit.links >= better.fit.links && !candidate.items.is_subset(&better.items))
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
    let rank = |(candidate, score): &(Candidate, usize)| Reverse((*score, non_weights::is_averaged(candidate.path)));
    Ok(contenders.into_iter().zip(scores).min_by_key(rank).map(|(candidate, _)| candidate))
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
    let own_slot = |link: &Link| &matcher.slots[side][link.place(side)];
    let counts =
        |link: &&Link| own_slot(link).role == Role::Required && !matcher.slots[Side::Export][link.export].ignored;
    let links = || matcher.links.iter().filter(counts);
    let tolerance = policy.tolerance.or_a_cast();
    let claims = links().filter_map(|link| {
        let (expected, actual) =
            (link.expected.as_ref().ok()?.value().tensor()?, matcher.slots[Side::Export][link.export].item.tensor()?);
        Some(Claim::agrees(expected.clone(), actual.clone(), tolerance))
    });
    let with_step = |test: fn(Step) -> bool| links().filter(|link| link.via.iter().copied().any(test)).count();
    Ok(Candidate {
        path,
        fit: Fit {
            links: links().count(),
            by_rules: with_step(|step| step != Step::Prefix),
            by_prefixes: Reverse(with_step(|step| step == Step::Prefix)),
            held_directly: direct,
        },
        items: links().map(|link| std::ptr::from_ref(own_slot(link).item)).collect(),
        claims: claims.collect(),
    })
}
