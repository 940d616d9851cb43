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
use samemodel_base::names;
use samemodel_tensor::model::{Adjustment, GgufLayoutSettings, Item, Metadata, Model, Value};

use self::layout::{Layout, Member};
use self::places::{Holders, Places};
use super::Policy;
use super::matcher::Matcher;
use super::slot::{Expected, Side};
use crate::loaders::llama_cpp::{self, Architecture, EMBEDDING, HEAD, steps};
use crate::mapping::{Misfit, Op, Pattern};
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
    let gguf_layout = other.gguf_layout.clone().unwrap_or_default();
    let Some(architecture) = Architecture::of(metadata, gguf_layout.model_type.as_deref()) else {
        if matcher.unlinked(gguf).any(|(_, slot)| !slot.ignored) {
            matcher.findings.push(unknown_architecture(metadata));
        }
        return;
    };
    let sizes = llama_cpp::sizes(metadata).into_iter().chain(gguf_layout.sizes.clone()).collect();
    let allows_cast = policy.tolerance.allow_rounding;
    let conversion = Conversion { name, architecture, metadata, gguf_layout, sizes, gguf, allows_cast };
    conversion.link_all(other, matcher);
    conversion.explain_the_rest(matcher);
}

/// The GGUF model's tensors by name, each with its slot.
type Stored<'m> = HashMap<&'m str, (usize, &'m Item)>;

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

    fn size(&self, key: &str) -> Option<serde_json::Value> {
        self.sizes.get(key).map(|&size| if size.fract() == 0.0 { (size as i64).into() } else { size.into() })
    }

    /// How `name` is stored: by itself, in parts, or as the first part of a whole. If a size is not known, says which.
    fn layout(&self, name: &str, places: &Places, stored: &Stored) -> Option<(Layout, Option<Misfit>)> {
        let own = [name.to_owned()];
        if stored.contains_key(name) {
            return self.layout_of(&own, Ok(Vec::new()), &own, places, stored);
        }
        let module = name.rsplit('.').nth(1)?;
        let sibling = |other: &String| name.replace(module, other);
        self.architecture.fusions.iter().find_map(|(fused, fusion)| {
            let (whole, parts, axis) = (sibling(fused), fusion.parts.iter().map(sibling).collect_vec(), fusion.axis);
            // A tensor may be linked only once.
            if module == fused && parts.iter().all(|part| !places.contains_key(part)) {
                let length = |part: &String| stored.get(&**part)?.1.tensor()?.shape().get(axis as usize).copied();
                let cut = match &fusion.steps {
                    Some(steps) => steps::ops(steps, &|key| self.size(key)),
                    None => {
                        Ok(vec![Op::Split { axis, sizes: parts.iter().map(|it| length(it).unwrap_or(1)).collect() }])
                    }
                };
                self.layout_of(&own, cut, &parts, places, stored)
            } else if module == fusion.parts[0]
                && fusion.steps.is_none()
                && !places.contains_key(&whole)
                && parts.iter().all(|part| !stored.contains_key(&**part))
            {
                self.layout_of(&parts, Ok(vec![Op::Concatenate { axis }]), &[whole], places, stored)
            } else {
                None
            }
        })
    }

    /// `None` unless all the tensors are there, and experts are numbered from 0 without a gap.
    fn layout_of(
        &self,
        members: &[String],
        fusion: Result<Vec<Op>, Misfit>,
        tensors: &[String],
        places: &Places,
        stored: &Stored,
    ) -> Option<(Layout, Option<Misfit>)> {
        let gguf_slots = tensors.iter().map(|name| Some(stored.get(&**name)?.0)).collect::<Option<_>>()?;
        let mut unsized_by = None;
        let mut sized = |ops: Result<Vec<Op>, Misfit>| ops.map_err(|why| unsized_by = Some(why)).unwrap_or_default();
        let mut layout = Layout { members: Vec::new(), fusion: sized(fusion), change: None, gguf_slots };
        for name in members {
            let holders = places.get(name)?;
            let is_stack = holders.keys().any(Option::is_some);
            if is_stack && !holders.keys().zip(0..).all(|(expert, number)| *expert == Some(number)) {
                return None;
            }
            let (mut changes, ops): (Vec<_>, _) = sized(self.ops(name)).into_iter().partition(Op::changes_values);
            if std::mem::replace(&mut layout.change, changes.pop()) != layout.change && !layout.members.is_empty() {
                return None;
            }
            layout.members.push(Member {
                name: name.clone(),
                slots: holders.values().copied().collect(),
                is_stack,
                ops,
            });
        }
        Some((layout, unsized_by))
    }

    fn ops(&self, name: &str) -> Result<Vec<Op>, Misfit> {
        let fits = |pattern: &str| Pattern::parse(pattern).is_ok_and(|pattern| pattern.bind(name).is_some());
        let found = self.architecture.steps.iter().filter(|(it, _)| fits(it)).max_by_key(|(it, _)| it.len());
        steps::ops(found.map_or(&[], |(_, steps)| steps), &|key| self.size(key))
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
        "The architecture of {}, `{}`, is not known, so its names and layouts were not guessed. \
         Pair its tensors with --rules, once you have checked that llama.cpp needs no permutation or offset for it.",
        metadata.file,
        metadata.architecture().unwrap_or_default()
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
