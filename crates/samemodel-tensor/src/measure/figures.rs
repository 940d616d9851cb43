//! The statistics of a comparison without tolerance, in f32, which has twice the lanes of the kernel's f64.

use fearless_simd::prelude::*;

use super::difference::{Difference, Sums};
use super::kernel::marks;

/// Little-endian f32, as operands hold them.
pub type Stored = [[u8; 4]];

/// The vector that starts at element `at`.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &Stored, at: usize) -> S::f32s {
    let values = &values[at..][..S::f32s::LEN];
    S::f32s::from_fn(simd, |lane| f32::from_le_bytes(values[lane]))
}

/// It sums errors, not products, so that little precision is lost. `None` if a sum is not finite, or the last vector is
/// not whole. `visit` is given the position and both sides of each vector. Division is slow, so the largest relative
/// error is worked out only if it exceeds `known_relative`.
#[inline(always)]
pub fn of<S: Simd>(
    simd: S,
    start: usize,
    (source, export): (&[f32], &Stored),
    known_relative: f64,
    mut visit: impl FnMut(usize, [S::f32s; 2]),
) -> Option<Difference> {
    let (zero, lanes, export) = (S::f32s::splat(simd, 0.0), S::f32s::LEN, &export[..source.len()]);
    let [mut total, mut squared, mut signed, mut absolute, mut squared_error, mut along, mut largest] = [zero; 7];
    let (mut beyond_known, below_known) = (zero, S::f32s::splat(simd, -(known_relative as f32).min(f32::MAX)));
    let mut differing = zero;
    if !source.len().is_multiple_of(lanes) {
        return None;
    }
    let vectors = || source.chunks_exact(lanes).zip(export.chunks_exact(lanes));
    for (vector, (expected, actual)) in vectors().enumerate() {
        let (expected, actual) = (S::f32s::from_slice(simd, expected), load(simd, actual, 0));
        let error = actual - expected;
        let distance = error.abs();
        (total, signed, absolute) = (total + expected, signed + error, absolute + distance);
        squared = expected.mul_add(expected, squared);
        squared_error = error.mul_add(error, squared_error);
        along = error.mul_add(expected, along);
        largest = largest.max(distance);
        beyond_known = beyond_known.max(expected.abs().mul_add(below_known, distance));
        differing = distance.simd_gt(zero).select(differing + 1.0, differing);
        visit(vector * lanes, [expected, actual]);
    }
    let mut relative = zero;
    if known_relative.is_finite() && beyond_known.reduce_max() > 0.0 {
        for (expected, actual) in vectors() {
            let expected = S::f32s::from_slice(simd, expected);
            let share = ((load(simd, actual, 0) - expected) / expected).abs();
            relative = share.simd_gt(relative).select(share, relative);
        }
    }
    let [total, expected_squared, signed, absolute, squared_error, along] = [
        f64::from(total.reduce_sum()),
        f64::from(squared.reduce_sum()),
        f64::from(signed.reduce_sum()),
        f64::from(absolute.reduce_sum()),
        f64::from(squared_error.reduce_sum()),
        f64::from(along.reduce_sum()),
    ];
    let sums = Sums {
        expected: total,
        expected_squared,
        actual_squared: expected_squared + 2.0 * along + squared_error,
        product: expected_squared + along,
        error: signed,
        absolute_error: absolute,
    };
    let differing = differing.reduce_sum() as i64;
    let positions = (0..source.len()).filter(|&at| source[at] != f32::from_le_bytes(export[at]));
    sums.actual_squared.is_finite().then_some(Difference {
        values_differ: differing > 0,
        beyond: marks(differing, start, positions),
        max_absolute: largest.reduce_max().into(),
        max_relative: relative.reduce_max().into(),
        sums,
        ..Difference::default()
    })
}
