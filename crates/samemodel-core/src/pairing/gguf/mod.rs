//! Links a GGUF model to a Hugging Face one, by what the GGUF file's architecture requires.
//!
//! Steps are always applied to the source, so that the export is compared as it is stored.

mod common_mistakes;
mod fusions;
mod layout;
mod links;
mod places;
mod unknown;

use std::collections::BTreeMap;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Adjustment, GgufLayoutSettings, Item, Metadata, Model, Value};

use self::fusions::Stored;
use self::places::Holders;
use super::Policy;
use super::matcher::Matcher;
use super::slot::{Expected, Side};
use crate::loaders::llama_cpp::{self, Architecture, EMBEDDING, HEAD, Kind};
use crate::report::{Finding, Step};

pub fn link(models: [&Model; 2], matcher: &mut Matcher, policy: &Policy, meter: &Meter) -> Result<()> {
    let (gguf, metadata) = match models.map(|model| model.metadata.as_deref()) {
        [Some(metadata), None] => (Side::Source, metadata),
        [None, Some(metadata)] => (Side::Export, metadata),
        [Some(_), Some(_)] => {
            forgive_ranks(matcher);
            return Ok(());
        }
        [None, None] => return Ok(()),
    };
    let (name, other) = (metadata.architecture().unwrap_or("unnamed"), models[gguf.other()]);
    if gguf == Side::Source {
        borrow_slack(matcher);
    }
    let gguf_layout = other.gguf_layout.clone().unwrap_or_default();
    // A projector has names only for a known type.
    let known = Architecture::of(metadata, gguf_layout.model_type.as_deref()).filter(|it| !it.names.is_empty());
    let Some(architecture) = known else {
        // A file that only holds tensors is for a program that reads them by the same names.
        let is_paired = Kind::of(metadata) == Kind::Container && matcher.unlinked(gguf).all(|(_, slot)| slot.ignored);
        return if is_paired {
            Ok(())
        } else {
            unknown::link(metadata, gguf_layout.model_type.as_deref(), matcher, meter)
        };
    };
    let sizes = llama_cpp::sizes(metadata).into_iter().chain(gguf_layout.sizes.clone()).collect();
    let allows_cast = policy.tolerance.allow_rounding;
    let conversion = Conversion { name, architecture, metadata, gguf_layout, sizes, gguf, allows_cast };
    conversion.link_all(other, matcher);
    conversion.explain_the_rest(matcher);
    Ok(())
}

struct Conversion<'a> {
    /// The architecture's name.
    name: &'a str,
    architecture: Architecture,
    metadata: &'a Metadata,
    gguf_layout: GgufLayoutSettings,
    /// The numbers under GGUF's keys: those of the config, or else of the metadata.
    sizes: BTreeMap<String, f64>,
    /// The side that the GGUF model is on.
    gguf: Side,
    allows_cast: bool,
}

impl Conversion<'_> {
    fn link_all(&self, other: &Model, matcher: &mut Matcher) {
        let side = self.gguf.other();
        let mut places = places::of(&self.architecture, side, matcher);
        // llama.cpp cannot find a tensor that kept its Hugging Face name.
        let placed: HashSet<usize> = places.values().flat_map(Holders::values).copied().collect();
        matcher.unlink(|link| placed.contains(&link.place(side)));
        let stored = matcher.free(self.gguf).filter(|(_, slot)| slot.item.tensor().is_some());
        let stored: Stored = stored.map(|(at, slot)| (slot.name, (at, slot.item))).collect();

        if side == Side::Source
            && stored.contains_key(HEAD)
            && !matcher.slots[self.gguf].iter().any(|it| it.name == EMBEDDING)
        {
            let message = format!("The export has no {EMBEDDING}, and llama.cpp never takes {HEAD} in its place.");
            matcher.findings.push(Finding::different(Code::Missing, message));
        }
        let has_head = self.architecture.names.values().any(|module| HEAD.strip_suffix(".weight") == Some(module));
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
            if let Some((layout, unsized_by)) = self.layout(name, &places, &stored) {
                self.link(&layout, unsized_by, copy == Some(name), matcher);
            }
        }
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
        let (buffers, names) = open(self.gguf.other(), &self.architecture.buffers);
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
        let filled = self.architecture.filled.keys().map(|module| format!("*.{module}.weight"));
        let (_, derived) = open(self.gguf, &filled.chain(["rope_*".to_owned()]).collect_vec());
        if !derived.is_empty() {
            notes.push(format!(
                "{} must follow from the settings in config.json, such as RoPE scaling, and the {} calls for none. \
                 Give a model as its folder, with that file.",
                names::summary(&derived),
                self.gguf.other()
            ));
        }
        let is_drafting = llama_cpp::drafting_layers(self.metadata);
        let drafting = matcher.unlinked(self.gguf).filter(|(_, slot)| is_drafting(slot.name));
        let (drafting, names): (Vec<_>, Vec<_>) = drafting.map(|(at, slot)| (at, slot.name)).unzip();
        if !names.is_empty() {
            let names = names::summary(&names);
            notes.push(format!("Not compared, since they only draft tokens that the model then checks: {names}."));
        }
        drafting.into_iter().for_each(|at| matcher.slots[self.gguf][at].ignored = true);
        buffers.into_iter().for_each(|at| matcher.slots[self.gguf.other()][at].ignored = true);
        matcher.findings.extend(notes.into_iter().map(|message| Finding::note(Code::Gguf, message)));
    }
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
