//! The stages that must agree exactly: the chat prompt, the token ids and the stop tokens.

use std::path::Path;

use itertools::Itertools;
use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use serde_json::{Map, Value, json};

use super::sides::{self, Kind, Side};
use super::stages::{Stage, Stages};
use crate::runners::language::{Prompt, Reading, Stops, Task};
use crate::settings;

const PASSAGE: &str = include_str!("passage.txt");
const CHATS: &str = include_str!("chats.json");
/// Some 400 tokens of English.
const BYTES_IN_A_TEXT: usize = 1600;
const TOKENS_SHOWN: usize = 4;

/// The user's text, cut at line breaks where it has them.
pub fn read_own(path: &Path) -> Result<Vec<String>> {
    let whole = bytes::open_local(path)?.read_text()?.replace("\r\n", "\n");
    let (mut rest, mut texts) = (whole.trim_end_matches('\n'), Vec::new());
    if rest.trim().is_empty() {
        return Err(Fault::error(Code::Usage, format!("{} holds no text.", path.display())));
    }
    while !rest.is_empty() {
        let most = &rest[..rest.floor_char_boundary(BYTES_IN_A_TEXT)];
        let line_end = most.rfind('\n').filter(|_| most.len() < rest.len());
        let (text, later) = rest.split_at(line_end.map_or(most.len(), |at| at + 1));
        texts.push(text.to_owned());
        rest = later;
    }
    Ok(texts)
}

/// All that both sides are given to read.
pub struct Script {
    task: Task,
    pub chats: Map<String, Value>,
    /// First those that the models are run on, and then those that are only tokenised.
    pub texts: Vec<String>,
    pub run: usize,
    pub is_own: bool,
}

impl Script {
    pub fn new(task: Task, own: Option<Vec<String>>, sides: &[Side; 2]) -> Self {
        let mut chats: Map<_, Value> = serde_json::from_str(CHATS).expect("chats.json is an object");
        chats.retain(|_, _| task == Task::Predict);
        // A server sets this by itself, and transformers leaves it to the template.
        if sides.iter().any(|side| side.kind.serves()) {
            let unset = chats.values_mut().filter(|chat| chat.get("chat_template_kwargs").is_none());
            unset.for_each(|chat| chat["chat_template_kwargs"] = json!({"enable_thinking": true}));
        }
        let is_own = own.is_some();
        let mut texts = own.unwrap_or_else(|| match task {
            Task::Predict => vec![PASSAGE.to_owned()],
            Task::Encode => PASSAGE.split("\n\n").map(str::to_owned).collect(),
        });
        let run = texts.len();
        texts.extend(settings::tokenizer_texts().filter(|_| !is_own));
        Self { task, chats, texts, run, is_own }
    }

    /// Gives the reading whose ids both sides are then run on: the source's, if it has one.
    pub fn compare(&self, sides: &mut [Side; 2], stages: &mut Stages) -> Result<Reading> {
        let chats = self.chats.values().cloned().collect_vec();
        let [source, export] = sides.each_mut().map(|side| side.runner.read(&chats, &self.texts));
        let (source, export) = (source?, export?);
        match (&source.ids, &export.ids) {
            (Some(_), Some(_)) => {
                self.compare_prompts([&source, &export], sides, stages)?;
                let difference = self.first_difference([&source, &export], sides)?;
                stages.enter_exact(Stage::Tokens, "", difference);
            }
            (Some(_), None) if sides[1].kind == Kind::Transformers => {
                stages.enter_exact(Stage::Tokens, "", Some("The export lacks the source's tokenizer.".to_owned()));
            }
            (None, None) if self.task == Task::Encode => {}
            (ids, _) => {
                let reason = format!("the {} shows no tokenizer", sides[usize::from(ids.is_some())].role);
                let skipped = [Stage::Prompt, Stage::Tokens].into_iter().skip(usize::from(chats.is_empty()));
                skipped.for_each(|stage| stages.skip(stage, &reason));
            }
        }
        Ok(if source.ids.is_some() { source } else { export })
    }

    fn compare_prompts(&self, readings: [&Reading; 2], sides: &mut [Side; 2], stages: &mut Stages) -> Result<()> {
        let [source, export] = readings.map(|it| it.prompts.as_deref().unwrap_or_default());
        for (case, (source, export)) in self.chats.keys().zip(source.iter().zip(export)) {
            let subject = format!("The prompt for the chat `{case}`");
            let difference = match (source, export) {
                (Prompt::Refused(_), Prompt::Refused(_)) => continue,
                (Prompt::Refused(_), _) if sides[1].kind.serves() => continue,
                (Prompt::Refused(why), _) => Some(format!("{subject} is refused by the source alone: {why}.")),
                (_, Prompt::Refused(why)) => Some(format!("{subject} is refused by the export alone: {why}.")),
                (Prompt::Rendered { ids: ours, .. }, Prompt::Rendered { ids: theirs, .. }) if ours == theirs => None,
                (Prompt::Rendered { text: ours, ids: one }, Prompt::Rendered { text: theirs, ids: other }) => {
                    let of_ids = format!("{subject} {}.", describe([one, other], sides)?);
                    let starts = [one, other].map(|ids| sides::spelled(sides, &ids[..ids.len().min(1)]));
                    let starts: Vec<_> = starts.into_iter().flatten_ok().try_collect()?;
                    match ours.as_ref().zip(theirs.as_ref()).map(|(a, b)| [a, b]) {
                        Some(texts) if are_one_prompt(texts, &starts) => {
                            stages.enter_exact(Stage::Tokens, case, Some(of_ids));
                            None
                        }
                        Some(texts) => {
                            let [ours, theirs] = settings::show_both(texts.map(|it| json!(it)).each_ref());
                            Some(format!("{subject} is {ours} in the source and {theirs} in the export."))
                        }
                        None => Some(of_ids),
                    }
                }
            };
            stages.enter_exact(Stage::Prompt, case, difference);
        }
        Ok(())
    }

    /// Of the texts that are tokenised differently, describes the shortest.
    fn first_difference(&self, [source, export]: [&Reading; 2], sides: &mut [Side; 2]) -> Result<Option<String>> {
        for (ours, theirs) in [(&source.ids, &export.ids), (&source.loaded_ids, &export.loaded_ids)] {
            let all = self.texts.iter().zip(ours.iter().flatten().zip(theirs.iter().flatten()));
            let differing = all.filter(|(_, (ours, theirs))| ours != theirs).collect_vec();
            if let Some((text, (ours, theirs))) = differing.iter().min_by_key(|(text, _)| (text.len() < 8, text.len()))
            {
                let (count, total, how) = (differing.len(), self.texts.len(), describe([ours, theirs], sides)?);
                let text = settings::show(&json!(text));
                return Ok(Some(format!("{count} of {total} texts get other token ids. {text} {how}.")));
            }
        }
        Ok(None)
    }
}

/// llama-server leaves the start token out of the text, and adds it as an id.
fn are_one_prompt([ours, theirs]: [&String; 2], starts: &[String]) -> bool {
    let lacks = |whole: &str, part: &str| starts.iter().any(|start| whole.strip_prefix(start) == Some(part));
    ours == theirs || lacks(ours, theirs) || lacks(theirs, ours)
}

/// How two different lists of ids differ, as the end of a sentence.
fn describe([ours, theirs]: [&Vec<u32>; 2], sides: &mut [Side; 2]) -> Result<String> {
    for (longer, shorter, role) in [(theirs, ours, "export"), (ours, theirs, "source")] {
        if let Some(added @ [first]) = longer.strip_suffix(&shorter[..]) {
            let how = if shorter.first() == Some(first) { "a second" } else { "the token" };
            return Ok(format!("starts with {how} {} in the {role} alone", sides::listed(sides, added)?));
        }
    }
    let shared = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let mut from_there = |ids: &[u32]| match &ids[shared..ids.len().min(shared + TOKENS_SHOWN)] {
        [] => Ok("nothing".to_owned()),
        ids => sides::listed(sides, ids),
    };
    Ok(format!(
        "has, from token {shared} on, {} in the source and {} in the export",
        from_there(ours)?,
        from_there(theirs)?
    ))
}

pub fn compare_stops(sides: &mut [Side; 2], stops: [Option<Stops>; 2], stages: &mut Stages) -> Result<()> {
    let [Some(source), Some(export)] = &stops else {
        stages.skip(Stage::Stops, format_args!("the {} shows none", sides[usize::from(stops[0].is_some())].role));
        return Ok(());
    };
    // llama.cpp's converter takes the tokenizer's end token, which generate() may not know of.
    let unmatched = |ours: &Stops, theirs: &Stops, kind: Kind| {
        let is_excused = |id: &u32| theirs.implied.contains(id) || kind.serves() && theirs.end_of_text == Some(*id);
        ours.stated.difference(&theirs.stated).copied().filter(|id| !is_excused(id)).collect_vec()
    };
    let lost = (unmatched(source, export, sides[0].kind), "The source stops at", "the export does not");
    let added = (unmatched(export, source, sides[1].kind), "The export stops at", "the source does not");
    let mut sentences = Vec::new();
    for (ids, who, other) in [lost, added].iter().filter(|(ids, ..)| !ids.is_empty()) {
        sentences.push(format!("{who} {}, and {other}.", sides::listed(sides, ids)?));
    }
    stages.enter_exact(Stage::Stops, "", (!sentences.is_empty()).then(|| sentences.join(" ")));
    Ok(())
}
