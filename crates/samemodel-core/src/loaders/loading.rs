//! Simulates loading a checkpoint into a class, to find missing, unexpected and mismatched keys.

use std::collections::BTreeSet;

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_tensor::model::{Model, Tensor};

use super::class::{Class, Place};
use super::conversion::{Conversion, Group, Unused};
use crate::mapping;
use crate::report::Finding;
use crate::settings::Config;

#[derive(Clone)]
pub struct Loading {
    pub class: Class,
    /// Missing keys, which keep their random initialisation.
    missing: Vec<String>,
    /// A tensor that is not stored, and the tensor that it is tied to.
    pub restored: Vec<(String, String)>,
    /// Tensors that are not stored, and that the class computes.
    pub computed: Vec<String>,
    /// A stored name, and how its shape contradicts the config.
    misfits: Vec<(String, String)>,
    unused: Vec<(String, Unused)>,
    /// The stored names that the class does not have, but its base model or its pretraining did, such as a pooler.
    pub of_other_classes: BTreeSet<String>,
    /// The stored names in parts that the tables do not describe.
    pub undescribed: Vec<String>,
}

impl Loading {
    pub fn new(class: Class, model: &Model) -> Self {
        let (stored, tensors): (Vec<_>, Vec<_>) = model.tensors().map(|(name, it)| ((name, it.shape()), it)).unzip();
        let Conversion { groups, unused } = class.convert(&stored);
        let name_of = |group: &Group| stored[group.stored[0][0]].0.to_owned();
        let is_described = |group: &&Group| group.ops.is_some() && class.place(&group.targets[0]) != Place::Undescribed;
        let (described, undescribed): (Vec<_>, Vec<_>) = groups.iter().partition(is_described);
        let misfits = described.iter().filter_map(|group| Some((name_of(group), misfit(&class, group, &tensors)?)));

        let present: BTreeSet<_> = groups.iter().flat_map(|group| &group.targets).map(String::as_str).collect();
        let (mut missing, mut restored, mut computed) = (Vec::new(), Vec::new(), Vec::new());
        // An unsupported conversion could produce any of the missing names.
        for name in class.missing(&present).into_iter().filter(|_| groups.iter().all(|group| group.ops.is_some())) {
            let mut optional = class.parts.iter().flat_map(|part| &part.row.optional);
            match class.tied_to(&name).into_iter().find(|(other, _)| present.contains(&**other)) {
                Some((kept, is_sure)) => restored.extend(is_sure.then_some((name, kept))),
                None if optional.any(|pattern| pattern.is_in(&name)) => computed.push(name),
                None => missing.push(name),
            }
        }
        Self {
            missing,
            restored,
            computed,
            misfits: misfits.collect(),
            unused: unused.into_iter().map(|(at, why)| (stored[at].0.to_owned(), why)).collect(),
            of_other_classes: BTreeSet::new(),
            undescribed: undescribed.into_iter().map(name_of).collect(),
            class,
        }
    }

    /// How badly the checkpoint fits the class: all its faults, then the missing tensors alone.
    pub fn distance(&self) -> (usize, usize) {
        (self.missing.len() + self.misfits.len() + self.unused.len(), self.missing.len())
    }

    pub fn drops(&self, name: &str) -> bool {
        self.unused.iter().any(|(unused, _)| unused == name)
    }

    /// The stored names that the class does not read, and that may be needed.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        let unknown = self.unused.iter().filter(|(_, why)| *why == Unused::Unknown).map(|(name, _)| name.as_str());
        unknown.filter(|name| !self.of_other_classes.contains(*name))
    }

    /// Stops requiring the names that `is_spare`, since no output of the loader depends on them.
    pub fn do_without(&mut self, is_spare: impl Fn(&str) -> bool) {
        self.missing.retain(|name| !is_spare(name));
    }

    /// Why the checkpoint in `folder` does not load completely, except for the names that `is_excused`.
    pub fn faults(&self, folder: &str, is_excused: impl Fn(&str) -> bool) -> Vec<Finding> {
        let class = &self.class.name;
        let mut findings = Vec::new();
        let missing = self.missing.iter().map(String::as_str).filter(|name| !is_excused(name)).collect_vec();
        if !missing.is_empty() {
            let cause =
                self.cause_of(&missing).unwrap_or_else(|| "Save the model again, or correct config.json.".into());
            let (count, names) = (names::counted(missing.len(), "tensor"), names::summary(&missing));
            let message = format!(
                "{folder} lacks {count} that {class} needs, and would leave at a random start: {names}. {cause}"
            );
            findings.push(self.fault(Code::NotLoaded, message));
        }
        let misfits = self.misfits.iter().filter(|(name, _)| !is_excused(name));
        for group in names::group_by(misfits, |(_, how)| how) {
            let names = names::summary(&group.iter().map(|(name, _)| name.as_str()).collect_vec());
            findings.push(self.fault(Code::WrongShape, format!("{names} in {folder}: {}.", group[0].1)));
        }
        let unused = self.unused.iter().filter(|(name, _)| !is_excused(name));
        for group in names::group_by(unused, |(_, why)| why) {
            let names = names::summary(&group.iter().map(|(name, _)| name.as_str()).collect_vec());
            findings.extend(match &group[0].1 {
                Unused::NoRoom(keys) => Some(self.fault(
                    Code::NoRoom,
                    format!(
                        "{folder} holds {names}, which {class} drops: its config has no room for that layer{}. Correct \
                         config.json.",
                        self.by(keys)
                    ),
                )),
                Unused::Repeated => Some(Finding::broken(
                    Code::DuplicateName,
                    format!(
                        "{folder} holds {names} under a second name too, and {class} reads only one. Remove the other."
                    ),
                )),
                Unused::Dropped | Unused::Unknown => None,
            });
        }
        findings
    }

    /// A misfit between the tensors and the class, which proves nothing if the config chooses unknown modules.
    pub fn fault(&self, code: Code, message: String) -> Finding {
        let Some((key, word)) = self.class.unknown_choice() else { return Finding::broken(code, message) };
        let doubt = format!(
            "It is not known here which tensors {} has when {key} is {word:.40}, so this may be no fault. Name the \
             weights file to check the tensors alone.",
            self.class.name
        );
        Finding::error(code, format!("{message} {doubt}"))
    }

    /// Explains missing names by a prefix, a wrapper, or a tie that is turned off.
    fn cause_of(&self, missing: &[&str]) -> Option<String> {
        let (first, base) = (missing[0], &self.class.row().prefix);
        let bare = names::below(first, base).unwrap_or(first);
        let hidden = self.unknown().find(|name| names::ends_with(&names::unwrapped(name), bare));
        match hidden.map(|name| (name, names::wrappers(name).next())) {
            Some((name, Some(wrapper))) => {
                Some(format!("Its names keep the wrapper `{wrapper}`, as in {name}. Unwrap the model before saving."))
            }
            Some((name, None)) => {
                let prefix = name.strip_suffix(first).or(name.strip_suffix(bare))?;
                Some(format!(
                    "Its names have the prefix `{prefix}`, which the loader does not remove. Save them without it."
                ))
            }
            None if self.class.row().ties.iter().any(|(tied, kept, _)| [tied, kept].iter().any(|it| *it == first)) => {
                Some("Save it too or, if it was tied, set tie_word_embeddings to true.".to_owned())
            }
            None => {
                let unknown = self.unknown().collect_vec();
                (!unknown.is_empty())
                    .then(|| format!("It holds {}, which the loader does not read.", names::summary(&unknown)))
            }
        }
    }

    fn by(&self, keys: &[String]) -> String {
        by(&self.class.config, keys)
    }
}

/// Such as ` (num_hidden_layers is 2)`.
fn by(config: &Config, keys: &[String]) -> String {
    let stated =
        keys.iter().unique().filter_map(|key| Some(format!("{key} is {:.40}", config.value(key)?.to_string())));
    Some(stated.take(4).join(", ")).filter(|it| !it.is_empty()).map(|it| format!(" ({it})")).unwrap_or_default()
}

fn misfit(class: &Class, group: &Group, tensors: &[&Tensor]) -> Option<String> {
    let stored = || group.stored.iter().flatten().map(|&at| tensors[at]);
    if !stored().all(Tensor::is_readable) || !stored().map(|tensor| tensor.dtype).all_equal() {
        return None;
    }
    let lists = group.stored.iter().map(|list| list.iter().map(|&at| tensors[at].clone()).collect()).collect();
    let loaded = match mapping::apply(group.ops.as_ref()?, lists) {
        Ok(loaded) => loaded,
        Err(why) => return Some(format!("the loader cannot make {} of it and its kin: {why}", group.targets[0])),
    };
    group.targets.iter().zip(loaded.iter().flatten()).find_map(|(target, tensor)| {
        let Place::Tensor(sizes) = class.place(target) else { return None };
        let wrong =
            sizes.iter().zip(tensor.shape()).filter(|(size, length)| size.length.is_some_and(|it| it != **length));
        let wrong = wrong.map(|(size, _)| size).collect_vec();
        let needed = sizes.iter().map(|size| size.length.map_or("…".to_owned(), |it| it.to_string())).join(", ");
        let keys = wrong.iter().flat_map(|size| size.keys.clone()).collect_vec();
        let what = if group.ops.as_ref()?.is_empty() { "its shape is" } else { "with its kin it makes the shape" };
        (sizes.len() != tensor.shape().len() || !wrong.is_empty()).then(|| {
            format!("{what} {:?}, where {} needs [{needed}]{}", tensor.shape(), class.name, by(&class.config, &keys))
        })
    })
}

impl Class {
    /// The names tied to `name`, each with whether the tie is certain.
    fn tied_to(&self, name: &str) -> Vec<(String, bool)> {
        let mut ties = Vec::new();
        for part in &self.parts {
            for (tied, kept, when) in &part.row.ties {
                let numbered = |general: &str| {
                    let mut numbers = names::layer_numbers(name.strip_prefix(&part.module).unwrap_or_default());
                    let mut segments =
                        general.split('.').map(|it| if it == "#" { numbers.next().unwrap_or(it) } else { it });
                    part.module.clone() + &segments.join(".")
                };
                let holds = when.holds(&self.context(&part.place));
                ties.extend((holds != Some(false)).then(|| ([tied, kept].map(|it| numbered(it)), holds.is_some())));
            }
        }
        let mut found = vec![(name.to_owned(), true)];
        for at in 0.. {
            let Some((name, is_sure)) = found.get(at).cloned() else { break };
            for (ends, holds) in ties.iter().filter(|(ends, _)| ends.contains(&name)) {
                let new = ends.iter().find(|end| found.iter().all(|(known, _)| known != *end));
                found.extend(new.map(|end| (end.clone(), is_sure && *holds)));
            }
        }
        found.split_off(1)
    }
}
