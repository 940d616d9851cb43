//! A lazy tensor that is worked out from stored ones, with the steps that made it and the rounding that they allow.

mod computed;

use itertools::Itertools;
use samemodel_tensor::model::{Adjustment, BatchNorm, Dtype, Item, Tensor};

use super::Op;
use crate::report::Step;
use computed::{Broadcast, Norms, Rows, pointwise};

/// How many roundings another program may take for one arithmetic step.
const ROUNDINGS: f64 = 4.0;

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

    /// Repeats the axes of length one, as NumPy does. The ranks must be equal.
    pub fn broadcast(&self, shape: &[u64]) -> Option<Self> {
        let fits = self.shape().len() == shape.len() && self.shape().iter().zip(shape).all(|(a, b)| a == b || *a == 1);
        match self.shape() == shape {
            true => Some(self.clone()),
            false => Some(self.moved(|tensor| fits.then(|| Broadcast::of(tensor, shape)))?.named(Step::Concat)),
        }
    }

    /// These rows of a small matrix.
    pub fn rows(&self, rows: &[u64]) -> Option<Self> {
        Some(self.moved(|tensor| Rows::of(tensor, rows))?.named(Step::Permute))
    }

    /// `function` of the elements of float terms of one shape, computed in `precision`.
    pub fn computed<const N: usize>(
        operands: [&Self; N],
        function: fn([f64; N]) -> f64,
        step: Step,
        precision: Dtype,
    ) -> Option<Self> {
        let (first, format) = (operands.first()?, precision.float()?);
        operands.iter().all(|it| it.shape() == first.shape() && it.tensor.dtype.float().is_some()).then_some(())?;
        let values = operands.iter().map(|it| it.tensor.clone()).collect_vec();
        let slack_of = |it: &&Self| it.adjustment.clone().unwrap_or_else(|| Adjustment::none(step, &it.tensor)).slack;
        let with_slacks = values.iter().cloned().chain(operands.iter().map(slack_of)).collect();
        let relative = ROUNDINGS * format.unit_roundoff();
        let slack = pointwise(with_slacks, move |row| {
            let exact = function(std::array::from_fn(|at| row[at]));
            let nudged = |moved: usize| {
                let error = row[N + moved] + relative * row[moved].abs();
                function(std::array::from_fn(|at| if at == moved { row[at] + error } else { row[at] }))
            };
            let inherited: f64 = (0..N).map(|moved| (nudged(moved) - exact).abs()).sum();
            inherited + relative * exact.abs() + format.spacing(0.0)
        });
        Some(Self {
            inputs: operands.iter().flat_map(|it| it.inputs.iter().copied()).unique().collect(),
            steps: operands.iter().flat_map(|it| it.steps.iter().copied()).unique().collect(),
            tensor: pointwise(values, move |row| function(std::array::from_fn(|at| row[at]))).cast(precision)?,
            adjustment: Some(Adjustment { step, slack, original: first.tensor.clone() }),
        })
    }

    /// Weight norm: `self` · `gain` / ‖`self`‖, with one norm for each element of `gain`.
    pub fn normalised(&self, gain: &Self, precision: Dtype) -> Option<Self> {
        let gain = if gain.shape().is_empty() { gain.reshaped(&vec![1; self.shape().len()])? } else { gain.clone() };
        let spread = |term: &Self| Some(Self { steps: Vec::new(), ..term.broadcast(self.shape())? });
        let (gains, norms) = (spread(&gain)?, Norms::of(&self.tensor, gain.shape())?);
        // Programs add the squares in f32, and the error of a sum grows with the root of its length.
        let relative = ((self.tensor.elements() / norms.elements()) as f64).sqrt() * f64::from(f32::EPSILON);
        let slack = pointwise(vec![norms.clone()], move |norm| norm[0] * relative);
        let adjustment = Some(Adjustment { step: Step::Fold, slack, original: norms.clone() });
        let norms = spread(&Self { tensor: norms, adjustment, ..gain })?;
        Self::computed([self, &gains, &norms], |[value, gain, norm]| value * gain / norm, Step::Fold, precision)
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
