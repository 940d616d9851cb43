//! Bounds the error of a tensor with scales in steps, the distances between its neighbouring codes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use fearless_simd::f32x8;
use fearless_simd::prelude::*;
use serde::Deserialize;

use super::difference::Tolerance;
use crate::model::{Dtype, Levels, Precision, Region, Scaling, decode};

/// A correct scale puts a group's largest magnitude near the largest code. A scale up to this many times coarser is
/// allowed: 2 for a range of one bit less, times 2 for a scale rounded up to a power of two.
const COARSER: f32 = 4.0;
/// PyTorch gives no group a scale below half of this, however small its values are.
const FINE_ENOUGH: f64 = 2.0 * f32::EPSILON as f64;
/// The roundings of a quantiser's arithmetic: of the scale, of the quotient and of the product.
const ROUNDINGS: f32 = 3.0;
/// The values that are judged together after calibration.
pub const RUN: usize = 32;
/// AWQ clips a group's range by up to this share.
const CLIPPED: f32 = 0.5;

/// The step around a magnitude, at a scale.
#[derive(Clone, Copy)]
struct Step {
    levels: Levels,
    finest: f32,
    slope: f32,
}

impl Step {
    fn of(levels: Levels) -> Self {
        let (finest, slope) = match levels {
            Levels::Integers => (1.0, 0.0),
            Levels::Floats(format) => (format.spacing(0.0) as f32, 2.0 * format.unit_roundoff() as f32),
            Levels::Table { finest, slope } => (finest, slope),
        };
        Self { levels, finest, slope }
    }

    #[inline(always)]
    fn at(self, magnitude: f32, scale: f32) -> f32 {
        const EXPONENT: u32 = 0xff << 23;
        match self.levels {
            Levels::Integers => scale,
            Levels::Floats(_) => {
                let binade = f32::from_bits((magnitude / scale.max(f32::MIN_POSITIVE)).to_bits() & EXPONENT);
                scale * self.finest.max(self.slope * binade.min(f32::MAX))
            }
            Levels::Table { .. } => self.finest * scale + self.slope * magnitude,
        }
    }
}

/// Writes the error that rounding to the nearest code may cause in each element.
#[inline(always)]
pub fn rounding_slack(precision: &Precision, [source, export]: [&[f32]; 2], scales: &[[u8; 4]], slack: &mut [f32]) {
    let (step, rounding) = (Step::of(precision.levels), ROUNDINGS * precision.roundoff);
    let shift = if precision.is_shifted { precision.roundoff * 2f32.powi(precision.bits as i32 + 1) } else { 0.0 };
    let (away, toward) = (0.5 + shift, if precision.clips_ends { 1.0 } else { 0.5 } + shift);
    // A loop for each kind of levels, since one that chooses for each element is not vectorised.
    macro_rules! fill {
        ($levels:expr) => {{
            let step = Step { levels: $levels, ..step };
            for (((slack, source), export), scale) in slack.iter_mut().zip(source).zip(export).zip(scales) {
                let (magnitude, scale) = (source.abs(), f32::from_le_bytes(*scale).abs());
                let steps = if export.abs() < magnitude { toward } else { away };
                *slack = steps * step.at(magnitude, scale) + rounding * magnitude;
            }
        }};
    }
    match step.levels {
        Levels::Integers => fill!(Levels::Integers),
        Levels::Floats(format) => fill!(Levels::Floats(format)),
        Levels::Table { finest, slope } => fill!(Levels::Table { finest, slope }),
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
        ([source, export], scales): ([&[f32]; 2], &[[u8; 4]]),
        sums: &mut StepSums,
        mut refuse: impl FnMut(usize),
    ) {
        let step = Step::of(levels);
        let runs = source.chunks(RUN).zip(export.chunks(RUN)).zip(scales.chunks(RUN));
        for (start, ((source, export), scales)) in (0..).step_by(RUN).zip(runs) {
            // Errors spread from large values to small ones, so the step is that of the run's peak.
            let peak = match levels {
                Levels::Integers => 0.0,
                _ => source.iter().fold(0.0, |peak, value| value.abs().max(peak)),
            };
            let steps = padded(scales).map(|scale| step.at(peak, f32::from_le_bytes(scale).abs()));
            match self.admit(simd, [padded(source), padded(export), steps], source.len()) {
                Some(run) => sums.merge(&run),
                None => refuse(start),
            }
        }
    }

    /// A NaN or an infinity makes the sum of squares fail.
    #[inline(always)]
    fn admit<S: Simd>(&self, simd: S, run: [[f32; RUN]; 3], count: usize) -> Option<StepSums> {
        let zero = f32x8::splat(simd, 0.0);
        let [mut largest, mut sum, mut kept_squared, mut squared, mut product, mut source_squared] = [zero; 6];
        for vector in 0..RUN / 8 {
            let load = |at: usize| f32x8::load_array_ref(simd, &run[at].as_chunks().0[vector]);
            let per_step = f32x8::splat(simd, 1.0) / load(2).max(f32x8::splat(simd, 1e-30));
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

#[inline(always)]
fn padded<T: Copy + Default>(values: &[T]) -> [T; RUN] {
    values.try_into().unwrap_or_else(|_| std::array::from_fn(|at| values.get(at).copied().unwrap_or_default()))
}

/// Checks each of a tensor's scales against the source's values. A group may span tiles, so all threads write here.
pub struct ScaleAudit<'a> {
    scaling: &'a Scaling,
    flags: Vec<AtomicU8>,
}

/// Some value of the group is large enough to justify its scale.
const JUSTIFIED: u8 = 1;
/// Some value of the group is beyond the numeric tolerance.
const INEXACT: u8 = 2;

impl<'a> ScaleAudit<'a> {
    pub fn new(scaling: &'a Scaling) -> Self {
        Self { scaling, flags: (0..scaling.groups.count()).map(|_| AtomicU8::new(0)).collect() }
    }

    pub fn visit(&self, tile: &Region, from: Dtype, data: &[&[u8]], tolerance: Tolerance) {
        let Precision { bits, levels, granted_scale, .. } = self.scaling.precision;
        // Wider integers, and floats in their finest steps, are checked against the precision of eight bits.
        let largest_code = ((1u32 << (bits.min(8) - 1)) - 1) as f32;
        let least_peak = (largest_code / COARSER).max(1.0) * Step::of(levels).finest;
        let granted_scale = granted_scale.max(FINE_ENOUGH);
        let f32_at = |bytes: &[u8], at: usize| f32::from_le_bytes(bytes.as_chunks().0[at]);
        let source_at = |at: usize| match from {
            Dtype::Bf16 => decode::bf16_to_f32(data[0].as_chunks().0[at]).into(),
            Dtype::F16 => decode::f16_to_f32(data[0].as_chunks().0[at]).into(),
            Dtype::F32 => f32_at(data[0], at).into(),
            _ => from.number(&data[0][at * from.width()..][..from.width()]).parts().0,
        };
        self.scaling.groups.for_each_run(tile, |run, group| {
            let known = self.flags[group].load(Relaxed);
            let mut flags = known;
            for at in run {
                if flags & JUSTIFIED != 0 {
                    break;
                }
                let (source, scale): (f64, _) = (source_at(at), f32_at(data[2], at).abs());
                let error = (f64::from(f32_at(data[1], at)) - source).abs();
                let is_justified = source.abs() >= f64::from(least_peak * scale) || f64::from(scale) <= granted_scale;
                flags |= if is_justified { JUSTIFIED } else { 0 };
                flags |= if error <= tolerance.absolute + tolerance.relative * source.abs() { 0 } else { INEXACT };
            }
            // Nothing can undo a justification, so it needs no locked update.
            if flags & JUSTIFIED != 0 {
                self.flags[group].store(JUSTIFIED, Relaxed);
            } else if flags != known {
                self.flags[group].fetch_or(flags, Relaxed);
            }
        });
    }

    pub fn coarse_scales(&self) -> u64 {
        self.flags.iter().filter(|flags| flags.load(Relaxed) == INEXACT).count() as u64
    }
}
