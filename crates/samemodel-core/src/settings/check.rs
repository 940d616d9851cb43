//! Checks that a loader can read the settings files of one folder.

use jiter::{Jiter, JiterResult, Peek};
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use serde_json::Value;

use super::package::{Format, Package};
use super::tokenizer::{self, WHOLE};
use super::value::Fields;
use super::{code, numbers};
use crate::report::Finding;

/// Words in image and audio placeholder tokens, which are replaced before the embedding lookup.
const PLACEHOLDERS: [&str; 4] = ["image", "img", "audio", "video"];

pub struct Checked {
    pub faults: Vec<Finding>,
    /// The largest token id in tokenizer.json.
    pub largest_token_id: Option<u64>,
}

/// The libraries read UTF-8 without a byte order mark. With no known loader, `is_strict` is off.
pub fn check(folder: &Folder, is_strict: bool) -> Result<Checked> {
    let package = Package::open(folder)?;
    let (mut faults, mut largest_token_id) = (Vec::new(), None);
    for name in package.files() {
        let format = Format::of(name).or(name.ends_with(".index.json").then_some(Format::Text));
        let read = match format {
            Some(Format::Json) if name == WHOLE => largest_id(&package).map(|id| largest_token_id = id),
            Some(Format::Json) if name == "modules.json" => package.json(name).map(drop),
            Some(Format::Json) => package.object(name).map(drop),
            Some(Format::Text) => package.text(name).map(drop),
            _ => continue,
        };
        faults.extend(read.and_then(|()| if is_strict { refuse_mark(&package, name) } else { Ok(()) }).err());
    }
    if faults.is_empty() && is_strict {
        faults.extend(numbers::misspelt(&package)?);
        if !package.has(WHOLE) && package.text("merges.txt")?.is_some_and(|text| text.lines().any(str::is_empty)) {
            faults.push(package.malformed("merges.txt", "it has an empty line"));
        }
    }
    if faults.is_empty() {
        faults.extend(code::named(&package)?.into_iter().filter(|file| !package.has(file)).map(|file| {
            let advice = "Copy it there with the weights";
            Fault::broken(
                Code::LostCode,
                format!("{} lacks {file}, which its auto_map leads to. {advice}.", package.name()),
            )
        }));
    }
    Ok(Checked { faults: faults.into_iter().map(Finding::from).collect(), largest_token_id })
}

fn refuse_mark(package: &Package, name: &str) -> Result<()> {
    let start = package.blob(name)?.and_then(|file| file.read_array::<3>(0).ok());
    if start.and_then(|start| encoding_rs::Encoding::for_bom(&start)).is_none() {
        return Ok(());
    }
    let advice = "Save it as UTF-8 without one";
    let file = format!("{}/{name}", package.name());
    Err(Fault::broken(
        Code::Encoding,
        format!("{file} starts with a byte order mark (BOM), which its loader misreads. {advice}."),
    ))
}

/// Walks the file without keeping it, since a vocabulary as a tree of values fills hundreds of megabytes.
fn largest_id(package: &Package) -> Result<Option<u64>> {
    let text = package.text(WHOLE)?.unwrap_or_default();
    let mut json = Jiter::new(text.as_bytes());
    let (mut largest, mut has_vocabulary, mut rest) = (None, false, Fields::new());
    let walked = members(&mut json, &mut |key, json| match key {
        "model" => members(json, &mut |key, json| {
            has_vocabulary |= key == "vocab";
            if key == "vocab" { last_of_vocabulary(json).map(|id| largest = largest.max(id)) } else { json.next_skip() }
        }),
        _ => {
            let start = json.current_index();
            json.next_skip()?;
            rest.insert(key.to_owned(), serde_json::from_slice(json.slice_to_current(start)).unwrap_or_default());
            Ok(())
        }
    });
    let is_text = |token: &&Value| !PLACEHOLDERS.iter().any(|word| token["content"].to_string().contains(word));
    let added = rest.get("added_tokens").and_then(Value::as_array).into_iter().flatten();
    let largest = largest.max(added.filter(is_text).filter_map(|token| token["id"].as_u64()).max());
    match walked.and_then(|()| json.finish()) {
        Ok(()) if has_vocabulary => tokenizer::parses(rest).map(|()| largest).map_err(|why| {
            let advice = "Save the tokenizer again";
            Fault::error(
                Code::Tokenizer,
                format!("tokenizers does not read {}/{WHOLE}: {why:.200}. {advice}.", package.name()),
            )
        }),
        Ok(()) => Err(package.malformed(WHOLE, "it has no vocabulary")),
        // Reparse with the regular parser to get its error message.
        Err(_) => {
            package.object(WHOLE).and(Err(package.malformed(WHOLE, "it is not in the form that tokenizers writes")))
        }
    }
}

fn members(json: &mut Jiter, visit: &mut dyn FnMut(&str, &mut Jiter) -> JiterResult<()>) -> JiterResult<()> {
    let mut key = json.next_object()?.map(str::to_owned);
    while let Some(name) = key {
        visit(&name, json)?;
        key = json.next_key()?.map(str::to_owned);
    }
    Ok(())
}

/// A vocabulary maps tokens to ids, or lists them in the order of their ids.
fn last_of_vocabulary(json: &mut Jiter) -> JiterResult<Option<u64>> {
    let mut last = None;
    if json.peek()? == Peek::Array {
        let mut next = json.known_array()?;
        while let Some(kind) = next {
            json.known_skip(kind)?;
            (last, next) = (Some(last.map_or(0, |id| id + 1)), json.array_step()?);
        }
        return Ok(last);
    }
    let mut has_more = json.next_object_bytes()?.is_some();
    while has_more {
        (last, has_more) = (last.max(Some(json.next_float()? as u64)), json.next_key_bytes()?.is_some());
    }
    Ok(last)
}
