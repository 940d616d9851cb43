//! Links tensors by name, in order: user rules, loader conversions, equal names, wrappers and spellings, prefixes.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::{glob, names};
use smallvec::{SmallVec, smallvec};

use super::in_memory::Views;
use super::prefixes::{self, Change};
use super::slot::{Expected, Role, Side, Slot};
use super::{Policy, rules, spellings};
use crate::report::{Finding, Step};

/// One export slot and the source slots that it is made from.
pub struct Link<'m> {
    pub sources: SmallVec<[usize; 1]>,
    pub export: usize,
    pub via: Vec<Step>,
    /// The error says why a rule cannot produce it.
    pub expected: std::result::Result<Expected<'m>, String>,
}

impl Link<'_> {
    /// The export's slot, or the first of the source's.
    pub fn place(&self, side: Side) -> usize {
        [self.sources[0], self.export][side]
    }
}

pub struct Matcher<'m> {
    pub slots: [Vec<Slot<'m>>; 2],
    pub links: Vec<Link<'m>>,
    pub findings: Vec<Finding>,
    /// New names from rules that occur in the export only under a prefix, if at all.
    pub aliases: HashMap<usize, String>,
    pub prefix_changes: Vec<Change>,
    /// The number of leading links that the user's rules made.
    pub by_rule: usize,
    linked: [Vec<bool>; 2],
    pub same_loader: bool,
    pub views: Vec<Views>,
}

impl<'m> Matcher<'m> {
    pub fn run(slots: [Vec<Slot<'m>>; 2], policy: &Policy) -> Result<Self> {
        let mut matcher = Self {
            linked: slots.each_ref().map(|slots| vec![false; slots.len()]),
            links: Vec::with_capacity(slots[Side::Export].len()),
            slots,
            findings: Vec::new(),
            aliases: HashMap::new(),
            prefix_changes: Vec::new(),
            by_rule: 0,
            same_loader: policy.same_loader,
            views: Vec::new(),
        };
        rules::apply(policy.rules, &mut matcher)?;
        matcher.by_rule = matcher.links.len();
        let views = Views::all(&matcher.slots, policy.loaders);
        views.iter().for_each(|views| views.link_single_file(&mut matcher, policy));
        views.iter().for_each(|views| views.link(&mut matcher, true));
        matcher.link_equal(|_, slot| slot.name.into());
        matcher.link_equal(|matcher, slot| matcher.canonical(slot.name.into()));
        if !policy.same_loader {
            prefixes::link(&mut matcher);
        }
        for views in &views {
            views.link(&mut matcher, false);
            views.link_tied(&mut matcher, policy);
            for side in Side::BOTH {
                for at in views.dropped(side, &matcher.slots[side], policy) {
                    matcher.slots[side][at].is_dropped_on_loading = true;
                }
            }
        }
        Ok(Self { views, ..matcher })
    }

    pub fn is_linked(&self, side: Side, at: usize) -> bool {
        self.linked[side][at]
    }

    pub fn unlinked(&self, side: Side) -> impl Iterator<Item = (usize, &Slot<'m>)> {
        self.slots[side].iter().enumerate().filter(move |(at, _)| !self.linked[side][*at])
    }

    /// The unlinked slots that may still be paired by name.
    pub fn free(&self, side: Side) -> impl Iterator<Item = (usize, &Slot<'m>)> {
        self.unlinked(side).filter(|(_, slot)| slot.role != Role::OtherWeights)
    }

    pub fn canonical<'a>(&self, name: Cow<'a, str>) -> Cow<'a, str> {
        spellings::canonical(match name {
            _ if self.same_loader => name,
            Cow::Borrowed(name) => names::unwrapped(name),
            Cow::Owned(name) => names::unwrapped(&name).into_owned().into(),
        })
    }

    pub fn add(&mut self, link: Link<'m>) {
        link.sources.iter().for_each(|&source| self.linked[Side::Source][source] = true);
        self.linked[Side::Export][link.export] = true;
        self.links.push(link);
    }

    /// Undoes those links by name that `is_wrong`.
    pub fn unlink(&mut self, is_wrong: impl Fn(&Link) -> bool) {
        for link in self.links.extract_if(self.by_rule.., |link| is_wrong(link)) {
            (self.linked[Side::Source][link.sources[0]], self.linked[Side::Export][link.export]) = (false, false);
        }
    }

    pub fn link(&mut self, source: usize, export: usize, mut via: Vec<Step>) {
        let (slot, export_name) = (&self.slots[Side::Source][source], self.slots[Side::Export][export].name);
        if slot.name != export_name {
            let unwrapped = [slot.name, export_name].map(names::unwrapped);
            let is_wrapped_alike =
                names::wrappers(slot.name).eq(names::wrappers(export_name)) && unwrapped[0] != unwrapped[1];
            let is_respelled = names::last_segment(slot.name) != names::last_segment(export_name);
            via.extend(
                (!is_wrapped_alike).then_some(Step::Prefix).into_iter().chain(is_respelled.then_some(Step::Rename)),
            );
            via = via.into_iter().sorted().dedup().collect();
        }
        self.add(Link { sources: smallvec![source], export, via, expected: Ok(Expected::AsStored(slot.item)) });
    }

    fn link_equal(&mut self, key: impl Fn(&Self, &Slot<'m>) -> Cow<'m, str>) {
        let mut exports = HashMap::with_capacity(self.free(Side::Export).count());
        for (at, slot) in self.free(Side::Export) {
            exports.entry(key(self, slot)).or_insert(at);
        }
        let found = self.free(Side::Source).filter_map(|(at, slot)| Some((at, exports.remove(&key(self, slot))?)));
        for (source, export) in found.collect_vec() {
            self.link(source, export, Vec::new());
        }
    }

    /// Links files that hold one bare array, which has no name to match.
    pub fn link_lone_tensors(&mut self, is_rename: bool) {
        if self.links.is_empty()
            && let [[source], [_]] = self.slots.each_ref().map(Vec::as_slice)
        {
            let via = is_rename.then_some(Step::Rename).into_iter().collect();
            self.add(Link { sources: smallvec![0], export: 0, via, expected: Ok(Expected::AsStored(source.item)) });
        }
    }

    /// Whether a pattern matches the name that `slot` would have on the other side.
    pub fn matches_across(&self, side: Side, slot: &Slot, patterns: &[String]) -> bool {
        let name = names::unwrapped(slot.name);
        let mut translations = self
            .prefix_changes
            .iter()
            .filter(|_| !patterns.is_empty())
            .filter_map(|change| change.translate(side, &name));
        translations.any(|name| patterns.iter().any(|pattern| glob::matches(pattern, &name)))
    }
}
