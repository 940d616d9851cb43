//! Decides whether quantisation error explains a difference.

use fearless_simd::prelude::*;

use super::difference::{Comparison, Difference, Marks, Sums};
use super::error_bound::{ErrorBound, Tally};
use super::kernel::{Tile, marks};
use super::steps::{CALIBRATED, RUN, ScaleAudit, rounding_slack};
use crate::model::decode::{self, BLOCK, narrowed};
use crate::model::{Dtype, Quantization, Scaling, Tensor, scratch};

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
            let (length, error_bound) = (kind.elements() as usize, ErrorBound::of(*kind, *is_weighted));
            in_runs(
                simd,
                tile,
                length,
                #[inline(always)]
                |_, [source, export], tally, refuse| {
                    for (at, (source, export)) in source.chunks(length).zip(export.chunks(length)).enumerate() {
                        match error_bound {
                            Some(bound) if source.len() == length && bound.admits(simd, source, export, tally) => {}
                            _ => refuse(at * length),
                        }
                    }
                },
            )
        }
        Quantization::Scaled(scaling) if scaling.is_calibrated => {
            let (bound, levels, scales) = (*CALIBRATED, scaling.precision.levels, data[2].as_chunks().0);
            in_runs(
                simd,
                tile,
                RUN,
                #[inline(always)]
                |start, values, tally, refuse| {
                    let scales = &scales[start..][..values[0].len()];
                    bound.judge(simd, levels, (values, scales), &mut tally.steps, refuse);
                },
            )
        }
        Quantization::Scaled(scaling) => of_rounded(simd, tile, scaling, data[2].as_chunks().0),
    }
}

/// Whether [`exact_figures`] applies.
fn is_plain(tile: &Tile) -> bool {
    decode::fits_f32(tile.dtypes.0) && tile.tolerance.absolute + tile.tolerance.relative == 0.0
}

/// The tile's two sides in shares of [`BLOCK`] elements, each with the number of elements before it.
fn shares<'a>(tile: &Tile<'a>) -> impl Iterator<Item = (usize, (&'a [u8], &'a [u8]))> + use<'a> {
    let (from, to) = tile.dtypes;
    (0..).step_by(BLOCK).zip(tile.expected.chunks(BLOCK * from.width()).zip(tile.actual.chunks(BLOCK * to.width())))
}

/// `judge` is given each share, and refuses those of its runs of `length` that exceed the error bound. In these, each
/// element beyond the numeric tolerance is unexplained.
#[inline(always)]
fn in_runs<S: Simd>(
    simd: S,
    tile: Tile,
    length: usize,
    judge: impl Fn(usize, [&[f32]; 2], &mut Tally, &mut dyn FnMut(usize)),
) -> Difference {
    let (from, to) = tile.dtypes;
    let one_by_one = |start, count| {
        let mut found = Difference::default();
        tile.add_one_by_one(start, count, &mut found);
        Difference { unexplained: Marks::default(), ..found }
    };
    let (mut total, mut source, mut export) = (Difference::default(), [0.0; BLOCK], [0.0; BLOCK]);
    for (start, (expected, actual)) in shares(&tile) {
        let (source, export) = (narrowed(from, expected, &mut source), narrowed(to, actual, &mut export));
        let figures = if is_plain(&tile) { exact_figures(simd, start, source, export) } else { None };
        let figures = figures.unwrap_or_else(|| one_by_one(start, source.len()));
        total.merge(&figures);
        if from.component_width() != from.width() {
            total.unexplained.merge(figures.beyond);
            continue;
        }
        let mut refuse = |at| total.unexplained.merge(one_by_one(start + at, length.min(source.len() - at)).beyond);
        judge(start, [source, export], &mut total.tally, &mut refuse);
    }
    total
}

/// Each element must be as near as rounding gets. The general kernel takes over if one is not.
#[inline(always)]
fn of_rounded<S: Simd>(simd: S, tile: Tile, scaling: &Scaling, scales: &[[u8; 4]]) -> Difference {
    let ((from, to), precision) = (tile.dtypes, &scaling.precision);
    let [mut source, mut export, mut slack] = [[0.0; BLOCK]; 3];
    'all_near: {
        let mut total = Difference::default();
        for (start, (expected, actual)) in shares(&tile) {
            let (source, export) = (narrowed(from, expected, &mut source), narrowed(to, actual, &mut export));
            rounding_slack(precision, [source, export], &scales[start..], &mut slack);
            let errors = source.iter().zip(export).map(|(source, export)| (export - source).abs());
            let near: u32 = errors.zip(&slack).map(|(error, &slack)| u32::from(error <= slack)).sum();
            let is_near = is_plain(&tile) && near as usize == source.len();
            match exact_figures(simd, start, source, export) {
                Some(figures) if is_near => total.merge(&figures),
                _ => break 'all_near,
            }
        }
        return total;
    }
    let mut all_slack = scratch::buffer(4 * scales.len());
    for ((start, (expected, actual)), out) in shares(&tile).zip(all_slack.as_chunks_mut().0.chunks_mut(BLOCK)) {
        let values = [narrowed(from, expected, &mut source), narrowed(to, actual, &mut export)];
        rounding_slack(precision, values, &scales[start..], &mut slack);
        out.iter_mut().zip(&slack).for_each(|(out, slack)| *out = slack.to_le_bytes());
    }
    Tile { slack: Some((Dtype::F32, &all_slack)), ..tile }.measure(simd, false)
}

/// The statistics of a comparison without tolerance, in f32, which has twice the lanes of the kernel's f64. It sums
/// errors, not products, so that little precision is lost. `None` if a sum is not finite.
#[inline(always)]
fn exact_figures<S: Simd>(simd: S, start: usize, source: &[f32], export: &[f32]) -> Option<Difference> {
    let [mut total, mut squared, mut signed, mut absolute, mut squared_error, mut along, mut largest, mut relative] =
        [S::f32s::splat(simd, 0.0); 8];
    // A true lane of a mask is −1.
    let mut differing = S::i32s::splat(simd, 0);
    if !source.len().is_multiple_of(S::f32s::LEN) {
        return None;
    }
    for (expected, actual) in source.chunks_exact(S::f32s::LEN).zip(export.chunks_exact(S::f32s::LEN)) {
        let expected = S::f32s::from_slice(simd, expected);
        let error = S::f32s::from_slice(simd, actual) - expected;
        let (distance, share) = (error.abs(), (error / expected).abs());
        (total, signed, absolute) = (total + expected, signed + error, absolute + distance);
        squared = expected.mul_add(expected, squared);
        squared_error = error.mul_add(error, squared_error);
        along = error.mul_add(expected, along);
        (largest, relative) = (largest.max(distance), share.simd_gt(relative).select(share, relative));
        differing -= distance.simd_gt(0.0).to_vector();
    }
    let sum = |lanes: S::f32s| f64::from(lanes.reduce_sum());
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

/// How `actual` fails the bounds that hold for a whole tensor, if it does.
pub fn excess(total: &Difference, actual: &Tensor, audit: Option<&ScaleAudit>) -> Option<Excess> {
    match actual.quantization.as_deref()? {
        // If most values already fail individually, the average of the rest is meaningless.
        Quantization::Blocks { kind, is_weighted } if 2 * total.unexplained.count < total.beyond.count => {
            (!ErrorBound::of(*kind, *is_weighted)?.admits_on_average(&total.tally)).then_some(Excess::OnAverage)
        }
        Quantization::Scaled(scaling) if total.unexplained.count == 0 => match audit?.coarse_scales() {
            0 if scaling.is_calibrated && !CALIBRATED.admits_on_average(&total.tally.steps) => Some(Excess::OnAverage),
            0 => None,
            count => Some(Excess::CoarseScales(count)),
        },
        _ => None,
    }
}
