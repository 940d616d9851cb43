//! Applies a rule's steps, concatenation and split to its source tensors.

use itertools::Itertools;
use samemodel_tensor::model::Tensor;

use super::pieces::{concatenated, grouped, position, stacked, ungrouped, unstacked};
use super::{Misfit, Op};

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
            _ if let Some(groups) = self.groups => grouped(&parts, self.axis, groups)?,
            _ => concatenated(&parts, self.axis)?,
        };
        match export_shapes.len() {
            1 => Ok(vec![whole]),
            count if self.stack => unstacked(&whole, self.axis, count),
            _ => self.split(&whole, export_shapes),
        }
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
        ungrouped(whole, self.axis, groups, &shares)
    }
}
