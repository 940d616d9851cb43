//! Determines why tensors differ. Summary statistics suggest a cause, and an element-wise check confirms it.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Tensor, Value, unravel};

use super::hypotheses::{Hypothesis, Mismatch};
use super::origins::Origins;
use super::outcome::Outcome;
use super::{look_alikes, quantized};
use crate::pairing::Work;
use crate::report::{Cause, Status};

pub fn explain(outcomes: &mut [Outcome], origins: Origins, tolerance: Tolerance, meter: &Meter) -> Result<()> {
    let is_open = |outcome: &&mut Outcome| outcome.entry.status == Status::Different && outcome.tensors().is_some();
    let mut open: Vec<_> = outcomes.iter_mut().filter(is_open).collect();
    if open.is_empty() {
        return Ok(());
    }
    open.retain_mut(|outcome| !blame_the_cast(outcome));
    let hypotheses = open.iter().map(|outcome| mistakes(outcome, tolerance)).collect();
    settle(&mut open, hypotheses, meter)?;
    let hypotheses =
        open.iter().map(|outcome| mismatch(outcome).map(|it| it.hypotheses(tolerance)).unwrap_or_default()).collect();
    settle(&mut open, hypotheses, meter)?;
    let hypotheses = origins.hypotheses(&open, meter)?;
    settle(&mut open, hypotheses, meter)?;
    let hypotheses = look_alikes::hypotheses(&open, origins.pairs)?;
    settle(&mut open, hypotheses, meter)?;
    blame_the_order(&mut open, meter)?;
    for outcome in open {
        if let Some((hypothesis, difference)) = mismatch(outcome).zip(outcome.difference) {
            (outcome.entry.cause, outcome.remark) = hypothesis.by_the_sums(difference, tolerance);
        }
    }
    Ok(())
}

/// Assigns each outcome its first true hypothesis, and removes it from `open`.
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

/// Hypotheses for the known conversion mistakes.
fn mistakes(outcome: &Outcome, tolerance: Tolerance) -> Vec<Hypothesis> {
    let Work::Compare { expected, actual: Value::Tensor(actual), .. } = &outcome.pair.work else { return Vec::new() };
    let hypotheses = expected.mistakes().iter().map(|mistake| Hypothesis {
        cause: Some(mistake.cause),
        remark: mistake.remark.clone(),
        claim: Claim::agrees(mistake.tensor.clone(), actual.clone(), tolerance.or_a_cast()),
    });
    hypotheses.collect()
}

/// Assigns the cast-related causes that the comparison has already proved.
fn blame_the_cast(outcome: &mut Outcome) -> bool {
    let Some(((expected, actual), difference)) = outcome.tensors().zip(outcome.difference) else { return false };
    let (from, to) = (expected.dtype, actual.dtype);
    let first = unravel(difference.unexplained.first, expected.shape());
    if actual.quantization.as_ref().is_some_and(|quantization| quantized::blame(outcome, quantization, difference)) {
        return true;
    }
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
    let may_be = |outcome: &Outcome| {
        mismatch(outcome).is_some_and(|it| it.may_be_rearranged() && it.actual.quantization.is_none())
    };
    let both =
        |(expected, actual): (&Tensor, &Tensor)| [(expected.clone(), actual.dtype), (actual.clone(), actual.dtype)];
    let wanted: Vec<_> =
        open.iter().filter(|outcome| may_be(outcome)).filter_map(|outcome| outcome.tensors()).flat_map(both).collect();
    let mut unordered_hashes = meter.unordered_hashes(&wanted)?.into_iter().tuples();
    open.retain_mut(|outcome| {
        if may_be(outcome) && unordered_hashes.next().is_some_and(|(expected, actual)| expected == actual) {
            outcome.blame(
                Cause::Reordered,
                "the same values in another order; look for a permutation of rows or heads".to_owned(),
            );
        }
        outcome.entry.cause.is_none()
    });
    Ok(())
}

fn mismatch<'a>(outcome: &Outcome<'a>) -> Option<Mismatch<'a>> {
    let (expected, actual) = outcome.tensors().filter(|(ours, theirs)| ours.dtype.is_comparable_with(theirs.dtype))?;
    Some(Mismatch { expected, actual, difference: outcome.difference, adjustment: outcome.adjustment() })
}
