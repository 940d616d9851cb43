//! Generalises matches of single tensors into rules over layer numbers.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::names;
use smallvec::SmallVec;

use super::{Match, Unpaired, known_layouts};
use crate::mapping::{Arrangement, Pattern};
use crate::pairing::rules::Rule;

const PLACEHOLDERS: [&str; 4] = ["{n}", "{m}", "{k}", "{j}"];

type Spans = SmallVec<[Range<usize>; 4]>;

/// A candidate rule.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Draft {
    /// The sources' patterns, then the exports'.
    patterns: SmallVec<[String; 2]>,
    sources: usize,
    arrangement: Arrangement,
    /// Placeholders that are a whole segment, as layer numbers are, and those within a word, as in `fc1`.
    whole: usize,
    embedded: usize,
}

/// Returns the rules, and the matches that contradict the pattern of the rest.
pub fn rules<'a, 'm>(matches: &'a [Match<'m>], exports: &[Unpaired]) -> (Vec<Rule>, Vec<&'a Match<'m>>) {
    let mut groups = by_best_draft(matches);
    groups.sort_by_key(|(draft, group)| Reverse((group.len(), draft.whole)));

    let known: HashSet<&str> = exports
        .iter()
        .map(|unpaired| unpaired.name)
        .chain(matches.iter().flat_map(|found| found.exports.iter().copied()))
        .collect();
    let (mut general, mut accepted, mut outliers): (Vec<(Rule, usize)>, Vec<_>, Vec<_>) = Default::default();
    for (draft, group) in groups {
        let (first, found) = (group[0], &matches[group[0]]);
        let Ok(rule) =
            Rule::parse(&draft.patterns[..draft.sources], &draft.patterns[draft.sources..], draft.arrangement.clone())
        else {
            continue;
        };
        let overrules = |(earlier, support): &(Rule, usize)| {
            let Some(bindings) =
                found.sources.iter().cartesian_product(&earlier.sources).find_map(|(name, pattern)| pattern.bind(name))
            else {
                return false;
            };
            match earlier.exports.iter().all(|pattern| known.contains(&*pattern.fill(&bindings))) {
                true => group.len() == 1 || group.len() < *support,
                false => group.len() == 1 && *support > 1 && is_numbered_alike(&found.sources, &found.exports),
            }
        };
        if general.iter().any(overrules) {
            outliers.extend(group.iter().map(|&at| &matches[at]));
            continue;
        }
        if draft.whole + draft.embedded > 0 && general.len() < 4096 {
            general.push((rule.clone(), group.len()));
        }
        if !rule.is_rename() || rule.sources != rule.exports {
            accepted.push(((draft.whole + draft.embedded, first), rule));
        }
    }
    // The first rule that fits applies, so the specific ones go first.
    accepted.sort_by_key(|(order, _)| *order);
    (merge_siblings(accepted.into_iter().map(|(_, rule)| rule).collect()), outliers)
}

/// Separates out the matches that would reorder the layers of one role.
pub fn without_exchanges<'m>(matches: Vec<Match<'m>>) -> (Vec<Match<'m>>, Vec<Match<'m>>) {
    let keeps_numbers = |it: &Match| names::layer_numbers(it.sources[0]).eq(names::layer_numbers(it.exports[0]));
    if matches.par_iter().all(keeps_numbers) {
        return (matches, Vec::new());
    }
    let numbers =
        |name: &str| names::layer_numbers(name).filter_map(|it| it.parse().ok()).collect::<SmallVec<[i64; 4]>>();
    let role = |&at: &usize| [matches[at].sources[0], matches[at].exports[0]].map(names::template);
    let mut is_exchanged = vec![false; matches.len()];
    for group in names::group_by(0..matches.len(), role).into_iter().filter(|group| group.len() > 1) {
        let (source, export) = (|at: usize| matches[at].sources[0], |at: usize| matches[at].exports[0]);
        let is_reversed = known_layouts::of(source(group[0]), export(group[0])).is_some_and(|it| it.is_reversed);
        let by_source = group.iter().sorted_by_cached_key(|&&at| numbers(source(at)));
        let by_export = group.iter().sorted_by_cached_key(|&&at| {
            let mut numbers = numbers(export(at));
            numbers.iter_mut().take(is_reversed.into()).for_each(|first| *first = -*first);
            numbers
        });
        by_source.zip(by_export).for_each(|(&ours, &theirs)| is_exchanged[ours] = ours != theirs);
    }
    let mut is_exchanged = is_exchanged.into_iter();
    matches.into_iter().partition(|_| is_exchanged.next() == Some(false))
}

/// Groups the matches by the draft that each shares with the most others. Drafts are counted by
/// their hashes, since a large model has several hundred thousand.
fn by_best_draft(matches: &[Match]) -> Vec<(Draft, Vec<usize>)> {
    let hasher = FixedState::default();
    let summarise = |draft: Draft| (hasher.hash_one(&draft), draft.whole as u8, draft.embedded as u8);
    let options: Vec<Vec<_>> =
        matches.par_iter().map(|found| drafts(found).into_iter().map(summarise).collect()).collect();
    let mut support: HashMap<u64, usize> = HashMap::default();
    options.iter().flatten().for_each(|(hash, ..)| *support.entry(*hash).or_default() += 1);
    let best = |at: usize| {
        options[at]
            .iter()
            .position_max_by_key(|(hash, whole, embedded)| (support[hash], whole, Reverse(embedded)))
            .unwrap_or_default()
    };
    let groups = names::group_by(0..matches.len(), |&at| options[at][best(at)].0);
    groups.into_iter().map(|group| (drafts(&matches[group[0]]).swap_remove(best(group[0])), group)).collect()
}

/// Whether the export's name has at least as many layer numbers as the source's.
fn is_numbered_alike(sources: &[&str], exports: &[&str]) -> bool {
    names::layer_numbers(exports[0]).count() >= names::layer_numbers(sources[0]).count()
}

fn is_whole_segment(name: &str, span: &Range<usize>) -> bool {
    (span.start == 0 || name[..span.start].ends_with('.'))
        && (span.end == name.len() || name[span.end..].starts_with('.'))
}

/// One draft for each choice of the first source's numbers that all the other names carry too.
fn drafts(found: &Match) -> Vec<Draft> {
    let first = found.sources[0];
    let numbers: Spans = names::number_spans(first).take(PLACEHOLDERS.len()).collect();
    let draft = |choice: u32| {
        let chosen: Spans =
            numbers.iter().enumerate().filter(|(at, _)| choice >> at & 1 == 1).map(|(_, span)| span.clone()).collect();
        let others = found.sources[1..]
            .iter()
            .chain(&found.exports)
            .map(|name| Some(with_placeholders(name, &align(first, &chosen, name)?)));
        let patterns = [Some(with_placeholders(first, &chosen))].into_iter().chain(others).collect::<Option<_>>()?;
        let whole = chosen.iter().filter(|span| is_whole_segment(first, span)).count();
        Some(Draft {
            patterns,
            sources: found.sources.len(),
            arrangement: found.arrangement.clone(),
            whole,
            embedded: chosen.len() - whole,
        })
    };
    (0..1 << numbers.len()).filter_map(draft).collect()
}

/// Where `name` has the chosen numbers of `first`, in their order.
fn align(first: &str, chosen: &Spans, name: &str) -> Option<Spans> {
    let mut from = 0;
    let find = |wanted: &Range<usize>| {
        let equal =
            names::number_spans(name).filter(|span| span.start >= from && name[span.clone()] == first[wanted.clone()]);
        let found = equal.min_by_key(|span| is_whole_segment(name, span) != is_whole_segment(first, wanted))?;
        from = found.end;
        Some(found)
    };
    chosen.iter().map(find).collect()
}

fn with_placeholders(name: &str, spans: &Spans) -> String {
    let (mut pattern, mut copied) = (String::with_capacity(name.len() + 8), 0);
    for (span, placeholder) in spans.iter().zip(PLACEHOLDERS) {
        Pattern::escape_into(&mut pattern, &name[copied..span.start]);
        pattern += placeholder;
        copied = span.end;
    }
    Pattern::escape_into(&mut pattern, &name[copied..]);
    pattern
}

/// Renames of `ln.weight` and `ln.bias` become one of `ln.{name}`, when no other rule touches that module.
fn merge_siblings(rules: Vec<Rule>) -> Vec<Rule> {
    let parts = |pattern: &Pattern| {
        pattern.to_string().rsplit_once('.').map(|(parent, last)| (parent.to_owned(), last.to_owned()))
    };
    let export_parent = |rule: &Rule| {
        let ((_, from), (parent, to)) = (parts(&rule.sources[0])?, parts(&rule.exports[0])?);
        (rule.is_rename() && from == to && !from.contains('{')).then_some(parent)
    };
    let merged = |group: &[Rule]| {
        let export = group.iter().map(export_parent).all_equal_value().ok()?.filter(|_| group.len() > 1)?;
        let source = parts(&group[0].sources[0])?.0;
        Rule::parse(&[source + ".{name}"], &[export + ".{name}"], Arrangement::default()).ok()
    };
    let groups = names::group_by(rules, |rule| parts(&rule.sources[0]).map(|(parent, _)| parent));
    groups.into_iter().flat_map(|group| merged(&group).map_or(group, |rule| vec![rule])).collect()
}
