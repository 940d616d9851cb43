//! Takes the vocabulary and the merges out of tokenizer.json as it is read. As a tree of values they would fill
//! hundreds of megabytes.

use jiter::{Jiter, NumberInt, Peek};
use samemodel_base::limits;
use samemodel_tensor::model::Texts;

use super::ids::Ids;

pub struct Bulk {
    /// `None` if it is not a table of ids, and so was left in `rest`.
    pub ids: Option<Ids>,
    /// Each as its two parts with a space between.
    pub merges: Texts,
    /// The file with an empty table and list in their places.
    pub rest: String,
}

impl Bulk {
    pub fn of(text: String) -> Self {
        take_from(&text).unwrap_or(Self { ids: None, merges: Texts::default(), rest: text })
    }
}

/// `None` for any file that is not as tokenizers writes it.
fn take_from(text: &str) -> Option<Bulk> {
    let mut json = Jiter::new(text.as_bytes()).with_allow_inf_nan();
    let mut is_model = json.next_object().ok()?? == "model";
    while !is_model {
        json.next_skip().ok()?;
        is_model = json.next_key().ok()?? == "model";
    }
    let (mut ids, mut merges, mut rest, mut done) = (None, None, String::new(), 0);
    let mut key = json.next_object().ok()?.map(str::to_owned);
    while let Some(name) = key {
        let (kind, start) = (json.peek().ok()?, json.current_index());
        let empty = match (&*name, kind) {
            ("vocab", Peek::Object) => Some(ids.replace(read_ids(&mut json)?).is_none().then_some("{}")?),
            ("merges", Peek::Array) => Some(merges.replace(read_merges(&mut json)?).is_none().then_some("[]")?),
            _ => json.known_skip(kind).map(|()| None).ok()?,
        };
        if let Some(empty) = empty {
            // Line breaks stay, so that a mistake further on is reported at its own line.
            let lines = text.get(start..json.current_index())?.bytes().filter(|byte| *byte == b'\n').count();
            rest.extend([text.get(done..start)?, empty, &"\n".repeat(lines)]);
            done = json.current_index();
        }
        key = json.next_key().ok()?.map(str::to_owned);
    }
    // A later `model` would replace this one.
    while let Some(key) = json.next_key().ok()? {
        (key != "model").then_some(())?;
        json.next_skip().ok()?;
    }
    Some(Bulk { ids, merges: merges.unwrap_or_default(), rest: rest + text.get(done..)? })
}

fn read_ids(json: &mut Jiter) -> Option<Ids> {
    let (mut ids, mut token) = (Ids::default(), String::new());
    let mut next = json.known_object().ok()?;
    while let Some(key) = next {
        key.clone_into(&mut token);
        let NumberInt::Int(id) = json.next_int().ok()? else { return None };
        ids.insert(&token, id.into());
        (ids.iter().len() as u64 <= limits::JSON_VALUES.most).then_some(())?;
        next = json.next_key().ok()?;
    }
    Some(ids)
}

fn read_merges(json: &mut Jiter) -> Option<Texts> {
    let (mut merges, mut next) = (Texts::default(), json.known_array().ok()?);
    while let Some(kind) = next {
        if kind == Peek::String {
            merges.write(json.known_str().ok()?.as_bytes())
        } else {
            write_pair(json, &mut merges)?
        }
        merges.end();
        next = json.array_step().ok()?;
    }
    Some(merges)
}

fn write_pair(json: &mut Jiter, merges: &mut Texts) -> Option<()> {
    json.next_array().ok()??;
    merges.write(json.next_str().ok()?.as_bytes());
    merges.write(b" ");
    json.array_step().ok()??;
    merges.write(json.next_str().ok()?.as_bytes());
    json.array_step().ok()?.is_none().then_some(())
}
