//! The operations that turn the tensors of one layout into those of another. Rules, transformers' conversions
//! and GGUF architectures all use them.

mod arrangement;
mod pattern;
mod pieces;
pub mod term;
mod values;

use std::hash::{Hash, Hasher};

pub use arrangement::Arrangement;
use itertools::Itertools;
pub use pattern::Pattern;
pub use pieces::stacked;
use pieces::{concatenated, deinterleaved, grouped, position, reshaped, split, ungrouped, unstacked};
use samemodel_tensor::model::{FloatFormat, Tensor, squeezed};
use serde::{Deserialize, Serialize};

use crate::report::Step;

/// Lists of tensors, such as the gate and the up projections of each expert.
pub type Lists = Vec<Vec<Tensor>>;

/// Why an operation cannot be applied to the tensors.
pub type Misfit = String;

/// A constant that an operation adds or multiplies by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constant(f64);

impl From<f64> for Constant {
    fn from(value: f64) -> Self {
        Self(value)
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A negative axis counts from the last. Those that serde does not skip are the `steps` of a rules file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    /// Each list becomes one tensor, along a new axis.
    #[serde(skip)]
    Stack {
        axis: i64,
    },
    /// All tensors become one.
    #[serde(skip)]
    Concatenate {
        axis: i64,
    },
    /// One tensor becomes several, in the proportions of `sizes`.
    #[serde(skip)]
    Split {
        axis: i64,
        sizes: Vec<u64>,
    },
    #[serde(skip)]
    Transpose {
        axes: [i64; 2],
    },
    /// Within each group, the even positions go before the odd ones. `only` picks the lists, if not all.
    #[serde(rename = "rotary")]
    Deinterleave {
        #[serde(default)]
        axis: i64,
        #[serde(rename = "heads")]
        groups: u64,
        #[serde(default)]
        inverse: bool,
        #[serde(skip)]
        only: Option<Vec<bool>>,
    },
    /// The tensor is `groups` runs, each with a slice of every part in the proportions of `sizes`. Each part becomes
    /// one run.
    #[serde(skip)]
    Regroup {
        axis: i64,
        groups: u64,
        sizes: Vec<u64>,
    },
    /// Each list goes through its own operations, which leave it one list.
    #[serde(skip)]
    Each(Vec<Vec<Op>>),
    /// Removes the axes of length one.
    #[serde(skip)]
    Squeeze,
    /// Removes this many of the first rows.
    #[serde(skip)]
    DropRows(u64),
    /// As in PyTorch, like the next variant.
    Permute(Vec<i64>),
    Reshape(Vec<i64>),
    /// Along this axis.
    SwapHalves(i64),
    Scale(Constant),
    Offset(Constant),
    /// -exp(x).
    #[serde(skip)]
    NegatedExp,
}

impl Op {
    /// Interleaves the two halves of each head's rows.
    pub fn interleave(heads: u64) -> Self {
        Self::Deinterleave { axis: 0, groups: heads, inverse: true, only: None }
    }

    /// The steps that a report names for it.
    pub fn steps(&self, is_reverted: bool) -> Vec<Step> {
        match self {
            Self::Each(lists) => lists.iter().flatten().flat_map(|op| op.steps(is_reverted)).collect(),
            _ => vec![self.step(is_reverted)],
        }
    }

    pub fn step(&self, is_reverted: bool) -> Step {
        match (self, is_reverted) {
            (Self::Stack { .. } | Self::Concatenate { .. }, false) | (Self::Split { .. }, true) => Step::Concat,
            (Self::Stack { .. } | Self::Concatenate { .. } | Self::Split { .. }, _) => Step::Split,
            (Self::Transpose { .. } | Self::Permute(_), _) => Step::Transpose,
            (Self::Deinterleave { .. } | Self::SwapHalves(_) | Self::Regroup { .. } | Self::Each(_), _) => {
                Step::Permute
            }
            (Self::Reshape(_) | Self::Squeeze, _) => Step::Reshape,
            (Self::DropRows(_), _) => Step::Split,
            (Self::Scale(_), _) => Step::Scale,
            (Self::Offset(_), _) => Step::Offset,
            (Self::NegatedExp, _) => Step::Exp,
        }
    }

    fn apply(&self, lists: &Lists) -> Result<Lists, Misfit> {
        let all = || lists.iter().flatten();
        match self {
            Self::Stack { axis } => lists.iter().map(|list| Ok(vec![stacked(list, *axis)?])).collect(),
            Self::Concatenate { axis } => Ok(vec![vec![concatenated(&all().cloned().collect_vec(), *axis)?]]),
            Self::Split { axis, sizes } => {
                let whole = all().exactly_one().map_err(|_| "only one tensor can be split")?;
                Ok(split(whole, *axis, sizes)?.into_iter().map(|part| vec![part]).collect())
            }
            Self::Transpose { axes } => each(lists, |_, tensor| {
                let mut order = (0..tensor.shape().len()).collect_vec();
                order.swap(position(axes[0], tensor)?, position(axes[1], tensor)?);
                Ok(tensor.permuted(&order))
            }),
            Self::Deinterleave { axis, groups, inverse, only } => each(lists, |at, tensor| match only {
                Some(only) if only.get(at) == Some(&false) => Ok(tensor.clone()),
                _ => deinterleaved(tensor, *axis, *groups, *inverse),
            }),
            Self::Regroup { axis, groups, sizes } => {
                each(lists, |_, tensor| concatenated(&ungrouped(tensor, *axis, *groups, sizes)?, *axis))
            }
            Self::Each(all) => {
                let made = all.iter().zip(lists).map(|(ops, list)| Ok(apply(ops, vec![list.clone()])?.concat()));
                made.collect()
            }
            Self::Squeeze => each(lists, |_, tensor| in_shape(tensor, &squeezed(tensor.shape()))),
            &Self::DropRows(count) => each(lists, |_, tensor| {
                let kept = tensor.shape().first().and_then(|rows| rows.checked_sub(count));
                Ok(tensor.slice(0, count, kept.ok_or_else(|| format!("it has fewer than {count} rows"))?))
            }),
            Self::NegatedExp => each(lists, |_, tensor| Ok(self.computed(tensor, false, FloatFormat::F32).0)),
            Self::Permute(axes) => each(lists, |_, tensor| {
                let order: Vec<_> = axes.iter().map(|&axis| position(axis, tensor)).try_collect()?;
                let is_whole = order.len() == tensor.shape().len() && order.iter().all_unique();
                is_whole.then(|| tensor.permuted(&order)).ok_or_else(|| format!("{axes:?} is no order of its axes"))
            }),
            Self::Reshape(shape) => each(lists, |_, tensor| reshaped(tensor, shape)),
            Self::SwapHalves(axis) => each(lists, |_, tensor| {
                concatenated(&split(tensor, *axis, &[1, 1])?.into_iter().rev().collect_vec(), *axis)
            }),
            Self::Scale(Constant(factor)) => each(lists, |_, tensor| tensor.affine(*factor, 0.0).ok_or_else(no_floats)),
            Self::Offset(Constant(term)) => each(lists, |_, tensor| tensor.affine(1.0, *term).ok_or_else(no_floats)),
        }
    }

    /// The inverse of `apply`. The result has the shapes of `like`.
    fn revert(&self, lists: &Lists, like: &Lists) -> Result<Lists, Misfit> {
        let in_lists = |mut parts: std::vec::IntoIter<Tensor>| {
            like.iter().map(|list| parts.by_ref().take(list.len()).collect()).collect()
        };
        let only = || lists.iter().flatten().exactly_one().map_err(|_| "only one tensor can be split");
        match self {
            Self::Stack { axis } => {
                lists.iter().flatten().zip(like).map(|(whole, like)| unstacked(whole, *axis, like.len())).collect()
            }
            Self::Concatenate { axis } => {
                let size = |part: &Tensor| Ok::<_, Misfit>(part.shape()[position(*axis, part)?]);
                let sizes: Vec<_> = like.iter().flatten().map(size).try_collect()?;
                Ok(in_lists(split(only()?, *axis, &sizes)?.into_iter()))
            }
            Self::Split { axis, .. } => Self::Concatenate { axis: *axis }.apply(lists),
            Self::Transpose { .. } | Self::SwapHalves(_) => self.apply(lists),
            Self::Regroup { axis, groups, sizes } => {
                each(lists, |_, tensor| grouped(&split(tensor, *axis, sizes)?, *axis, *groups))
            }
            Self::Each(all) => (all.iter().zip(lists).zip(like))
                .map(|((ops, list), like)| Ok(revert(ops, vec![list.clone()], &vec![like.clone()])?.concat()))
                .collect(),
            Self::Permute(axes) => {
                let back = (0..axes.len() as i64).sorted_by_key(|&at| axes[at as usize].rem_euclid(axes.len() as i64));
                Self::Permute(back.collect()).apply(lists)
            }
            // Nothing says what those rows were.
            &Self::DropRows(count) => each(lists, |at, tensor| {
                let dropped = like[at][0].slice(0, 0, count);
                concatenated(&[dropped.cast(tensor.dtype).unwrap_or(dropped), tensor.clone()], 0)
            }),
            // Any other shape would be reshaped too, and so pass for the right one.
            Self::Reshape(_) | Self::Squeeze => {
                let made = self.apply(like)?;
                each(lists, |at, tensor| match made[at][0].shape() {
                    shape if shape == tensor.shape() => in_shape(tensor, like[at][0].shape()),
                    shape => Err(format!("{:?} is not {shape:?}", tensor.shape())),
                })
            }
            Self::Scale(_) | Self::Offset(_) | Self::NegatedExp => {
                each(lists, |_, tensor| Ok(self.computed(tensor, true, FloatFormat::F32).0))
            }
            Self::Deinterleave { axis, groups, inverse, only } => {
                Self::Deinterleave { axis: *axis, groups: *groups, inverse: !inverse, only: only.clone() }.apply(lists)
            }
        }
    }
}

pub fn apply(ops: &[Op], lists: Lists) -> Result<Lists, Misfit> {
    ops.iter().try_fold(lists, |lists, op| op.apply(&lists))
}

/// The tensors that `ops` turn into `lists`, in the shapes of `like`.
pub fn revert(ops: &[Op], lists: Lists, like: &Lists) -> Result<Lists, Misfit> {
    let Some((first, rest)) = ops.split_first() else { return Ok(lists) };
    first.revert(&revert(rest, lists, &first.apply(like)?)?, like)
}

fn each(lists: &Lists, change: impl Fn(usize, &Tensor) -> Result<Tensor, Misfit>) -> Result<Lists, Misfit> {
    lists.iter().enumerate().map(|(at, list)| list.iter().map(|tensor| change(at, tensor)).collect()).collect()
}

fn in_shape(tensor: &Tensor, shape: &[u64]) -> Result<Tensor, Misfit> {
    tensor.reshaped(shape).ok_or_else(|| format!("{:?} cannot be reshaped to {shape:?}", tensor.shape()))
}

fn no_floats() -> Misfit {
    "it holds no floats".into()
}
