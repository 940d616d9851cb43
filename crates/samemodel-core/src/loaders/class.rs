//! Computes which tensors a model class has under a given config.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use samemodel_base::names;
use serde_json::Value;

use super::formula::{Context, Formula};
use super::tables::{CLASSES, ClassRow, MODULES, Member};
use crate::settings::{Config, TYPES};

/// Bounds the work, since a config may specify any number of layers and nested models.
const MOST_STEPS: u64 = 2_000_000;
const MOST_MISSING: usize = 10_000;
const MOST_NESTED_MODELS: usize = 64;

#[derive(Clone)]
pub struct Class {
    pub name: String,
    pub config: Config,
    /// The class itself, then its nested classes.
    pub parts: Vec<Part>,
}

#[derive(Clone)]
pub struct Part {
    /// The paths of its module and of its config. Each is empty or ends with a dot.
    pub module: String,
    pub place: String,
    pub row: &'static ClassRow,
}

/// Whether and how a class has a tensor of some name.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Tensor(Vec<Size>),
    /// It is in a part that the tables do not describe.
    Undescribed,
    /// The class has such a tensor, but not under these settings.
    NoRoom(Vec<String>),
    Absent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    pub length: Option<u64>,
    pub keys: Vec<String>,
}

impl Place {
    pub fn exists(&self) -> bool {
        matches!(self, Self::Tensor(_) | Self::Undescribed)
    }
}

impl Class {
    pub fn new(name: &str, config: &Config) -> Option<Self> {
        let whole = Part { module: String::new(), place: String::new(), row: CLASSES.row(name)? };
        let mut class = Self { name: names::last_segment(name).to_owned(), config: config.clone(), parts: Vec::new() };
        let mut parts = vec![whole.clone()];
        find_parts(&whole.row.tensors, "", &class.context(""), &mut parts);
        class.parts = parts;
        Some(class)
    }

    pub fn row(&self) -> &'static ClassRow {
        self.parts[0].row
    }

    pub fn context(&self, place: &str) -> Context<'_> {
        Context { config: &self.config, place: place.to_owned(), indexes: Vec::new() }
    }

    /// A setting and its word, if that may choose modules which the tables do not describe.
    pub fn unknown_choice(&self) -> Option<(String, String)> {
        self.parts.iter().find_map(|part| other_word(&part.row.choices, &self.context(&part.place)))
    }

    pub fn place(&self, name: &str) -> Place {
        let (mut member, mut context, mut segments) = (&self.row().tensors, self.context(""), name.split('.'));
        let mut refusing: Option<Vec<String>> = None;
        let refuse = |formula: &Formula, context: &Context| Some(formula.keys(context).unique().collect());
        for _ in 0..name.len() + MOST_NESTED_MODELS {
            member = match member {
                Member::Tensor(_) if segments.next().is_some() => break,
                Member::Tensor(sizes) => {
                    let size =
                        |size: &Formula| Size { length: size.size(&context), keys: size.keys(&context).collect() };
                    return refusing.map_or_else(|| Place::Tensor(sizes.iter().map(size).collect()), Place::NoRoom);
                }
                Member::Module(row) => match MODULES.row(row) {
                    Some(members) if let Some(member) = segments.next().and_then(|name| members.get(name)) => member,
                    Some(_) => break,
                    None => return refusing.map_or(Place::Undescribed, Place::NoRoom),
                },
                Member::Conditional { when, is } => {
                    if when.holds(&context) == Some(false) {
                        refusing = refusing.or_else(|| refuse(when, &context));
                    }
                    is
                }
                Member::List { count, each } => {
                    let Some(index) = segments.next().and_then(index_in) else { break };
                    if count.size(&context).is_some_and(|count| index >= count) {
                        refusing = refusing.or_else(|| refuse(count, &context));
                    }
                    context.indexes.push(index);
                    each
                }
                Member::ByWords { words, usual, other } => other_word(words, &context).map_or(usual, |_| other),
                Member::Model { auto, config } => {
                    let Some(row) = enter(auto, config, &mut context) else { return Place::Undescribed };
                    &row.tensors
                }
            };
        }
        Place::Absent
    }

    /// The shape of the tensor of that name, if the config settles it.
    pub fn shape(&self, name: &str) -> Option<samemodel_tensor::model::Dims> {
        let Place::Tensor(sizes) = self.place(name) else { return None };
        sizes.iter().map(|size| size.length).collect()
    }

    /// The tensors that the class requires and that are not in `present`.
    pub fn missing(&self, present: &BTreeSet<&str>) -> Vec<String> {
        let mut search = Search { present, missing: Vec::new(), steps: 0 };
        search.visit(&self.row().tensors, "", &self.context(""));
        search.missing
    }
}

/// The first of these settings that holds a word beyond its own, and that word.
fn other_word(words: &BTreeMap<String, Vec<String>>, context: &Context) -> Option<(String, String)> {
    words.iter().find_map(|(key, known)| {
        let key = format!("{}{key}", context.place);
        let value = context.config.value(&key)?;
        let held = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let word = held.iter().filter_map(Value::as_str).find(|word| known.iter().all(|it| it != word))?;
        Some((key, word.to_owned()))
    })
}

/// Parses an index as PyTorch writes it, without a sign or leading zeros.
fn index_in(segment: &str) -> Option<u64> {
    segment.parse().ok().filter(|index: &u64| index.to_string() == segment)
}

/// The class that an Auto class builds from the config at `place`, to which `context` moves.
fn enter(auto: &str, place: &str, context: &mut Context) -> Option<&'static ClassRow> {
    context.place += place;
    context.indexes.clear();
    let model_type = context.config.value(&format!("{}model_type", context.place))?;
    CLASSES.row(TYPES.row(model_type.as_str()?)?.autos.get(auto)?)
}

fn find_parts(member: &Member, path: &str, context: &Context, parts: &mut Vec<Part>) {
    match member {
        Member::Module(row) => {
            for (name, member) in MODULES.row(row).into_iter().flatten() {
                find_parts(member, &format!("{path}{name}."), context, parts);
            }
        }
        Member::Conditional { when, is } if when.holds(context) != Some(false) => find_parts(is, path, context, parts),
        Member::Model { auto, config } if parts.len() < MOST_NESTED_MODELS => {
            let mut context = context.clone();
            if let Some(row) = enter(auto, config, &mut context) {
                parts.push(Part { module: path.to_owned(), place: context.place.clone(), row });
                find_parts(&row.tensors, path, &context, parts);
            }
        }
        _ => {}
    }
}

struct Search<'a> {
    present: &'a BTreeSet<&'a str>,
    missing: Vec<String>,
    steps: u64,
}

impl Search<'_> {
    /// `path` ends with a dot, unless it is empty.
    fn visit(&mut self, member: &Member, path: &str, context: &Context) {
        self.steps += 1;
        let name = path.trim_end_matches('.');
        match member {
            _ if self.is_spent() || path.matches('.').count() > MOST_NESTED_MODELS => {}
            Member::Tensor(_) => self.missing.extend((!self.present.contains(name)).then(|| name.to_owned())),
            Member::Module(row) => {
                for (name, member) in MODULES.row(row).into_iter().flatten() {
                    self.visit(member, &format!("{path}{name}."), context);
                }
            }
            // A conditional module may be absent, but if present it must be complete.
            Member::Conditional { when, is } => {
                if when.holds(context).unwrap_or_else(|| self.below(path).next().is_some()) {
                    self.visit(is, path, context);
                }
            }
            Member::ByWords { words, usual, other } => {
                self.visit(other_word(words, context).map_or(usual, |_| other), path, context);
            }
            Member::List { count, each } => {
                let stored = || self.below(path).filter_map(|rest| index_in(rest.split('.').next()?)).max();
                let count = count.size(context).or_else(|| Some(stored()?.saturating_add(1))).unwrap_or(0);
                let mut context = context.clone();
                for index in 0..count {
                    if self.is_spent() {
                        break;
                    }
                    context.indexes.push(index);
                    self.visit(each, &format!("{path}{index}."), &context);
                    context.indexes.pop();
                }
            }
            Member::Model { auto, config } => {
                let mut context = context.clone();
                if let Some(row) = enter(auto, config, &mut context) {
                    self.visit(&row.tensors, path, &context);
                }
            }
        }
    }

    fn is_spent(&self) -> bool {
        self.steps > MOST_STEPS || self.missing.len() > MOST_MISSING
    }

    /// What follows `path` in each name that starts with it.
    fn below(&self, path: &str) -> impl Iterator<Item = &str> {
        self.present
            .range::<str, _>((std::ops::Bound::Included(path), std::ops::Bound::Unbounded))
            .map_while(move |name| name.strip_prefix(path))
    }
}
