//! Derives the status of one pair from its measurements.

use samemodel_base::fault::Result;
use samemodel_base::names::figure;
use samemodel_tensor::measure::{Comparison, Difference, Meter, Tolerance};
use samemodel_tensor::model::{Adjustment, Number, Plain, Tensor, Value, unravel};

use super::quantized;
use crate::pairing::{Pair, Work};
use crate::report::{Cause, Entry, Stats, Status, Step};

pub struct Outcome<'a> {
    pub pair: &'a Pair<'a>,
    pub entry: Entry,
    pub difference: Option<&'a Difference>,
    /// What is wrong, phrased to follow the tensor's name.
    pub remark: String,
}

pub fn tensors<'a>(pair: &'a Pair) -> Option<(&'a Tensor, &'a Tensor)> {
    let Work::Compare { expected, actual, .. } = &pair.work else { return None };
    expected.value().tensor().zip(actual.tensor())
}

fn adjustment<'a>(pair: &'a Pair) -> Option<&'a Adjustment> {
    let Work::Compare { expected, .. } = &pair.work else { return None };
    expected.adjustment()
}

/// What to measure for `pair`, if its tensors can be compared element by element.
pub fn comparison<'a>(pair: &'a Pair, tolerance: Tolerance) -> Option<Comparison<'a>> {
    let (expected, actual) = tensors(pair)?;

    let slack = adjustment(pair).map(|adjustment| &adjustment.slack);
    let allow_rounding = match actual.quantization {
        Some(_) => tolerance.allow_quantized,
        None => tolerance.allow_rounding || slack.is_some(),
    };
    let tolerance = Tolerance { allow_rounding, ..tolerance };
    expected.lines_up_with(actual).then_some(Comparison { expected, actual, slack, tolerance })
}

pub fn describe(value: &Value) -> String {
    match value {
        Value::Tensor(tensor) if tensor.is_readable() || tensor.is_absent() => {
            format!("{} {:?}", tensor.dtype, tensor.shape())
        }
        Value::Tensor(_) => "a tensor that cannot be read".to_owned(),
        Value::Plain(plain) => plain.to_string(),
    }
}

/// `value` rounded up to three significant digits.
pub fn at_least(value: f64) -> String {
    let candidates = [1.0, 1.001, 1.002, 1.005, 1.01].map(|factor| format!("{:.2e}", value * factor));
    let enough = candidates.into_iter().filter_map(|text| text.parse::<f64>().ok()).find(|&rounded| rounded >= value);
    figure(enough.unwrap_or(value))
}

impl<'a> Outcome<'a> {
    pub fn of(
        pair: &'a Pair<'a>,
        difference: Option<&'a Difference>,
        tolerance: Tolerance,
        meter: &Meter,
    ) -> Result<Self> {
        let sources = pair.sources.iter().map(|&name| name.to_owned());
        let entry = Entry {
            source: sources.clone().next(),
            sources: if pair.sources.len() > 1 { sources.collect() } else { Vec::new() },
            export: pair.export.map(str::to_owned),
            shard: None,
            status: Status::Different,
            via: pair.via.clone(),
            cause: None,
            stats: None,
            quantized: None,
            passes_with: None,
            kind: None,
        };
        let mut outcome = Self { pair, entry, difference, remark: String::new() };
        match &pair.work {
            Work::Ignored => outcome.entry.status = Status::Ignored,
            Work::Tie => outcome.entry.status = Status::Equivalent,
            Work::Missing(value) => {
                outcome.fail(Status::Missing, format!("missing from the export ({})", describe(value)))
            }
            Work::Extra(value) => outcome.fail(Status::Extra, format!("only in the export ({})", describe(value))),
            Work::Misfit(reason) => outcome.fail(Status::Different, reason.clone()),
            Work::Compare { expected, actual, .. } => outcome.compare(expected.value(), actual, tolerance, meter)?,
        }
        Ok(outcome)
    }

    pub fn tensors(&self) -> Option<(&'a Tensor, &'a Tensor)> {
        tensors(self.pair)
    }

    pub fn adjustment(&self) -> Option<&'a Adjustment> {
        adjustment(self.pair)
    }

    /// A module's attributes are listed only when they differ.
    pub fn is_unremarkable(&self) -> bool {
        matches!(self.pair.work, Work::Compare { incidental: true, actual: Value::Plain(_), .. })
            && self.entry.status != Status::Different
    }

    pub fn blame(&mut self, cause: Cause, remark: String) {
        (self.entry.cause, self.remark) = (Some(cause), remark);
    }

    fn fail(&mut self, status: Status, remark: String) {
        (self.entry.status, self.remark) = (status, remark);
    }

    fn pass(&mut self, is_bit_exact: bool) {
        self.entry.status =
            if is_bit_exact && self.entry.via.is_empty() { Status::Identical } else { Status::Equivalent };
    }

    fn compare(&mut self, expected: &Value, actual: &Value, tolerance: Tolerance, meter: &Meter) -> Result<()> {
        let why_unread = |(side, value): (&'static str, &Value)| {
            Some(format!("not compared, because in the {side} {}", value.tensor()?.why_unread()?))
        };
        let unread = [("source", expected), ("export", actual)].into_iter().find_map(why_unread);
        match (unread, comparison(self.pair, tolerance).zip(self.difference), expected, actual) {
            (Some(remark), ..) => self.fail(Status::Unread, remark),
            (_, Some((comparison, difference)), ..) => self.compare_tensors(comparison, difference, tolerance),
            (.., Value::Plain(ours), Value::Plain(theirs)) if is_identical(ours, theirs) => self.pass(true),
            _ => {
                self.fail(
                    Status::Different,
                    format!("{} in the source, {} in the export", describe(expected), describe(actual)),
                );
                if self.tensors().is_none()
                    && let Some((ours, theirs)) = number(expected, meter)?.zip(number(actual, meter)?)
                {
                    self.compare_numbers(&Difference::of_numbers(ours, theirs, tolerance), tolerance);
                }
            }
        }
        Ok(())
    }

    fn compare_numbers(&mut self, difference: &Difference, tolerance: Tolerance) {
        if !difference.values_differ {
            self.entry.via.push(Step::Cast);
            return self.pass(false);
        }
        self.entry.stats = Some(stats(difference, &[], tolerance));
        if difference.beyond.count == 0 {
            self.entry.status = Status::Close;
        }
    }

    fn compare_tensors(&mut self, comparison: Comparison, difference: &Difference, given: Tolerance) {
        let Comparison { expected, actual, tolerance, .. } = comparison;
        let adjustment = self.adjustment();
        self.entry.via.extend(adjustment.map(|adjustment| adjustment.step));
        self.entry.via.extend((expected.encoding != actual.encoding).then_some(Step::Dequantize));
        self.entry.quantized = quantized::figures(actual, difference);
        let is_quantized = actual.quantization.is_some();
        self.entry.via.extend((expected.dtype != actual.dtype && !is_quantized).then_some(Step::Cast));
        if !difference.values_differ {
            return self.pass(!difference.bits_differ);
        }
        if !difference.is_partial {
            self.entry.stats = Some(stats(difference, expected.shape(), tolerance));
        }
        if difference.failing(tolerance).count > 0 {
            let is_inexact = expected.dtype.component_format().and(actual.dtype.component_format()).is_some();
            if is_inexact && !is_quantized && difference.max_absolute.is_finite() && difference.overflowed == 0 {
                self.entry.passes_with = Some(format!("--atol {}", at_least(difference.max_absolute)));
            }
            return self.fail(Status::Different, String::new());
        }
        let is_own_rounding = adjustment.is_some()
            && !is_quantized
            && given.absolute + given.relative == 0.0
            && !(given.allow_rounding && expected.dtype != actual.dtype);
        self.entry.status = if is_own_rounding { Status::Equivalent } else { Status::Close };
    }
}

fn is_identical(ours: &Plain, theirs: &Plain) -> bool {
    match (ours, theirs) {
        (Plain::Number(Number::Real(ours)), Plain::Number(Number::Real(theirs))) => ours.to_bits() == theirs.to_bits(),
        _ => ours == theirs,
    }
}

/// Optimizers have kept their step both as a number and as a tensor without axes.
fn number(value: &Value, meter: &Meter) -> Result<Option<Number>> {
    match value {
        Value::Plain(plain) => Ok(plain.number()),
        Value::Tensor(tensor) => meter.scalar(tensor),
    }
}

pub fn stats(difference: &Difference, shape: &[u64], tolerance: Tolerance) -> Box<Stats> {
    let (failing, sums) = (difference.failing(tolerance), difference.sums);
    let finite = |figure: f64| figure.is_finite().then_some(figure);
    Box::new(Stats {
        mismatched: failing.count,
        first_index: (failing.count > 0).then(|| unravel(failing.first, shape).to_vec()),
        max_abs: finite(difference.max_absolute),
        mean_abs: finite(sums.absolute_error / shape.iter().product::<u64>() as f64),
        max_rel: finite(difference.max_relative),
        cosine: finite(sums.cosine()).filter(|_| difference.non_finite == 0 && difference.max_absolute.is_finite()),
    })
}
