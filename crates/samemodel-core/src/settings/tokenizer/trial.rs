//! Runs two tokenizers with differently written stages, to find a text on which they disagree.

use std::panic::{AssertUnwindSafe, catch_unwind};

use itertools::Itertools;
use rayon::prelude::*;
use serde_json::{Value, json};
use tokenizers::{Encoding, Tokenizer};

use super::pipeline::{STAGES, steps};
use super::stored::Stored;
use crate::settings::value::{self, Fields};

/// One text on each line, as a JSON string.
const TEXTS: &str = include_str!("texts.jsonl");
const TOKENS_IN_A_TEXT: usize = 24;
const LONGEST_SHOWN: usize = 48;
/// The largest factor by which one tokenizer's replacements may lengthen a text.
const MOST_GROWTH: f64 = 4096.0;

/// A sentence on the first text that the two treat differently, or why they cannot be run.
pub fn first_difference(stored: &[Stored; 2], stages: [&Fields; 2]) -> Result<Option<String>, String> {
    // The library panics on some files.
    catch_unwind(AssertUnwindSafe(|| {
        let (source, export) = rayon::join(|| build(stored, 0, stages[0]), || build(stored, 1, stages[1]));
        let pair = [source?, export?];
        let ids = (0..pair[0].get_vocab_size(true) as u32).collect_vec();
        let of_vocabulary = ids.chunks(TOKENS_IN_A_TEXT).filter_map(|ids| pair[0].decode(ids, false).ok());
        let texts = built_in().chain(literals(stages)).chain(characters()).chain(of_vocabulary).collect_vec();
        let found = texts.par_iter().find_first(|text| difference(&pair, text).is_some());
        let by_text =
            found.and_then(|text| difference(&pair, shortened(text, |part| difference(&pair, part).is_some())));
        Ok(by_text.or_else(|| ids.par_chunks(TOKENS_IN_A_TEXT).find_map_first(|ids| decoding(&pair, ids))))
    }))
    .unwrap_or_else(|_| Err("tokenizers fails on it".to_owned()))
}

fn build(stored: &[Stored; 2], side: usize, stages: &Fields) -> Result<Tokenizer, String> {
    let all_steps = STAGES.iter().flat_map(|stage| steps(stage, stages.get(*stage).unwrap_or(&Value::Null)));
    let growth =
        |step: Value| ["content", "prepend"].iter().filter_map(|key| step[key].as_str()).map(str::len).sum::<usize>();
    if all_steps.map(|step| growth(step).max(1) as f64).product::<f64>() > MOST_GROWTH {
        return Err("its replacements could make a text thousands of times as long".to_owned());
    }
    let own = &stored[side];
    let mut model = stages.get("model").cloned().unwrap_or_default();
    let fields = model.as_object_mut().ok_or("it has no model")?;
    let vocabulary = match fields.get("type").is_some_and(|kind| kind == "Unigram") {
        true => json!(own.scores),
        false => own.vocabulary.0.first().map_or(Value::Null, |(_, ids)| ids.iter().collect()),
    };
    fields.extend([
        ("vocab".to_owned(), vocabulary),
        ("merges".to_owned(), json!(own.merges.0.first().map(|(_, it)| it.iter().collect_vec()))),
    ]);
    // The added tokens are compared by themselves, and only tokenizer.json gives all their flags.
    let added = [own, &stored[1 - side]].into_iter().flat_map(|it| &it.added.0).find(|(file, _)| *file == super::WHOLE);
    let added = added.into_iter().flat_map(|(_, tokens)| tokens).map(|(text, flags)| {
        flags
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, flag)| (key.clone(), flag.clone()))
            .chain([("content".to_owned(), json!(text))])
            .collect::<Fields>()
    });
    let mut whole: Fields = STAGES.iter().map(|&stage| (stage.to_owned(), json!(stages.get(stage)))).collect();
    whole.extend([("model".to_owned(), model), ("added_tokens".to_owned(), added.collect())]);
    Value::Object(whole).to_string().parse().map_err(|error| format!("tokenizers does not read it: {error:.100}"))
}

/// Whether tokenizers reads all of a tokenizer.json but its model.
pub fn parses(mut file: Fields) -> Result<(), String> {
    // The library uses another regex dialect, and compiling patterns is slow.
    fn without_patterns(value: &mut Value) {
        match value {
            Value::Object(fields) if fields.get("Regex").is_some_and(Value::is_string) => {
                *value = json!({"String": "a"})
            }
            Value::Object(fields) => fields.values_mut().for_each(without_patterns),
            Value::Array(items) => items.iter_mut().for_each(without_patterns),
            _ => {}
        }
    }
    if let Some(Value::Array(added)) = file.get_mut("added_tokens") {
        // One token of each form is enough.
        let form = |token: &Value| token.as_object().map(|it| it.values().map(std::mem::discriminant).collect_vec());
        *added = std::mem::take(added).into_iter().unique_by(form).collect();
    }
    file.insert("model".to_owned(), json!({"type": "WordLevel", "vocab": {}, "unk_token": ""}));
    let mut file = Value::Object(file);
    without_patterns(&mut file);
    let parsed = catch_unwind(|| file.to_string().parse::<Tokenizer>().map(drop).map_err(|error| error.to_string()));
    let why = |error: String| error.rsplit_once(" at line ").map_or(&*error, |(why, _)| why).to_owned();
    parsed.unwrap_or_else(|_| Err("it fails on a stage".to_owned())).map_err(why)
}

pub fn built_in() -> impl Iterator<Item = String> {
    TEXTS.lines().filter_map(|line| serde_json::from_str(line).ok())
}

/// The literals that the stages match or insert, alone and inside a word.
fn literals(stages: [&Fields; 2]) -> impl Iterator<Item = String> {
    let all = stages
        .into_iter()
        .cartesian_product(STAGES)
        .flat_map(|(it, stage)| steps(stage, it.get(stage).unwrap_or(&Value::Null)));
    let words = all.flat_map(|step| {
        let texts = ["/pattern/String", "/pattern/Regex", "/content", "/delimiter", "/prefix", "/suffix"]
            .map(|at| step.pointer(at));
        texts
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .flat_map(|text| [text].into_iter().chain(text.split(['|', '(', ')', '\\', ':'])))
            .map(str::to_owned)
            .collect_vec()
    });
    words.unique().flat_map(|word| [format!("a{word}b"), format!("the {word} end"), word])
}

/// Every character of the planes that hold the living scripts and the emoji.
fn characters() -> impl Iterator<Item = String> {
    let all = ('\0'..='\u{1ffff}').collect_vec();
    all.chunks(64).map(|characters| characters.iter().collect()).collect_vec().into_iter()
}

fn shortened(mut text: &str, differs: impl Fn(&str) -> bool) -> &str {
    while text.chars().count() > LONGEST_SHOWN {
        let cut = |quarters: usize| text.floor_char_boundary(text.len() * quarters / 4);
        let Some(part) = [&text[..cut(2)], &text[cut(2)..], &text[cut(1)..cut(3)]].into_iter().find(|it| differs(it))
        else {
            break;
        };
        text = part;
    }
    text
}

fn difference(pair: &[Tokenizer; 2], text: &str) -> Option<String> {
    let shown = value::show(&text.into());
    let [single, double] = [false, true].map(|is_pair| {
        pair.each_ref()
            .map(|it| if is_pair { it.encode((text, "and"), true) } else { it.encode(text, true) }.unwrap_or_default())
    });
    let described = |encodings: &[Encoding; 2], part: fn(&Encoding) -> Value| {
        value::show_both(encodings.each_ref().map(part).each_ref())
    };
    let ([source, export], what) = match () {
        _ if single[0].get_ids() != single[1].get_ids() => {
            (described(&single, |it| json!(it.get_tokens())), format!("{shown} becomes"))
        }
        _ if double[0].get_ids() != double[1].get_ids() => {
            (described(&double, |it| json!(it.get_tokens())), "A pair of texts becomes".to_owned())
        }
        _ if double[0].get_type_ids() != double[1].get_type_ids() => {
            (described(&double, |it| json!(it.get_type_ids())), "A pair of texts gets the type ids".to_owned())
        }
        _ => return decoding(pair, single[0].get_ids()),
    };
    Some(format!("{what} {source} in the source and {export} in the export"))
}

fn decoding(pair: &[Tokenizer; 2], ids: &[u32]) -> Option<String> {
    let texts = pair.each_ref().map(|tokenizer| json!(tokenizer.decode(ids, false).ok()));
    let [source, export] = (texts[0] != texts[1]).then(|| value::show_both(texts.each_ref()))?;
    Some(format!("The same ids are decoded as {source} in the source and {export} in the export"))
}
