//! Converts stored tensor names and layouts to those that the loader creates in memory.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::names;

use super::class::{Class, Place};
use super::tables::{CONVERSIONS, Operation, Transform};
use crate::mapping::Op;

/// Buffers that older releases stored, whether or not a class still has them.
const OLD_BUFFERS: [&str; 5] = ["position_ids", "inv_freq", "masked_bias", "attn.bias", "attention.bias"];

/// Stored tensors that are converted together into one or more tensors in memory.
#[derive(Clone)]
pub struct Group {
    /// Lists of indices into the stored names, as `ops` take them.
    pub stored: Vec<Vec<usize>>,
    pub targets: Vec<String>,
    /// `None` for an unsupported conversion.
    pub ops: Option<Vec<Op>>,
    /// A table of renames or conversions applied, beyond the base model's prefix.
    pub is_converted: bool,
}

impl Group {
    /// Whether one stored tensor is loaded as it is.
    pub fn is_plain(&self) -> bool {
        self.ops.as_ref().is_some_and(Vec::is_empty)
    }
}

/// Why a stored tensor is not loaded.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Unused {
    /// The loader drops or recomputes it on purpose.
    Dropped,
    /// The config leaves out its layer or module, by these settings.
    NoRoom(Vec<String>),
    /// Another stored tensor is loaded under the same name.
    Repeated,
    Unknown,
}

#[derive(Clone, Default)]
pub struct Conversion {
    pub groups: Vec<Group>,
    /// Each with its index among the stored names.
    pub unused: Vec<(usize, Unused)>,
}

/// A transform, for the names in one module.
struct Scoped {
    /// The module's path below the base model, with its dot. `None` for the whole model.
    scope: Option<String>,
    transform: &'static Transform,
}

impl Scoped {
    /// The new name, and which of the transform's inputs this is.
    fn rename(&self, name: &str, base: &str) -> Option<(String, usize)> {
        let rest = match &self.scope {
            None => name,
            Some(scope) => {
                names::below(name, base).and_then(|it| it.strip_prefix(scope)).or(name.strip_prefix(scope))?
            }
        };
        let regex = self.transform.from.regex_for(rest)?;
        let found = regex.captures(rest).ok()??;
        let mut groups = regex.capture_names().enumerate().filter(|(at, _)| found.get(*at).is_some());
        let (at, input) = groups.find_map(|(at, name)| Some((at, name?.strip_prefix('g')?.parse().ok()?)))?;
        let new = self
            .transform
            .to
            .get(if self.transform.is_group { input } else { 0 })?
            .replace(r"\1", found.get(at + 1).map_or("", |it| it.as_str()));
        Some((name[..name.len() - rest.len()].to_owned() + &rest.replacen(found.get(0)?.as_str(), &new, 1), input))
    }
}

impl Class {
    /// Outer modules first. A table that an outer module has used is not used again inside it.
    fn transforms(&self) -> Vec<Scoped> {
        let of_parts = self.parts.iter().flat_map(|part| {
            part.row.conversions.iter().map(|(module, table)| (format!("{}{module}", part.module), table.as_str()))
        });
        // Use the config's own type, which for an alias differs from the class's usual one.
        let is_by_class = self.row().conversions.iter().any(|(module, table)| module.is_empty() && *table == self.name);
        let own = self.config.model_type().filter(|name| !is_by_class && CONVERSIONS.row(name).is_some());
        let of_parts = own
            .map(|name| (String::new(), name))
            .into_iter()
            .chain(of_parts.filter(|(module, _)| own.is_none() || !module.is_empty()));
        let mut tables: Vec<(String, &str)> = Vec::new();
        for (module, table) in of_parts.sorted_by_key(|(module, _)| module.len()) {
            let module = module.trim_end_matches('.');
            if !tables.iter().any(|(outer, used)| *used == table && names::below(module, outer).is_some()) {
                tables.push((module.to_owned(), table));
            }
        }
        tables.extend(self.config.model_type().map(|_| (String::new(), "legacy")));
        let scope = |module: &str| {
            let below = module.strip_prefix(&self.row().prefix).unwrap_or(module).trim_start_matches('.');
            (!module.is_empty()).then(|| if below.is_empty() { String::new() } else { format!("{below}.") })
        };
        let rows = tables.iter().filter_map(|(module, table)| Some((scope(module), CONVERSIONS.row(table)?)));
        rows.flat_map(|(scope, row)| row.iter().map(move |transform| Scoped { scope: scope.clone(), transform }))
            .collect()
    }

    /// `name`, with the base model's prefix removed or added if the class then has it.
    fn with_own_prefix(&self, name: String) -> (String, Place) {
        let base = &self.row().prefix;
        let others = [names::below(&name, base).map(str::to_owned), Some(format!("{base}.{name}"))];
        let all = others.into_iter().flatten().filter(|_| !base.is_empty()).chain([name]);
        let rank = |place: &Place| match place {
            Place::Tensor(_) => 0,
            Place::Undescribed => 1,
            Place::NoRoom(_) => 2,
            Place::Absent => 3,
        };
        let placed = all.map(|name| (self.place(&name), name)).collect_vec();
        // If the class has none of the candidates, keep the original name.
        let best =
            placed.iter().position_min_by_key(|(place, _)| rank(place)).filter(|&at| placed[at].0 != Place::Absent);
        let (place, name) = placed[best.unwrap_or(placed.len() - 1)].clone();
        (name, place)
    }

    /// Maps stored tensors of these names and shapes as the loader would.
    pub fn convert(&self, stored: &[(&str, &[u64])]) -> Conversion {
        let (transforms, base) = (self.transforms(), &self.row().prefix);
        let starts =
            |it: &Scoped| stored.iter().any(|(name, _)| it.rename(name, base).is_some_and(|(_, input)| input == 0));
        let active = transforms.iter().filter(|it| !it.transform.is_group || starts(it));
        let (converters, renames): (Vec<_>, Vec<_>) = active.partition(|it| !it.transform.ops.is_empty());
        let mut conversion = Conversion::default();
        let mut placed: HashMap<String, (String, Place)> = HashMap::default();
        let mut by_target: HashMap<String, usize> = HashMap::default();
        for at in (0..stored.len()).sorted_by_cached_key(|&at| names::natural_order(stored[at].0)) {
            let (original, shape) = stored[at];
            let renamed = renames
                .iter()
                .fold(original.to_owned(), |name, rename| rename.rename(&name, base).map_or(name, |(new, _)| new));
            let mut converter = converters.iter().find_map(|it| Some((it.transform, it.rename(&renamed, base)?)));
            let name = converter.as_ref().map_or(renamed, |(_, (name, _))| name.clone());
            let mut is_converted = name != original || converter.is_some();
            let (mut target, mut place) =
                placed.entry(name).or_insert_with_key(|it| self.with_own_prefix(it.clone())).clone();
            if !place.exists() && is_converted && self.place(original).exists() {
                ((target, place), converter, is_converted) = (self.with_own_prefix(original.to_owned()), None, false);
            }
            let is_understood = converter.iter().flat_map(|it| &it.0.ops).all(|op| !matches!(op, Operation::Unknown));
            if !place.exists() && is_understood {
                conversion.unused.push((at, self.why_unused(&target, shape, place)));
                continue;
            }
            let is_new = !by_target.contains_key(&target);
            let number = *by_target.entry(target.clone()).or_insert(conversion.groups.len());
            if is_new {
                let (targets, ops) = match &converter {
                    Some((transform, _)) => self.targets_and_ops(transform, target, shape),
                    None => (vec![target], Some(Vec::new())),
                };
                conversion.groups.push(Group { stored: Vec::new(), targets, ops, is_converted });
            }
            let group = &mut conversion.groups[number];
            let joins = |op: &Op| matches!(op, Op::Stack { .. } | Op::Concatenate { .. });
            if !is_new && (converter.is_none() || group.ops.as_ref().is_some_and(|ops| !ops.iter().any(joins))) {
                conversion.unused.push((at, Unused::Repeated));
                continue;
            }
            let input = converter.map_or(0, |(_, (_, input))| input);
            group.stored.resize(group.stored.len().max(input + 1), Vec::new());
            group.stored[input].push(at);
        }
        conversion.groups.iter_mut().for_each(|group| group.stored.retain(|list| !list.is_empty()));
        conversion
    }

    fn why_unused(&self, name: &str, shape: &[u64], place: Place) -> Unused {
        let rows = || self.parts.iter().map(|part| part.row);
        let mut buffers = rows().flat_map(|row| &row.buffers).map(String::as_str).chain(OLD_BUFFERS);
        // A causal mask has four axes, and a learned bias one.
        let is_buffer =
            buffers.any(|ending| names::ends_with(name, ending) && (!name.ends_with(".bias") || shape.len() > 1));
        let is_ignored = || rows().flat_map(|row| &row.unread).any(|pattern| pattern.is_in(name));
        match place {
            // A pattern for masks may also match the weights of a layer that the config lacks.
            Place::NoRoom(keys) if !is_ignored() => Unused::NoRoom(keys),
            _ if is_buffer || is_ignored() => Unused::Dropped,
            _ => Unused::Unknown,
        }
    }

    fn targets_and_ops(&self, transform: &Transform, first: String, shape: &[u64]) -> (Vec<String>, Option<Vec<Op>>) {
        let targets = match first.split_once(&transform.to[0]) {
            Some((before, after)) => transform.to.iter().map(|target| format!("{before}{target}{after}")).collect(),
            None => vec![first],
        };
        let lengths = |target: &String| match self.place(target) {
            Place::Tensor(sizes) => sizes.iter().map(|size| size.length).collect::<Option<Vec<_>>>(),
            _ => None,
        };
        let op = |operation: &Operation| {
            Some(match operation {
                &Operation::Stack(axis) => Some(Op::Stack { axis }),
                &Operation::Concatenate(axis) => Some(Op::Concatenate { axis }),
                &Operation::Split(axis) => {
                    let along =
                        |lengths: Vec<u64>| lengths.get(axis.rem_euclid(lengths.len().max(1) as i64) as usize).copied();
                    let sizes: Option<Vec<_>> = targets.iter().map(|target| along(lengths(target)?)).collect();
                    Some(Op::Split { axis, sizes: sizes.unwrap_or_else(|| vec![1; targets.len()]) })
                }
                &Operation::Transpose { axes, if_needed } => {
                    (!if_needed || lengths(&targets[0])? != shape).then_some(Op::Transpose { axes })
                }
                &Operation::Interleave { axis, inverse } => {
                    Some(Op::Deinterleave { axis, groups: 1, inverse, only: None })
                }
                Operation::Rotary { config, inverse, only } => {
                    let heads = |place: &str| self.config.value(&format!("{place}num_attention_heads"))?.as_u64();
                    let groups = config.as_ref().and_then(|place| heads(&format!("{place}."))).or_else(|| heads(""))?;
                    let picks = |only: &Vec<String>| {
                        targets.iter().map(|target| only.iter().any(|part| target.contains(part))).collect()
                    };
                    Some(Op::Deinterleave { axis: 0, groups, inverse: *inverse, only: only.as_ref().map(picks) })
                }
                Operation::Unknown => return None,
            })
        };
        let ops = transform.ops.iter().map(op).collect::<Option<Vec<_>>>();
        (targets, ops.map(|ops| ops.into_iter().flatten().collect()))
    }
}
