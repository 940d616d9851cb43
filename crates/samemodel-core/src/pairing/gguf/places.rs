//! Maps Hugging Face tensor names to GGUF names.

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::names;

use crate::loaders::llama_cpp::{Architecture, EMBEDDING};
use crate::mapping::Pattern;
use crate::pairing::matcher::Matcher;
use crate::pairing::slot::{Role, Side};

/// The slots that make one GGUF tensor: one by itself under `None`, or experts under their numbers.
pub type Holders = BTreeMap<Option<u64>, usize>;

/// By GGUF name.
pub type Places = BTreeMap<String, Holders>;

/// Slots that the user's rules have linked are skipped.
pub fn of(architecture: &Architecture, side: Side, matcher: &Matcher) -> Places {
    let by_rule: foldhash::HashSet<usize> = matcher.links[..matcher.by_rule]
        .iter()
        .flat_map(|link| [&link.sources[..], std::slice::from_ref(&link.export)][side])
        .copied()
        .collect();
    let parse = |(theirs, ours): (&String, &String)| Pattern::parse(theirs).ok().zip(Pattern::parse(ours).ok());
    let table = architecture.names.iter().filter_map(parse).collect_vec();
    let mut found = Vec::new();
    for (at, slot) in matcher.slots[side].iter().enumerate() {
        if slot.role != Role::OtherWeights && slot.item.tensor().is_some() && !by_rule.contains(&at) {
            let alias = matcher.aliases.get(&at).filter(|_| side == Side::Source);
            found.extend(Place::find(at, &matcher.canonical(alias.map_or(slot.name, String::as_str).into()), &table));
        }
    }
    // The language model is the prefix that holds the embedding. A vision tower may have layers of the same names.
    let bodies = names::group_by(&found, |place| place.prefix.clone());
    let body = bodies.iter().rev().max_by_key(|group| (group.iter().any(|place| place.name == EMBEDDING), group.len()));
    let body = body.map_or("", |group| &group[0].prefix);

    let mut places = Places::new();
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
    fn find(slot: usize, name: &str, table: &[(Pattern, Pattern)]) -> Option<Self> {
        let of_module = ENDINGS.into_iter().find_map(|(theirs, ours)| Some((name.strip_suffix(theirs)?, ours)));
        let dots = name.rmatch_indices('.').take(MOST_SEGMENTS).map(|(dot, _)| dot + 1).collect_vec();
        [0].into_iter().chain(dots.into_iter().rev()).find_map(|start| {
            [(name, "")].into_iter().chain(of_module).find_map(|(stem, kind)| {
                let ending = stem.get(start..)?;
                let (bound, target) = table.iter().find_map(|(theirs, ours)| Some((theirs.bind(ending)?, ours)))?;
                let expert = bound.named("e").map(str::parse).transpose().ok()?;
                Some(Self { slot, prefix: name[..start].to_owned(), name: target.fill(&bound) + kind, expert })
            })
        })
    }
}

/// What follows a module's name in Hugging Face's files and in GGUF.
const ENDINGS: [(&str, &str); 6] = [
    (".lora_A.weight", ".weight.lora_a"),
    (".lora_B.weight", ".weight.lora_b"),
    (".lora_embedding_A", ".weight.lora_a"),
    (".lora_embedding_B", ".weight.lora_b"),
    (".weight", ".weight"),
    (".bias", ".bias"),
];

/// No name in the table is longer.
const MOST_SEGMENTS: usize = 9;
