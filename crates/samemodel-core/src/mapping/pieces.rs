//! Cuts, joins and reorders lazy tensors, or says why their shapes do not allow it.

use itertools::Itertools;
use samemodel_tensor::model::{Dims, Tensor};

use super::Misfit;

/// Bounds the work, since each group adds a piece to every resulting tensor.
const MOST_GROUPS: u64 = 4096;

pub fn position(axis: i64, tensor: &Tensor) -> Result<usize, Misfit> {
    position_among(axis, tensor.shape().len())
}

fn position_among(axis: i64, rank: usize) -> Result<usize, Misfit> {
    let position = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
    position.ok().filter(|&position| position < rank).ok_or_else(|| format!("it has no axis {axis}"))
}

pub fn concatenated(parts: &[Tensor], axis: i64) -> Result<Tensor, Misfit> {
    let axis = position(axis, parts.first().ok_or("there is nothing to join")?)?;
    Tensor::concatenated(parts, axis).ok_or_else(|| {
        let parts = parts.iter().map(|part| format!("{} {:?}", part.dtype, part.shape())).dedup().take(4).join(", ");
        format!("{parts} cannot be joined along axis {axis}")
    })
}

pub fn split(whole: &Tensor, axis: i64, sizes: &[u64]) -> Result<Vec<Tensor>, Misfit> {
    let axis = position(axis, whole)?;
    let (length, total) = (whole.shape()[axis], sizes.iter().fold(0u64, |sum, &size| sum.saturating_add(size)));
    let Some(unit) = length.checked_div(total).filter(|unit| unit * total == length) else {
        return Err(format!("parts of {sizes:?} along axis {axis} do not make up {:?}", whole.shape()));
    };
    let starts = sizes.iter().scan(0, |next, &size| Some(std::mem::replace(next, *next + size)));
    Ok(starts.zip(sizes).map(|(start, size)| whole.slice(axis, start * unit, size * unit)).collect())
}

/// `whole` is `groups` runs, each with a slice of every part in the proportions of `sizes`. Returns the parts.
pub fn ungrouped(whole: &Tensor, axis: i64, groups: u64, sizes: &[u64]) -> Result<Vec<Tensor>, Misfit> {
    let runs: Vec<_> = equal_runs(whole, axis, groups)?.iter().map(|run| split(run, axis, sizes)).try_collect()?;
    let part = |at: usize| match &runs[..] {
        [only] => Ok(only[at].clone()),
        runs => concatenated(&runs.iter().map(|run| run[at].clone()).collect_vec(), axis),
    };
    (0..sizes.len()).map(part).collect()
}

/// The inverse of `ungrouped`.
pub fn grouped(parts: &[Tensor], axis: i64, groups: u64) -> Result<Tensor, Misfit> {
    let runs: Vec<_> = parts.iter().map(|part| equal_runs(part, axis, groups)).try_collect()?;
    let in_order = (0..groups as usize).flat_map(|group| runs.iter().map(move |runs| runs[group].clone()));
    concatenated(&in_order.collect_vec(), axis)
}

fn equal_runs(whole: &Tensor, axis: i64, groups: u64) -> Result<Vec<Tensor>, Misfit> {
    if groups > MOST_GROUPS {
        return Err(format!("it has more than {MOST_GROUPS} groups"));
    }
    split(whole, axis, &vec![1; groups as usize])
}

/// A size of -1 is inferred, as in PyTorch.
pub fn reshaped(tensor: &Tensor, shape: &[i64]) -> Result<Tensor, Misfit> {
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

pub fn unstacked(whole: &Tensor, axis: i64, count: usize) -> Result<Vec<Tensor>, Misfit> {
    let (axis, mut shape) = (position(axis, whole)?, Dims::from_slice(whole.shape()));
    let misfit = || format!("{:?} does not hold {count} parts along axis {axis}", whole.shape());
    if shape.remove(axis) != count as u64 {
        return Err(misfit());
    }
    (0..count as u64).map(|at| whole.slice(axis, at, 1).with_unit_axes(&shape).ok_or_else(misfit)).collect()
}

pub fn deinterleaved(tensor: &Tensor, axis: i64, groups: u64, inverse: bool) -> Result<Tensor, Misfit> {
    let mut order = (0..tensor.shape().len()).collect_vec();
    order.swap(0, position(axis, tensor)?);
    let rows = tensor.permuted(&order);
    let rows = if inverse { rows.interleaved(groups) } else { rows.deinterleaved(groups) };
    Ok(rows.ok_or_else(|| format!("{:?} does not make {groups} groups of pairs", tensor.shape()))?.permuted(&order))
}
