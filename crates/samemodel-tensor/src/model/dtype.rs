//! Element types, and the plain scalar reading of each.

use std::fmt;

use super::FloatFormat;

/// What kind of number a dtype holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Bool,
    Unsigned,
    Signed,
    Float(FloatFormat),
    Complex(FloatFormat),
    /// Packed or uninterpreted bits, comparable only with the same dtype.
    Opaque,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $width:literal $class:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Dtype { $($variant),* }

        impl Dtype {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// Bytes per element.
            pub fn width(self) -> usize {
                match self { $(Self::$variant => $width),* }
            }

            pub fn class(self) -> Class {
                match self { $(Self::$variant => $class),* }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1 Class::Bool;
    U8 "u8" 1 Class::Unsigned;
    U16 "u16" 2 Class::Unsigned;
    U32 "u32" 4 Class::Unsigned;
    U64 "u64" 8 Class::Unsigned;
    I8 "i8" 1 Class::Signed;
    I16 "i16" 2 Class::Signed;
    I32 "i32" 4 Class::Signed;
    I64 "i64" 8 Class::Signed;
    F64 "f64" 8 Class::Float(FloatFormat::F64);
    F32 "f32" 4 Class::Float(FloatFormat::F32);
    F16 "f16" 2 Class::Float(FloatFormat::F16);
    Bf16 "bf16" 2 Class::Float(FloatFormat::BF16);
    F8E4m3 "f8_e4m3fn" 1 Class::Float(FloatFormat::E4M3FN);
    F8E4m3Uz "f8_e4m3fnuz" 1 Class::Float(FloatFormat::E4M3FNUZ);
    F8E5m2 "f8_e5m2" 1 Class::Float(FloatFormat::E5M2);
    F8E5m2Uz "f8_e5m2fnuz" 1 Class::Float(FloatFormat::E5M2FNUZ);
    F8E5m3 "f8_e5m3fnu" 1 Class::Float(FloatFormat::E5M3FNU);
    F8E8m0 "f8_e8m0" 1 Class::Float(FloatFormat::E8M0);
    F4 "f4_e2m1" 1 Class::Float(FloatFormat::E2M1);
    C128 "c128" 16 Class::Complex(FloatFormat::F64);
    C64 "c64" 8 Class::Complex(FloatFormat::F32);
    C32 "c32" 4 Class::Complex(FloatFormat::F16);
    Bc32 "bc32" 4 Class::Complex(FloatFormat::BF16);
    F4Pairs "f4_e2m1_x2" 1 Class::Opaque;
    F6E2m3Bytes "f6_e2m3_bytes" 1 Class::Opaque;
    F6E3m2Bytes "f6_e3m2_bytes" 1 Class::Opaque;
    Bits8 "bits8" 1 Class::Opaque;
    Bits16 "bits16" 2 Class::Opaque;
    Bits1x8 "bits1x8" 1 Class::Opaque;
    Bits2x4 "bits2x4" 1 Class::Opaque;
    Bits4x2 "bits4x2" 1 Class::Opaque;
}

/// One element, without loss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Real(f64),
    Complex(f64, f64),
}

impl Number {
    /// The real and imaginary parts; a large integer is rounded.
    pub fn parts(self) -> (f64, f64) {
        match self {
            Self::Integer(value) => (value as f64, 0.0),
            Self::Real(value) => (value, 0.0),
            Self::Complex(real, imaginary) => (real, imaginary),
        }
    }

    /// Equal as numbers, except that NaN equals NaN.
    pub fn same_value(self, other: Self) -> bool {
        let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
        let (ours, theirs) = (self.parts(), other.parts());
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Integer(a), _) => ours == theirs && theirs.0 as i128 == a,
            (_, Self::Integer(_)) => other.same_value(self),
            _ => same(ours.0, theirs.0) && same(ours.1, theirs.1),
        }
    }
}

pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl Dtype {
    /// The format of a real float.
    pub fn float(self) -> Option<FloatFormat> {
        match self.class() {
            Class::Float(format) => Some(format),
            _ => None,
        }
    }

    /// The format of a real float, or of each part of a complex one.
    pub fn component_format(self) -> Option<FloatFormat> {
        match self.class() {
            Class::Float(format) | Class::Complex(format) => Some(format),
            _ => None,
        }
    }

    /// Bytes per real number, which is the unit of byte order.
    pub fn component_width(self) -> usize {
        if matches!(self.class(), Class::Complex(_)) { self.width() / 2 } else { self.width() }
    }

    pub fn is_comparable_with(self, other: Self) -> bool {
        self == other || (self.class() != Class::Opaque && other.class() != Class::Opaque)
    }

    /// The value of one little-endian element.
    pub fn number(self, element: &[u8]) -> Number {
        match self.class() {
            Class::Bool => Number::Integer((element[0] != 0).into()),
            Class::Unsigned | Class::Opaque => Number::Integer(little_endian(element).into()),
            Class::Signed => {
                let unused_bits = 64 - 8 * element.len();
                Number::Integer((((little_endian(element) << unused_bits) as i64) >> unused_bits).into())
            }
            Class::Float(format) => Number::Real(format.decode(little_endian(element))),
            Class::Complex(format) => {
                let (real, imaginary) = element.split_at(element.len() / 2);
                Number::Complex(format.decode(little_endian(real)), format.decode(little_endian(imaginary)))
            }
        }
    }

    pub fn numbers(self, bytes: &[u8]) -> impl Iterator<Item = Number> {
        bytes.chunks_exact(self.width()).map(move |element| self.number(element))
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
