//! Compares a tokenizer's ids, scores, merges and added tokens. Each gives one finding at most.

use itertools::{EitherOrBoth, Itertools};
use samemodel_base::names;
use samemodel_tensor::model::Texts;
use serde_json::Value;

use super::WHOLE;
use super::ids::Ids;
use super::stored::Stored;
use crate::report::Severity;
use crate::settings::comparison::{Comparison, SIDES};
use crate::settings::value::{self, Fields};

const EXAMPLES: usize = 3;

pub fn compare(comparison: &mut Comparison, stored: &[Stored; 2]) {
    let [source, export] = stored;
    first(
        comparison,
        "vocab",
        "token ids",
        source.vocabulary.pairs(&export.vocabulary).map(|(files, ids)| (files, changed_ids(stored, ids))),
    );
    first(
        comparison,
        "merges",
        "merges",
        source.merges.pairs(&export.merges).map(|(files, merges)| (files, Changes::of_merges(merges))),
    );
    first(
        comparison,
        "added_tokens",
        "added tokens",
        source.added.pairs(&export.added).map(|(files, tokens)| (files, changed_added(stored, files, tokens))),
    );
    first(comparison, "vocab", "token scores", [([WHOLE; 2], changed_scores(stored))].into_iter());

    let needs_merges = stored.each_ref().map(|side| side.merges.0.first().filter(|(_, merges)| !merges.is_empty()));
    for (side, merges) in needs_merges.into_iter().enumerate() {
        let other = &stored[1 - side];
        if let Some((file, _)) = merges.filter(|_| other.merges.0.is_empty() && !other.vocabulary.0.is_empty()) {
            comparison.report(Severity::Error, [file; 2], &["merges"], &format!("only the {} has merges", SIDES[side]));
        }
    }
}

/// Changes as a count and a few examples, since all of a large vocabulary may differ.
#[derive(Default)]
pub struct Changes {
    pub count: usize,
    examples: Vec<String>,
}

impl Changes {
    pub fn of_merges([source, export]: [&Texts; 2]) -> Self {
        let mut changes = Self::default();
        if source == export {
            return changes;
        }
        for (rank, pair) in source.iter().zip_longest(export.iter()).enumerate() {
            if !matches!(&pair, EitherOrBoth::Both(source, export) if source == export) {
                let merges = <[_; 2]>::from(pair.left_and_right()).map(|merge| merge.map(Value::from));
                changes.add(|| format!("merge {}", rank + 1), merges.each_ref().map(Option::as_ref));
            }
        }
        changes
    }

    pub fn describe(&self, what: &str) -> String {
        format!(
            "the tokenizer's {what} differ in {}: {}",
            names::counted(self.count, "place"),
            self.examples.join("; ")
        )
    }

    pub fn add(&mut self, what: impl FnOnce() -> String, values: [Option<&Value>; 2]) {
        self.count += 1;
        if self.examples.len() < EXAMPLES {
            let [source, export] = values.map(|value| value.map_or("absent".into(), value::show));
            self.examples.push(format!("{} is {source} in the source and {export} in the export", what()));
        }
    }
}

fn quoted(token: &str) -> String {
    value::show(&token.into())
}

/// Reports the first pair of files that differs, as the others tend to repeat it.
fn first(
    comparison: &mut Comparison,
    key: &str,
    what: &str,
    mut pairs: impl Iterator<Item = ([&'static str; 2], Changes)>,
) {
    if !comparison.ignores(&["model", key])
        && let Some((files, changes)) = pairs.find(|(_, changes)| changes.count > 0)
    {
        comparison.report(Severity::Error, files, &[key], &changes.describe(what));
    }
}

fn changed_ids(stored: &[Stored; 2], ids: [&Ids; 2]) -> Changes {
    let mut changes = Changes::default();
    let listed = ids.into_iter().filter(|_| ids[0] != ids[1]).flat_map(Ids::iter).map(|(token, _)| token);
    for token in listed.chain(stored.iter().flat_map(Stored::added_texts).map(String::as_str)).unique() {
        let found = [0, 1].map(|side| stored[side].id_in(ids[side], token));
        if !matches!(&found, [Some(source), Some(export)] if value::same(source, export)) {
            changes.add(|| quoted(token), found.each_ref().map(Option::as_ref));
        }
    }
    changes
}

fn changed_added(stored: &[Stored; 2], files: [&str; 2], tokens: [&Fields; 2]) -> Changes {
    let mut changes = Changes::default();
    for text in tokens.into_iter().flat_map(Fields::keys).unique() {
        match [0, 1].map(|side| tokens[side].get(text).or_else(|| stored[side].added_token(text))) {
            [Some(source), Some(export)] => {
                let differs =
                    |flag: &&str| matches!([source, export].map(|token| token.get(flag)), [Some(a), Some(b)] if a != b);
                if let Some(flag) =
                    ["id", "special", "lstrip", "rstrip", "single_word", "normalized"].into_iter().find(differs)
                {
                    changes.add(|| format!("{flag} of {}", quoted(text)), [source.get(flag), export.get(flag)]);
                }
            }
            // Only tokenizer.json lists them all, and a token outside the vocabulary is reported with the ids.
            found
                if files == [WHOLE; 2]
                    || stored.iter().any(|side| side.vocabulary.0.is_empty()) && files[0] == files[1] =>
            {
                changes.add(|| quoted(text), found.map(|token| token.map(|token| &token["id"])));
            }
            _ => {}
        }
    }
    changes
}

fn changed_scores([source, export]: &[Stored; 2]) -> Changes {
    let mut changes = Changes::default();
    for ((token, source), (other, export)) in source.scores.iter().zip(&export.scores) {
        // SentencePiece trains them as f32, and each save can move the last digit of the f64.
        if token == other && *source as f32 != *export as f32 {
            changes.add(|| quoted(token), [Some(&(*source).into()), Some(&(*export).into())]);
        }
    }
    changes
}
