//! Applies a rule's steps, concatenation and split to its source tensors.

use itertools::Itertools;
use samemodel_tensor::model::Tensor;

use super::{Misfit, Op, concatenated, position, split, stacked, unstacked};

/// Bounds the work, since each group adds a piece to every resulting tensor.
const MOST_GROUPS: u64 = 4096;

/// The fields apply in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arrangement {
    pub transpose: bool,
    /// Applied to each source.
    pub steps: Vec<Op>,
    /// The axis of the concatenation and the split. A negative one counts from the last.
    pub axis: i64,
    /// Stack along a new `axis` instead of concatenating.
    pub stack: bool,
    /// The joined tensor consists of this many groups, each with a slice of every part.
    pub groups: Option<u64>,
}

impl Arrangement {
    pub fn along(axis: i64) -> Self {
        Self { axis, ..Self::default() }
    }

    /// Returns one tensor for each export, or why that is impossible. A split must consume all of the source.
    pub fn apply(&self, sources: &[&Tensor], export_shapes: &[&[u64]]) -> Result<Vec<Tensor>, Misfit> {
        if let Some(unread) = sources.iter().find(|tensor| !tensor.is_readable()) {
            return Ok(vec![(*unread).clone(); export_shapes.len()]);
        }
        let turned = sources.iter().map(|&tensor| if self.transpose { tensor.transposed() } else { tensor.clone() });
        let mut parts = super::apply(&self.steps, vec![turned.collect()])?.concat();
        let whole = match parts.len() {
            1 => parts.remove(0),
            _ if self.stack => stacked(&parts, self.axis)?,
            _ => concatenated(&self.regrouped(&parts)?, self.axis)?,
        };
        match export_shapes.len() {
            1 => Ok(vec![whole]),
            count if self.stack => unstacked(&whole, self.axis, count),
            _ => self.split(&whole, export_shapes),
        }
    }

    /// Each tensor cut into `groups` equal runs: the first run of all, then the second, and so on.
    fn regrouped(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>, Misfit> {
        let Some(groups) = self.groups else { return Ok(tensors.to_vec()) };
        if groups > MOST_GROUPS {
            return Err(format!("it has more than {MOST_GROUPS} groups"));
        }
        let runs: Vec<_> = tensors.iter().map(|it| split(it, self.axis, &vec![1; groups as usize])).try_collect()?;
        Ok((0..groups as usize).flat_map(|group| runs.iter().map(move |runs| runs[group].clone())).collect())
    }

    fn split(&self, whole: &Tensor, shapes: &[&[u64]]) -> Result<Vec<Tensor>, Misfit> {
        let (axis, groups) = (position(self.axis, whole)?, self.groups.unwrap_or(1).max(1));
        let lengths = shapes.iter().map(|shape| shape.get(axis).copied().unwrap_or_default()).collect_vec();
        let total = lengths.iter().try_fold(0u64, |sum, &length| sum.checked_add(length));
        if total != Some(whole.shape()[axis]) || lengths.iter().any(|length| length % groups != 0) {
            return Err(format!(
                "parts of {lengths:?} along axis {axis} do not make up the source's {:?}",
                whole.shape()
            ));
        }
        let shares = lengths.iter().map(|length| length / groups).collect_vec();
        let runs = self.regrouped(std::slice::from_ref(whole))?;
        let runs: Vec<_> = runs.iter().map(|run| split(run, self.axis, &shares)).try_collect()?;
        let part = |at: usize| match &runs[..] {
            [only] => Ok(only[at].clone()),
            runs => concatenated(&runs.iter().map(|run| run[at].clone()).collect_vec(), self.axis),
        };
        (0..shapes.len()).map(part).collect()
    }
}
