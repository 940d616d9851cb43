//! Finds scales that are too coarse for the source's values, since half of such a step is no bound.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use fearless_simd::{Level, dispatch};

use super::difference::Tolerance;
use super::steps::Step;
use crate::model::{Dtype, Precision, Region, Scaling, decode};

/// A correct scale puts a group's largest magnitude near the largest code. A scale up to this many times coarser is
/// allowed: 2 for a range of one bit less, times 2 for a scale rounded up to a power of two.
const COARSER: f32 = 4.0;
/// PyTorch gives no group a scale below half of this, however small its values are.
const FINE_ENOUGH: f64 = 2.0 * f32::EPSILON as f64;
/// One of a group's first values nearly always justifies its scale, so these are tried at once.
const FIRST: usize = 16;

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
        let flags_of = |at: usize| {
            let source = from.number(&data[0][at * from.width()..][..from.width()]).parts().0;
            let (scale, error) = (f32_at(data[2], at).abs(), (f64::from(f32_at(data[1], at)) - source).abs());
            let is_justified = source.abs() >= f64::from(least_peak * scale) || f64::from(scale) <= granted_scale;
            let is_exact = error <= tolerance.absolute + tolerance.relative * source.abs();
            u8::from(is_justified) * JUSTIFIED + u8::from(!is_exact) * INEXACT
        };
        dispatch!(Level::new(), _simd => self.scaling.groups.for_each_run(tile, #[inline(always)] |run, group| {
            let known = self.flags[group].load(Relaxed);
            let is_soon_justified = run.len() >= FIRST && {
                let (source, scales) = (&data[0][run.start * from.width()..], &data[2].as_chunks().0[run.start..]);
                match from {
                    Dtype::Bf16 => any_reaches(source, decode::bf16_to_f32, scales, least_peak),
                    Dtype::F16 => any_reaches(source, decode::f16_to_f32, scales, least_peak),
                    Dtype::F32 => any_reaches(source, f32::from_le_bytes, scales, least_peak),
                    _ => false,
                }
            };
            let mut flags = if is_soon_justified { JUSTIFIED } else { known };
            for at in run {
                if flags & JUSTIFIED != 0 {
                    break;
                }
                flags |= flags_of(at);
            }
            // Nothing can undo a justification, so it needs no locked update.
            if flags & JUSTIFIED != 0 {
                self.flags[group].store(JUSTIFIED, Relaxed);
            } else if flags != known {
                self.flags[group].fetch_or(flags, Relaxed);
            }
        }));
    }

    pub fn coarse_scales(&self) -> u64 {
        self.flags.iter().filter(|flags| flags.load(Relaxed) == INEXACT).count() as u64
    }
}

/// Whether one of the [`FIRST`] values is `least` times its scale.
#[inline(always)]
fn any_reaches<const W: usize>(values: &[u8], decode: impl Fn([u8; W]) -> f32, scales: &[[u8; 4]], least: f32) -> bool {
    let pairs = values.as_chunks().0[..FIRST].iter().zip(&scales[..FIRST]);
    pairs.fold(false, |any, (value, scale)| any | (decode(*value).abs() >= least * f32::from_le_bytes(*scale).abs()))
}
