//! Decodes blocks of elements into f32 or f64. The loops are written to be vectorised by the compiler, and are inlined
//! into callers that `dispatch!` compiles for each instruction set.

use std::sync::OnceLock;

use super::{Dtype, FloatFormat};

/// Elements decoded at a time: a few blocks fit in the first-level cache.
pub const BLOCK: usize = 1024;

/// Whether every value of `dtype` is also an f32.
pub fn fits_f32(dtype: Dtype) -> bool {
    dtype.float().is_some() && dtype.width() <= 4
}

fn byte_table(dtype: Dtype) -> &'static [f32; 256] {
    static TABLES: [OnceLock<Box<[f32; 256]>>; 64] = [const { OnceLock::new() }; 64];
    let value = |byte: usize| dtype.number(&[byte as u8]).parts().0 as f32;
    TABLES[dtype as usize].get_or_init(|| Box::new(std::array::from_fn(value)))
}

#[inline(always)]
fn map<const W: usize, T>(bytes: &[u8], out: &mut [T], convert: impl Fn([u8; W]) -> T) {
    for (value, element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*element);
    }
}

/// Decodes at most [`BLOCK`] elements of a dtype that [`fits_f32`].
#[inline(always)]
pub fn to_f32<'a>(dtype: Dtype, bytes: &[u8], out: &'a mut [f32; BLOCK]) -> &'a mut [f32] {
    let out = &mut out[..bytes.len() / dtype.width()];
    match dtype {
        Dtype::F32 => map(bytes, out, f32::from_le_bytes),
        Dtype::Bf16 => map(bytes, out, bf16_to_f32),
        Dtype::F16 => map(bytes, out, f16_to_f32),
        _ => {
            let table = byte_table(dtype);
            map(bytes, out, |[byte]| table[usize::from(byte)]);
        }
    }
    out
}

/// Any dtype as f32, [`BLOCK`] elements at most.
#[inline(always)]
pub fn narrowed<'a>(dtype: Dtype, bytes: &[u8], out: &'a mut [f32; BLOCK]) -> &'a [f32] {
    if fits_f32(dtype) {
        return to_f32(dtype, bytes, out);
    }
    out.iter_mut().zip(dtype.numbers(bytes)).for_each(|(value, number)| *value = number.parts().0 as f32);
    &out[..bytes.len() / dtype.width()]
}

#[inline(always)]
pub fn bf16_to_f32(element: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(element)) << 16)
}

/// The `half` crate makes a call for every eight values, which costs more than reading them.
#[inline(always)]
pub fn f16_to_f32(element: [u8; 2]) -> f32 {
    const SMALLEST: f32 = 1.0 / (1 << 24) as f32;
    let bits = u32::from(u16::from_le_bytes(element));
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 * SMALLEST).to_bits();
    // The exponent's bias grows from 15 to 127, and its top value from 31 to 255.
    let normal = (magnitude << 13) + (if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 });
    f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | ((bits & 0x8000) << 16))
}

/// Adding a power of two that is 2¹³ times as large leaves f32 just the bits that f16 has, rounded to nearest even.
#[inline(always)]
pub fn round_to_f16(value: f32) -> f32 {
    const LEAST_TO_OVERFLOW: f32 = 65_520.0;
    let exponent = ((value.to_bits() >> 23) & 0xff).clamp(127 - 14, 127 + 15);
    let (magnitude, large) = (value.abs(), f32::from_bits((exponent + 13) << 23));
    if magnitude >= LEAST_TO_OVERFLOW { f32::INFINITY } else { magnitude + large - large }.copysign(value)
}

/// Decodes elements of any dtype. Large integers are rounded, and imaginary parts dropped.
#[inline(always)]
pub fn to_f64(dtype: Dtype, bytes: &[u8], out: &mut [f64]) {
    match dtype {
        Dtype::F64 => map(bytes, out, f64::from_le_bytes),
        Dtype::F32 => map(bytes, out, |element| f32::from_le_bytes(element).into()),
        Dtype::Bf16 => map(bytes, out, |element| bf16_to_f32(element).into()),
        Dtype::I8 => map(bytes, out, |element| i8::from_le_bytes(element).into()),
        Dtype::U8 => map(bytes, out, |[element]| element.into()),
        _ if fits_f32(dtype) => {
            let mut narrow = [0.0; BLOCK];
            for (bytes, out) in bytes.chunks(BLOCK * dtype.width()).zip(out.chunks_mut(BLOCK)) {
                out.iter_mut().zip(to_f32(dtype, bytes, &mut narrow)).for_each(|(wide, value)| *wide = (*value).into());
            }
        }
        _ => out.iter_mut().zip(dtype.numbers(bytes)).for_each(|(value, number)| *value = number.parts().0),
    }
}

/// Rounds to nearest even; overflow gives infinity. NaN stays NaN.
#[inline(always)]
pub fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() { f32::NAN } else { f32::from_bits(rounded) }
}

/// [`FloatFormat::round`] on at most [`BLOCK`] values.
#[inline(always)]
pub fn round(format: FloatFormat, values: &mut [f32]) {
    if format == FloatFormat::BF16 {
        values.iter_mut().for_each(|value| *value = round_to_bf16(*value));
    } else if format == FloatFormat::F16 {
        values.iter_mut().for_each(|value| *value = round_to_f16(*value));
    } else if format != FloatFormat::F32 && format != FloatFormat::F64 {
        values.iter_mut().for_each(|value| *value = format.round((*value).into()) as f32);
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn f16_agrees_with_the_half_crate_on_every_value_and_around_every_midpoint() {
        let agree = |ours: f32, theirs: f32| ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan();
        for bits in 0..=u16::MAX {
            let value = f16::from_bits(bits).to_f32();
            assert!(agree(f16_to_f32(bits.to_le_bytes()), value), "{bits:x}");
            let midpoint = value.midpoint(f16::from_bits(bits.wrapping_add(1)).to_f32());
            let any = f32::from_bits((u32::from(bits) << 16) | 0xefff);
            for value in [value, midpoint, any].into_iter().flat_map(|it| [it.next_down(), it, it.next_up()]) {
                assert!(agree(round_to_f16(value), f16::from_f32(value).to_f32()), "{value:e}");
            }
        }
    }
}
