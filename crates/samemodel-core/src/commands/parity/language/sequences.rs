//! Chooses the token ids on which predictions are compared.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use serde_json::Value;

use super::layers::WATCHED;
use super::sides::{Kind, Side};
use super::text::Script;
use crate::report::{Finding, Report};
use crate::runners::language::{Prompt, Reading, Sequence};

/// The most positions of one sequence whose logits are compared.
const SCORED: usize = 512;
/// A server takes a request for each.
const SCORED_BY_A_SERVER: usize = 96;
/// How far the long sequence goes past what it must reach.
const ECHO: usize = 256;
const LONGEST_BY_DEFAULT: usize = 8192 + ECHO;
/// Rope scaling that is the same at every length shows well before the original context ends.
const STATIC_ROPE_REACH: usize = 2048;

pub struct Case {
    pub name: &'static str,
    pub sequence: Sequence,
}

pub fn choose(
    script: &Script,
    reading: &Reading,
    sides: &[Side; 2],
    length: Option<u32>,
    report: &mut Report,
) -> Result<Vec<Case>> {
    let context = context(sides);
    let texts = texts(script, reading, sides)?;
    let mut all =
        texts.iter().flat_map(|ids| ids.chunks(context.min(SCORED))).map(|it| ("text", it.to_vec())).collect_vec();
    let prompts = script.chats.keys().zip(reading.prompts.iter().flatten());
    all.extend(prompts.filter_map(|(name, prompt)| match prompt {
        Prompt::Rendered { ids, .. } if name == "turns" => Some(("chat", ids.iter().copied().take(context).collect())),
        _ => None,
    }));
    all.retain(|(_, ids)| !ids.is_empty());
    let Some((_, first)) = all.first() else {
        return Err(Fault::error(Code::NoInputs, "The tokenizer gives no token for the text."));
    };

    let reaches = sides.iter().flat_map(|side| reaches(&side.runner.facts().settings, context)).collect_vec();
    let reachable = reaches.iter().map(|it| it.length).filter(|it| *it <= LONGEST_BY_DEFAULT).max();
    let served = smallest(sides, &["served_length"]);
    let length = length.map(|it| it as usize).or(reachable.filter(|it| *it > first.len())).map(|it| it.min(served));
    let longest = length.unwrap_or_default().max(first.len());
    if let Some(Reach { what, length, .. }) = reaches.iter().find(|it| it.start >= longest) {
        let message = format!("No sequence is long enough to try {what}. That takes --tokens {length}.");
        report.findings.push(Finding::note(Code::StageSkipped, message));
    }
    all.extend(length.map(|length| ("long", with_echo(first, length))));

    let scored = if sides.iter().any(|side| side.kind == Kind::Server) { SCORED_BY_A_SERVER } else { SCORED };
    let mut previous = "";
    let case = |(name, ids): (&'static str, Vec<u32>)| {
        let start = ids.len().saturating_sub(if name == "long" { scored.min(ECHO) } else { scored });
        let is_first = std::mem::replace(&mut previous, name) != name;
        Case { name, sequence: Sequence { watched: if is_first { WATCHED.min(ids.len()) } else { 0 }, start, ids } }
    };
    Ok(all.into_iter().map(case).collect())
}

/// The ids of the texts that are run, or seeded ones where no side has a tokenizer.
pub fn texts(script: &Script, reading: &Reading, sides: &[Side; 2]) -> Result<Vec<Vec<u32>>> {
    let vocabulary = sides.iter().filter_map(|side| side.runner.facts().vocabulary).filter(|it| *it > 0).min();
    match (&reading.ids, vocabulary) {
        (Some(ids), _) => Ok(ids.iter().take(script.run).cloned().collect()),
        (None, _) if script.is_own => {
            Err(Fault::error(Code::NoInputs, "--text needs a tokenizer, and neither side shows one."))
        }
        (None, size) => {
            let seeded = |text: &String| (0..text.len() / 4).map(|at| scattered(text.len() + at) as u32).collect_vec();
            let in_range = |ids: Vec<u32>| ids.into_iter().map(|id| id % size.unwrap_or(100)).collect();
            Ok(script.texts[..script.run].iter().map(seeded).map(in_range).collect())
        }
    }
}

/// The most tokens that both sides take.
pub fn context(sides: &[Side; 2]) -> usize {
    smallest(sides, &["max_position_embeddings", "n_positions", "max_seq_len", "served_length"])
}

fn smallest(sides: &[Side; 2], keys: &[&str]) -> usize {
    let all = sides.iter().cartesian_product(keys);
    all.filter_map(|(side, key)| count(&side.runner.facts().settings[key])).min().unwrap_or(usize::MAX)
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|it| *it > 0)?.try_into().ok()
}

/// A setting that acts only from some position on, and the length of a sequence that tries it.
struct Reach {
    what: String,
    start: usize,
    length: usize,
}

fn reaches(settings: &Value, context: usize) -> Vec<Reach> {
    let reach = |what, start: usize, most: usize| Reach { what, start, length: start.saturating_add(ECHO).min(most) };
    let windows =
        ["sliding_window", "attention_chunk_size", "window_size"].iter().filter_map(|it| count(&settings[it]));
    let windows = windows.filter(|it| *it < context).map(|it| reach(format!("the window of {it} tokens"), it, context));
    // A model with several types of layer has a set for each.
    let sets = ["rope_parameters", "rope_scaling"].map(|key| &settings[key]).into_iter();
    let sets = sets.flat_map(|set| set.as_object().into_iter().flat_map(|it| it.values()).chain([set]));
    let ropes = sets.filter_map(|set| {
        let kind = set["rope_type"].as_str().or(set["type"].as_str()).filter(|it| !["default", "none"].contains(it))?;
        let original = [set, settings].iter().find_map(|it| count(&it["original_max_position_embeddings"]));
        let what = format!("the {kind} scaling of rope");
        Some(match kind {
            "dynamic" => reach(what, count(&settings["max_position_embeddings"])?, usize::MAX),
            "longrope" | "su" => reach(what, original?, context),
            _ => reach(what, original.unwrap_or(context / 2).min(STATIC_ROPE_REACH), context),
        })
    });
    windows.chain(ropes).collect()
}

/// Ends as it starts, with shuffled tokens between. A model that sees back to the start predicts the end far better
/// than one that does not.
fn with_echo(text: &[u32], length: usize) -> Vec<u32> {
    let start = &text[..text.len().min(ECHO).min(length / 2)];
    let between = (0..length - 2 * start.len()).map(|at| text[scattered(at) as usize % text.len()]);
    start.iter().copied().chain(between).chain(start.iter().copied()).collect()
}

fn scattered(number: usize) -> u64 {
    let mixed = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}
