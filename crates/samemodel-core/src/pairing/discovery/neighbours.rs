//! Pairs tensors with indistinguishable values, such as all zeros or all ones, by their neighbouring tensors.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::names;
use smallvec::{SmallVec, smallvec};

use super::Match;
use super::search::{Candidate, Pool};
use crate::mapping::Arrangement;

/// Pairing by name similarity is quadratic in this size.
const LARGEST_GROUP: usize = 64;

fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// Pairs a module's other tensors with those of the module that its weight matched: by equal last segment, or as the
/// only ones left.
pub fn follow_siblings(pool: &mut Pool) -> Result<()> {
    let children = [0, 1].map(|side| pool.open(side).into_group_map_by(|&at| parent(pool.sides[side][at].name)));
    if children.iter().any(|children| children.is_empty()) {
        return Ok(());
    }
    let (mut simple, mut fused) = (Vec::new(), Vec::new());
    for found in &pool.matches {
        let siblings = children[0].get(parent(found.sources[0])).filter(|siblings| siblings.len() <= LARGEST_GROUP);
        for &sibling in siblings.into_iter().flatten() {
            let last = names::last_segment(pool.sides[0][sibling].name);
            let counterpart = |side: usize, name: &str| {
                let candidates = children[side].get(parent(name))?;
                let same_name = candidates.iter().find(|&&at| names::last_segment(pool.sides[side][at].name) == last);
                same_name.or(candidates.iter().exactly_one().ok()).copied()
            };
            let places = |side, names: &[&str]| {
                names
                    .iter()
                    .map(|name| counterpart(side, name))
                    .collect::<Option<SmallVec<_>>>()
                    .filter(|it: &SmallVec<[usize; 1]>| it.iter().all_unique())
            };
            if let Some((sources, exports)) = places(0, &found.sources).zip(places(1, &found.exports)) {
                if sources.len() + exports.len() == 2 { &mut simple } else { &mut fused }
                    .push(Candidate { sources, exports });
            }
        }
    }
    // Constant parts match in any order, so use the order of the weight's parts.
    for Candidate { sources, exports } in fused {
        let places = [sources, exports];
        if (0..2).all(|side| places[side].iter().all(|&at| pool.is_open[side][at])) {
            (0..2).for_each(|side| places[side].iter().for_each(|&at| pool.is_open[side][at] = false));
            let [sources, exports] =
                [0, 1].map(|side| places[side].iter().map(|&at| pool.sides[side][at].name).collect());
            pool.matches.push(Match { sources, exports, arrangement: Arrangement::default() });
        }
    }
    pool.settle(simple)
}

/// Within each set of equal unordered hashes, pairs the names of one layer by similarity.
pub fn pair_lookalikes(pool: &mut Pool, lookalikes: &[[SmallVec<[usize; 1]>; 2]]) -> Result<()> {
    for depth in [usize::MAX, 1, 0] {
        let mut candidates = Vec::new();
        for places in lookalikes {
            let open = (0..2).flat_map(|side| {
                places[side]
                    .iter()
                    .filter(|&&at| pool.is_open[side][at])
                    .map(|&at| (side, at, pool.sides[side][at].name))
                    .collect_vec()
            });
            for group in names::group_by(open, |(.., name)| names::layer_numbers(name).take(depth).collect_vec())
                .into_iter()
                .filter(|group| group.len() <= LARGEST_GROUP)
            {
                let (sources, exports): (Vec<_>, Vec<_>) = group.into_iter().partition(|(side, ..)| *side == 0);
                let pairs = itertools::iproduct!(sources.iter().enumerate(), exports.iter().enumerate());
                let ranked = pairs.sorted_by_cached_key(|((i, source), (j, export))| {
                    (usize::MAX - name_similarity(source.2, export.2), i.abs_diff(*j))
                });
                let mut taken = HashSet::default();
                for ((_, source), (_, export)) in ranked {
                    if !taken.contains(&(0, source.1)) && !taken.contains(&(1, export.1)) {
                        taken.extend([(0, source.1), (1, export.1)]);
                        candidates.push(Candidate { sources: smallvec![source.1], exports: smallvec![export.1] });
                    }
                }
            }
        }
        pool.settle(candidates)?;
    }
    Ok(())
}

/// Name similarity: shared letter bigrams, and shared digits, which distinguish `ln_1` from `ln_2`.
fn name_similarity(one: &str, other: &str) -> usize {
    let features = |name: &str| -> HashMap<[u8; 2], usize> {
        let digits = name.bytes().filter(u8::is_ascii_digit).map(|digit| [digit, 0]);
        name.bytes().tuple_windows().map(|(a, b)| [a, b]).chain(digits).counts().into_iter().collect()
    };
    let (ours, theirs) = (features(one), features(other));
    ours.iter().map(|(feature, count)| theirs.get(feature).map_or(0, |theirs| *theirs.min(count))).sum()
}
