//! Derives the expected GGUF metadata from a Hugging Face tokenizer.

use std::borrow::Cow;
use std::collections::BTreeMap;

use samemodel_base::fault::Result;
use samemodel_formats::sentencepiece::{self, Piece};
use serde_json::Value;

use super::config::Config;
use super::facts::{Fact, Facts};
use super::metadata::{CHARSMAP, KIND};
use super::vocabulary::{Token, Types, Vocabulary};
use crate::settings::document::Document;
use crate::settings::package::Package;
use crate::settings::tables::{MODELS, TOKENIZERS};
use crate::settings::tokenizer::{self, CONFIG, Stored, WHOLE};
use crate::settings::value::Fields;

/// The names of a SentencePiece model.
const PIECES: [&str; 3] = ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"];
/// GGUF's name for each special token, then transformers' names for it.
const ROLES: [(&str, &[&str]); 6] = [
    ("bos", &["bos_token", "cls_token"]),
    ("eos", &["eos_token", "sep_token"]),
    ("unknown", &["unk_token"]),
    ("seperator", &["sep_token"]),
    ("padding", &["pad_token"]),
    ("mask", &["mask_token"]),
];

pub struct Tokenizer<'a> {
    stored: Stored,
    options: Document,
    pieces: Vec<Piece>,
    config: Option<&'a Config>,
}

impl<'a> Tokenizer<'a> {
    /// `None` without a vocabulary in a form that is read.
    pub fn read(package: &Package, config: Option<&'a Config>) -> Result<Option<Self>> {
        let stored = Stored::read(package)?;
        // Llama 3 has a tiktoken file under this name, which is text.
        let is_protobuf = |file: &samemodel_base::bytes::Bytes| file.read_array(0).is_ok_and(|first| first == [0x0a]);
        let file = PIECES.into_iter().find(|name| package.has(name)).unwrap_or(PIECES[0]);
        let pieces = package.blob(file)?.filter(is_protobuf).as_ref().map(sentencepiece::read).transpose()?;
        let options = tokenizer::options_of(&stored, config.map(|config| &config.0));
        let has_vocabulary = pieces.is_some() || !stored.vocabulary.0.is_empty();
        Ok(has_vocabulary.then(|| Self { stored, options, pieces: pieces.unwrap_or_default(), config }))
    }

    fn file(&self) -> &'static str {
        self.stored.vocabulary.0.first().map_or(PIECES[0], |(file, _)| file)
    }

    fn model(&self, key: &str) -> &Value {
        self.stored.pipeline.as_ref().and_then(|whole| whole.get("model")?.get(key)).unwrap_or(&Value::Null)
    }

    fn steps(&self, stage: &str) -> Vec<Value> {
        tokenizer::steps(
            stage,
            self.stored.pipeline.as_ref().and_then(|whole| whole.get(stage)).unwrap_or(&Value::Null),
        )
    }

    fn is_word_piece(&self) -> bool {
        self.model("type") == "WordPiece" || self.file() == "vocab.txt"
    }

    fn id_of(&self, text: &str) -> Option<u64> {
        let listed = || self.stored.vocabulary.0.first()?.1.get(text);
        let piece = || self.pieces.iter().position(|piece| piece.text == text).map(|id| id as u64);
        self.stored
            .added_token(text)
            .map(|token| token["id"].clone())
            .or_else(listed)
            .and_then(|id| id.as_u64())
            .or_else(piece)
    }

    pub fn vocabulary(&self) -> Vocabulary<'_> {
        let mut tokens = self.ordinary_tokens();
        let find = |tokens: &[(u64, Token)], id: u64| tokens.binary_search_by_key(&id, |(id, _)| *id);
        let mut new = BTreeMap::new();
        // In reverse, so that the file that a loader prefers wins.
        for (text, added) in self.stored.added.0.iter().rev().flat_map(|(_, tokens)| tokens) {
            let Some(id) = added["id"].as_u64() else { continue };
            let listed = find(&tokens, id).ok();
            let is_reached_otherwise =
                added["special"] != true && listed.is_some_and(|at| tokens[at].1.types != Types::WHOLE);
            let types = if is_reached_otherwise { Types::WHOLE.or(Types::NORMAL) } else { Types::WHOLE };
            let token = Token { text: text.into(), types, score: None, is_spare: false };
            match listed {
                Some(at) => tokens[at].1 = token,
                None => _ = new.insert(id, token),
            }
        }
        tokens.extend(new);
        tokens.sort_unstable_by_key(|(id, _)| *id);
        // A loader adds these, whether or not they are listed as added.
        for name in ROLES.iter().flat_map(|(_, names)| *names) {
            let id = self.options.fields.get(*name).and_then(|token| self.id_of(token.as_str()?));
            if let Some((_, token)) = id.and_then(|id| find(&tokens, id).ok()).map(|at| &mut tokens[at]) {
                token.types = token.types.or(Types::WHOLE);
            }
        }
        if self.is_word_piece() {
            for (_, token) in tokens.iter_mut().filter(|(_, token)| token.types != Types::WHOLE) {
                token.text =
                    token.text.strip_prefix("##").map_or_else(|| format!("▁{}", token.text), str::to_owned).into();
            }
        }
        let count = |names| self.config.and_then(|config| config.count(names));
        let (rows, image) = (count(&["vocab_size"]), count(&["image_token_index", "image_token_id"]));
        for (id, token) in &mut tokens {
            token.is_spare = rows.is_some_and(|rows| *id >= rows) || Some(*id) == image;
        }
        let merges = self.stored.merges.0.first().map(|(_, merges)| merges);
        Vocabulary { file: self.file(), tokens, merges, appended: self.appended() }
    }

    /// For some model types, transformers uses the type's own class and its tokens, whatever class the files name.
    fn appended(&self) -> Vec<&str> {
        let of_type = || MODELS.row(self.config?.find(&["model_type"])?.value().as_str()?)?.class.as_deref();
        let classes = [self.options.fields.get("tokenizer_class").and_then(Value::as_str), of_type()];
        let defaults =
            classes.into_iter().flatten().filter_map(|class| TOKENIZERS.row(class)).flat_map(|row| &row.defaults);
        let named = self
            .options
            .fields
            .iter()
            .chain(defaults)
            .filter(|(key, _)| key.ends_with("_token") || key.ends_with("_tokens"));
        let tokens = named.flat_map(|(_, token)| token.as_array().map_or(std::slice::from_ref(token), Vec::as_slice));
        tokens.filter_map(Value::as_str).filter(|text| self.id_of(text).is_none()).collect()
    }

    fn ordinary_tokens(&self) -> Vec<(u64, Token<'_>)> {
        let of_piece = |piece: &Piece| match Types::of(piece.kind) {
            // llama.cpp's converter keeps this type only for a token that is listed as added too.
            Types::USER_DEFINED => Types::WHOLE.or(Types::NORMAL),
            Types::NORMAL => Types::NORMAL,
            Types::BYTE => Types::BYTE,
            Types::UNUSED => Types::UNUSED,
            _ => Types::WHOLE,
        };
        let token = |id: u64, text: &'_ str| {
            let (types, score) = match self.pieces.get(id as usize).filter(|piece| piece.text == text) {
                Some(piece) => (of_piece(piece), Some(piece.score)),
                // The older files do not say which tokens are special.
                None if self.stored.pipeline.is_none() => (Types::ANY, None),
                None if text.starts_with("<0x") => (Types::NORMAL.or(Types::BYTE), None),
                None if self.model("unk_token") == text => (Types::NORMAL.or(Types::WHOLE), None),
                None => (Types::NORMAL, None),
            };
            (types, score.or_else(|| self.stored.scores.get(id as usize).map(|(_, score)| *score as f32)))
        };
        let entry = |id, text| {
            let (types, score) = token(id, text);
            (id, Token { text: Cow::Borrowed(text), types, score, is_spare: false })
        };
        let listed = self.stored.vocabulary.0.first().map(|(_, ids)| ids.iter());
        // With room for the added tokens, so that the list is not copied.
        let room =
            listed.as_ref().map_or(self.pieces.len(), ExactSizeIterator::len) + self.stored.added_texts().count();
        let mut tokens = Vec::with_capacity(room);
        match listed {
            Some(ids) => tokens.extend(ids.filter_map(|(text, id)| Some(entry(id.as_u64()?, text)))),
            None => tokens.extend((0..).zip(&self.pieces).map(|(id, piece)| entry(id, &piece.text))),
        }
        tokens.sort_unstable_by_key(|(id, _)| *id);
        tokens
    }

    pub fn facts(&self) -> Facts {
        let mut facts = vec![(KIND.to_owned(), self.kind())];
        let ends = self.ends();
        for (role, names) in ROLES {
            let end = [("bos", 0), ("eos", 1)].into_iter().find(|(name, _)| *name == role).map(|(_, end)| &ends[end]);
            let is_added = end.is_some_and(Option::is_some);
            let id = self.special(names).map(|fact| fact.or(end.and_then(|token| self.id_of(token.as_deref()?))));
            facts.push((format!("tokenizer.ggml.{role}_token_id"), id));
            if end.is_some() {
                facts.push((format!("tokenizer.ggml.add_{role}_token"), self.adds(role, is_added)));
            }
        }
        let stated = |key: &str| Some(Fact::new(CONFIG, key, self.options.fields.get(key)?.as_bool()?, true));
        let lowercase = self.steps("normalizer").iter().find_map(|step| step["lowercase"].as_bool());
        let lowercase = lowercase.map(|flag| Fact::new(WHOLE, "normalizer.lowercase", flag, true));
        facts.push(("tokenizer.ggml.normalizer.lowercase".to_owned(), lowercase.or(stated("do_lower_case"))));
        facts.push(("tokenizer.ggml.add_space_prefix".to_owned(), stated("add_prefix_space").or(self.space_prefix())));
        let charsmap = self.steps("normalizer").iter().find_map(|step| step.get("precompiled_charsmap").cloned());
        facts.push((CHARSMAP.to_owned(), charsmap.map(|it| Fact::new(WHOLE, "precompiled_charsmap", it, true))));
        facts.into_iter().filter_map(|(key, fact)| Some((key, fact?))).collect()
    }

    /// Whether tokenizer.json puts a space before a text.
    fn space_prefix(&self) -> Option<Fact> {
        let prepends = |step: &Value| match step["type"].as_str() {
            Some("Metaspace") => step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            kind => kind == Some("Prepend"),
        };
        let has_prefix = ["normalizer", "pre_tokenizer"].iter().any(|stage| self.steps(stage).iter().any(prepends));
        self.stored.pipeline.as_ref().map(|_| Fact::new(WHOLE, "add_prefix_space", has_prefix, true))
    }

    /// Those of tokenizer.json or, without that file, those that its class builds.
    pub fn stages(&self) -> Option<Fields> {
        self.stored.pipeline.clone().or_else(|| tokenizer::built_stages(&self.stored, &self.options))
    }

    /// The algorithm, and llama.cpp's names for it.
    fn kind(&self) -> Option<Fact> {
        let is_byte_level = self.steps("pre_tokenizer").iter().any(|step| step["type"] == "ByteLevel");
        let (name, kinds): (_, &[&str]) = if self.is_word_piece() {
            ("WordPiece", &["bert"])
        } else if is_byte_level || self.file() == "vocab.json" && !self.stored.merges.0.is_empty() {
            ("byte-level BPE", &["gpt2"])
        } else if !self.pieces.is_empty() {
            ("SentencePiece", &["llama", "t5", "gemma4"])
        } else {
            return None;
        };
        Some(Fact::new(self.file(), "model.type", name, true).or(kinds.iter().copied()))
    }

    /// The token that the tokenizer names or, if it names none, any that the config or the tokenizer's class does.
    fn special(&self, names: &[&str]) -> Option<Fact> {
        let id = |token: &Value| self.id_of(token.as_str()?);
        let stated = names
            .iter()
            .find_map(|name| Some(Fact::new(CONFIG, format!("{name}_id"), id(self.options.fields.get(*name)?)?, true)));
        stated.or_else(|| {
            let by_class = names.iter().find_map(|name| id(&self.options.effective(&[name])?));
            let name = format!("{}_id", names[0]);
            match self.config.and_then(|config| config.token_id(&name)) {
                Some(fact) => Some(fact.or(by_class)),
                None => by_class.map(|id| Fact::new(CONFIG, name, id, false).minor()),
            }
        })
    }

    /// The tokens that the post-processor puts before and after a text.
    fn ends(&self) -> [Option<String>; 2] {
        let steps = self.steps("post_processor");
        [("cls", true), ("sep", false)].map(|(key, is_start)| {
            steps
                .iter()
                .find_map(|step| match step["single"].as_array() {
                    Some(pieces) => {
                        (if is_start { pieces.first() } else { pieces.last() })?["SpecialToken"]["id"].as_str()
                    }
                    None => step[key][0].as_str(),
                })
                .map(str::to_owned)
        })
    }

    /// Versions of transformers differ in whether the option or the post-processor wins, where there are both.
    fn adds(&self, role: &str, is_added: bool) -> Option<Fact> {
        let key = format!("add_{role}_token");
        let stated = self.options.fields.get(&key).and_then(Value::as_bool);
        match (&self.stored.pipeline, stated) {
            (_, Some(flag)) if self.steps("post_processor").is_empty() => Some(Fact::new(CONFIG, key, flag, true)),
            (Some(_), _) => Some(Fact::new(WHOLE, key, is_added, is_added || stated.is_some()).or(stated)),
            (None, _) => Some(Fact::new(CONFIG, &key, self.options.effective(&[&key])?, false)),
        }
    }

    /// One more than the highest id that a text can have.
    pub fn size(&self) -> Option<u64> {
        self.vocabulary().tokens.into_iter().rfind(|(_, token)| !token.is_spare).map(|(id, _)| id.saturating_add(1))
    }
}
