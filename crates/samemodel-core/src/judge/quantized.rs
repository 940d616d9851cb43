//! Diagnoses quantised tensors, and reports their error statistics and what a pass proves.

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names::counted;
use samemodel_tensor::measure::{Claim, Difference, Excess, Tolerance};
use samemodel_tensor::model::{Groups, Levels, Quantization, Tensor};

use super::hypotheses::{Hypothesis, estimate};
use super::outcome::Outcome;
use crate::report::{Cause, Entry, Finding, Quantized, Status};

pub const FLAG: &str = "--allow-quantized";

/// A factor is significant only if its effect exceeds this fraction of the residual noise.
const SIGNIFICANT_NOISE: f64 = 0.25;

pub fn figures(actual: &Tensor, difference: &Difference) -> Option<Box<Quantized>> {
    let is_summed = !difference.is_partial && difference.values_differ && difference.max_absolute.is_finite();
    let decibels = -20.0 * difference.sums.relative_error().log10();
    Some(Box::new(Quantized {
        kind: actual.quantization.as_ref()?.name(),
        snr_db: (is_summed && decibels.is_finite()).then_some(decibels),
        scales: actual.scaling().map(|scaling| scaling.companions.clone()).unwrap_or_default(),
    }))
}

/// Names the causes that the comparison itself has already proved.
pub fn blame(outcome: &mut Outcome, quantization: &Quantization, difference: &Difference) -> bool {
    let kind = quantization.name();
    match difference.excess {
        None if difference.unexplained.count == 0 => {
            outcome.blame(Cause::Quantized, format!("quantised to {kind}"));
            outcome.entry.passes_with = Some(FLAG.to_owned());
        }
        Some(Excess::CoarseScales(count)) => {
            outcome.remark = format!(
                "{} far coarser than the source's values call for, so {kind} keeps much less of them than it can",
                if count == 1 { "a scale is".to_owned() } else { format!("{count} scales are") },
            );
        }
        _ => return false,
    }
    true
}

/// The faults after which a tensor was quantised correctly, or that its scales or zero points may have.
pub fn hypotheses(expected: &Tensor, actual: &Tensor, difference: &Difference) -> impl Iterator<Item = Hypothesis> {
    let sums = &difference.sums;
    let is_shifted = sums.error.abs() > sums.absolute_error / 2.0;
    let shifted = is_shifted.then(|| zero_point_off_by(sums.error.signum() as f32, expected, actual));
    let scaled = (sums.cosine().abs() > 0.5).then(|| scaled(expected, actual, difference));
    [scaled, shifted].into_iter().flatten().flatten()
}

fn scaled(expected: &Tensor, actual: &Tensor, difference: &Difference) -> Option<Hypothesis> {
    let factor = difference.sums.product / difference.sums.expected_squared;
    let noise = (1.0 - difference.sums.cosine().powi(2)).sqrt();
    if actual.quantization.is_none() || (factor - 1.0).abs() <= SIGNIFICANT_NOISE * noise {
        return None;
    }
    let scaled = expected.times(&Tensor::filled(&[], factor as f32), None, &Groups::along(expected.shape(), None))?;
    Some(Hypothesis {
        cause: Some(Cause::Scaled),
        remark: format!("about the source times {}", estimate((factor * 1e3).round() / 1e3)),
        claim: Claim::agrees(scaled, actual.clone(), Tolerance::UP_TO_A_CAST),
    })
}

/// The two GPTQ conventions for zero points differ by one.
fn zero_point_off_by(steps: f32, expected: &Tensor, actual: &Tensor) -> Option<Hypothesis> {
    let scaling =
        actual.scaling().filter(|it| matches!(it.precision.levels, Levels::Integers) && actual.elements() > 1)?;
    let (shape, how) = (expected.shape(), if steps > 0.0 { "small" } else { "large" });
    let shifted = scaling.scales.times(&Tensor::filled(shape, steps), Some(expected), &Groups::of_runs(shape, 1))?;
    Some(Hypothesis {
        cause: Some(Cause::Shifted),
        remark: format!("off by one step throughout, as if its zero points were too {how} by one"),
        claim: Claim::agrees(shifted, actual.clone(), Tolerance::UP_TO_A_CAST),
    })
}

/// Advice for quantised tensors that fail, and a note on what a pass proves for the others.
pub fn describe<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Finding> {
    let quantized = entries.filter(|entry| entry.quantized.is_some()).collect_vec();
    let honest = quantized.iter().filter(|entry| entry.cause == Some(Cause::Quantized)).count();
    let advice = (honest > 0).then(|| {
        let tensors = counted(honest, "tensor");
        let message = format!("If quantisation was meant, {FLAG} passes the {tensors} within the bounds of the type.");
        Finding::note(Code::Advice, message)
    });
    let passed = quantized.iter().filter(|entry| entry.status == Status::Close);
    let ratios = passed.filter_map(|entry| Some((entry.quantized.as_ref()?.snr_db?, entry.name())));
    let limit = ratios.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(decibels, name)| {
        let share = 100.0 * 10f64.powf(-decibels / 20.0);
        let message = format!(
            "A change below a type's own noise cannot be seen in a quantised tensor, so light fine-tuning may pass. \
             The noise is largest in {name}: {share:.1}% of its norm ({decibels:.1} dB)."
        );
        Finding::note(Code::QuantizationLimit, message)
    });
    advice.into_iter().chain(limit).collect()
}
