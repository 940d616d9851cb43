//! Hashes a tensor's values, ignoring their order and dtype.
//!
//! The hash is a sum, so a transpose preserves it, and the hashes of parts add up to that of the whole. It only finds
//! candidates; no pass depends on it.

use std::ops::{Add, Sub};

use fearless_simd::{Level, dispatch};
use smallvec::smallvec;

use super::sweep::{Job, Operands};
use crate::model::decode::{self, BLOCK};
use crate::model::{Dtype, Number, Region, Tensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UnorderedHash(u32, u32);

impl Add for UnorderedHash {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1))
    }
}

impl Sub for UnorderedHash {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0), self.1.wrapping_sub(other.1))
    }
}

impl UnorderedHash {
    /// Zero has a hash too, so that tensors of different sizes differ.
    #[inline(always)]
    fn of_bits(bits: u32) -> Self {
        let spread = (bits.rotate_left(16) ^ 0x5bd1_e995).wrapping_mul(0x9e37_79b1);
        let mixed = (spread ^ spread >> 15).wrapping_mul(0x85eb_ca6b);
        Self(mixed, mixed ^ mixed >> 13)
    }

    /// Adding zero turns −0 into 0.
    #[inline(always)]
    fn of_f32(value: f32) -> Self {
        Self::of_bits((value + 0.0).to_bits())
    }

    /// Agrees with `of_f32` wherever the number is an f32.
    fn of_number(number: Number, rounded_to: Dtype) -> Self {
        let round = |value: f64| rounded_to.component_format().map_or(value, |format| format.round(value));
        let (real, imaginary) = number.parts();
        let (real, imaginary) = (round(real), round(imaginary));
        let fold = |bits: u64| Self::of_bits(Self::of_bits(bits as u32).1 ^ (bits >> 32) as u32);
        match number {
            Number::Integer(value) if value as f32 as i128 != value => fold(value as u64),
            _ if imaginary != 0.0 => fold(real.to_bits() ^ imaginary.to_bits().rotate_left(29)),
            _ if f64::from(real as f32) == real || real.is_nan() => Self::of_f32(real as f32),
            _ => fold(real.to_bits()),
        }
    }

    #[inline(always)]
    fn of_tile(dtype: Dtype, rounded_to: Dtype, bytes: &[u8]) -> Self {
        let mut total = Self::default();
        if !decode::fits_f32(dtype) {
            return dtype.numbers(bytes).fold(total, |total, number| total + Self::of_number(number, rounded_to));
        }
        let mut block = [0.0; BLOCK];
        for bytes in bytes.chunks(BLOCK * dtype.width()) {
            let values = decode::to_f32(dtype, bytes, &mut block);
            if let Some(format) = rounded_to.float().filter(|_| rounded_to != dtype) {
                decode::round(format, values);
            }
            for &mut value in values {
                total = total + Self::of_f32(value);
            }
        }
        total
    }
}

impl Job for (Tensor, Dtype) {
    type Total = UnorderedHash;

    fn operands(&self) -> Operands<'_> {
        smallvec![&self.0]
    }

    fn visit(&self, _: &Region, data: &[&[u8]], total: &mut UnorderedHash) {
        *total = *total + dispatch!(Level::new(), _simd => UnorderedHash::of_tile(self.0.dtype, self.1, data[0]));
    }

    fn merge(total: &mut UnorderedHash, later: UnorderedHash) {
        *total = *total + later;
    }
}
