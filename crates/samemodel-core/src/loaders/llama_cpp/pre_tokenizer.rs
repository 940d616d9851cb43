//! Tests whether llama.cpp's pre-tokenizer of some name gives the tokens that a tokenizer.json does.

use std::panic::{AssertUnwindSafe, catch_unwind};

use itertools::Itertools;
use samemodel_tensor::model::{Datum, Metadata, Texts};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    Decoder, Model, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::metadata::{KIND, PRE_TOKENIZER};
use super::vocabulary::{Types, Vocabulary};
use crate::report::Severity;
use crate::settings::comparison::Comparison;
use crate::settings::value::{self, Fields};
use crate::table::Table;

/// By name, from `tools/make_gguf_tables.py`.
static TABLE: Table<Row> = Table::new(include_str!("../../../data/gguf/pre_tokenizers.tsv"));

/// Everyday text of each kind that pre-tokenizers treat differently. All of it is in Unicode's composed form.
const TEXTS: [&str; 12] = [
    "The model's weights aren't lost; we'd say they'll load, and I'M SURE IT'S FINE.",
    "in 2024 there were 1234567 tokens, 12 of 345 or 3.14159, x86_64 and v2",
    "1 22 333 4444 55555 666666 7777777 2024",
    "one  two   three    four\tfive \t six",
    "the end.\n\nthe start\n \n  indented\r\nline\n",
    "def getValue(self, HTTPServer):\n    return a[i]+=b->c // d/*e*/ <f> $g ^h ~i |j `k`;\n/path/to",
    "wait... what?! (yes) \"quoted\" 'single' -- dash_under #tag @name 50%",
    "été naïve über señor",
    "привет мир, γειά σου",
    "你好，世界。日本語のテキスト、abc中文123",
    "안녕하세요 세계 مرحبا بالعالم",
    "smile 😀 rocket🚀🚀 ✅ done",
];

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Row {
    /// Each cuts the pieces that the last left. `None` where llama.cpp has code of its own.
    splits: Option<Vec<String>>,
    /// A piece that is a token is taken whole.
    #[serde(default)]
    ignore_merges: bool,
    /// A text starts with BOS, unless the file says otherwise.
    #[serde(default)]
    pub add_bos: bool,
}

/// `None` unless the vocabulary is byte-level.
fn name_in(metadata: &Metadata) -> Option<&str> {
    let text = |key| metadata.get(key).and_then(Datum::text);
    (text(KIND)? == "gpt2").then(|| text(PRE_TOKENIZER).filter(|name| !name.is_empty()).unwrap_or("default"))
}

pub fn row_of(metadata: &Metadata) -> Option<&'static Row> {
    TABLE.row(name_in(metadata)?)
}

fn described(metadata: &Metadata) -> String {
    let name = metadata.get(PRE_TOKENIZER).and_then(Datum::text);
    let stated = name.map_or("not set".to_owned(), |name| value::show(&name.into()));
    format!("{PRE_TOKENIZER}, the pre-tokenizer's name, is {stated}")
}

pub fn doubt(metadata: &Metadata) -> Option<String> {
    let consequence = match name_in(metadata)? {
        "default" => "so llama.cpp splits text by a general pattern that may not be the model's",
        name if TABLE.row(name).is_none() => "which only a newer llama.cpp could know",
        _ => return None,
    };
    Some(format!("{}, {consequence}", described(metadata)))
}

/// `stages` are those of a Hugging Face tokenizer, if known, and `vocabulary` is the GGUF file's.
pub fn compare(comparison: &mut Comparison, stages: Option<&Fields>, metadata: &Metadata, vocabulary: &Vocabulary) {
    if name_in(metadata).is_none() {
        return;
    }
    let trial = || {
        let theirs = Splitter::of_stages(stages.ok_or("the tokenizer has no tokenizer.json")?)?;
        first_difference([theirs, Splitter::of_gguf(metadata)?], vocabulary)
    };
    report(comparison, metadata, ["tokenizer.json", "llama.cpp"], trial);
}

pub fn compare_files(comparison: &mut Comparison, files: [&Metadata; 2], vocabulary: &Vocabulary) {
    if files.map(name_in).into_iter().flatten().all_equal() {
        return;
    }
    let trial = || first_difference([Splitter::of_gguf(files[0])?, Splitter::of_gguf(files[1])?], vocabulary);
    report(comparison, files[1], ["the source", "the export"], trial);
}

type Tried<T> = Result<T, tokenizers::Error>;
/// A text, and the tokens that each side makes of it.
type Example = (String, [Vec<String>; 2]);

fn report(
    comparison: &mut Comparison,
    metadata: &Metadata,
    sides: [&str; 2],
    trial: impl FnOnce() -> Tried<Option<Example>>,
) {
    let (files, path, stated) = ([&*metadata.file; 2], ["tokenizer", "ggml", "pre"], described(metadata));
    if comparison.ignores(&path) || comparison.ignores(&["pre_tokenizer"]) {
        return;
    }
    // The library panics on some files.
    match catch_unwind(AssertUnwindSafe(trial)).unwrap_or_else(|_| Err("tokenizers fails on it".into())) {
        Ok(None) => {}
        Ok(Some((text, tokens))) => {
            let (text, [ours, theirs]) =
                (value::show(&text.into()), value::show_both(tokens.map(Value::from).each_ref()));
            let problem = format!("{stated}, and {text} becomes {ours} in {} but {theirs} in {}", sides[0], sides[1]);
            comparison.report(Severity::Error, files, &path, &problem);
        }
        Err(why) => comparison.unproved(files, &path, &format!("{stated}, which could not be tried: {why:.200}")),
    }
}

struct Splitter {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    ignore_merges: bool,
}

impl Splitter {
    fn of_stages(stages: &Fields) -> Tried<Self> {
        let stage = |name: &str| stages.get(name).cloned().unwrap_or_default();
        // Each replacement may multiply the length of a text.
        let normalizers = crate::settings::tokenizer::steps("normalizer", &stage("normalizer"));
        if normalizers.iter().filter(|step| step["type"] == "Replace" || step["type"] == "Prepend").count() > 2 {
            return Err("the normalizer has many replacements".into());
        }
        Ok(Self {
            normalizer: serde_json::from_str(&stage("normalizer").to_string())?,
            pre_tokenizer: serde_json::from_str(&stage("pre_tokenizer").to_string())?,
            ignore_merges: stage("model")["ignore_merges"] == true,
        })
    }

    fn of_gguf(metadata: &Metadata) -> Tried<Self> {
        let row = row_of(metadata).ok_or("the name is not known")?;
        let split = |it| json!({"type": "Split", "pattern": {"Regex": it}, "behavior": "Isolated", "invert": false});
        let mut steps = row.splits.as_ref().ok_or("no pattern describes it")?.iter().map(split).collect_vec();
        steps.push(json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}));
        let sequence = json!({"type": "Sequence", "pretokenizers": steps});
        let pre_tokenizer = serde_json::from_str(&sequence.to_string())?;
        Ok(Self { normalizer: None, pre_tokenizer, ignore_merges: row.ignore_merges })
    }

    fn pieces(&self, text: &str) -> Tried<Vec<String>> {
        let mut text = PreTokenizedString::from(text);
        self.normalizer.iter().try_for_each(|step| text.normalize(|part| step.normalize(part)))?;
        self.pre_tokenizer.iter().try_for_each(|step| step.pre_tokenize(&mut text))?;
        let pieces = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(pieces.into_iter().map(|(piece, ..)| piece.to_owned()).collect())
    }

    fn tokens(&self, text: &str, merges: &BPE) -> Tried<Vec<String>> {
        let mut tokens = Vec::new();
        for piece in self.pieces(text)? {
            match merges.token_to_id(&piece) {
                Some(_) if self.ignore_merges => tokens.push(piece),
                _ => tokens.extend(merges.tokenize(&piece)?.into_iter().map(|token| token.value)),
            }
        }
        Ok(tokens)
    }
}

/// Other pieces do no harm where no token spans the cut, so they only start the search for other tokens.
fn first_difference(pair: [Splitter; 2], vocabulary: &Vocabulary) -> Tried<Option<Example>> {
    let mut is_alike = pair[0].ignore_merges == pair[1].ignore_merges;
    for text in TEXTS {
        is_alike &= pair[0].pieces(text)? == pair[1].pieces(text)?;
    }
    if is_alike {
        return Ok(None);
    }
    let ids = vocabulary.tokens.iter().map(|(id, token)| (token.text.to_string(), *id as u32));
    let merges = vocabulary.merges.into_iter().flat_map(Texts::iter);
    let merges = merges.filter_map(|merge| merge.splitn(2, ' ').map(str::to_owned).collect_tuple()).collect();
    let merges = BPE::builder().vocab_and_merges(ids.collect::<tokenizers::models::bpe::Vocab>(), merges).build()?;

    let ordinary = vocabulary.tokens.iter().map(|(_, token)| token).filter(|token| token.types == Types::NORMAL);
    let decoded = ordinary.filter_map(|token| ByteLevel::default().decode(vec![token.text.to_string()]).ok());
    let words = TEXTS.iter().flat_map(|text| text.split_inclusive(' ')).chain(TEXTS).map(str::to_owned);
    for text in words.chain(decoded.filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))) {
        let tokens = [pair[0].tokens(&text, &merges)?, pair[1].tokens(&text, &merges)?];
        if tokens[0] != tokens[1] {
            // llama.cpp leaves it to the caller to compose characters.
            let mut normalized = tokenizers::NormalizedString::from(text.as_str());
            tokenizers::normalizers::NFC.normalize(&mut normalized)?;
            if normalized.get() == text {
                return Ok(Some((text, tokens)));
            }
        }
    }
    Ok(None)
}
