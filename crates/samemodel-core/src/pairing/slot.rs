//! Defines `Slot`, an item with the state that pairing keeps for it.

use std::borrow::Cow;
use std::fmt;
use std::ops::{Index, IndexMut};

use itertools::Itertools;
use samemodel_base::{glob, names};
use samemodel_tensor::model::{Adjustment, Item, Tensor, Value};

use super::Policy;
use crate::report::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Source,
    Export,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Source, Self::Export];

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }

    /// Orders this side's value and the other side's as source, then export.
    pub fn first_then_other<T>(self, ours: T, theirs: T) -> [T; 2] {
        if self == Self::Source { [ours, theirs] } else { [theirs, ours] }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["source", "export"][*self])
    }
}

impl<T> Index<Side> for [T; 2] {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

impl<T> IndexMut<Side> for [T; 2] {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self[side as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Required,
    /// Compared if the other side has it, and otherwise not counted.
    Optional,
    /// Weights outside the chosen set. They must be accounted for, but their names belong to another scope.
    OtherWeights,
}

#[derive(Clone, Copy)]
pub struct Slot<'m> {
    pub item: &'m Item,
    /// Relative to the part of the model that is in use.
    pub name: &'m str,
    /// The leading part of `name` that is the path of a container.
    pub container: &'m str,
    pub role: Role,
    pub ignored: bool,
    pub may_be_missing: bool,
    /// The loader drops or recomputes it, so the other side need not have it.
    pub is_dropped_on_loading: bool,
}

impl<'m> Slot<'m> {
    /// `name` is a tail of the item's name.
    pub fn new(item: &'m Item, name: &'m str, policy: &Policy) -> Self {
        let container = item.container().get(item.name.len().saturating_sub(name.len())..).unwrap_or_default();
        let role = if item.incidental { Role::Optional } else { Role::Required };
        let slot =
            Self { item, name, container, role, ignored: false, may_be_missing: false, is_dropped_on_loading: false };
        let ignored = slot.matches(policy.ignore)
            || slot.matches(policy.rules.ignore())
            || policy.is_whole && super::training_state::is_timing_or_path(&item.name);
        Self { ignored, may_be_missing: item.may_be_missing || slot.matches(policy.allow_missing), ..slot }
    }

    /// The ways in which a user may write this name.
    pub fn spellings(&self) -> impl Iterator<Item = Cow<'m, str>> + use<'m> {
        let (name, path) = (self.name, self.item.name.as_str());
        let names = [Some(name), (path != name).then_some(path)].into_iter().flatten();
        names.chain(self.item.name_parts()).flat_map(|name| {
            let unwrapped = names::unwrapped(name);
            [Some(name.into()), (unwrapped != name).then_some(unwrapped)].into_iter().flatten()
        })
    }

    pub fn matches(&self, patterns: &[String]) -> bool {
        !patterns.is_empty()
            && self.spellings().any(|name| patterns.iter().any(|pattern| glob::matches(pattern, &name)))
    }
}

/// What an export's value should be.
pub enum Expected<'m> {
    AsStored(&'m Item),
    /// Transposed, split or joined by a rule.
    Arranged(Box<(Value, Option<Adjustment>)>),
    /// Derived from the export and compared with the source, since a fold cannot be inverted.
    Reversed(Box<(Value, Option<Adjustment>)>),
    /// Laid out as a format requires.
    Converted(Box<Converted>),
}

pub struct Converted {
    pub value: Value,
    pub adjustment: Option<Adjustment>,
    pub mistakes: Vec<Mistake>,
}

/// What the export would hold after one known mistake.
pub struct Mistake {
    pub tensor: Tensor,
    pub cause: Cause,
    pub remark: String,
}

impl Expected<'_> {
    /// Applies `arrange` to the slots' tensors, and to the rounding allowance of any computed step.
    pub fn arranged(
        from: &[Slot],
        arrange: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>, String>,
    ) -> Result<Vec<Self>, String> {
        let tensors =
            from.iter().map(|slot| slot.item.tensor().ok_or_else(|| format!("{} is not a tensor", slot.name)));
        let sources: Vec<_> = tensors.try_collect()?;
        let values = arrange(&sources)?;
        let mut adjustments = Vec::new();
        if let Some(first) = from.iter().find_map(|slot| slot.item.adjustment.as_deref()) {
            let of_each = from.iter().zip(&sources).map(|(slot, &tensor)| {
                slot.item.adjustment.as_deref().cloned().unwrap_or_else(|| Adjustment::none(first.step, tensor))
            });
            let of_each: Vec<_> = of_each.collect();
            let arranged = |part: fn(&Adjustment) -> &Tensor| arrange(&of_each.iter().map(part).collect_vec());
            let parts = arranged(|it| &it.slack)?.into_iter().zip(arranged(|it| &it.original)?);
            adjustments.extend(parts.map(|(slack, original)| Adjustment { step: first.step, slack, original }));
        }
        let mut adjustments = adjustments.into_iter();
        Ok(values
            .into_iter()
            .map(|value| Self::Arranged(Box::new((Value::Tensor(value), adjustments.next()))))
            .collect())
    }

    pub fn value(&self) -> &Value {
        match self {
            Self::AsStored(item) => &item.value,
            Self::Arranged(arranged) | Self::Reversed(arranged) => &arranged.0,
            Self::Converted(converted) => &converted.value,
        }
    }

    pub fn adjustment(&self) -> Option<&Adjustment> {
        match self {
            Self::AsStored(item) => item.adjustment.as_deref(),
            Self::Arranged(arranged) | Self::Reversed(arranged) => arranged.1.as_ref(),
            Self::Converted(converted) => converted.adjustment.as_ref(),
        }
    }

    pub fn mistakes(&self) -> &[Mistake] {
        if let Self::Converted(converted) = self { &converted.mistakes } else { &[] }
    }
}
