//! Indexes the other model's tensors by the names that a graph's hints would use.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::names;
use samemodel_tensor::model::Model;

use super::call_order;
use super::wiring::Wiring;
use crate::loaders::Loaded;
use crate::mapping;
use crate::mapping::term::Term;
use crate::pairing::matcher::Matcher;
use crate::pairing::slot::{Side, Slot};

/// The tensors that a module owns directly: each one's key and slot.
pub type Members = Vec<(String, usize)>;

#[derive(Default)]
pub struct Directory {
    modules: HashMap<String, Members>,
    /// Maps each suffix of an unpaired module's path to the modules that end with it.
    tails: HashMap<String, Vec<String>>,
    /// The modules and all their ancestors.
    paths: HashSet<String>,
    /// The embeddings and heads, if the model may tie them.
    ends: Vec<(bool, usize)>,
    /// The tensors that the loader makes by joining, splitting or transposing stored ones, by their names in memory.
    converted: HashMap<String, Term>,
    /// Tensors that no file holds, since the class computes them.
    pub computed: HashSet<String>,
    /// The model is a class of transformers that calls its modules in the usual order.
    pub has_usual_calls: bool,
}

pub fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

pub fn join(module: &str, key: &str) -> String {
    if module.is_empty() { key.to_owned() } else { format!("{module}.{key}") }
}

/// `a.b.c`, `b.c` and `c`.
fn tails(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.split_once('.')?.1))
}

/// `a.b.c`, `a.b`, `a` and the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| split(path).0))
}

impl Directory {
    /// Of `model`, which is on `side`. If it is a graph too, `wiring` names its anonymous weights.
    pub fn of(model: &Model, side: Side, matcher: &Matcher, wiring: Option<&Wiring>, loaded: &[Loaded]) -> Self {
        let mut directory = Self::default();
        let in_memory = loaded.iter().flat_map(|it| directory.load(it, &matcher.slots[side])).into_group_map();
        let canonical = |name: &str| matcher.canonical(name.into()).into_owned();
        // A module that paired under another path is known by that path in all its tensors.
        let moved = matcher.links.iter().map(|link| {
            let at = [link.sources[0], link.export];
            [side, side.other()].map(|side| split(&canonical(matcher.slots[side][at[side]].name)).0.to_owned())
        });
        let moved: HashMap<_, _> = moved.map(|[ours, theirs]| (ours, theirs)).collect();
        let dropped = model.declared_ties.iter().map(|tie| (&tie.kept, &tie.dropped)).into_group_map();
        let may_tie = !model.head_ties.iter().any(|flag| flag.explicit && !flag.tied);

        for (at, slot) in matcher.slots[side].iter().enumerate().filter(|(_, slot)| super::is_counted(slot)) {
            let mut known = match wiring {
                Some(wiring) if wiring.constants[at].is_anonymous => {
                    let by_use =
                        wiring.uses_of(at).filter_map(|usage| Some(join(usage.module.as_ref()?, usage.key()?)));
                    by_use.collect_vec()
                }
                Some(wiring) => vec![wiring.constants[at].name.replace(".weight_bias", ".bias")],
                None => vec![
                    matcher.aliases.get(&at).filter(|_| side == Side::Source).map_or(slot.name, |it| it).to_owned(),
                ],
            };
            known.extend(dropped.get(&slot.item.name).into_iter().flatten().map(|name| (*name).clone()));
            known.extend(in_memory.get(&at).into_iter().flatten().cloned());
            for name in known.iter().unique().map(|name| canonical(name)) {
                let (module, key) = split(&name);
                match moved.get(module) {
                    Some(path) => directory.add(&join(path, key), at),
                    None => {
                        directory.add(&name, at);
                        let translations = matcher.prefix_changes.iter().filter_map(|it| it.translate(side, &name));
                        translations.for_each(|name| directory.add(&name, at));
                        tails(module)
                            .for_each(|tail| directory.tails.entry(tail.into()).or_default().push(module.into()));
                    }
                }
                let is_end = may_tie && (names::is_head(&name) || names::is_embedding(&name));
                directory.ends.extend(is_end.then(|| (names::is_head(&name), at)));
            }
        }
        directory
    }

    /// Follows the loader, since a graph is exported from the model in memory. Returns each slot's other names there.
    fn load(&mut self, loaded: &Loaded, slots: &[Slot]) -> Vec<(usize, String)> {
        let Some(loading) = &loaded.loading else { return Vec::new() };
        self.computed.extend(loading.computed.iter().cloned());
        self.has_usual_calls = loading.class.config.model_type().is_some_and(call_order::is_usual);
        let stored = slots
            .iter()
            .enumerate()
            .filter_map(|(at, slot)| Some((at, (slot.name.strip_prefix(&loaded.scope)?, slot.item.tensor()?.shape()))));
        let (places, stored): (Vec<_>, Vec<_>) = stored.unzip();
        let mut plain = HashMap::default();
        for group in loading.class.convert(&stored).groups {
            let lists = group.stored.iter().map(|list| list.iter().map(|&at| places[at]).collect_vec()).collect_vec();
            let Some(ops) = group.ops else { continue };
            if ops.is_empty() {
                plain.insert(group.targets[0].clone(), lists[0][0]);
                continue;
            }
            let tensors = |list: &Vec<usize>| list.iter().filter_map(|&at| slots[at].item.tensor().cloned()).collect();
            let made = mapping::apply(&ops, lists.iter().map(tensors).collect()).unwrap_or_default().concat();
            for (name, tensor) in group.targets.into_iter().zip(made) {
                let steps = ops.iter().map(|op| op.step(false)).collect();
                self.converted.insert(name, Term { inputs: lists.concat(), steps, tensor, adjustment: None });
            }
        }
        let tied =
            loading.restored.iter().filter_map(|(name, kept)| Some((*plain.get(kept)?, name.clone()))).collect_vec();
        let names = plain.into_iter().map(|(name, at)| (at, name)).chain(tied);
        names.map(|(at, name)| (at, format!("{}{name}", loaded.scope))).collect()
    }

    pub fn converted(&self, name: &str) -> Option<&Term> {
        self.converted.get(name)
    }

    fn add(&mut self, name: &str, at: usize) {
        let (module, key) = split(name);
        let members = self.modules.entry(module.to_owned()).or_default();
        members.extend((members.last() != Some(&(key.to_owned(), at))).then(|| (key.to_owned(), at)));
        self.paths.extend(ancestors(module).map(str::to_owned));
    }

    /// The path under which the module that a graph calls `hint` is listed.
    pub fn path(&self, hint: &str) -> Option<&str> {
        let hint = names::unwrapped(&format!("{hint}._")).into_owned();
        let hint = split(&hint).0;
        // Tracing numbers the later calls of a module: `fc_1`, and `layer.0_1`.
        let first_call = hint.split('.').map(|segment| match segment.rsplit_once('_') {
            Some((module, number)) if number.parse::<u32>().is_ok() => module,
            _ => segment,
        });
        let last_call = hint.rsplit_once('_').filter(|(_, number)| number.parse::<u32>().is_ok()).map(|(it, _)| it);
        let first_call = first_call.into_iter().join(".");
        let exact = [Some(hint), last_call, Some(&first_call)].into_iter().flatten().find_map(|it| self.paths.get(it));
        let by_tail = || {
            let (tail, modules) = tails(hint).find_map(|tail| self.tails.get_key_value(tail))?;
            modules.iter().all_equal_value().ok().filter(|module| tail == hint || *module == tail)
        };
        exact.or_else(by_tail).map(String::as_str)
    }

    pub fn members(&self, hint: &str) -> &[(String, usize)] {
        self.path(hint).and_then(|path| self.modules.get(path)).map_or(&[], Vec::as_slice)
    }

    pub fn find(&self, module: &str, key: &str) -> impl Iterator<Item = usize> {
        self.members(module).iter().filter(move |(found, _)| found == key).map(|(_, at)| *at)
    }

    pub fn find_name(&self, name: &str) -> Option<usize> {
        let (module, key) = split(name);
        self.find(module, key).next()
    }

    /// The embeddings that may be tied to the head `name`, or the heads for an embedding.
    pub fn other_ends(&self, name: &str) -> impl Iterator<Item = usize> {
        let (is_head, is_embedding) = (names::is_head(name), names::is_embedding(name));
        self.ends.iter().filter(move |(head, _)| if *head { is_embedding } else { is_head }).map(|(_, at)| *at)
    }
}
