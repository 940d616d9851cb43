//! Detects a prefix that was added to or removed from the whole model or a top-level group.

use std::borrow::Cow;
use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use samemodel_base::fault::Code;
use samemodel_base::names;

use super::matcher::Matcher;
use super::slot::{Role, Side, Slot};
use crate::report::{Finding, Step};

/// Bounds the search on a model made of thousands of groups.
const MOST_CHANGES: usize = 64;

/// The names on side `longer` have `prefix`, which ends with a dot, and those on the other do not.
pub struct Change {
    longer: Side,
    prefix: String,
}

impl Change {
    pub fn translate(&self, from: Side, name: &str) -> Option<String> {
        if from == self.longer {
            name.strip_prefix(&self.prefix).map(str::to_owned)
        } else {
            Some(format!("{}{name}", self.prefix))
        }
    }
}

/// A free slot under its canonical name.
struct Named<'m> {
    at: usize,
    key: Cow<'m, str>,
    /// Ignored names must not influence how the others pair.
    votes: bool,
}

pub fn link(matcher: &mut Matcher) {
    if Side::BOTH.iter().any(|&side| matcher.free(side).next().is_none()) {
        return;
    }
    // A group in which some names already pair did not change its prefix as a whole.
    let settled = Side::BOTH.map(|side| {
        let by_name = matcher.links.iter().filter(|link| !link.via.contains(&Step::Rename));
        let slots = by_name.map(|link| &matcher.slots[side][link.place(side)]);
        slots
            .filter(|slot| votes(slot))
            .map(|slot| group_of(&names::unwrapped(slot.name)).to_owned())
            .collect::<HashSet<_>>()
    });
    let mut free = Side::BOTH.map(|side| {
        let named = matcher.free(side).map(|(at, slot)| {
            let alias = matcher.aliases.get(&at).filter(|_| side == Side::Source);
            Named {
                at,
                key: matcher.canonical(alias.map_or(slot.name.into(), |alias| alias.clone().into())),
                votes: votes(slot),
            }
        });
        named.filter(|named| !settled[side].contains(group_of(&named.key))).collect::<Vec<_>>()
    });
    let candidates: Vec<_> = Side::BOTH
        .into_iter()
        .flat_map(|longer| prefixes(&free[longer]).into_iter().map(move |prefix| Change { longer, prefix }))
        .collect();
    let mut ranked = rank(candidates, &free);
    ranked.truncate(MOST_CHANGES);
    for change in ranked {
        let found = pairs(&change, &free[change.longer], &by_key(&free[change.longer.other()]));
        let found: Vec<_> =
            found.iter().map(|(long, short)| change.longer.first_then_other(long.at, short.at)).collect();
        if found.is_empty() {
            continue;
        }
        for &[source, export] in &found {
            let is_renamed = matcher.aliases.contains_key(&source);
            matcher.link(
                source,
                export,
                [Step::Prefix].into_iter().chain(is_renamed.then_some(Step::Rename)).collect(),
            );
        }
        Side::BOTH.into_iter().for_each(|side| free[side].retain(|named| !matcher.is_linked(side, named.at)));
        let verb = ["drops", "adds"][change.longer];
        let message =
            format!("The export {verb} the prefix `{}` on {}.", change.prefix, names::counted(found.len(), "name"));
        matcher.findings.push(Finding::note(Code::Prefix, message));
        matcher.prefix_changes.push(change);
    }
}

fn votes(slot: &Slot) -> bool {
    !slot.ignored && !slot.may_be_missing && slot.role == Role::Required
}

/// The first segment with its dot; a name without one is a group by itself.
fn group_of(name: &str) -> &str {
    name.split_inclusive('.').next().unwrap_or(name)
}

/// The whole segments with which all `names` begin.
fn shared_prefix<'a>(names: impl Iterator<Item = &'a str>) -> &'a str {
    let whole_segments = |name: &'a str, length: usize| {
        &name[..name.as_bytes()[..length].iter().rposition(|&it| it == b'.').map_or(0, |dot| dot + 1)]
    };
    let shared = names.reduce(|shared, name| {
        whole_segments(shared, shared.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count())
    });
    shared.map_or("", |shared| whole_segments(shared, shared.len()))
}

/// Every prefix that all names share, or all names of one group at the top or just below that.
fn prefixes(free: &[Named]) -> Vec<String> {
    let mut found = HashSet::default();
    for only_voters in [true, false] {
        let keys = || free.iter().filter(move |named| named.votes || !only_voters).map(|named| &*named.key);
        for base in ["", shared_prefix(keys())] {
            for group in names::group_by(keys(), |key| group_of(&key[base.len()..])) {
                let shared = shared_prefix(group.into_iter());
                found.extend(shared.match_indices('.').map(|(dot, _)| &shared[..=dot]));
            }
        }
    }
    found.into_iter().map(str::to_owned).collect()
}

fn by_key<'a, 'm>(free: &'a [Named<'m>]) -> HashMap<&'a str, &'a Named<'m>> {
    free.iter().rev().map(|named| (&*named.key, named)).collect()
}

/// The changes that pair any names, ordered by how many they pair.
fn rank(candidates: Vec<Change>, free: &[Vec<Named>; 2]) -> Vec<Change> {
    let keyed = free.each_ref().map(|free| by_key(free));
    let sorted = free.each_ref().map(|free| {
        let mut sorted: Vec<_> = free.iter().collect();
        sorted.sort_unstable_by_key(|named| &named.key);
        sorted
    });
    let score = |change: &Change| {
        let sorted = &sorted[change.longer];
        let from_prefix = &sorted[sorted.partition_point(|named| *named.key < *change.prefix)..];
        let under_prefix = from_prefix.iter().copied().take_while(|named| named.key.starts_with(&change.prefix));
        let found = pairs(change, under_prefix, &keyed[change.longer.other()]);
        (found.iter().filter(|(long, short)| long.votes && short.votes).count(), found.len())
    };
    let mut scored: Vec<_> =
        candidates.into_iter().map(|change| (score(&change), change)).filter(|((_, all), _)| *all > 0).collect();
    scored.sort_by_cached_key(|(score, change)| (Reverse(*score), change.prefix.clone(), change.longer as u8));
    scored.into_iter().map(|(_, change)| change).collect()
}

fn pairs<'a, 'm>(
    change: &Change,
    longer: impl IntoIterator<Item = &'a Named<'m>>,
    shorter: &HashMap<&str, &'a Named<'m>>,
) -> Vec<(&'a Named<'m>, &'a Named<'m>)> {
    let mut taken = HashSet::default();
    let found =
        longer.into_iter().filter_map(|long| Some((long, *shorter.get(long.key.strip_prefix(&change.prefix)?)?)));
    let mut found: Vec<_> = found.filter(|(_, short)| taken.insert(short.at)).collect();
    // `vit.cls_token` may follow the rest of `vit.`, but `lm_head.weight` never becomes `weight`.
    if !found.iter().any(|(_, short)| short.key.contains('.')) {
        found.clear();
    }
    found.retain(|(_, short)| !["weight", "bias"].contains(&&*short.key));
    found
}
