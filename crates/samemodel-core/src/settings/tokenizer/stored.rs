//! Reads one side's tokenizer files.

use samemodel_base::fault::Result;
use samemodel_formats::json;
use samemodel_tensor::model::Texts;
use serde_json::{Value, json};

use super::bulk::Bulk;
use super::ids::Ids;
use super::{CONFIG, SPECIAL, WHOLE};
use crate::settings::document::Copies;
use crate::settings::package::Package;
use crate::settings::value::Fields;

pub struct Stored {
    pub vocabulary: Copies<Ids>,
    /// A unigram model's scores, in the order of the ids.
    pub scores: Vec<(String, f64)>,
    /// Each as its two parts with a space between, in order of priority.
    pub merges: Copies<Texts>,
    /// The id and the flags of each added token, by its text.
    pub added: Copies<Fields>,
    /// What is left of tokenizer.json.
    pub pipeline: Option<Fields>,
    /// What is left of tokenizer_config.json.
    pub config: Fields,
    pub special: Fields,
    /// The normaliser of a SentencePiece model that stands in for tokenizer.json.
    pub charsmap: Option<Vec<u8>>,
}

impl Stored {
    pub fn read(package: &Package) -> Result<Self> {
        let mut stored = Self {
            vocabulary: Copies(Vec::new()),
            scores: Vec::new(),
            merges: Copies(Vec::new()),
            added: Copies(Vec::new()),
            pipeline: None,
            charsmap: None,
            config: package.object(CONFIG)?.unwrap_or_default(),
            special: package.object(SPECIAL)?.unwrap_or_default(),
        };
        if let Some(file) = package.blob(WHOLE)? {
            let Bulk { ids, merges, rest } = Bulk::of(file.read_text()?);
            let whole = package.fields_of(WHOLE, json::parse(file.name(), &rest)?)?;
            let detail = "its vocabulary, merges or added tokens are missing or not in the form that tokenizers writes";
            stored.take_whole(whole, ids, merges).ok_or_else(|| package.malformed(WHOLE, detail))?;
        }
        stored.vocabulary.0.extend(package.object("vocab.json")?.map(|ids| ("vocab.json", ids.into_iter().collect())));
        if let Some(text) = package.text("vocab.txt")? {
            let ids = text.lines().enumerate().map(|(id, token)| (token, id.into()));
            stored.vocabulary.0.push(("vocab.txt", ids.collect()));
        }
        if let Some(text) = package.text("merges.txt")? {
            let merges = text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
            stored.merges.0.push(("merges.txt", merges.collect()));
        }
        if let Some(Value::Object(tokens)) = stored.config.shift_remove("added_tokens_decoder") {
            let entry = |(id, token): (String, Value)| {
                let (text, mut flags) = split_added(token)?;
                flags["id"] = id.parse::<u64>().ok()?.into();
                Some((text, flags))
            };
            let tokens: Option<Fields> = tokens.into_iter().map(entry).collect();
            let detail = "added_tokens_decoder should map ids to tokens";
            // transformers takes this table in place of the list in tokenizer.json.
            stored.added.0.insert(0, (CONFIG, tokens.ok_or_else(|| package.malformed(CONFIG, detail))?));
        }
        if let Some(ids) = package.object("added_tokens.json")? {
            let tokens = ids.into_iter().map(|(text, id)| (text, json!({"id": id})));
            stored.added.0.push(("added_tokens.json", tokens.collect()));
        }
        Ok(stored)
    }

    fn take_whole(&mut self, mut whole: Fields, taken: Option<Ids>, merges: Texts) -> Option<()> {
        let model = whole.get_mut("model")?.as_object_mut()?;
        // Early versions of tokenizers omitted the type, so it is inferred from the fields.
        let marks = [("merges", "BPE"), ("unk_id", "Unigram"), ("max_input_chars_per_word", "WordPiece")];
        let kind = marks.into_iter().find(|(key, _)| model.contains_key(*key)).map_or("WordLevel", |(_, kind)| kind);
        model.entry("type").or_insert(kind.into());
        let ids = match model.shift_remove("vocab")? {
            Value::Object(ids) => taken.filter(|_| ids.is_empty()).unwrap_or_else(|| ids.into_iter().collect()),
            Value::Array(pieces) => {
                let piece = |piece: &Value| Some((piece[0].as_str()?.to_owned(), piece[1].as_f64()?));
                self.scores = pieces.iter().map(piece).collect::<Option<_>>()?;
                self.scores.iter().enumerate().map(|(id, (token, _))| (token, id.into())).collect()
            }
            _ => return None,
        };
        self.vocabulary.0.push((WHOLE, ids));
        // Any remaining entries are not valid merges.
        list(model.shift_remove("merges")).filter(Vec::is_empty)?;
        self.merges.0.push((WHOLE, merges));
        let added = list(whole.shift_remove("added_tokens"))?.into_iter().map(split_added);
        self.added.0.push((WHOLE, added.collect::<Option<_>>()?));
        self.pipeline = Some(whole);
        Some(())
    }

    pub fn added_token(&self, text: &str) -> Option<&Value> {
        self.added.0.iter().find_map(|(_, tokens)| tokens.get(text))
    }

    /// By `ids`, or else as an added token.
    pub fn id_in(&self, ids: &Ids, token: &str) -> Option<Value> {
        ids.get(token).or_else(|| self.added_token(token)?.get("id").cloned())
    }

    pub fn added_texts(&self) -> impl Iterator<Item = &String> {
        self.added.0.iter().flat_map(|(_, tokens)| tokens.keys())
    }
}

fn list(value: Option<Value>) -> Option<Vec<Value>> {
    match value {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(Value::Array(items)) => Some(items),
        Some(_) => None,
    }
}

fn split_added(mut token: Value) -> Option<(String, Value)> {
    let text = token.as_object_mut()?.shift_remove("content")?.as_str()?.to_owned();
    Some((text, token))
}
