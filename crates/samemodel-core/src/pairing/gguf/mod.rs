//! Links a GGUF model to a Hugging Face one, by what the GGUF file's architecture requires.
//!
//! Steps are always applied to the source, so that the export is compared as it is stored.

mod common_mistakes;
mod layout;
mod links;
mod places;

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::{glob, names};
use samemodel_formats::gguf::{Architecture, Change, EMBEDDING, HEAD, TABLE};
use samemodel_tensor::model::{Adjustment, Datum, GgufLayoutSettings, Item, Metadata, Model, Value};

use self::layout::{Layout, Member, Move};
use self::places::Holders;
use super::Policy;
use super::matcher::Matcher;
use super::slot::{Expected, Side};
use crate::report::{Finding, Step};

pub fn link(models: [&Model; 2], matcher: &mut Matcher, policy: &Policy) {
    let (gguf, metadata) = match models.map(|model| model.metadata.as_deref()) {
        [Some(metadata), None] => (Side::Source, metadata),
        [None, Some(metadata)] => (Side::Export, metadata),
        [Some(_), Some(_)] => return forgive_ranks(matcher),
        [None, None] => return,
    };
    let (name, other) = (metadata.architecture().unwrap_or("unnamed"), models[gguf.other()]);
    if gguf == Side::Source {
        borrow_slack(matcher);
    }
    let Some(architecture) = Architecture::of(metadata) else {
        if matcher.unlinked(gguf).any(|(_, slot)| !slot.ignored) {
            matcher.findings.push(unknown_architecture(metadata));
        }
        return;
    };
    let stated = |key: &str| metadata.get(&format!("{name}.attention.{key}")).and_then(Datum::count);
    let gguf_layout = other.gguf_layout.unwrap_or_default();
    let queries = gguf_layout.heads.or(stated("head_count"));
    let heads = Heads { queries, keys: gguf_layout.key_heads.or(stated("head_count_kv")).or(queries) };
    let allows_cast = policy.tolerance.allow_rounding;
    let conversion = Conversion { name, architecture, metadata, gguf_layout, heads, gguf, allows_cast };
    conversion.link_all(other, matcher);
    conversion.explain_the_rest(matcher);
}

#[derive(Clone, Copy)]
struct Heads {
    queries: Option<u64>,
    keys: Option<u64>,
}

impl Heads {
    /// The head count of the GGUF tensor `name`, if RoPE applies to it.
    fn of(self, name: &str) -> Option<u64> {
        match name.rsplit('.').nth(1)? {
            "attn_q" => self.queries,
            "attn_k" => self.keys,
            _ => None,
        }
    }
}

struct Conversion<'a> {
    /// The architecture's name.
    name: &'a str,
    architecture: &'static Architecture,
    metadata: &'a Metadata,
    gguf_layout: GgufLayoutSettings,
    heads: Heads,
    /// The side that the GGUF model is on.
    gguf: Side,
    allows_cast: bool,
}

impl Conversion<'_> {
    fn link_all(&self, other: &Model, matcher: &mut Matcher) {
        let side = self.gguf.other();
        let mut places = places::of(self.architecture, side, matcher);
        // llama.cpp cannot find a tensor that kept its Hugging Face name.
        let placed: HashSet<usize> = places.values().flat_map(Holders::values).copied().collect();
        matcher.unlink(|link| placed.contains(&link.place(side)));
        let stored = matcher.free(self.gguf).filter(|(_, slot)| slot.item.tensor().is_some());
        let stored: HashMap<&str, usize> = stored.map(|(at, slot)| (slot.name, at)).collect();

        if side == Side::Source
            && stored.contains_key(HEAD)
            && !matcher.slots[self.gguf].iter().any(|it| it.name == EMBEDDING)
        {
            let message = format!("The export has no {EMBEDDING}, and llama.cpp never takes {HEAD} in its place.");
            matcher.findings.push(Finding::different(Code::Missing, message));
        }
        let has_head = self.architecture.modules().values().any(|module| HEAD.strip_suffix(".weight") == Some(module));
        let is_held = places.contains_key(HEAD) || matcher.slots[self.gguf].iter().any(|it| it.name == HEAD);
        if self.gguf_layout.is_untied && has_head && !is_held {
            let message = format!(
                "The {} uses its embedding as its head. The {side} has no head either, but its config.json sets \
                 tie_word_embeddings to false, so a loader gives it a random one. Restore the head, or the tie.",
                self.gguf
            );
            matcher.findings.push(Finding::different(Code::Missing, message));
        }
        // The export may store both tied weights where the source only declares the tie.
        let is_tied = other.head_ties.iter().any(|flag| flag.tied)
            || other.declared_ties.iter().any(|tie| names::is_head(&tie.dropped) || names::is_embedding(&tie.dropped));
        let mut copy = None;
        for [kept, dropped] in [[EMBEDDING, HEAD], [HEAD, EMBEDDING]] {
            if is_tied
                && side == Side::Source
                && !places.contains_key(dropped)
                && let Some(holders) = places.get(kept)
            {
                places.insert(dropped.to_owned(), holders.clone());
                copy = Some(dropped);
            }
        }
        for name in places.keys() {
            if let Some(layout) = self.layout(name, &places, &stored) {
                self.link(&layout, copy == Some(name), matcher);
            }
        }
    }

    /// How `name` is stored: by itself, in parts, or as the first part of a whole.
    fn layout(&self, name: &str, places: &BTreeMap<String, Holders>, stored: &HashMap<&str, usize>) -> Option<Layout> {
        let layout = |members: &[String], tensors: &[String], axis| {
            let members = members.iter().map(|name| self.member(name, places.get(name)?)).collect::<Option<_>>()?;
            let gguf_slots = tensors.iter().map(|name| stored.get(&**name).copied()).collect::<Option<_>>()?;
            Some(Layout { members, gguf_slots, axis })
        };
        let own = [name.to_owned()];
        if stored.contains_key(name) {
            return layout(&own, &own, 0);
        }
        let module = name.rsplit('.').nth(1)?;
        let sibling = |other: &String| name.replace(module, other);
        TABLE.fusions.iter().find_map(|fusion| {
            let (whole, parts) = (sibling(&fusion.whole), fusion.parts.iter().map(sibling).collect_vec());
            // A tensor may be linked only once.
            if module == fusion.whole && parts.iter().all(|part| !places.contains_key(part)) {
                layout(&own, &parts, fusion.axis)
            } else if module == fusion.parts[0]
                && !places.contains_key(&whole)
                && parts.iter().all(|part| !stored.contains_key(&**part))
            {
                layout(&parts, &[whole], fusion.axis)
            } else {
                None
            }
        })
    }

    /// `None` for experts that are not numbered from 0 without a gap.
    fn member(&self, name: &str, holders: &Holders) -> Option<Member> {
        let is_stack = holders.keys().any(Option::is_some);
        if is_stack && !holders.keys().zip(0..).all(|(expert, number)| *expert == Some(number)) {
            return None;
        }
        let change = match self.architecture.changes.iter().find(|(pattern, _)| glob::matches(pattern, name)) {
            Some((_, Change::Permute)) => Move::Interleave { heads: self.heads.of(name).unwrap_or_default() },
            Some((_, Change::Transpose)) => Move::Transpose,
            Some((_, Change::Offset)) => Move::Add(1.0),
            None => Move::Keep,
        };
        Some(Member { name: name.to_owned(), slots: holders.values().copied().collect(), is_stack, change })
    }

    /// Excuses unpaired buffers, and explains why other tensors are unpaired.
    fn explain_the_rest(&self, matcher: &mut Matcher) {
        let open = |side, patterns: &[String]| {
            let wanted = matcher
                .unlinked(side)
                .filter(|(_, slot)| !slot.ignored && !slot.may_be_missing && slot.matches(patterns));
            wanted.map(|(at, slot)| (at, slot.name)).unzip::<_, _, Vec<_>, Vec<_>>()
        };
        let mut notes = Vec::new();
        let (buffers, names) = open(self.gguf.other(), &TABLE.buffers);
        // GPT-2's mask is called `attn.bias`, but a vector of that name is learned.
        let is_learned = |at: usize| {
            let item = matcher.slots[self.gguf.other()][at].item;
            item.name.ends_with(".bias") && item.tensor().is_some_and(|tensor| tensor.shape().len() == 1)
        };
        let (buffers, names): (Vec<_>, Vec<_>) =
            buffers.into_iter().zip(names).filter(|(at, _)| !is_learned(*at)).unzip();
        if !names.is_empty() {
            notes.push(format!("Not in GGUF, since loaders work them out anew: {}.", names::summary(&names)));
        }
        let lost = self.architecture.left_behind.iter().filter(|pattern| {
            self.gguf == Side::Export && !open(Side::Source, std::slice::from_ref(pattern)).0.is_empty()
        });
        let flags = lost.map(|pattern| format!("--allow-missing '{pattern}'")).join(" ");
        if !flags.is_empty() {
            let name = self.name;
            notes.push(format!(
                "llama.cpp's converter leaves some weights out of a {name} GGUF. If you do not need them, pass {flags}."
            ));
        }
        let (_, derived) = open(self.gguf, &["rope_*".to_owned()]);
        if !derived.is_empty() {
            notes.push(format!(
                "{} must follow from the RoPE scaling in config.json, and the {} calls for none. Give a model as \
                 its folder, with that file.",
                names::summary(&derived),
                self.gguf.other()
            ));
        }
        buffers.into_iter().for_each(|at| matcher.slots[self.gguf.other()][at].ignored = true);
        matcher.findings.extend(notes.into_iter().map(|message| Finding::note(Code::Gguf, message)));
    }
}

fn unknown_architecture(metadata: &Metadata) -> Finding {
    let message = format!(
        "The architecture of {}, `{}`, is not one of those known ({}), so its names and layouts were not guessed. \
         Pair its tensors with --rules, once you have checked that llama.cpp needs no permutation or offset for it.",
        metadata.file,
        metadata.architecture().unwrap_or_default(),
        TABLE.architectures.keys().join(", ")
    );
    Finding::note(Code::UnknownArchitecture, message)
}

/// A tensor derived from the export's config has its rounding allowance on the export's side.
fn borrow_slack(matcher: &mut Matcher) {
    for link in &mut matcher.links {
        let adjustment = matcher.slots[Side::Export][link.export].item.adjustment.as_deref();
        if let Some(adjustment) = adjustment.filter(|it| it.step == Step::Derive)
            && let Ok(Expected::AsStored(Item { value: Value::Tensor(stored), .. })) = link.expected
        {
            let adjustment = Adjustment { original: stored.clone(), ..adjustment.clone() };
            link.expected = Ok(Expected::Arranged(Box::new((Value::Tensor(stored.clone()), Some(adjustment)))));
        }
    }
}

/// Ignores differences in rank between two GGUF files; see [`layout::in_rank_of`].
fn forgive_ranks(matcher: &mut Matcher) {
    for link in &mut matcher.links {
        if let Ok(Expected::AsStored(item)) = link.expected
            && let Some((ours, theirs)) = item.tensor().zip(matcher.slots[Side::Export][link.export].item.tensor())
            && ours.shape().len() != theirs.shape().len()
        {
            let value = Value::Tensor(layout::in_rank_of(ours, theirs.shape()));
            link.expected = Ok(Expected::Arranged(Box::new((value, None))));
        }
    }
}
