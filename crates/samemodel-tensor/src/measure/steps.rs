//! Bounds the error of a tensor with scales in steps, the distances between its neighbouring codes.

use std::sync::LazyLock;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;
use serde::Deserialize;

use super::figures::{Stored, load};
use crate::model::{Levels, Precision};

/// The roundings of a quantiser's arithmetic: of the scale, of the quotient and of the product.
const ROUNDINGS: f32 = 3.0;
/// The values that are judged together after calibration.
pub const RUN: usize = 32;
/// AWQ clips a group's range by up to this share.
const CLIPPED: f32 = 0.5;
const LEAST_STEP: f32 = 1e-30;
/// Of the widest vector of f32.
const MOST_LANES: usize = 16;

/// The step around a magnitude, at a scale.
#[derive(Clone, Copy)]
pub struct Step {
    levels: Levels,
    pub finest: f32,
    slope: f32,
}

impl Step {
    pub fn of(levels: Levels) -> Self {
        let (finest, slope) = match levels {
            Levels::Integers => (1.0, 0.0),
            Levels::Floats(format) => (format.spacing(0.0) as f32, 2.0 * format.unit_roundoff() as f32),
            Levels::Table { finest, slope } => (finest, slope),
        };
        Self { levels, finest, slope }
    }

    #[inline(always)]
    fn at<S: Simd, V: SimdFloat<S, Element = f32>>(self, simd: S, magnitude: V, scale: V) -> V {
        let splat = |value| V::splat(simd, value);
        match self.levels {
            Levels::Integers => scale,
            Levels::Floats(_) => {
                // Infinity's bits are those of the exponent.
                let code = magnitude / scale.max(splat(f32::MIN_POSITIVE));
                let binade = V::from_bits(code.to_bits() & splat(f32::INFINITY).to_bits());
                scale * (binade.min(splat(f32::MAX)) * splat(self.slope)).max(splat(self.finest))
            }
            Levels::Table { .. } => scale * splat(self.finest) + magnitude * splat(self.slope),
        }
    }
}

/// The error that rounding to the nearest code may cause.
#[derive(Clone, Copy)]
pub struct RoundingSlack {
    step: Step,
    /// In steps, away from zero and toward it.
    away: f32,
    toward: f32,
    relative: f32,
}

impl RoundingSlack {
    pub fn of(precision: &Precision) -> Self {
        let shift = if precision.is_shifted { precision.roundoff * 2f32.powi(precision.bits as i32 + 1) } else { 0.0 };
        let (away, toward) = (0.5 + shift, if precision.clips_ends { 1.0 } else { 0.5 } + shift);
        Self { step: Step::of(precision.levels), away, toward, relative: ROUNDINGS * precision.roundoff }
    }

    #[inline(always)]
    pub fn at<S: Simd>(self, simd: S, [source, export, scale]: [S::f32s; 3]) -> S::f32s {
        let (magnitude, toward, away) =
            (source.abs(), S::f32s::splat(simd, self.toward), S::f32s::splat(simd, self.away));
        let steps = export.abs().simd_lt(magnitude).select(toward, away);
        steps * self.step.at(simd, magnitude, scale.abs()) + magnitude * self.relative
    }
}

/// The largest errors, in steps, of a method that does not round to nearest. docs/quantized.md defines them.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct CalibratedBound {
    largest: f32,
    run_rms: f32,
    run_mean: f32,
    rms: f32,
    along: f32,
}

/// A file does not say reliably which method made it, so this is the widest of those that
/// `tools/make_calibrated_bound_table.py` measures.
pub static CALIBRATED: LazyLock<CalibratedBound> = LazyLock::new(|| {
    let lines = csv::ReaderBuilder::new().delimiter(b'\t').from_reader(&include_bytes!("calibrated_bounds.tsv")[..]);
    lines.into_deserialize().flatten().fold(CalibratedBound::default(), |all, one: CalibratedBound| CalibratedBound {
        largest: all.largest.max(one.largest),
        run_rms: all.run_rms.max(one.run_rms),
        run_mean: all.run_mean.max(one.run_mean),
        rms: all.rms.max(one.rms),
        along: all.along.max(one.along),
    })
});

/// Sums over the runs that pass, in squared steps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepSums {
    elements: u64,
    squared: f64,
    /// The part of `squared` that a factor for each run would remove.
    along: f64,
}

impl StepSums {
    pub fn merge(&mut self, other: &Self) {
        self.elements += other.elements;
        self.squared += other.squared;
        self.along += other.along;
    }
}

impl CalibratedBound {
    /// Judges up to [`RUN`] values at a time, calls `refuse` with the start of each run that fails, and adds the others
    /// to `sums`.
    #[inline(always)]
    pub fn judge<S: Simd>(
        &self,
        simd: S,
        levels: Levels,
        (source, [export, scales]): (&[f32], [&Stored; 2]),
        sums: &mut StepSums,
        mut refuse: impl FnMut(usize),
    ) {
        let (step, batch) = (Step::of(levels), S::f32s::LEN * RUN);
        for first in (0..source.len()).step_by(batch) {
            let range = first..source.len().min(first + batch);
            if matches!(levels, Levels::Integers)
                && range.len() == batch
                && let Some(all) =
                    self.admit_all(simd, &source[range.clone()], [&export[range.clone()], &scales[range.clone()]])
            {
                sums.merge(&all);
                continue;
            }
            for run in range.clone().step_by(RUN).map(|start| start..range.end.min(start + RUN)) {
                let stored = |values: &Stored| padded(&values[run.clone()]).map(f32::from_le_bytes);
                match self.admit(simd, step, [padded(&source[run.clone()]), stored(export), stored(scales)], run.len())
                {
                    Some(run) => sums.merge(&run),
                    None => refuse(run.start),
                }
            }
        }
    }

    /// Admits a run of integer codes for each lane, if no single error is as large as a run's mean may be. That is the
    /// usual case, and it needs few sums across lanes.
    #[inline(always)]
    fn admit_all<S: Simd>(&self, simd: S, source: &[f32], [export, scales]: [&Stored; 2]) -> Option<StepSums> {
        let (zero, lanes) = (S::f32s::splat(simd, 0.0), S::f32s::LEN);
        let ([mut largest, mut squared], [mut products, mut squares]) = ([zero; 2], [[zero; MOST_LANES]; 2]);
        for run in 0..lanes {
            let (mut product, mut source_squared) = (zero, zero);
            for at in (0..RUN / lanes).map(|vector| run * RUN + vector * lanes) {
                let per_step =
                    S::f32s::splat(simd, 1.0) / load(simd, scales, at).abs().max(S::f32s::splat(simd, LEAST_STEP));
                let source = S::f32s::from_slice(simd, &source[at..][..lanes]);
                let (source, error) = (source * per_step, (load(simd, export, at) - source) * per_step);
                (largest, squared) = (largest.max(error.abs()), error.mul_add(error, squared));
                (product, source_squared) = (error.mul_add(source, product), source.mul_add(source, source_squared));
            }
            (products[run], squares[run]) = (product, source_squared);
        }
        let (product, least) = (sum_of_each::<S>(products), S::f32s::splat(simd, f32::MIN_POSITIVE));
        let (along, squared) = (product * (product / sum_of_each::<S>(squares).max(least)), squared.reduce_sum());
        let holds = largest.reduce_max() <= self.largest.min(self.run_rms).min(self.run_mean) && squared.is_finite();
        holds.then_some(StepSums {
            elements: source.len() as u64,
            squared: squared.into(),
            along: along.reduce_sum().into(),
        })
    }

    /// `run` has the source, the export and the scales. A NaN or an infinity makes the sum of squares fail.
    #[inline(always)]
    fn admit<S: Simd>(&self, simd: S, step: Step, run: [[f32; RUN]; 3], count: usize) -> Option<StepSums> {
        // Errors spread from large values to small ones, so the step is that of the run's peak.
        let peak = f32x8::splat(simd, run[0].iter().fold(0.0, |peak, value| value.abs().max(peak)));
        let zero = f32x8::splat(simd, 0.0);
        let [mut largest, mut sum, mut kept_squared, mut squared, mut product, mut source_squared] = [zero; 6];
        for vector in 0..RUN / 8 {
            let load = |at: usize| f32x8::load_array_ref(simd, &run[at].as_chunks().0[vector]);
            let per_step =
                f32x8::splat(simd, 1.0) / step.at(simd, peak, load(2).abs()).max(f32x8::splat(simd, LEAST_STEP));
            let (source, error) = (load(0) * per_step, (load(1) - load(0)) * per_step);
            // Clipping is no fault of one value or one run, but counts towards the tensor's averages.
            let is_clipped = (error * source).simd_lt(0.0) & error.abs().simd_le(source.abs() * CLIPPED);
            let kept = is_clipped.select(error.max(f32x8::splat(simd, -1.0)).min(f32x8::splat(simd, 1.0)), error);
            (largest, sum, kept_squared) = (largest.max(kept.abs()), sum + kept, kept.mul_add(kept, kept_squared));
            (squared, product) = (error.mul_add(error, squared), error.mul_add(source, product));
            source_squared = source.mul_add(source, source_squared);
        }
        let (squared, product) = (squared.reduce_sum(), product.reduce_sum());
        let holds = largest.reduce_max() <= self.largest
            && kept_squared.reduce_sum() <= RUN as f32 * self.run_rms * self.run_rms
            && sum.reduce_sum().abs() <= RUN as f32 * self.run_mean
            && squared.is_finite();
        let along = product * (product / source_squared.reduce_sum().max(f32::MIN_POSITIVE));
        holds.then_some(StepSums { elements: count as u64, squared: squared.into(), along: along.into() })
    }

    /// A mean of n squares varies by about √(2/n) of itself, so a small tensor has wider bounds.
    pub fn admits_on_average(&self, sums: &StepSums) -> bool {
        let elements = sums.elements as f64;
        let bound =
            |rms: f32, terms: f64| elements * f64::from(rms * rms) * (1.0 + 3.0 * (2.0 / terms.max(1.0)).sqrt());
        sums.squared <= bound(self.rms, elements) && sums.along <= bound(self.along, elements / RUN as f64)
    }
}

/// A lane for the sum of each of as many vectors as there are lanes.
#[inline(always)]
fn sum_of_each<S: Simd>(mut vectors: [S::f32s; MOST_LANES]) -> S::f32s {
    for round in 1..=S::f32s::LEN.ilog2() {
        for at in 0..S::f32s::LEN >> round {
            let (even, odd) = vectors[2 * at].deinterleave(vectors[2 * at + 1]);
            vectors[at] = even + odd;
        }
    }
    vectors[0]
}

#[inline(always)]
fn padded<T: Copy + Default>(values: &[T]) -> [T; RUN] {
    values.try_into().unwrap_or_else(|_| std::array::from_fn(|at| values.get(at).copied().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    #[test]
    fn runs_that_are_admitted_together_have_the_sums_of_single_runs() {
        let source: Vec<f32> = (0..1024).map(|at| (at as f32 * 0.37).sin()).collect();
        let export: Vec<_> = source.iter().map(|value| ((value * 6.5).round() / 7.0).to_le_bytes()).collect();
        let scales = [(1f32 / 7.0).to_le_bytes(); 1024];
        let [together, single] = [1024, RUN].map(|length| {
            let mut sums = StepSums::default();
            for at in (0..1024).step_by(length).map(|start| start..start + length) {
                let values = (&source[at.clone()], [&export[at.clone()], &scales[at]]);
                dispatch!(Level::new(), simd => CALIBRATED.judge(simd, Levels::Integers, values, &mut sums, |_| panic!()));
            }
            sums
        });
        assert_eq!([together.elements, single.elements], [1024; 2]);
        assert!((together.squared / single.squared - 1.0).abs() < 1e-5, "{together:?} {single:?}");
        assert!((together.along / single.along - 1.0).abs() < 1e-5, "{together:?} {single:?}");
    }
}
