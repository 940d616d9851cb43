//! Decides whether quantisation error explains a difference.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8};

use super::difference::{Comparison, Difference, Marks, Sums, Tolerance};
use super::error_bound::ErrorBound;
use super::kernel::{Tile, marks};
use crate::model::decode::{self, BLOCK};
use crate::model::{Dtype, FloatFormat, Quantization, Region, Scaling, Tensor, scratch};

/// A correct scale puts a group's largest magnitude near the largest code. A scale up to this many times coarser is
/// allowed: 2 for a range of one bit less, times 2 for a scale rounded up to a power of two.
const COARSER: f32 = 4.0;
/// PyTorch gives no group a scale below half of this, however small its values are.
const FINE_ENOUGH: f64 = 2.0 * f32::EPSILON as f64;

/// Why a quantised tensor fails as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excess {
    /// The average error of its blocks exceeds the bound for its type.
    OnAverage,
    /// This many scales are too coarse for the source's values, so half a step is not a valid bound.
    CoarseScales(u64),
}

/// `data` holds the tile of each of the comparison's operands.
#[inline(always)]
pub fn of_tile<S: Simd>(simd: S, comparison: &Comparison, quantization: &Quantization, data: &[&[u8]]) -> Difference {
    let (dtypes, tolerance) = ((comparison.expected.dtype, Dtype::F32), comparison.tolerance);
    let tile = Tile { dtypes, expected: data[0], actual: data[1], slack: None, tolerance };
    match quantization {
        Quantization::Blocks { kind, is_weighted } => {
            of_blocks(simd, tile, kind.elements() as usize, ErrorBound::of(*kind, *is_weighted))
        }
        Quantization::Scaled(scaling) => {
            let slack = half_steps(scaling, dtypes.0, data[0], data[2]);
            Tile { slack: Some((Dtype::F32, &slack)), ..tile }.measure(simd, false)
        }
    }
}

/// Any dtype as f32, [`BLOCK`] elements at most.
#[inline(always)]
fn narrowed<'a>(dtype: Dtype, bytes: &[u8], out: &'a mut [f32; BLOCK]) -> &'a [f32] {
    if decode::fits_f32(dtype) {
        return decode::to_f32(dtype, bytes, out);
    }
    out.iter_mut().zip(dtype.numbers(bytes)).for_each(|(value, number)| *value = number.parts().0 as f32);
    &out[..bytes.len() / dtype.width()]
}

/// Tiles hold whole blocks. In a block that exceeds the error bound, each element beyond the numeric tolerance is
/// unexplained.
#[inline(always)]
fn of_blocks<S: Simd>(simd: S, tile: Tile, length: usize, error_bound: Option<&ErrorBound>) -> Difference {
    let ((from, to), Tolerance { absolute, relative, .. }) = (tile.dtypes, tile.tolerance);
    let error_bound = error_bound.filter(|_| from.component_width() == from.width());
    let one_by_one = |start, count| {
        let mut found = Difference::default();
        tile.add_one_by_one(start, count, &mut found);
        Difference { unexplained: Marks::default(), ..found }
    };
    let (mut total, mut source, mut export) = (Difference::default(), [0.0; BLOCK], [0.0; BLOCK]);
    let shares = tile.expected.chunks(BLOCK * from.width()).zip(tile.actual.chunks(BLOCK * to.width()));
    for (start, (expected, actual)) in (0..).step_by(BLOCK).zip(shares) {
        let (source, export) = (narrowed(from, expected, &mut source), narrowed(to, actual, &mut export));
        let is_plain = decode::fits_f32(from) && absolute + relative == 0.0;
        let figures = if is_plain { exact_figures(simd, start, source, export) } else { None };
        let figures = figures.unwrap_or_else(|| one_by_one(start, source.len()));
        total.merge(&figures);
        for (start, (source, export)) in (start..).step_by(length).zip(source.chunks(length).zip(export.chunks(length)))
        {
            let is_admitted = match error_bound {
                Some(error_bound) if source.len() == length => {
                    error_bound.admits(simd, source, export, &mut total.tally)
                }
                _ => false,
            };
            if !is_admitted {
                total.unexplained.merge(one_by_one(start, source.len()).beyond);
            }
        }
    }
    total
}

/// The statistics of a comparison without tolerance, in f32, which has twice the lanes of the kernel's f64. It sums
/// errors, not products, so that little precision is lost. `None` if a sum is not finite.
#[inline(always)]
fn exact_figures<S: Simd>(simd: S, start: usize, source: &[f32], export: &[f32]) -> Option<Difference> {
    let [mut total, mut squared, mut signed, mut absolute, mut squared_error, mut along, mut largest, mut relative] =
        [f32x8::splat(simd, 0.0); 8];
    // A true lane of a mask is −1.
    let mut differing = i32x8::splat(simd, 0);
    let ((vectors, []), (stored, _)) = (source.as_chunks(), export.as_chunks()) else { return None };
    for (expected, actual) in vectors.iter().zip(stored) {
        let expected = f32x8::load_array_ref(simd, expected);
        let error = f32x8::load_array_ref(simd, actual) - expected;
        let (distance, share) = (error.abs(), (error / expected).abs());
        (total, signed, absolute) = (total + expected, signed + error, absolute + distance);
        squared = expected.mul_add(expected, squared);
        squared_error = error.mul_add(error, squared_error);
        along = error.mul_add(expected, along);
        (largest, relative) = (largest.max(distance), share.simd_gt(relative).select(share, relative));
        differing -= distance.simd_gt(0.0).to_vector();
    }
    let sum = |lanes: f32x8<S>| f64::from(lanes.reduce_sum());
    let (expected_squared, along) = (sum(squared), sum(along));
    let sums = Sums {
        expected: sum(total),
        expected_squared,
        actual_squared: expected_squared + 2.0 * along + sum(squared_error),
        product: expected_squared + along,
        error: sum(signed),
        absolute_error: sum(absolute),
    };
    let beyond = marks(differing.reduce_sum().into(), start, (0..source.len()).filter(|&at| source[at] != export[at]));
    sums.actual_squared.is_finite().then_some(Difference {
        values_differ: beyond.count > 0,
        beyond,
        max_absolute: largest.reduce_max().into(),
        max_relative: relative.reduce_max().into(),
        sums,
        ..Difference::default()
    })
}

/// For each element, half the distance between the codes around it, and the rounding of the quantiser's own arithmetic.
#[inline(always)]
fn half_steps(scaling: &Scaling, from: Dtype, expected: &[u8], scales: &[u8]) -> scratch::Buffer {
    // Weights that are quantised to floats are mostly held, and divided by their scale, in bf16.
    let worked_in = scaling.codes.float().map(|_| FloatFormat::BF16).or(scaling.scale_dtype.float());
    let rounding = 3.0 * worked_in.map_or(0.0, FloatFormat::unit_roundoff).max(f32::EPSILON.into());
    let (format, mut slack, mut source) = (scaling.codes.float(), scratch::buffer(scales.len()), [0.0; BLOCK]);
    let shares = expected.chunks(BLOCK * from.width()).zip(scales.as_chunks().0.chunks(BLOCK));
    for ((expected, scales), slack) in shares.zip(slack.as_chunks_mut().0.chunks_mut(BLOCK)) {
        for ((value, scale), slack) in narrowed(from, expected, &mut source).iter().zip(scales).zip(slack) {
            let (value, scale) = (f64::from(value.abs()), f64::from(f32::from_le_bytes(*scale).abs()));
            let step = scale * format.map_or(1.0, |format| format.spacing(value / scale.max(f64::MIN_POSITIVE)));
            *slack = ((step / 2.0 + rounding * value) as f32).to_le_bytes();
        }
    }
    slack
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
        let Scaling { codes, bits, groups, granted_scale, .. } = self.scaling;
        // Wider integers, and floats in their finest steps, are checked against the precision of eight bits.
        let largest_code = ((1u32 << (bits.min(&8) - 1)) - 1) as f32;
        let least_peak =
            (largest_code / COARSER).max(1.0) * codes.float().map_or(1.0, |format| format.spacing(0.0) as f32);
        let f32_at = |bytes: &[u8], at: usize| f32::from_le_bytes(bytes.as_chunks().0[at]);
        groups.for_each_run(tile, &Region::whole(&groups.grid), |run, group| {
            let (known, scale) = (self.flags[group].load(Relaxed), f32_at(data[2], run.start).abs());
            let mut flags = known | u8::from(f64::from(scale) <= granted_scale.max(FINE_ENOUGH));
            for at in run {
                if flags & JUSTIFIED != 0 {
                    break;
                }
                let source = from.number(&data[0][at * from.width()..][..from.width()]).parts().0;
                let error = (f64::from(f32_at(data[1], at)) - source).abs();
                flags |= if source.abs() >= f64::from(least_peak * scale) { JUSTIFIED } else { 0 };
                flags |= if error <= tolerance.absolute + tolerance.relative * source.abs() { 0 } else { INEXACT };
            }
            if flags != known {
                self.flags[group].fetch_or(flags, Relaxed);
            }
        });
    }

    fn coarse_scales(&self) -> u64 {
        self.flags.iter().filter(|flags| flags.load(Relaxed) == INEXACT).count() as u64
    }
}

/// How `actual` fails the bounds that hold for a whole tensor, if it does.
pub fn excess(total: &Difference, actual: &Tensor, audit: Option<&ScaleAudit>) -> Option<Excess> {
    match actual.quantization.as_deref()? {
        // If most values already fail individually, the average of the rest is meaningless.
        Quantization::Blocks { kind, is_weighted } if 2 * total.unexplained.count < total.beyond.count => {
            (!ErrorBound::of(*kind, *is_weighted)?.admits_on_average(&total.tally)).then_some(Excess::OnAverage)
        }
        Quantization::Scaled(_) if total.unexplained.count == 0 => {
            Some(audit?.coarse_scales()).filter(|&count| count > 0).map(Excess::CoarseScales)
        }
        _ => None,
    }
}
