//! Represents and compares vocabularies and merges in GGUF's terms, whichever format held them.

use std::borrow::Cow;
use std::sync::LazyLock;

use itertools::{EitherOrBoth, Itertools};
use samemodel_base::fault::Code;
use samemodel_tensor::model::{Datum, Metadata, Texts};
use serde_json::Value;

use super::facts::Fact;
use crate::report::Severity;
use crate::settings::comparison::{Comparison, SIDES};
use crate::settings::tokenizer::Changes;
use crate::settings::value;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const TYPES: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const LISTS: [&str; 4] = [TOKENS, SCORES, TYPES, MERGES];

/// The types that a token may have, one bit each. They are numbered as in SentencePiece.
#[derive(Clone, Copy, PartialEq)]
pub struct Types(u8);

impl Types {
    const NAMES: [&str; 7] = ["undefined", "normal", "unknown", "control", "user-defined", "unused", "byte"];
    pub const NORMAL: Self = Self::of(1);
    pub const USER_DEFINED: Self = Self::of(4);
    pub const UNUSED: Self = Self::of(5);
    pub const BYTE: Self = Self::of(6);
    /// Token types that are matched as a whole, before the text is split.
    pub const WHOLE: Self = Self::of(2).or(Self::of(3)).or(Self::USER_DEFINED);
    pub const ANY: Self = Self(u8::MAX);

    pub const fn of(number: u64) -> Self {
        Self(if number < 7 { 1 << number } else { 1 })
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn name(self) -> Value {
        if self == Self::WHOLE { "special" } else { Self::NAMES[self.0.trailing_zeros() as usize] }.into()
    }
}

#[derive(Clone)]
pub struct Token<'a> {
    pub text: Cow<'a, str>,
    pub types: Types,
    /// Set only where it affects how a text is split.
    pub score: Option<f32>,
    /// No text produces it, or the model has no row for it, so the other side need not have it.
    pub is_spare: bool,
}

pub struct Vocabulary<'a> {
    pub file: &'a str,
    /// In the order of their ids.
    pub tokens: Vec<(u64, Token<'a>)>,
    /// `None` where they are not used, or not known.
    pub merges: Option<&'a Texts>,
    /// Special tokens that its files lack, and that a loader would add at the end.
    pub appended: Vec<&'a str>,
}

impl<'a> Vocabulary<'a> {
    pub fn of(metadata: &'a Metadata) -> Option<Self> {
        static NONE: LazyLock<Texts> = LazyLock::new(Texts::default);
        let kind = metadata.get(super::metadata::KIND).and_then(Datum::text);
        let [scores, types] = [SCORES, TYPES].map(|key| metadata.get(key).and_then(Datum::list));
        let token = |(id, text): (usize, Cow<'a, str>)| {
            let types = types.and_then(|all| all.get(id)?.count()).map_or(Types::NORMAL, Types::of);
            let score = match scores.and_then(|all| all.get(id)) {
                Some(Datum::One(plain)) => plain.number().map(|number| number.parts().0 as f32),
                _ => Some(0.0),
            };
            let is_spare = types == Types::UNUSED || text.starts_with("[PAD") && text == format!("[PAD{id}]");
            (
                id as u64,
                Token {
                    text,
                    types,
                    score: score.filter(|_| !matches!(kind, Some("gpt2" | "bert" | "gemma4"))),
                    is_spare,
                },
            )
        };
        let merges = metadata.get(MERGES).and_then(Datum::texts).or((kind == Some("gpt2")).then_some(&NONE));
        Some(Self {
            file: &metadata.file,
            tokens: metadata.get(TOKENS)?.texts()?.iter().enumerate().map(token).collect(),
            merges,
            appended: Vec::new(),
        })
    }

    fn token(&self, id: u64) -> Option<&Token<'a>> {
        Some(&self.tokens[self.tokens.binary_search_by_key(&id, |(id, _)| *id).ok()?].1)
    }

    /// Reports a special token that only the GGUF file names, if here it is an ordinary one.
    pub fn check_role(&self, comparison: &mut Comparison, key: &str, id: &Fact) {
        let token = id.value().as_u64().filter(|_| id.is_stated).and_then(|id| self.token(id));
        if let Some(token) = token.filter(|token| !token.types.meets(Types::WHOLE)) {
            let stops = ["eos", "eot", "eom"].iter().any(|role| key == format!("tokenizer.ggml.{role}_token_id"));
            let severity = if stops { Severity::Error } else { Severity::Warning };
            let text = value::show(&(*token.text).into());
            let problem = format!("{key} is {}, but that is the ordinary token {text}", id.value());
            comparison.report(severity, [self.file, &id.file], &id.path(), &problem);
        }
    }
}

impl Token<'_> {
    /// Converters write `▁` in an added token as a space, and differ in whether `[unused0]` starts a word.
    fn is_spelled_as(&self, other: &Self) -> bool {
        let is_added = self.types.meets(Types::WHOLE) && other.types.meets(Types::WHOLE);
        let [ours, theirs] = [self, other].map(|token| token.text.strip_prefix('▁').unwrap_or(&token.text));
        let is_bracketed =
            ours.len() > 2 && (ours.starts_with('[') && ours.ends_with(']') || is_added && ours.starts_with('<'));
        self.text == other.text
            || is_added && self.text.replace('▁', " ") == other.text.replace('▁', " ")
            || is_bracketed && ours == theirs
    }
}

pub fn compare(comparison: &mut Comparison, vocabularies: [&Vocabulary; 2]) {
    let [mut texts, mut types, mut scores, mut merges] = <[Changes; 4]>::default();
    let [source, export] = vocabularies;
    for pair in source.tokens.iter().merge_join_by(&export.tokens, |ours, theirs| ours.0.cmp(&theirs.0)) {
        let (id, first) = pair.reduce(|ours, _| ours);
        let add = |changes: &mut Changes, what: String, show: fn(&Token) -> Option<Value>| {
            let values = <[_; 2]>::from(pair.left_and_right()).map(|side| show(&side?.1));
            changes.add(|| what, values.each_ref().map(Option::as_ref));
        };
        let named = || format!("token {id}, {},", value::show(&(*first.text).into()));
        match pair {
            EitherOrBoth::Left(_) | EitherOrBoth::Right(_) if first.is_spare => {}
            EitherOrBoth::Left(_) if export.appended.contains(&&*first.text) => {}
            EitherOrBoth::Right(_) if source.appended.contains(&&*first.text) => {}
            EitherOrBoth::Both((_, ours), (_, theirs)) if ours.is_spelled_as(theirs) => {
                if !ours.types.meets(theirs.types) {
                    add(&mut types, named(), |token| Some(token.types.name()));
                }
                if ours
                    .score
                    .zip(theirs.score)
                    .is_some_and(|(ours, theirs)| ours.total_cmp(&theirs).is_ne() && ours != theirs)
                {
                    add(&mut scores, named(), |token| token.score.map(Value::from));
                }
            }
            _ => add(&mut texts, format!("token {id}"), |token| Some((*token.text).into())),
        }
    }
    let mut report = |key: &str, alias: &str, what: &str, changes: &Changes| {
        if !comparison.ignores(&key.split('.').collect_vec()) && changes.count > 0 {
            comparison.report(Severity::Error, [source.file, export.file], &[alias], &changes.describe(what));
        }
        comparison.ignores(&[alias]);
    };
    if let Some((ours, theirs)) = source.merges.zip(export.merges) {
        merges = Changes::of_merges([ours, theirs]);
    }
    report(TOKENS, "vocab", "vocab entries", &texts);
    report(TYPES, "token_type", "token types", &types);
    report(SCORES, "scores", "token scores", &scores);
    report(MERGES, "merges", "merges", &merges);

    let has_scores = vocabularies.map(|side| side.tokens.iter().any(|(_, token)| token.score.is_some()));
    if has_scores[0] != has_scores[1] && vocabularies.iter().any(|side| side.merges.is_none()) {
        let side = usize::from(has_scores[1]);
        comparison.note(
            Code::SettingsSkipped,
            format!(
                "The token scores in {} were not compared, since the {} has no tokenizer.model.",
                vocabularies[side].file,
                SIDES[1 - side]
            ),
        );
    }
}
