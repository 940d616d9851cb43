//! The operations that turn the tensors of one layout into those of another. Rules and loaders both use them.

mod arrangement;
pub mod term;

use std::hash::{Hash, Hasher};

pub use arrangement::Arrangement;
use itertools::Itertools;
use samemodel_tensor::model::{Dims, Tensor};
use serde::{Deserialize, Serialize};

use crate::report::Step;

/// Lists of tensors, such as the gate and the up projections of each expert.
pub type Lists = Vec<Vec<Tensor>>;

/// Why an operation cannot be applied to the tensors.
pub type Misfit = String;

/// A constant that a rule states.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constant(f64);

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
    /// As in PyTorch, like the next variant.
    Permute(Vec<i64>),
    Reshape(Vec<i64>),
    /// Along this axis.
    SwapHalves(i64),
    Scale(Constant),
    Offset(Constant),
}

impl Op {
    pub fn step(&self, is_reverted: bool) -> Step {
        match (self, is_reverted) {
            (Self::Stack { .. } | Self::Concatenate { .. }, false) | (Self::Split { .. }, true) => Step::Concat,
            (Self::Stack { .. } | Self::Concatenate { .. } | Self::Split { .. }, _) => Step::Split,
            (Self::Transpose { .. } | Self::Permute(_), _) => Step::Transpose,
            (Self::Deinterleave { .. } | Self::SwapHalves(_), _) => Step::Permute,
            (Self::Reshape(_), _) => Step::Reshape,
            (Self::Scale(_), _) => Step::Scale,
            (Self::Offset(_), _) => Step::Offset,
        }
    }

    pub fn changes_values(&self) -> bool {
        matches!(self, Self::Scale(_) | Self::Offset(_))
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
            Self::Permute(_) | Self::Reshape(_) | Self::Scale(_) | Self::Offset(_) => Err("it cannot be undone".into()),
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

fn position(axis: i64, tensor: &Tensor) -> Result<usize, Misfit> {
    position_among(axis, tensor.shape().len())
}

fn position_among(axis: i64, rank: usize) -> Result<usize, Misfit> {
    let position = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
    position.ok().filter(|&position| position < rank).ok_or_else(|| format!("it has no axis {axis}"))
}

fn concatenated(parts: &[Tensor], axis: i64) -> Result<Tensor, Misfit> {
    let axis = position(axis, parts.first().ok_or("there is nothing to join")?)?;
    Tensor::concatenated(parts, axis).ok_or_else(|| {
        let parts = parts.iter().map(|part| format!("{} {:?}", part.dtype, part.shape())).dedup().take(4).join(", ");
        format!("{parts} cannot be joined along axis {axis}")
    })
}

fn split(whole: &Tensor, axis: i64, sizes: &[u64]) -> Result<Vec<Tensor>, Misfit> {
    let axis = position(axis, whole)?;
    let (length, total) = (whole.shape()[axis], sizes.iter().fold(0u64, |sum, &size| sum.saturating_add(size)));
    let Some(unit) = length.checked_div(total).filter(|unit| unit * total == length) else {
        return Err(format!("parts of {sizes:?} along axis {axis} do not make up {:?}", whole.shape()));
    };
    let starts = sizes.iter().scan(0, |next, &size| Some(std::mem::replace(next, *next + size)));
    Ok(starts.zip(sizes).map(|(start, size)| whole.slice(axis, start * unit, size * unit)).collect())
}

fn no_floats() -> Misfit {
    "it holds no floats".into()
}

/// A size of -1 is inferred, as in PyTorch.
fn reshaped(tensor: &Tensor, shape: &[i64]) -> Result<Tensor, Misfit> {
    let known =
        shape.iter().filter(|&&size| size != -1).fold(1u64, |product, &size| product.saturating_mul(size as u64));
    let size = |&size: &i64| if size == -1 { tensor.elements() / known.max(1) } else { size as u64 };
    let reshaped = tensor.reshaped(&shape.iter().map(size).collect_vec());
    reshaped.ok_or_else(|| format!("{:?} cannot be reshaped to {shape:?}", tensor.shape()))
}

pub fn stacked(parts: &[Tensor], axis: i64) -> Result<Tensor, Misfit> {
    let widened = |part: &Tensor| {
        let mut shape = Dims::from_slice(part.shape());
        shape.insert(position_among(axis, shape.len() + 1)?, 1);
        part.with_unit_axes(&shape).ok_or_else(|| Misfit::from("a part cannot be read"))
    };
    concatenated(&parts.iter().map(widened).collect::<Result<Vec<_>, _>>()?, axis)
}

fn unstacked(whole: &Tensor, axis: i64, count: usize) -> Result<Vec<Tensor>, Misfit> {
    let (axis, mut shape) = (position(axis, whole)?, Dims::from_slice(whole.shape()));
    let misfit = || format!("{:?} does not hold {count} parts along axis {axis}", whole.shape());
    if shape.remove(axis) != count as u64 {
        return Err(misfit());
    }
    (0..count as u64).map(|at| whole.slice(axis, at, 1).with_unit_axes(&shape).ok_or_else(misfit)).collect()
}

fn deinterleaved(tensor: &Tensor, axis: i64, groups: u64, inverse: bool) -> Result<Tensor, Misfit> {
    let mut order = (0..tensor.shape().len()).collect_vec();
    order.swap(0, position(axis, tensor)?);
    let rows = tensor.permuted(&order);
    let rows = if inverse { rows.interleaved(groups) } else { rows.deinterleaved(groups) };
    Ok(rows.ok_or_else(|| format!("{:?} does not make {groups} groups of pairs", tensor.shape()))?.permuted(&order))
}
