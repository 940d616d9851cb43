//! Pairs tensors by the names and layouts that they have in memory after loading.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::{glob, names};
use samemodel_tensor::model::Tensor;
use smallvec::smallvec;

use super::matcher::{Link, Matcher};
use super::slot::{Expected, Role, Side, Slot};
use super::{Policy, single_file};
use crate::loaders::{Class, Conversion, Group, Loaded, Names, Unused};
use crate::mapping::{self, Lists, Op};
use crate::report::{Finding, Step, Verdict};

/// How many names decide which prefix a checkpoint has.
const SAMPLE: usize = 48;
const LONGEST_PREFIX: usize = 4;

/// What is known of the program that loads one side.
#[derive(Clone, Copy, Default)]
pub struct Loaders<'a> {
    pub loaded: &'a [Loaded],
    /// Its tensors may be laid out as in memory: it is live, or a pickle.
    pub may_be_state_dict: bool,
    /// ONNX and GGUF have names and layouts of their own.
    pub is_foreign: bool,
}

/// Both sides as the same class would load them.
pub struct Views {
    scope: String,
    base: String,
    sides: [View; 2],
}

#[derive(Default)]
struct View {
    /// The slot of each stored name.
    slots: Vec<usize>,
    conversion: Conversion,
}

impl View {
    fn new(class: &Class, scope: &str, slots: &[Slot], has_loader: bool) -> Self {
        let tensors =
            slots.iter().enumerate().filter(|(_, slot)| slot.role != Role::OtherWeights).filter_map(|(at, slot)| {
                let name = slot.name.strip_prefix(scope)?;
                Some((at, (if has_loader { name.into() } else { names::unwrapped(name) }, slot.item.tensor()?.shape())))
            });
        let (slots, named): (Vec<_>, Vec<_>) = tensors.unzip();
        let prefix = if has_loader { "" } else { best_prefix(class, &named) };
        let (slots, named): (Vec<_>, Vec<_>) = (slots.into_iter().zip(&named))
            .filter_map(|(at, (name, shape))| Some((at, (name.strip_prefix(prefix)?, *shape))))
            .unzip();
        Self { slots, conversion: class.convert(&named) }
    }

    fn slots_of<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = usize> + Clone {
        group.stored.iter().flatten().map(|&at| self.slots[at])
    }

    /// The names in memory that are loaded unchanged from one stored tensor, each with its slot.
    fn plain(&self) -> impl Iterator<Item = (&str, usize)> {
        let plain = self.conversion.groups.iter().filter(|group| group.is_plain());
        plain.map(|group| (group.targets[0].as_str(), self.slots[group.stored[0][0]]))
    }
}

/// The prefix without which the class knows the most names.
fn best_prefix<'a>(class: &Class, named: &'a [(Cow<str>, &[u64])]) -> &'a str {
    let sample = named.iter().step_by(named.len().div_ceil(SAMPLE).max(1)).collect_vec();
    let known = |prefix: &str| {
        let below = sample.iter().filter_map(|(name, shape)| Some((name.strip_prefix(prefix)?, *shape))).collect_vec();
        below.len() - class.convert(&below).unused.len()
    };
    if 2 * known("") > sample.len() {
        return "";
    }
    let prefixes =
        sample.iter().flat_map(|(name, _)| name.match_indices('.').take(LONGEST_PREFIX).map(|(dot, _)| &name[..=dot]));
    [""].into_iter().chain(prefixes).unique().min_by_key(|prefix| std::cmp::Reverse(known(prefix))).unwrap_or_default()
}

impl Views {
    /// One for each folder that has a class on either side.
    pub fn all(slots: &[Vec<Slot>; 2], loaders: [Loaders; 2]) -> Vec<Self> {
        let classes = loaders.iter().rev().flat_map(|side| side.loaded);
        let classes = classes.filter_map(|loaded| Some((&loaded.scope, &loaded.loading.as_ref()?.class)));
        let views = |(scope, class): (&String, &Class)| {
            let has_loader = |side: Side| loaders[side].loaded.iter().any(|loaded| loaded.scope == *scope);
            let mut sides = Side::BOTH.map(|side| match loaders[side].is_foreign {
                true => View::default(),
                false => View::new(class, scope, &slots[side], has_loader(side)),
            });
            for side in Side::BOTH.into_iter().filter(|&side| !has_loader(side)) {
                let is_renamed = |view: &View, side: Side| {
                    let mut converted = view.conversion.groups.iter().filter(|group| group.is_converted);
                    converted.any(|group| view.slots_of(group).any(|at| !is_named_alike(&slots[side][at], group)))
                };
                // If the loader transposes a tensor without renaming it, only the other names can distinguish the two
                // layouts.
                if !is_renamed(&sides[side], side)
                    && (loaders[side].may_be_state_dict || is_renamed(&sides[side.other()], side.other()))
                {
                    sides[side].conversion.groups.iter_mut().for_each(|group| group.ops = Some(Vec::new()));
                }
            }
            Self { scope: scope.clone(), base: class.row().prefix.clone(), sides }
        };
        classes.unique_by(|(scope, _)| *scope).map(views).collect()
    }

    /// Links a folder's tensors with those of a side that has no loader, if that is one of diffusers' single files.
    pub fn link_single_file(&self, matcher: &mut Matcher, policy: &Policy) {
        for side in Side::BOTH.into_iter().filter(|side| policy.loaders[side.other()].loaded.is_empty()) {
            if let Some(loading) = self.loaded(side, policy).and_then(|it| it.loading.as_ref()) {
                single_file::link(&loading.class, &self.sides[side].plain().collect_vec(), side, matcher);
            }
        }
    }

    /// Links the tensors that load under the same name: only converted ones if `only_converted`, otherwise all.
    pub fn link(&self, matcher: &mut Matcher, only_converted: bool) {
        let [source, export] = &self.sides;
        let sources: HashMap<&str, &Group> = (source.conversion.groups.iter())
            .flat_map(|group| group.targets.iter().map(move |target| (target.as_str(), group)))
            .collect();
        // One source may give several exports, so use the slots that were unlinked at the start.
        let is_free =
            |side: Side, group: &Group| self.sides[side].slots_of(group).all(|at| !matcher.is_linked(side, at));
        let partners = export.conversion.groups.iter().filter(|it| is_free(Side::Export, it)).filter_map(|made| {
            let from: Vec<_> =
                made.targets.iter().map(|target| sources.get(&**target).copied()).collect::<Option<_>>()?;
            let is_wanted = !only_converted || made.is_converted || from.iter().any(|group| group.is_converted);
            (is_wanted && from.iter().all(|group| is_free(Side::Source, group))).then_some((from, made))
        });
        for (from, made) in partners.collect_vec() {
            let form = |group: &Group| {
                (group.targets.clone(), group.ops.clone(), group.stored.iter().map(Vec::len).collect_vec())
            };
            if form(from[0]) == form(made) {
                source
                    .slots_of(from[0])
                    .zip(export.slots_of(made))
                    .for_each(|(from, to)| link_as_stored(matcher, from, to));
            } else {
                self.link_rearranged(matcher, &from, made);
            }
        }
    }

    /// `from` has the source's group for each of the targets of `made`.
    fn link_rearranged(&self, matcher: &mut Matcher, from: &[&Group], made: &Group) {
        let [source, export] = &self.sides;
        let groups = from.iter().copied().unique_by(|group| &group.targets).collect_vec();
        let (Some(ops), true) = (&made.ops, groups.iter().all(|group| group.ops.is_some())) else { return };
        let places = groups.iter().flat_map(|group| source.slots_of(group)).collect_vec();
        let slots = places.iter().map(|&at| matcher.slots[Side::Source][at]).collect_vec();
        let stored = export.slots_of(made).filter_map(|at| matcher.slots[Side::Export][at].item.tensor());
        let like = in_lists(made, &mut stored.cloned());
        let arrange = |tensors: &[&Tensor]| {
            let (mut tensors, mut in_memory) = (tensors.iter().copied().cloned(), HashMap::default());
            for group in &groups {
                let loaded = mapping::apply(group.ops.as_deref().unwrap_or_default(), in_lists(group, &mut tensors))?;
                in_memory.extend(group.targets.iter().zip(loaded));
            }
            let lists = made.targets.iter().filter_map(|target| in_memory.remove(target)).collect();
            Ok(mapping::revert(ops, lists, &like)?.concat())
        };
        let mut expected = Expected::arranged(&slots, arrange).map(Vec::into_iter);
        let loading = groups.iter().flat_map(|group| group.ops.iter().flatten()).map(|op| op.step(false));
        let via = loading.chain(ops.iter().map(|op: &Op| op.step(true))).sorted().dedup().collect_vec();
        for to in export.slots_of(made) {
            let expected = match &mut expected {
                Ok(expected) => expected.next().ok_or_else(String::new),
                Err(why) => Err(why.clone()),
            };
            let expected = expected.map_err(|why| format!("the loader cannot make the source's tensor of it: {why}"));
            matcher.add(Link { sources: places.iter().copied().collect(), export: to, via: via.clone(), expected });
        }
    }

    fn loaded<'a>(&self, side: Side, policy: &Policy<'a>) -> Option<&'a Loaded> {
        policy.loaders[side].loaded.iter().find(|loaded| loaded.scope == self.scope)
    }

    fn below_base<'a>(&self, name: &'a str) -> &'a str {
        names::below(name, &self.base).unwrap_or(name)
    }

    /// Links the two names of a tie, where each side has kept the one that the other's loader restores from it.
    pub fn link_tied(&self, matcher: &mut Matcher, policy: &Policy) {
        let [ours, theirs] = Side::BOTH.map(|side| self.loaded(side, policy).and_then(|it| it.loading.as_ref()));
        let Some((ours, theirs)) = ours.zip(theirs) else { return };
        let free = |side: Side, name: &str, matcher: &Matcher| {
            self.sides[side].plain().find(|&(own, at)| own == name && !matcher.is_linked(side, at)).map(|(_, at)| at)
        };
        for (exported, kept) in ours.restored.iter().filter(|(a, b)| theirs.restored.contains(&(b.clone(), a.clone())))
        {
            if let Some((source, export)) = free(Side::Source, kept, matcher).zip(free(Side::Export, exported, matcher))
            {
                matcher.link(source, export, vec![Step::Tie]);
            }
        }
    }

    /// The slots that a loader drops, and that the other side need not have.
    pub fn dropped(&self, side: Side, slots: &[Slot], policy: &Policy) -> Vec<usize> {
        let (view, loading) = (&self.sides[side], self.loaded(side, policy).and_then(|it| it.loading.as_ref()));
        // The view may use the other side's class, so also check this side's own loader.
        let own_loader_drops = |at: usize| loading.is_none_or(|it| it.drops(&slots[at].name[self.scope.len()..]));
        let on_purpose = view
            .conversion
            .unused
            .iter()
            .filter(|(at, why)| *why == Unused::Dropped && own_loader_drops(view.slots[*at]));
        let is_of_another_class = |at: &usize| {
            loading.is_some_and(|loading| loading.of_other_classes.contains(&slots[*at].name[self.scope.len()..]))
        };
        let for_training = loading.iter().flat_map(|it| &it.class.parts).flat_map(|part| &part.row.for_training);
        let is_spare =
            |at: &usize| is_of_another_class(at) || for_training.clone().any(|it| slots[*at].name.ends_with(it));
        on_purpose.map(|(at, _)| view.slots[*at]).chain(view.slots.iter().copied().filter(is_spare)).collect()
    }

    /// Slots of `side` that the other side's loader restores from a tie, each with the slot that it is tied to.
    pub fn restored(&self, side: Side, policy: &Policy) -> Vec<(usize, usize)> {
        let Some(loading) = self.loaded(side.other(), policy).and_then(|it| it.loading.as_ref()) else {
            return Vec::new();
        };
        let slots: HashMap<_, _> = self.sides[side].plain().map(|(name, at)| (self.below_base(name), at)).collect();
        let slot = |name: &String| slots.get(self.below_base(name)).copied();
        loading.restored.iter().filter_map(|(name, kept)| slot(name).zip(slot(kept))).collect()
    }
}

fn is_named_alike(slot: &Slot, group: &Group) -> bool {
    let (name, target) = (names::unwrapped(slot.name), &group.targets[0]);
    names::ends_with(&name, target) || names::ends_with(target, &name)
}

fn in_lists(group: &Group, tensors: &mut impl Iterator<Item = Tensor>) -> Lists {
    group.stored.iter().map(|list| tensors.take(list.len()).collect()).collect()
}

fn link_as_stored(matcher: &mut Matcher, source: usize, export: usize) {
    let (from, to) = (matcher.slots[Side::Source][source], matcher.slots[Side::Export][export]);
    let [old, new] = [from.name, to.name].map(names::unwrapped);
    if names::ends_with(&old, &new) || names::ends_with(&new, &old) {
        return matcher.link(source, export, Vec::new());
    }
    let expected = Ok(Expected::AsStored(from.item));
    matcher.add(Link { sources: smallvec![source], export, via: vec![Step::Rename], expected });
}

/// Why the export's loader would not get the tensors that were paired.
pub fn findings(matcher: &Matcher, policy: &Policy) -> Vec<Finding> {
    let [sources, exports] = &matcher.slots;
    let mut findings = Vec::new();
    for loaded in policy.loaders[Side::Export].loaded {
        let views = matcher.views.iter().find(|views| views.scope == loaded.scope);
        let is_spared = |at: usize| sources[at].ignored || sources[at].may_be_missing;
        let spared: HashSet<&String> = (views.into_iter().map(|views| &views.sides[Side::Source]))
            .flat_map(|view| view.conversion.groups.iter().filter(|group| view.slots_of(group).all(is_spared)))
            .flat_map(|group| &group.targets)
            .collect();
        let is_excused = |name: &str| {
            let spellings =
                [name, views.map_or(name, |views| views.below_base(name)), &format!("{}{name}", loaded.scope)];
            let mut patterns = [policy.ignore, policy.rules.ignore(), policy.allow_missing].into_iter().flatten();
            spared.contains(&name.to_owned()) || patterns.any(|it| spellings.iter().any(|name| glob::matches(it, name)))
        };
        let faults = loaded.faults(is_excused);
        let original = policy.loaders[Side::Source].loaded.iter().find(|source| source.scope == loaded.scope);
        let links = matcher.links.iter().map(|link| (&sources[link.sources[0]], &exports[link.export]));
        let mut links = links.filter(|(from, to)| !from.ignored && !to.ignored && to.name.starts_with(&loaded.scope));
        // A source without a loader may have any prefix, and a quantiser or custom code may expect any name.
        let wants_any = loaded.release.is_some() || loaded.config.as_ref().is_some_and(|it| it.has_own_code());
        let may_be_unread = |from: &str, to: &str| match original {
            Some(_) => from != to,
            None => {
                !wants_any
                    && loaded.loader.names() != Names::Prefixed
                    && !names::ends_with(from, to)
                    && !names::ends_with(&names::unwrapped(from), &to[loaded.scope.len()..])
            }
        };
        findings.extend(match &loaded.loading {
            _ if !faults.is_empty() => faults,
            Some(loading) => {
                let unknown: HashSet<_> = loading.unknown().collect();
                let is_lost = |(from, to): &(&Slot, &Slot)| {
                    let mut unread = original.iter().flat_map(|it| &it.loading).flat_map(|it| it.unknown());
                    unknown.contains(&to.name[loaded.scope.len()..]) && !unread.any(|it| from.name.ends_with(it))
                };
                let lost = links.filter(is_lost).map(|(_, to)| to.name).collect_vec();
                let message = format!(
                    "{} does not read the export's {}, so the loaded model lacks it. Check model_type and architectures \
                     or, if it is no part of the model, pass --ignore.",
                    loading.class.name,
                    names::summary(&lost)
                );
                if lost.is_empty() { loaded.caveats() } else { vec![loading.fault(Code::NotLoaded, message)] }
            }
            None if let Some((from, to)) = links.find(|(from, to)| may_be_unread(from.name, to.name)) => {
                let message = format!(
                    "The source's {} is {} in the export, and it is not known whether {} reads both names. Save the \
                     export under the source's names, or name its weights file to compare the tensors alone.",
                    from.name,
                    to.name,
                    loaded.loader.name()
                );
                let is_sure = loaded.loader.names() != Names::MayBeConverted;
                vec![if is_sure { Finding::broken } else { Finding::error }(Code::UnknownNames, message)]
            }
            None => loaded.caveats(),
        });
    }
    for side in Side::BOTH {
        let dropped = matcher.unlinked(side).filter(|(_, slot)| slot.is_dropped_on_loading && !slot.ignored);
        let dropped = dropped.map(|(_, slot)| slot.name).collect_vec();
        let message = format!(
            "Only the {side} holds {}, which the loader drops, works out again or can do without.",
            names::summary(&dropped)
        );
        let note = Finding { verdict: Some(Verdict::Equivalent), ..Finding::note(Code::DroppedOnLoading, message) };
        findings.extend((!dropped.is_empty()).then_some(note));
    }
    findings
}
