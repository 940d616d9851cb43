//! Maps Hugging Face tensor names to GGUF names.

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::names;
use samemodel_formats::gguf::{Architecture, EMBEDDING};

use crate::pairing::matcher::Matcher;
use crate::pairing::slot::{Role, Side};

/// The slots that make one GGUF tensor: one by itself under `None`, or experts under their numbers.
pub type Holders = BTreeMap<Option<u64>, usize>;

/// Keyed by GGUF name. Slots that the user's rules have linked are skipped.
pub fn of(architecture: &Architecture, side: Side, matcher: &Matcher) -> BTreeMap<String, Holders> {
    let by_rule: foldhash::HashSet<usize> = matcher.links[..matcher.by_rule]
        .iter()
        .flat_map(|link| [&link.sources[..], std::slice::from_ref(&link.export)][side])
        .copied()
        .collect();
    let modules = architecture.modules();
    let mut found = Vec::new();
    for (at, slot) in matcher.slots[side].iter().enumerate() {
        if slot.role != Role::OtherWeights && slot.item.tensor().is_some() && !by_rule.contains(&at) {
            let alias = matcher.aliases.get(&at).filter(|_| side == Side::Source);
            found.extend(Place::find(at, &matcher.canonical(alias.map_or(slot.name, String::as_str).into()), &modules));
        }
    }
    // The language model is the prefix that holds the embedding. A vision tower may have layers of the same names.
    let bodies = names::group_by(&found, |place| place.prefix.clone());
    let body = bodies.iter().rev().max_by_key(|group| (group.iter().any(|place| place.name == EMBEDDING), group.len()));
    let body = body.map_or("", |group| &group[0].prefix);

    let mut places: BTreeMap<String, Holders> = BTreeMap::new();
    let is_head = |place: &Place| place.name.starts_with("output.") || place.name.starts_with("cls.");
    for place in found.iter().filter(|place| place.prefix == body || is_head(place) && body.starts_with(&place.prefix))
    {
        places.entry(place.name.clone()).or_default().entry(place.expert).or_insert(place.slot);
    }
    places
}

struct Place {
    slot: usize,
    /// The prefix before the name that the table knows.
    prefix: String,
    name: String,
    expert: Option<u64>,
}

impl Place {
    /// Matches the longest suffix of `name` that the table knows.
    fn find(slot: usize, name: &str, modules: &BTreeMap<&str, &str>) -> Option<Self> {
        // Experts that are already stacked are bare parameters.
        let (module, kind) =
            name.rsplit_once('.').filter(|(_, kind)| ["weight", "bias"].contains(kind)).unwrap_or((name, "weight"));
        let segments = module.split('.').collect_vec();
        (segments.len().saturating_sub(MOST_SEGMENTS)..segments.len()).find_map(|first| {
            let (mut numbers, mut holes) = (Vec::new(), ["{n}", "{e}"].into_iter());
            let mut generic = segments[first..].iter().map(|&segment| match segment.parse::<u64>() {
                Ok(number) => holes.next().inspect(|_| numbers.push(number)).unwrap_or(segment),
                Err(_) => segment,
            });
            let target = modules.get(&*generic.join("."))?;
            let layer = numbers.first().map(u64::to_string).unwrap_or_default();
            let prefix = segments[..first].iter().flat_map(|segment| [segment, "."]).collect();
            Some(Self {
                slot,
                prefix,
                name: format!("{}.{kind}", target.replace("{n}", &layer)),
                expert: numbers.get(1).copied(),
            })
        })
    }
}

/// No name in the table is longer.
const MOST_SEGMENTS: usize = 8;
