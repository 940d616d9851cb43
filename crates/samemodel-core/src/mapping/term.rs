//! A lazy tensor that is worked out from stored ones, with the steps that made it and the rounding that they allow.

use itertools::Itertools;
use samemodel_tensor::model::{Adjustment, BatchNorm, Item, Tensor};

use super::Op;
use crate::report::Step;

#[derive(Clone)]
pub struct Term {
    /// The caller's numbers for the stored tensors that it is made of.
    pub inputs: Vec<usize>,
    pub steps: Vec<Step>,
    pub tensor: Tensor,
    /// Set once a step has computed new values.
    pub adjustment: Option<Adjustment>,
}

impl Term {
    /// `None` unless the item is a tensor that can be read.
    pub fn of(input: usize, item: &Item) -> Option<Self> {
        let tensor = item.tensor().filter(|tensor| tensor.is_readable())?.clone();
        Some(Self { inputs: vec![input], steps: Vec::new(), tensor, adjustment: item.adjustment.as_deref().cloned() })
    }

    pub fn shape(&self) -> &[u64] {
        self.tensor.shape()
    }

    pub fn named(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Moves the elements of `parts` as `arrange` does, and their rounding allowances with them.
    fn arranged(parts: &[Self], arrange: impl Fn(Vec<Tensor>) -> Option<Tensor>) -> Option<Self> {
        let adjustment = match parts.iter().find_map(|part| part.adjustment.as_ref()) {
            Some(&Adjustment { step, .. }) => {
                let of_part = |it: &Self| it.adjustment.clone().unwrap_or_else(|| Adjustment::none(step, &it.tensor));
                let (slacks, originals) = parts.iter().map(of_part).map(|it| (it.slack, it.original)).unzip();
                Some(Adjustment { step, slack: arrange(slacks)?, original: arrange(originals)? })
            }
            None => None,
        };
        Some(Self {
            inputs: parts.iter().flat_map(|part| part.inputs.iter().copied()).unique().collect(),
            steps: parts.iter().flat_map(|part| part.steps.iter().copied()).unique().collect(),
            tensor: arrange(parts.iter().map(|part| part.tensor.clone()).collect())?,
            adjustment,
        })
    }

    fn moved(&self, arrange: impl Fn(&Tensor) -> Option<Tensor>) -> Option<Self> {
        Self::arranged(std::slice::from_ref(self), |tensors| arrange(&tensors[0]))
    }

    /// For an operation that moves elements and gives one tensor. It records no step.
    pub fn apply(op: &Op, parts: &[Self]) -> Option<Self> {
        let ops = std::slice::from_ref(op);
        Self::arranged(parts, |tensors| super::apply(ops, vec![tensors]).ok()?.concat().into_iter().exactly_one().ok())
    }

    /// The last two axes exchanged.
    pub fn transposed(&self) -> Option<Self> {
        Some(Self::apply(&Op::Transpose { axes: [-2, -1] }, std::slice::from_ref(self))?.named(Step::Transpose))
    }

    /// Axes of length one come and go without a step.
    pub fn reshaped(&self, shape: &[u64]) -> Option<Self> {
        let with_unit_axes = self.moved(|tensor| tensor.with_unit_axes(shape));
        with_unit_axes.or_else(|| Some(self.moved(|tensor| tensor.reshaped(shape))?.named(Step::Reshape)))
    }

    /// It records no step, since the parts may be joined again.
    pub fn slice(&self, axis: usize, start: u64, length: u64) -> Option<Self> {
        let is_inside = start.checked_add(length)? <= *self.shape().get(axis)?;
        self.moved(|tensor| is_inside.then(|| tensor.slice(axis, start, length)))
    }

    /// Folds `norm` into a weight whose channels are on `axis`, or into a bias if that is `None`.
    pub fn folded(&self, norm: &BatchNorm, axis: Option<usize>) -> Self {
        let (tensor, adjustment) = match axis {
            Some(axis) => norm.fold_weight(&self.tensor, axis),
            None => norm.fold_bias(&self.tensor),
        };
        Self { tensor, adjustment: Some(adjustment), ..self.clone() }
    }
}
