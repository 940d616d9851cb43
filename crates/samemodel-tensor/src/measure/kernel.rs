//! The vectorised comparison of one tile of floats.
//!
//! It computes in f64, so it makes the same decisions as [`Difference::add`], to which it hands
//! every block that holds anything unusual.

use fearless_simd::prelude::*;

use super::difference::{Difference, Marks, Rounding, Sums, Tolerance};
use crate::model::decode::{self, BLOCK};
use crate::model::{Dtype, FloatFormat};

/// Of the widest vector of f64.
const MOST_LANES: usize = 8;
const RUN_BYTES: usize = 64;
/// The least f32 that overflows in bf16.
const ROUNDS_TO_INFINITY: u32 = 0x7f7f_8000;

pub struct Tile<'a> {
    /// Expected, then actual.
    pub dtypes: (Dtype, Dtype),
    pub expected: &'a [u8],
    pub actual: &'a [u8],
    pub slack: Option<(Dtype, &'a [u8])>,
    pub tolerance: Tolerance,
    /// A relative error that earlier tiles reached. One that is no larger need not be found.
    pub known_relative: f64,
}

/// One block, decoded. An element is explained when `actual` is within `slack` of `rounded`.
struct Block {
    expected: [f64; BLOCK],
    actual: [f64; BLOCK],
    rounded: [f64; BLOCK],
    slack: [f64; BLOCK],
}

#[inline(always)]
fn block_of(bytes: &[u8], dtype: Dtype, start: usize, count: usize) -> &[u8] {
    &bytes[start * dtype.width()..][..count * dtype.width()]
}

impl Tile<'_> {
    fn elements(&self) -> usize {
        self.expected.len() / self.dtypes.0.width()
    }

    #[inline(always)]
    pub fn measure<S: Simd>(&self, simd: S, may_skip: bool) -> Difference {
        let (from, to) = self.dtypes;
        let is_narrow_cast = from != to && decode::fits_f32(from) && decode::fits_f32(to) && self.slack.is_none();
        if may_skip
            && is_narrow_cast
            && let Some(values_differ) = self.passes_as_cast()
        {
            return Difference { values_differ, is_partial: true, ..Difference::default() };
        }
        let mut total = Difference::default();
        let Some(format) = from.float().and(to.float()) else {
            self.add_one_by_one(0, self.elements(), &mut total);
            return total;
        };
        let zeros = [0.0; BLOCK];
        let mut block = Block { expected: zeros, actual: zeros, rounded: zeros, slack: zeros };
        for start in (0..self.elements()).step_by(BLOCK) {
            let count = BLOCK.min(self.elements() - start);
            self.decode(start, count, format, &mut block);
            let (tolerance, known) = (self.tolerance, self.known_relative.max(total.max_relative));
            let found = match (from == to && self.slack.is_none(), tolerance.absolute + tolerance.relative == 0.0) {
                (true, true) => block.measure::<S, false, true>(simd, start, count, tolerance, known),
                (true, false) => block.measure::<S, false, false>(simd, start, count, tolerance, known),
                (false, _) => block.measure::<S, true, false>(simd, start, count, tolerance, known),
            };
            // The block holds only one of the two roundings of an f64, and cannot detect an overflow.
            let is_final = |found: &Difference| {
                let may_overflow = || {
                    found.sums.expected_squared.sqrt() >= format.largest()
                        && has_beyond(&block.expected[..count], format)
                };
                from == to
                    || found.unexplained.count == 0
                    || !(from == Dtype::F64 && self.slack.is_none() || may_overflow())
            };
            match found.filter(is_final) {
                Some(found) => total.merge(&found),
                None => self.add_one_by_one(start, count, &mut total),
            }
        }
        total
    }

    /// `Some(values_differ)` if each element is the same value or, where allowed, the rounded one.
    #[inline(always)]
    fn passes_as_cast(&self) -> Option<bool> {
        let ((from, to), mut values_differ) = (self.dtypes, false);
        let mut all_rounded = true;
        if self.dtypes == (Dtype::F32, Dtype::Bf16) {
            // By far the commonest cast, so it gets one loop with no staging.
            let (mut faults, mut dropped, mut largest) = (0, 0, 0);
            for (expected, actual) in self.expected.as_chunks().0.iter().zip(self.actual.as_chunks().0) {
                let bits = u32::from_le_bytes(*expected);
                faults |= (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) ^ u32::from(u16::from_le_bytes(*actual));
                dropped |= bits;
                largest = largest.max(bits << 1);
            }
            values_differ = dropped & 0xffff != 0;
            all_rounded = faults == 0 && largest < ROUNDS_TO_INFINITY << 1;
        } else if self.dtypes == (Dtype::Bf16, Dtype::F16) {
            // A GGUF's usual cast. Only the few runs with a tiny value need to be widened.
            let (whole, rest) = self.expected.as_chunks::<RUN_BYTES>();
            let (stored, stored_rest) = self.actual.as_chunks();
            let mut widen = |expected: &[u8], actual: &[u8]| {
                for (expected, actual) in expected.as_chunks().0.iter().zip(actual.as_chunks().0) {
                    let (expected, actual) = (decode::bf16_to_f32(*expected), decode::f16_to_f32(*actual));
                    values_differ |= expected != actual;
                    all_rounded &= (decode::round_to_f16(expected) == actual) & actual.is_finite();
                }
            };
            for (expected, actual) in whole.iter().zip(stored) {
                if !is_bf16_as_f16(expected, actual) {
                    widen(expected, actual);
                }
            }
            widen(rest, stored_rest);
        } else {
            let (mut expected, mut actual) = ([0.0; BLOCK], [0.0; BLOCK]);
            for (source, export) in
                self.expected.chunks(BLOCK * from.width()).zip(self.actual.chunks(BLOCK * to.width()))
            {
                let (expected, actual) =
                    (decode::to_f32(from, source, &mut expected), decode::to_f32(to, export, &mut actual));
                if !all_equal_and_finite(expected, actual) {
                    values_differ = true;
                    decode::round(to.float()?, expected);
                    if !self.tolerance.allow_rounding || !all_equal_and_finite(expected, actual) {
                        return None;
                    }
                }
            }
        }
        (all_rounded && (self.tolerance.allow_rounding || !values_differ)).then_some(values_differ)
    }

    #[inline(always)]
    fn decode(&self, start: usize, count: usize, format: FloatFormat, block: &mut Block) {
        let (from, to) = self.dtypes;
        decode::to_f64(from, block_of(self.expected, from, start, count), &mut block.expected);
        decode::to_f64(to, block_of(self.actual, to, start, count), &mut block.actual);
        // Zeros on both sides add nothing, so they pad the last vector.
        block.expected[count..count.next_multiple_of(MOST_LANES)].fill(0.0);
        block.actual[count..count.next_multiple_of(MOST_LANES)].fill(0.0);
        if let Some((dtype, slack)) = self.slack {
            decode::to_f64(dtype, block_of(slack, dtype, start, count), &mut block.slack);
            block.rounded = block.expected;
        } else if from != to {
            let mut narrow = block.expected.map(|value| value as f32);
            decode::round(format, &mut narrow[..count]);
            block.rounded = if to == Dtype::F64 { block.expected } else { narrow.map(f64::from) };
        }
    }

    #[inline(never)]
    pub fn add_one_by_one(&self, start: usize, count: usize, total: &mut Difference) {
        let (from, to) = self.dtypes;
        let expected = from.numbers(block_of(self.expected, from, start, count));
        let actual = to.numbers(block_of(self.actual, to, start, count));
        let cast = Rounding::of_cast(from, to);
        for ((expected, actual), position) in expected.zip(actual).zip(start..) {
            let slack = self.slack.map(|(dtype, slack)| dtype.number(block_of(slack, dtype, position, 1)).parts().0);
            total.add(position as u64, expected, actual, slack.map_or(cast, Rounding::Within), self.tolerance);
        }
    }
}

#[inline(always)]
fn all_equal_and_finite(ours: &[f32], theirs: &[f32]) -> bool {
    ours.iter().zip(theirs).fold(true, |all, (ours, theirs)| all & (ours == theirs) & theirs.is_finite())
}

/// Whether each bf16 lies in the normal range of f16, where it is exact, and is stored so.
#[inline(always)]
fn is_bf16_as_f16(expected: &[u8; RUN_BYTES], actual: &[u8; RUN_BYTES]) -> bool {
    let mut faults = 0;
    for (expected, actual) in expected.as_chunks().0.iter().zip(actual.as_chunks().0) {
        let (expected, actual) = (u16::from_le_bytes(*expected), u16::from_le_bytes(*actual));
        // The exponent's bias falls from 127 to 15, and then 1 to 30 are normal.
        let magnitude = (expected & 0x7fff).wrapping_sub(112 << 7);
        let is_outside = magnitude.wrapping_sub(1 << 7) >= 30 << 7;
        faults |= (((expected & 0x8000) | (magnitude << 3)) ^ actual) | u16::from(is_outside);
    }
    faults == 0
}

fn has_beyond(values: &[f64], format: FloatFormat) -> bool {
    let largest = format.largest();
    values.iter().any(|value| value.abs() > largest)
}

impl Block {
    /// `None` if a sum is not finite. Without `ROUNDED`, nothing is explained by rounding; with
    /// `EXACT`, the tolerance is zero. Each spares the loop some registers. Division is slow, so the largest relative
    /// error is worked out only if it exceeds `known_relative`.
    #[inline(always)]
    fn measure<S: Simd, const ROUNDED: bool, const EXACT: bool>(
        &self,
        simd: S,
        start: usize,
        count: usize,
        tolerance: Tolerance,
        known_relative: f64,
    ) -> Option<Difference> {
        let (zero, lanes) = (S::f64s::splat(simd, 0.0), S::f64s::LEN);
        let below_known = S::f64s::splat(simd, -known_relative.min(f64::MAX));
        let vectors = 0..count.div_ceil(lanes).min(BLOCK / lanes);
        let load = |values: &[f64; BLOCK], vector: usize| S::f64s::from_slice(simd, &values[vector * lanes..][..lanes]);
        let [mut expected_squared, mut actual_squared, mut product, mut signed, mut absolute, mut total] = [zero; 6];
        let [mut max_absolute, mut beyond_known] = [zero; 2];
        // A true lane of a mask is −1.
        let [mut beyond, mut unexplained] = [S::i64s::splat(simd, 0); 2];
        for vector in vectors.clone() {
            let (expected, actual) = (load(&self.expected, vector), load(&self.actual, vector));
            let (error, magnitude) = (actual - expected, expected.abs());
            let distance = error.abs();
            expected_squared = expected.mul_add(expected, expected_squared);
            actual_squared = actual.mul_add(actual, actual_squared);
            product = expected.mul_add(actual, product);
            total += expected;
            signed += error;
            absolute += distance;
            max_absolute = max_absolute.max(distance);
            beyond_known = beyond_known.max(magnitude.mul_add(below_known, distance));
            let is_beyond =
                distance.simd_gt(if EXACT { zero } else { magnitude * tolerance.relative + tolerance.absolute });
            beyond -= is_beyond.to_vector();
            if ROUNDED {
                let is_explained = (actual - load(&self.rounded, vector)).abs().simd_le(load(&self.slack, vector));
                unexplained -= (is_beyond & !is_explained).to_vector();
            }
        }
        let sums = Sums {
            expected: total.reduce_sum(),
            expected_squared: expected_squared.reduce_sum(),
            actual_squared: actual_squared.reduce_sum(),
            product: product.reduce_sum(),
            error: signed.reduce_sum(),
            absolute_error: absolute.reduce_sum(),
        };
        if !(sums.expected_squared + sums.actual_squared).is_finite() {
            return None;
        }
        let is_beyond = |&at: &usize| {
            (self.actual[at] - self.expected[at]).abs()
                > self.expected[at].abs() * tolerance.relative + tolerance.absolute
        };
        let is_explained = |&at: &usize| (self.actual[at] - self.rounded[at]).abs() <= self.slack[at];
        let beyond = marks(beyond.reduce_sum(), start, (0..count).filter(is_beyond));
        let unexplained = match ROUNDED {
            true => marks(unexplained.reduce_sum(), start, (0..count).filter(|at| is_beyond(at) && !is_explained(at))),
            false => beyond,
        };
        let mut max_relative = zero;
        if known_relative.is_finite() && beyond_known.reduce_max() > 0.0 {
            for vector in vectors {
                let expected = load(&self.expected, vector);
                let relative = ((load(&self.actual, vector) - expected) / expected).abs();
                max_relative = relative.simd_gt(max_relative).select(relative, max_relative);
            }
        }
        let (max_absolute, max_relative) = (max_absolute.reduce_max(), max_relative.reduce_max());
        let values_differ = max_absolute > 0.0;
        Some(Difference {
            values_differ,
            beyond,
            unexplained,
            max_absolute,
            max_relative,
            sums,
            ..Difference::default()
        })
    }
}

/// Searches for the first and last position only if `count` is not zero.
#[inline(always)]
pub fn marks(count: i64, start: usize, mut positions: impl DoubleEndedIterator<Item = usize>) -> Marks {
    if count == 0 {
        return Marks::default();
    }
    let first = positions.next().unwrap_or_default();
    let last = positions.next_back().unwrap_or(first);
    Marks { count: count as u64, first: (start + first) as u64, last: (start + last) as u64 }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn an_f32_passes_as_its_rounded_bf16_and_as_no_neighbour() {
        let ends = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        for (high, low, flipped) in itertools::iproduct!(0..=0xffff_u32, ends, [0, 1, 0x8000]) {
            let value = f32::from_bits(high << 16 | low);
            let stored = bf16::from_bits(bf16::from_f32(value).to_bits() ^ flipped);
            let (expected, actual) = (&value.to_le_bytes(), &stored.to_le_bytes());
            let tile = Tile {
                dtypes: (Dtype::F32, Dtype::Bf16),
                expected,
                actual,
                slack: None,
                tolerance: Tolerance::UP_TO_A_CAST,
                known_relative: 0.0,
            };
            assert_eq!(tile.passes_as_cast(), (flipped == 0 && stored.is_finite()).then_some(low != 0), "{value:e}");
        }
    }

    #[test]
    fn every_bf16_passes_as_its_rounded_f16_and_as_no_neighbour() {
        for bits in 0..=u16::MAX {
            let value = bf16::from_bits(bits).to_f32();
            let rounded = f16::from_f32(value);
            for flipped in [0, 1, 0x400, 0x8000] {
                let stored = f16::from_bits(rounded.to_bits() ^ flipped);
                let [expected, actual] = [bits, stored.to_bits()].map(|it| it.to_le_bytes().repeat(RUN_BYTES / 2));
                let tolerance = Tolerance { allow_rounding: true, ..Tolerance::default() };
                let tile = Tile {
                    dtypes: (Dtype::Bf16, Dtype::F16),
                    expected: &expected,
                    actual: &actual,
                    slack: None,
                    tolerance,
                    known_relative: 0.0,
                };
                let passes = stored == rounded && stored.is_finite();
                assert_eq!(tile.passes_as_cast(), passes.then_some(stored.to_f32() != value), "{bits:x} as {stored}");
            }
        }
    }
}
