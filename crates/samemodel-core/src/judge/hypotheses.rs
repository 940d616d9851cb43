//! Derives hypotheses about a mismatch from its summary statistics, as claims to check.

use itertools::Itertools;
use samemodel_base::names::figure;
use samemodel_tensor::measure::{Claim, Difference, Relation, Tolerance};
use samemodel_tensor::model::{Adjustment, Dtype, Region, Tensor, unravel};

use crate::report::{Cause, Step};

const SHORTEST_ZERO_RUN: u64 = 8;
const SHORTEST_ZERO_ROW: u64 = 4;
/// The relative error of the f64 sums themselves.
const SUM_NOISE: f64 = 1e-9;
/// A factor or offset is significant only if its effect exceeds this many rounding errors.
const SIGNIFICANT_ROUNDINGS: f64 = 6.0;
/// Passing through bf16 or f16 leaves at least this cosine.
const NARROWED_COSINE: f64 = 0.9999;
const MOST_PERMUTED_AXES: usize = 5;
const MOST_PERMUTATIONS: usize = 23;
/// The largest fraction of changed elements that counts as `few-elements`.
const FEW: f64 = 0.1;
/// The error, relative to the source's norm, up to which a change is `drift`.
const SLIGHT: f64 = 0.3;

pub struct Hypothesis {
    pub cause: Option<Cause>,
    pub remark: String,
    pub claim: Claim,
}

/// Two tensors that differ. There is no `difference` when their shapes do.
pub struct Mismatch<'a> {
    pub expected: &'a Tensor,
    pub actual: &'a Tensor,
    pub difference: Option<&'a Difference>,
    pub adjustment: Option<&'a Adjustment>,
}

impl Mismatch<'_> {
    /// The most informative first.
    pub fn hypotheses(&self, tolerance: Tolerance) -> Vec<Hypothesis> {
        let mut found = self.adjustment.map(|adjustment| self.of_computed_step(adjustment)).unwrap_or_default();
        if let Some(difference) = self.difference {
            let tests = [Self::zeroed, Self::truncated, Self::scaled, Self::shifted, Self::constant];
            found.extend(tests.iter().filter_map(|test| test(self, difference)));
            found.extend(super::quantized::hypotheses(self.expected, self.actual, difference));
            found.extend([Dtype::Bf16, Dtype::F16].into_iter().filter_map(|narrow| self.narrowed(difference, narrow)));
        }
        if self.may_be_rearranged() {
            found.extend(self.reshaped(tolerance).into_iter().chain(self.transposed(tolerance)));
        }
        found.extend(self.resized(tolerance));
        found
    }

    /// Rearranging values preserves their count, sum and sum of squares. Quantising them changes both sums.
    pub fn may_be_rearranged(&self) -> bool {
        let noise = match self.actual.quantization {
            Some(_) => f64::INFINITY,
            None if self.expected.dtype == self.actual.dtype => SUM_NOISE,
            None => SUM_NOISE + 4.0 * self.roundoff(),
        };
        let keeps_sums = |Difference { sums, unexplained, .. }: &Difference| {
            unexplained.count > 1
                && (sums.actual_squared - sums.expected_squared).abs() <= noise * sums.expected_squared
                && sums.error.abs() <= noise * (self.elements() * sums.expected_squared).sqrt()
        };
        self.expected.elements() == self.actual.elements() && self.difference.is_none_or(keeps_sums)
    }

    /// The causes that the statistics establish without another read.
    pub fn by_the_sums(&self, difference: &Difference, tolerance: Tolerance) -> (Option<Cause>, String) {
        let (changed, total) = (difference.unexplained, self.elements());
        let first = unravel(changed.first, self.expected.shape());
        let beyond = match &self.actual.quantization {
            Some(quantization) if difference.excess.is_some() => {
                return (Some(Cause::Drift), format!("noisier throughout than {} explains", quantization.name()));
            }
            Some(quantization) => format!(" by more than {} explains", quantization.name()),
            None if changed.count < difference.failing(tolerance).count => " by more than rounding".to_owned(),
            None => String::new(),
        };
        let count = match changed.count {
            1 => format!("1 of {total} values differs{beyond}, at {first:?}"),
            count => format!("{count} of {total} values differ{beyond}, first at {first:?}"),
        };
        // Independent values correlate by about 1/√n by chance.
        let chance = (3.5 / total.sqrt()).clamp(0.1, 0.8);
        let error = difference.sums.relative_error();
        if changed.count as f64 <= (FEW * total).max(1.0) {
            (Some(Cause::FewElements), count)
        } else if total >= 8.0 && error > SLIGHT / 3.0 && difference.sums.correlation(total).abs() < chance {
            (Some(Cause::Unrelated), "unrelated to the source, as if initialised again".to_owned())
        } else if error < SLIGHT && self.expected.dtype.component_format().is_some() {
            (Some(Cause::Drift), "changed slightly throughout, as by training".to_owned())
        } else {
            (None, count)
        }
    }

    fn elements(&self) -> f64 {
        self.expected.elements() as f64
    }

    fn roundoff(&self) -> f64 {
        self.actual.dtype.component_format().map_or(0.0, |format| format.unit_roundoff())
    }

    /// Rounding rotates a vector by about one unit roundoff, and the cosine falls with the square of the angle.
    fn is_parallel(&self, difference: &Difference) -> bool {
        1.0 - difference.sums.cosine().abs() < (4.0 * self.roundoff()).powi(2) + SUM_NOISE
    }

    fn relation(&self, cause: Cause, remark: String, relation: Relation) -> Hypothesis {
        let claim = Claim { expected: self.expected.clone(), actual: self.actual.clone(), relation };
        Hypothesis { cause: Some(cause), remark, claim }
    }

    fn of_computed_step(&self, adjustment: &Adjustment) -> Vec<Hypothesis> {
        let omission = match adjustment.step {
            Step::Adapter => "adapter not applied".to_owned(),
            step => format!("the `{step}` step was left out"),
        };
        let claim = Claim::agrees(adjustment.original.clone(), self.actual.clone(), Tolerance::UP_TO_A_CAST);
        let left_out = Hypothesis { cause: None, remark: format!("{omission}: it equals the source as stored"), claim };
        let (from, to) = (self.expected.dtype, self.actual.dtype);
        let remark = format!("rounded from {from} to {to}, which needs --allow-cast");
        let cast =
            (from != to).then(|| self.relation(Cause::Rounded, remark, Relation::Agrees(Tolerance::UP_TO_A_CAST)));
        [left_out].into_iter().chain(cast).collect()
    }

    fn zeroed(&self, Difference { sums, unexplained: changed, .. }: &Difference) -> Option<Hypothesis> {
        if sums.actual_squared == 0.0 && self.elements() > 1.0 {
            return Some(self.relation(Cause::Zeroed, "all zeros".to_owned(), Relation::ZeroOver(0..=u64::MAX)));
        }
        let (shape, run) = (self.expected.shape(), changed.last - changed.first + 1);
        let is_long = changed.count > 1 && run >= (*shape.last()?).clamp(SHORTEST_ZERO_ROW, SHORTEST_ZERO_RUN);
        let has_shrunk = sums.actual_squared < sums.expected_squared * (1.0 + 4.0 * self.roundoff())
            || self.actual.quantization.is_some();
        (is_long && has_shrunk).then(|| {
            let [first, last] = [changed.first, changed.last].map(|position| unravel(position, shape));
            let remark = format!("zero from {first:?} to {last:?} ({run} values)");
            self.relation(Cause::Zeroed, remark, Relation::ZeroOver(changed.first..=changed.last))
        })
    }

    fn truncated(&self, difference: &Difference) -> Option<Hypothesis> {
        let (from, to, sums) = (self.expected.dtype, self.actual.dtype, difference.sums);
        (from != to && self.is_parallel(difference) && sums.actual_squared <= sums.expected_squared).then(|| {
            let remark = format!("cut from {from} to {to} by dropping bits, not by rounding to nearest");
            self.relation(Cause::RoundedTowardZero, remark, Relation::Truncated)
        })
    }

    fn scaled(&self, difference: &Difference) -> Option<Hypothesis> {
        let scale = difference.sums.product / difference.sums.expected_squared;
        let is_significant = (scale - 1.0).abs() > SIGNIFICANT_ROUNDINGS * self.roundoff();
        (difference.unexplained.count > 1 && is_significant && self.is_parallel(difference)).then(|| {
            self.relation(
                Cause::Scaled,
                format!("the source times {}", estimate(scale)),
                Relation::Affine { scale, shift: 0.0 },
            )
        })
    }

    fn shifted(&self, Difference { sums, unexplained, .. }: &Difference) -> Option<Hypothesis> {
        let (shift, typical) = (sums.error / self.elements(), (sums.expected_squared / self.elements()).sqrt());
        let is_one_way = sums.error.abs() >= 0.9 * sums.absolute_error;
        (unexplained.count > 1 && is_one_way && shift.abs() > SIGNIFICANT_ROUNDINGS * self.roundoff() * typical).then(
            || {
                self.relation(
                    Cause::Shifted,
                    format!("the source plus {}", estimate(shift)),
                    Relation::Affine { scale: 1.0, shift },
                )
            },
        )
    }

    fn constant(&self, Difference { sums, unexplained, .. }: &Difference) -> Option<Hypothesis> {
        let (total, level) = (self.elements(), (sums.expected + sums.error) / self.elements());
        let has_no_spread = level * level >= (1.0 - SUM_NOISE) * sums.actual_squared / total;
        (total >= 4.0 && 2.0 * unexplained.count as f64 > total && has_no_spread).then(|| {
            let remark = format!("{} everywhere, as if initialised again", estimate(level));
            self.relation(Cause::Unrelated, remark, Relation::Affine { scale: 0.0, shift: level })
        })
    }

    fn narrowed(&self, difference: &Difference, narrow: Dtype) -> Option<Hypothesis> {
        let (from, to) = (self.expected.dtype, self.actual.dtype);
        let is_plausible = difference.unexplained.count > 1 && difference.sums.cosine() > NARROWED_COSINE;
        let rounded =
            self.expected.cast(narrow).filter(|_| is_plausible && from != narrow && to.width() > narrow.width())?;
        let claim = Claim::agrees(rounded, self.actual.clone(), Tolerance::default());
        Some(Hypothesis {
            cause: Some(Cause::Rounded),
            remark: format!("rounded to {narrow} on the way, though stored as {to}"),
            claim,
        })
    }

    fn reshaped(&self, tolerance: Tolerance) -> Option<Hypothesis> {
        let (from, to) = (self.expected.shape(), self.actual.shape());
        (from != to).then(|| {
            let remark = format!("the same values reshaped from {from:?} to {to:?}");
            layout(Cause::Reshaped, remark, [self.expected.flattened(), self.actual.flattened()], tolerance)
        })
    }

    fn transposed(&self, tolerance: Tolerance) -> impl Iterator<Item = Hypothesis> {
        let (from, to) = (self.expected.shape(), self.actual.shape());
        let rank = if from.len() <= MOST_PERMUTED_AXES { from.len() } else { 0 };
        let fits = move |axes: &Vec<usize>| !axes.is_sorted() && axes.iter().map(|&axis| &from[axis]).eq(to);
        (0..rank).permutations(rank).filter(fits).take(MOST_PERMUTATIONS).map(move |axes| {
            let remark =
                if rank == 2 { "transposed".to_owned() } else { format!("transposed, to the axis order {axes:?}") };
            layout(Cause::Transposed, remark, [self.expected.permuted(&axes), self.actual.clone()], tolerance)
        })
    }

    fn resized(&self, tolerance: Tolerance) -> Option<Hypothesis> {
        let (expected, actual) = (self.expected, self.actual);
        let (from, to) = (expected.shape(), actual.shape());
        if from.len() != to.len() || from == to || expected.elements().min(actual.elements()) == 0 {
            return None;
        }
        let along = |axis: usize| match (axis, from[axis].abs_diff(to[axis])) {
            (0, count) => format!("{count} rows"),
            (_, count) => format!("{count} along axis {axis}"),
        };
        let change = (0..from.len()).filter(|&axis| from[axis] != to[axis]).map(along).join(" and ");
        let fits_in = |small: &[u64], large: &[u64]| small.iter().zip(large).all(|(small, large)| small <= large);
        let (cause, how, shared) = match (fits_in(from, to), fits_in(to, from)) {
            (true, _) => (Cause::Padded, "padded with", Region::whole(from)),
            (_, true) => (Cause::Cropped, "cut short by", Region::whole(to)),
            _ => return None,
        };
        Some(layout(
            cause,
            format!("{how} {change}, from {from:?} to {to:?}"),
            [expected.window(&shared), actual.window(&shared)],
            tolerance,
        ))
    }
}

/// A change of layout may come with a cast.
fn layout(cause: Cause, remark: String, [expected, actual]: [Tensor; 2], tolerance: Tolerance) -> Hypothesis {
    Hypothesis { cause: Some(cause), remark, claim: Claim::agrees(expected, actual, tolerance.or_a_cast()) }
}

/// An estimated constant, to the digits that can be trusted.
pub fn estimate(value: f64) -> String {
    match format!("{value:.4e}").parse::<f64>() {
        Ok(rounded) if (1e-3..1e6).contains(&rounded.abs()) => rounded.to_string(),
        _ => figure(value),
    }
}
