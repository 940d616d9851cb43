//! Naming the cause of a difference. The sums suggest; a claim about every element proves.

use itertools::Itertools;

use super::origins;
use super::outcome::Outcome;
use crate::fault::Result;
use crate::measure::{Claim, Difference, Meter, Relation, Tolerance};
use crate::model::{Dtype, Model, Region, Tensor, unravel};
use crate::names::figure;
use crate::report::{Cause, Status, Step};

const SHORTEST_ZERO_RUN: u64 = 8;

pub struct Hypothesis {
    pub cause: Option<Cause>,
    pub remark: String,
    pub claim: Claim,
}

pub fn explain(outcomes: &mut [Outcome], source: &Model, tolerance: Tolerance, meter: &Meter) -> Result<()> {
    let is_open = |outcome: &&mut Outcome| outcome.entry.status == Status::Different && outcome.tensors().is_some();
    let mut open: Vec<_> = outcomes.iter_mut().filter(is_open).collect();
    if open.is_empty() {
        return Ok(());
    }
    open.retain_mut(|outcome| !blame_the_cast(outcome));
    let hypotheses = open
        .iter()
        .map(|outcome| Suspect::of(outcome).map(|it| it.hypotheses(outcome, tolerance)).unwrap_or_default())
        .collect();
    settle(&mut open, hypotheses, meter)?;
    let hypotheses = origins::hypotheses(&open, source, meter)?;
    settle(&mut open, hypotheses, meter)?;
    blame_the_order(&mut open, meter)?;
    for outcome in open {
        if let Some((suspect, difference)) = Suspect::of(outcome).zip(outcome.difference) {
            (outcome.entry.cause, outcome.remark) = suspect.by_the_sums(difference, tolerance);
        }
    }
    Ok(())
}

/// Gives each outcome the first of its hypotheses that is true, and drops it from `open`.
fn settle(open: &mut Vec<&mut Outcome>, hypotheses: Vec<Vec<Hypothesis>>, meter: &Meter) -> Result<()> {
    let claims: Vec<_> = hypotheses.iter().flatten().map(|hypothesis| hypothesis.claim.clone()).collect();
    let (mut truths, mut hypotheses) = (meter.prove(&claims)?.into_iter(), hypotheses.into_iter());
    open.retain_mut(|outcome| {
        let tested: Vec<_> = hypotheses.next().unwrap_or_default().into_iter().zip(truths.by_ref()).collect();
        let Some((proved, _)) = tested.into_iter().find(|(_, is_true)| *is_true) else { return true };
        (outcome.entry.cause, outcome.remark) = (proved.cause, proved.remark);
        false
    });
    Ok(())
}

/// The causes that the comparison itself has already proved.
fn blame_the_cast(outcome: &mut Outcome) -> bool {
    let Some(((expected, actual), difference)) = outcome.tensors().zip(outcome.difference) else { return false };
    let (from, to) = (expected.dtype, actual.dtype);
    let first = unravel(difference.unexplained.first, expected.shape());
    if difference.unexplained.count == 0 {
        outcome.blame(Cause::Rounded, format!("rounded from {from} to {to}"));
        outcome.entry.passes_with = Some("--allow-cast".to_owned());
    } else if difference.non_finite > 0 {
        outcome.blame(
            Cause::NonFinite,
            format!("NaN or infinity differs in {} of {} values", difference.non_finite, expected.elements()),
        );
    } else if difference.overflowed > 0 {
        outcome.blame(
            Cause::Overflow,
            format!(
                "{} of its values overflowed {to}, first at {first:?}; keep it in {from} or bf16",
                difference.overflowed
            ),
        );
    }
    outcome.entry.cause.is_some()
}

fn blame_the_order(open: &mut Vec<&mut Outcome>, meter: &Meter) -> Result<()> {
    let may_be = |outcome: &Outcome| Suspect::of(outcome).is_some_and(|it| it.may_be_rearranged(outcome.difference));
    let both =
        |(expected, actual): (&Tensor, &Tensor)| [(expected.clone(), actual.dtype), (actual.clone(), actual.dtype)];
    let wanted: Vec<_> =
        open.iter().filter(|outcome| may_be(outcome)).filter_map(|outcome| outcome.tensors()).flat_map(both).collect();
    let mut prints = meter.prints(&wanted)?.into_iter().tuples();
    open.retain_mut(|outcome| {
        if may_be(outcome) && prints.next().is_some_and(|(expected, actual)| expected == actual) {
            outcome.blame(
                Cause::Reordered,
                "the same values in another order; look for a permutation of rows or heads".to_owned(),
            );
        }
        outcome.entry.cause.is_none()
    });
    Ok(())
}

struct Suspect<'a> {
    expected: &'a Tensor,
    actual: &'a Tensor,
    elements: f64,
}

impl<'a> Suspect<'a> {
    fn of(outcome: &Outcome<'a>) -> Option<Self> {
        let (expected, actual) = outcome.tensors()?;
        expected.dtype.is_comparable_with(actual.dtype).then(|| Self {
            expected,
            actual,
            elements: expected.elements() as f64,
        })
    }

    fn roundoff(&self) -> f64 {
        self.actual.dtype.component_format().map_or(0.0, |format| format.unit_roundoff())
    }

    /// Moving values about changes neither their number, nor their sum, nor the sum of their squares.
    fn may_be_rearranged(&self, difference: Option<&Difference>) -> bool {
        let noise = if self.expected.dtype == self.actual.dtype { 1e-9 } else { 4.0 * self.roundoff() + 1e-9 };
        let keeps_sums = |Difference { sums, .. }: &Difference| {
            (sums.actual_squared - sums.expected_squared).abs() <= noise * sums.expected_squared
                && sums.error.abs() <= noise * (self.elements * sums.expected_squared).sqrt()
        };
        self.expected.elements() == self.actual.elements()
            && difference.is_none_or(|it| it.unexplained.count > 1 && keeps_sums(it))
    }

    fn is(&self, cause: Cause, remark: String, relation: Relation) -> Hypothesis {
        Hypothesis {
            cause: Some(cause),
            remark,
            claim: Claim { expected: self.expected.clone(), actual: self.actual.clone(), relation },
        }
    }

    fn hypotheses(&self, outcome: &Outcome, tolerance: Tolerance) -> Vec<Hypothesis> {
        let up_to_a_cast = tolerance.or_a_cast();
        let mut found = Vec::new();
        if let Some(adjustment) = outcome.adjustment() {
            let step = if adjustment.step == Step::Adapter {
                "adapter not applied".to_owned()
            } else {
                format!("the `{}` step was left out", adjustment.step)
            };
            let claim = Claim::agrees(adjustment.original.clone(), self.actual.clone(), Tolerance::UP_TO_A_CAST);
            found.push(Hypothesis { cause: None, remark: format!("{step}: it equals the source as stored"), claim });
            if self.expected.dtype != self.actual.dtype {
                let remark =
                    format!("rounded from {} to {}, which needs --allow-cast", self.expected.dtype, self.actual.dtype);
                found.push(self.is(Cause::Rounded, remark, Relation::Agrees(Tolerance::UP_TO_A_CAST)));
            }
        }
        found.extend(outcome.difference.map(|difference| self.of_values(difference)).unwrap_or_default());
        let layouts = self.of_layout(outcome.difference).into_iter();
        found.extend(layouts.map(|(cause, remark, expected, actual)| Hypothesis {
            cause: Some(cause),
            remark,
            claim: Claim::agrees(expected, actual, up_to_a_cast),
        }));
        found
    }

    fn of_layout(&self, difference: Option<&Difference>) -> Vec<(Cause, String, Tensor, Tensor)> {
        let (expected, actual) = (self.expected, self.actual);
        let (from, to) = (expected.shape(), actual.shape());
        let mut found = Vec::new();
        if self.may_be_rearranged(difference) {
            if from != to {
                found.push((
                    Cause::Reshaped,
                    format!("the same values reshaped from {from:?} to {to:?}"),
                    expected.flattened(),
                    actual.flattened(),
                ));
            }
            let rank = if from.len() == to.len() && from.len() <= 5 { from.len() } else { 0 };
            let fitting = (0..rank)
                .permutations(rank)
                .filter(|axes| !axes.is_sorted() && axes.iter().map(|&axis| &from[axis]).eq(to));
            for axes in fitting.take(23) {
                let remark =
                    if rank == 2 { "transposed".to_owned() } else { format!("transposed, to the axis order {axes:?}") };
                found.push((Cause::Transposed, remark, expected.permuted(&axes), actual.clone()));
            }
        }
        if from.len() == to.len() && from != to && expected.elements().min(actual.elements()) > 0 {
            let along = |axis: usize| {
                format!(
                    "{} {}",
                    from[axis].abs_diff(to[axis]),
                    if axis == 0 { "rows".to_owned() } else { format!("along axis {axis}") }
                )
            };
            let change = (0..from.len()).filter(|&axis| from[axis] != to[axis]).map(along).join(" and ");
            if from.iter().zip(to).all(|(from, to)| from <= to) {
                found.push((
                    Cause::Padded,
                    format!("padded with {change}, from {from:?} to {to:?}"),
                    expected.clone(),
                    actual.window(&Region::whole(from)),
                ));
            } else if from.iter().zip(to).all(|(from, to)| from >= to) {
                found.push((
                    Cause::Cropped,
                    format!("cut short by {change}, from {from:?} to {to:?}"),
                    expected.window(&Region::whole(to)),
                    actual.clone(),
                ));
            }
        }
        found
    }

    fn of_values(&self, difference: &Difference) -> Vec<Hypothesis> {
        let (Difference { sums, unexplained: changed, .. }, shape) = (difference, self.expected.shape());
        let (from, to, roundoff) = (self.expected.dtype, self.actual.dtype, self.roundoff());
        let mut found = Vec::new();
        let run = changed.last - changed.first + 1;
        if sums.actual_squared == 0.0 && self.elements > 1.0 {
            found.push(self.is(Cause::Zeroed, "all zeros".to_owned(), Relation::ZeroOver(0..=u64::MAX)));
        } else if run >= SHORTEST_ZERO_RUN.min(shape.last().map_or(0, |&row| row.max(4)))
            && sums.actual_squared < sums.expected_squared * (1.0 + 4.0 * roundoff)
            && changed.count > 1
        {
            let [first, last] = [changed.first, changed.last].map(|position| unravel(position, shape));
            found.push(self.is(
                Cause::Zeroed,
                format!("zero from {first:?} to {last:?} ({run} values)"),
                Relation::ZeroOver(changed.first..=changed.last),
            ));
        }
        let is_parallel = 1.0 - sums.cosine().abs() < 16.0 * roundoff * roundoff + 1e-9;
        if from != to && is_parallel && sums.actual_squared <= sums.expected_squared {
            found.push(self.is(
                Cause::RoundedTowardZero,
                format!("cut from {from} to {to} by dropping bits, not by rounding to nearest"),
                Relation::Truncated,
            ));
        }
        let scale = sums.product / sums.expected_squared;
        if changed.count > 1 && is_parallel && (scale - 1.0).abs() > 6.0 * roundoff {
            found.push(self.is(
                Cause::Scaled,
                format!("the source times {}", constant(scale)),
                Relation::Affine { scale, shift: 0.0 },
            ));
        }
        let (shift, typical) = (sums.error / self.elements, (sums.expected_squared / self.elements).sqrt());
        if changed.count > 1 && sums.error.abs() >= 0.9 * sums.absolute_error && shift.abs() > 6.0 * roundoff * typical
        {
            found.push(self.is(
                Cause::Shifted,
                format!("the source plus {}", constant(shift)),
                Relation::Affine { scale: 1.0, shift },
            ));
        }
        let level = (sums.expected + sums.error) / self.elements;
        if 2 * changed.count > self.elements as u64
            && self.elements >= 4.0
            && level * level >= (1.0 - 1e-9) * sums.actual_squared / self.elements
        {
            found.push(self.is(
                Cause::Unrelated,
                format!("{} everywhere, as if initialised again", constant(level)),
                Relation::Affine { scale: 0.0, shift: level },
            ));
        }
        for narrow in [Dtype::Bf16, Dtype::F16]
            .into_iter()
            .filter(|&narrow| to.width() > 2 && from != narrow && sums.cosine() > 0.9999 && changed.count > 1)
        {
            let remark = format!("rounded to {narrow} on the way, though stored as {to}");
            let claim = self
                .expected
                .cast(narrow)
                .map(|rounded| Claim::agrees(rounded, self.actual.clone(), Tolerance::default()));
            found.extend(claim.map(|claim| Hypothesis { cause: Some(Cause::Rounded), remark, claim }));
        }
        found
    }

    /// The causes that are defined by the figures themselves.
    fn by_the_sums(&self, difference: &Difference, tolerance: Tolerance) -> (Option<Cause>, String) {
        let (Difference { sums, unexplained: changed, .. }, total) = (difference, self.elements);
        let first = unravel(changed.first, self.expected.shape());
        let beyond = if changed.count < difference.failing(tolerance).count { " by more than rounding" } else { "" };
        let count = match changed.count {
            1 => format!("1 of {total} values differs{beyond}, at {first:?}"),
            count => format!("{count} of {total} values differ{beyond}, first at {first:?}"),
        };
        let actual_sum = sums.expected + sums.error;
        let spread = |squares: f64, sum: f64| (squares - sum * sum / total).max(0.0).sqrt();
        let correlation = (sums.product - sums.expected * actual_sum / total)
            / (spread(sums.expected_squared, sums.expected) * spread(sums.actual_squared, actual_sum));
        let relative_error = ((sums.expected_squared - 2.0 * sums.product + sums.actual_squared).max(0.0)
            / sums.expected_squared)
            .sqrt();
        if changed.count as f64 <= (total / 10.0).max(1.0) {
            (Some(Cause::FewElements), count)
        } else if total >= 8.0 && relative_error > 0.1 && correlation.abs() < (3.5 / total.sqrt()).clamp(0.1, 0.8) {
            (Some(Cause::Unrelated), "unrelated to the source, as if initialised again".to_owned())
        } else if relative_error < 0.3 && self.expected.dtype.component_format().is_some() {
            (Some(Cause::Drift), "changed slightly throughout, as by training".to_owned())
        } else {
            (None, count)
        }
    }
}

/// An estimated constant, to the digits that can be trusted.
fn constant(value: f64) -> String {
    match format!("{value:.4e}").parse::<f64>() {
        Ok(rounded) if (1e-3..1e6).contains(&rounded.abs()) => rounded.to_string(),
        _ => figure(value),
    }
}
