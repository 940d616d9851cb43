//! Floating-point formats, described by their parameters.

/// How a format encodes infinities and NaNs.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Specials {
    /// The top exponent holds the infinities and NaNs.
    Ieee,
    /// No infinity; NaN is all ones.
    AllOnesNan,
    /// No infinity; NaN takes the place of −0.
    NegativeZeroNan,
    /// Every pattern is a finite number.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloatFormat {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

const fn format(exponent_bits: u32, mantissa_bits: u32, bias: i32, specials: Specials) -> FloatFormat {
    FloatFormat { exponent_bits, mantissa_bits, bias, specials }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl FloatFormat {
    pub const F64: Self = format(11, 52, 1023, Specials::Ieee);
    pub const F32: Self = format(8, 23, 127, Specials::Ieee);
    pub const F16: Self = format(5, 10, 15, Specials::Ieee);
    pub const BF16: Self = format(8, 7, 127, Specials::Ieee);
    pub const E4M3FN: Self = format(4, 3, 7, Specials::AllOnesNan);
    pub const E4M3FNUZ: Self = format(4, 3, 8, Specials::NegativeZeroNan);
    pub const E5M2: Self = format(5, 2, 15, Specials::Ieee);
    pub const E5M2FNUZ: Self = format(5, 2, 16, Specials::NegativeZeroNan);
    pub const E5M3FNU: Self = format(5, 3, 15, Specials::AllOnesNan);
    pub const E2M1: Self = format(2, 1, 1, Specials::None);
    pub const E8M0: Self = format(8, 0, 127, Specials::AllOnesNan);

    fn magnitude_bits(self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    fn is_signed(self) -> bool {
        !self.magnitude_bits().is_multiple_of(8)
    }

    /// A format without a mantissa has neither zero nor subnormals.
    fn min_exponent(self) -> i32 {
        i32::from(self.mantissa_bits > 0) - self.bias
    }

    /// The value of a bit pattern.
    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::F64 {
            return f64::from_bits(bits);
        }
        let all_ones = (1 << self.magnitude_bits()) - 1;
        let (magnitude, negative) = (bits & all_ones, bits > all_ones);
        let (exponent, mantissa) = (magnitude >> self.mantissa_bits, magnitude & ((1 << self.mantissa_bits) - 1));
        let value = match self.specials {
            Specials::Ieee if exponent == (1 << self.exponent_bits) - 1 && mantissa == 0 => f64::INFINITY,
            Specials::Ieee if exponent == (1 << self.exponent_bits) - 1 => f64::NAN,
            Specials::AllOnesNan if magnitude == all_ones => f64::NAN,
            Specials::NegativeZeroNan if negative && magnitude == 0 => f64::NAN,
            _ => {
                let hidden_bit = u64::from(exponent > 0 || self.mantissa_bits == 0) << self.mantissa_bits;
                let scale = (exponent as i32 - self.bias).max(self.min_exponent()) - self.mantissa_bits as i32;
                (hidden_bit + mantissa) as f64 * power_of_two(scale)
            }
        };
        if negative { -value } else { value }
    }

    pub fn largest(self) -> f64 {
        let all_ones = (1 << self.magnitude_bits()) - 1;
        self.decode(match self.specials {
            Specials::Ieee => all_ones - (1 << self.mantissa_bits),
            Specials::AllOnesNan => all_ones - 1,
            Specials::NegativeZeroNan | Specials::None => all_ones,
        })
    }

    /// The largest relative error of one rounding to nearest.
    pub fn unit_roundoff(self) -> f64 {
        power_of_two(-(self.mantissa_bits as i32) - 1)
    }

    /// The distance between neighbouring values around `value`.
    pub fn spacing(self, value: f64) -> f64 {
        let exponent = ((value.to_bits() >> 52) & 0x7ff) as i32 - 1023;
        power_of_two((exponent.max(self.min_exponent()) - self.mantissa_bits as i32).max(-1022))
    }

    /// `value` rounded to nearest even; infinite when it is out of range.
    pub fn round(self, value: f64) -> f64 {
        self.snap(value, f64::round_ties_even)
    }

    pub fn truncate(self, value: f64) -> f64 {
        self.snap(value, f64::trunc)
    }

    #[inline]
    fn snap(self, value: f64, to_integer: impl Fn(f64) -> f64) -> f64 {
        if self == Self::F64 || !value.is_finite() {
            return value;
        }
        let spacing = self.spacing(value);
        let snapped = to_integer(value / spacing) * spacing;
        // Finding the largest value is slow, and every format reaches 6.
        if (snapped.abs() > 6.0 && snapped.abs() > self.largest()) || (snapped < 0.0 && !self.is_signed()) {
            return f64::INFINITY.copysign(value);
        }
        snapped
    }
}
