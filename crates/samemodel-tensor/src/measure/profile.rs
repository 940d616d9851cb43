//! Computes statistics of one tensor's values.

use fearless_simd::{Level, dispatch};
use smallvec::smallvec;

use super::sweep::{Job, Operands};
use crate::model::decode::{self, BLOCK};
use crate::model::{Dtype, Number, Region, Tensor};

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub zeros: u64,
    pub nans: u64,
    pub infinities: u64,
    pub moments: Option<Moments>,
    /// The checksums of neighbouring tiles combine, so one record can use every core.
    crc: Option<crc32fast::Hasher>,
}

/// Moments of the finite values, or of their magnitudes if they are complex.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    count: f64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// The sum of squared deviations from the mean, which avoids the cancellation of a plain sum of squares.
    scatter: f64,
}

impl Moments {
    fn of(values: impl Iterator<Item = f64> + Clone) -> Option<Self> {
        let count = Some(values.clone().count() as f64).filter(|&count| count > 0.0)?;
        let mean = values.clone().sum::<f64>() / count;
        let start = Self { count, min: f64::INFINITY, max: f64::NEG_INFINITY, mean, scatter: 0.0 };
        Some(values.fold(start, |so_far, value| Self {
            min: so_far.min.min(value),
            max: so_far.max.max(value),
            scatter: so_far.scatter + (value - mean).powi(2),
            ..so_far
        }))
    }

    fn merged(self, other: Self) -> Self {
        let (count, gap) = (self.count + other.count, other.mean - self.mean);
        Self {
            count,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            mean: self.mean + gap * other.count / count,
            scatter: self.scatter + other.scatter + gap * gap * self.count * other.count / count,
        }
    }

    pub fn standard_deviation(self) -> f64 {
        (self.scatter / self.count).sqrt()
    }
}

impl Profile {
    pub fn checksum(&self) -> u32 {
        self.crc.clone().unwrap_or_default().finalize()
    }

    fn merge(&mut self, other: Self) {
        if let Some(later) = &other.crc {
            self.crc.get_or_insert_default().combine(later);
        }
        self.zeros += other.zeros;
        self.nans += other.nans;
        self.infinities += other.infinities;
        self.moments = self.moments.into_iter().chain(other.moments).reduce(Moments::merged);
    }

    fn of_values(values: &[f64], moments: bool) -> Self {
        let count = |test: fn(f64) -> bool| values.iter().filter(|value| test(**value)).count() as u64;
        Self {
            zeros: count(|value| value == 0.0),
            nans: count(f64::is_nan),
            infinities: count(f64::is_infinite),
            moments: moments.then(|| Moments::of(values.iter().copied().filter(|value| value.is_finite()))).flatten(),
            crc: None,
        }
    }

    /// Counts on the bit patterns of an IEEE type, in lanes as narrow as the type.
    #[inline(always)]
    fn of_ieee<const W: usize, T>(bytes: &[u8], magnitude: impl Fn([u8; W]) -> T, infinity: T) -> Self
    where
        T: Copy + Default + PartialOrd + From<bool> + Into<u64> + std::ops::AddAssign,
    {
        let [mut zeros, mut nans, mut infinities] = [T::default(); 3];
        for element in bytes.as_chunks().0 {
            let magnitude = magnitude(*element);
            zeros += (magnitude == T::default()).into();
            nans += (magnitude > infinity).into();
            infinities += (magnitude == infinity).into();
        }
        Self { zeros: zeros.into(), nans: nans.into(), infinities: infinities.into(), ..Self::default() }
    }

    #[inline(always)]
    fn of_tile(dtype: Dtype, bytes: &[u8], moments: bool) -> Self {
        let half = |element| u16::from_le_bytes(element) & 0x7fff;
        let mut total = Self::default();
        let mut block = [0.0; BLOCK];
        for bytes in bytes.chunks(BLOCK * dtype.width()) {
            let values = &mut block[..bytes.len() / dtype.width()];
            total.merge(match dtype {
                Dtype::F32 if !moments => Self::of_ieee(bytes, |element| u32::from_le_bytes(element) << 1, 0xff00_0000),
                Dtype::Bf16 if !moments => Self::of_ieee(bytes, half, 0x7f80),
                Dtype::F16 if !moments => Self::of_ieee(bytes, half, 0x7c00),
                _ if dtype.float().is_some() => {
                    decode::to_f64(dtype, bytes, values);
                    Self::of_values(values, moments)
                }
                _ => {
                    values
                        .iter_mut()
                        .zip(dtype.numbers(bytes))
                        .for_each(|(value, number)| *value = real_or_magnitude(number));
                    Self::of_values(values, moments)
                }
            });
        }
        total
    }
}

fn real_or_magnitude(number: Number) -> f64 {
    match number {
        Number::Complex(real, imaginary) => real.hypot(imaginary),
        _ => number.parts().0,
    }
}

/// Zeros, NaNs and infinities are counted in every tensor of floats; the rest on request.
pub struct Survey<'a> {
    pub tensor: &'a Tensor,
    pub moments: bool,
    /// Also checksum the bytes as read, which for a whole row-major storage are the bytes as stored.
    pub checksum: bool,
}

impl Job for Survey<'_> {
    type Total = Profile;

    fn operands(&self) -> Operands<'_> {
        smallvec![self.tensor]
    }

    fn visit(&self, _: &Region, data: &[&[u8]], total: &mut Profile) {
        let dtype = self.tensor.dtype;
        if self.checksum {
            total.crc.get_or_insert_default().update(data[0]);
        }
        if self.moments || dtype.component_format().is_some() {
            total.merge(dispatch!(Level::new(), _simd => Profile::of_tile(dtype, data[0], self.moments)));
        }
    }

    fn merge(total: &mut Profile, later: Profile) {
        total.merge(later);
    }
}
