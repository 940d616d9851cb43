//! Decides whether quantisation error explains a difference.

use fearless_simd::prelude::*;

use super::difference::{Difference, Marks};
use super::error_bound::{ErrorBound, Tally};
use super::figures::{self, Stored, load};
use super::kernel::Tile;
use super::scale_audit::ScaleAudit;
use super::steps::{CALIBRATED, RUN, RoundingSlack};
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
pub fn of_tile<S: Simd>(simd: S, tile: Tile, quantization: &Quantization, data: &[&[u8]]) -> Difference {
    match quantization {
        Quantization::Blocks { kind, is_weighted } => {
            let (length, error_bound) = (kind.elements() as usize, ErrorBound::of(*kind, *is_weighted));
            let mut export = [0.0; BLOCK];
            in_runs(
                simd,
                tile,
                length,
                #[inline(always)]
                |_, (source, stored), tally, refuse| {
                    let export = narrowed(Dtype::F32, stored.as_flattened(), &mut export);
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
                |start, (source, export), tally, refuse| {
                    let scales = &scales[start..][..source.len()];
                    bound.judge(simd, levels, (source, [export, scales]), &mut tally.steps, refuse);
                },
            )
        }
        Quantization::Scaled(scaling) => of_rounded(simd, tile, scaling, data[2].as_chunks().0),
    }
}

/// Whether [`figures::of`] applies.
fn is_plain(tile: &Tile) -> bool {
    decode::fits_f32(tile.dtypes.0) && tile.tolerance.absolute + tile.tolerance.relative == 0.0
}

/// The tile's two sides in shares of [`BLOCK`] elements, each with the number of elements before it.
fn shares<'a>(tile: &Tile<'a>) -> impl Iterator<Item = (usize, (&'a [u8], &'a Stored))> + use<'a> {
    let sides = tile.expected.chunks(BLOCK * tile.dtypes.0.width()).zip(tile.actual.as_chunks().0.chunks(BLOCK));
    (0..).step_by(BLOCK).zip(sides)
}

/// `judge` is given each share, and refuses those of its runs of `length` that exceed the error bound. In these, each
/// element beyond the numeric tolerance is unexplained.
#[inline(always)]
fn in_runs<S: Simd>(
    simd: S,
    tile: Tile,
    length: usize,
    mut judge: impl FnMut(usize, (&[f32], &Stored), &mut Tally, &mut dyn FnMut(usize)),
) -> Difference {
    let from = tile.dtypes.0;
    let one_by_one = |start, count| {
        let mut found = Difference::default();
        tile.add_one_by_one(start, count, &mut found);
        Difference { unexplained: Marks::default(), ..found }
    };
    let (mut total, mut source) = (Difference::default(), [0.0; BLOCK]);
    for (start, (expected, export)) in shares(&tile) {
        let (source, known) = (narrowed(from, expected, &mut source), tile.known_relative.max(total.max_relative));
        let found = if is_plain(&tile) { figures::of(simd, start, (source, export), known, |_, _| {}) } else { None };
        let found = found.unwrap_or_else(|| one_by_one(start, source.len()));
        total.merge(&found);
        if from.component_width() != from.width() {
            total.unexplained.merge(found.beyond);
            continue;
        }
        let mut refuse = |at| total.unexplained.merge(one_by_one(start + at, length.min(source.len() - at)).beyond);
        judge(start, (source, export), &mut total.tally, &mut refuse);
    }
    total
}

/// Each element must be as near as rounding gets. The general kernel takes over if one is not.
#[inline(always)]
fn of_rounded<S: Simd>(simd: S, tile: Tile, scaling: &Scaling, scales: &Stored) -> Difference {
    let (from, slack, mut source) = (tile.dtypes.0, RoundingSlack::of(&scaling.precision), [0.0; BLOCK]);
    'all_near: {
        let mut total = Difference::default();
        for (start, (expected, export)) in shares(&tile) {
            let (source, known) = (narrowed(from, expected, &mut source), tile.known_relative.max(total.max_relative));
            let (scales, mut too_far) = (&scales[start..][..source.len()], S::f32s::splat(simd, 0.0));
            let found = figures::of(
                simd,
                start,
                (source, export),
                known,
                #[inline(always)]
                |at, [source, export]| {
                    let slack = slack.at(simd, [source, export, load(simd, scales, at)]);
                    too_far = (export - source).abs().simd_le(slack).select(too_far, S::f32s::splat(simd, 1.0));
                },
            );
            match found {
                Some(found) if is_plain(&tile) && too_far.reduce_max() == 0.0 => total.merge(&found),
                _ => break 'all_near,
            }
        }
        return total;
    }
    let mut all_slack = scratch::buffer(4 * scales.len());
    let [mut export, mut own_scales, mut found] = [[0.0; BLOCK]; 3];
    for ((start, (expected, stored)), out) in shares(&tile).zip(all_slack.as_chunks_mut().0.chunks_mut(BLOCK)) {
        narrowed(from, expected, &mut source);
        narrowed(Dtype::F32, stored.as_flattened(), &mut export);
        narrowed(Dtype::F32, scales[start..][..out.len()].as_flattened(), &mut own_scales);
        for at in (0..out.len()).step_by(S::f32s::LEN).map(|at| at..at + S::f32s::LEN) {
            let [source, export, scales] = [&source[at.clone()], &export[at.clone()], &own_scales[at.clone()]];
            let vectors = [
                S::f32s::from_slice(simd, source),
                S::f32s::from_slice(simd, export),
                S::f32s::from_slice(simd, scales),
            ];
            slack.at(simd, vectors).store_slice(&mut found[at]);
        }
        out.iter_mut().zip(&found).for_each(|(out, slack)| *out = slack.to_le_bytes());
    }
    Tile { slack: Some((Dtype::F32, &all_slack)), ..tile }.measure(simd, false)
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
