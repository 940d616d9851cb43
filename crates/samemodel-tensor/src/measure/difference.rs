//! Computes error statistics for two tensors. The scalar code here is the reference for the SIMD kernel.

use fearless_simd::{Level, dispatch};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

use super::error_bound::Tally;
use super::kernel;
use super::quantized::{self, Excess};
use super::scale_audit::ScaleAudit;
use super::sweep::{self, Job, Operands, in_order};
use crate::model::{Dtype, FloatFormat, Number, Region, Tensor};

/// Bounds memory: auditing takes one byte per scale.
const SCALES_AT_ONCE: u64 = 16 << 20;

/// Floats pass when |actual − expected| ≤ `absolute` + `relative` · |expected|.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
    /// Also pass what rounding explains: a cast to the actual dtype, its quantisation, or the comparison's `slack`.
    pub allow_rounding: bool,
    /// The user allows quantisation error. The judge turns this into `allow_rounding`.
    pub allow_quantized: bool,
}

impl Tolerance {
    /// The same values, or the same once rounded to the actual dtype.
    pub const UP_TO_A_CAST: Self = Self { absolute: 0.0, relative: 0.0, allow_rounding: true, allow_quantized: false };

    pub fn or_a_cast(self) -> Self {
        Self { allow_rounding: true, ..self }
    }
}

/// Two readable tensors of one shape and of comparable dtypes.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub expected: &'a Tensor,
    pub actual: &'a Tensor,
    /// For computed values, the error that rounding may cause in each element.
    pub slack: Option<&'a Tensor>,
    pub tolerance: Tolerance,
}

/// Some elements of a tensor, by their row-major positions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Marks {
    pub count: u64,
    pub first: u64,
    pub last: u64,
}

impl Marks {
    pub(super) fn at(position: u64) -> Self {
        Self { count: 1, first: position, last: position }
    }

    pub(super) fn merge(&mut self, other: Self) {
        if self.count == 0 {
            *self = other;
        } else if other.count > 0 {
            *self = Self {
                count: self.count + other.count,
                first: self.first.min(other.first),
                last: self.last.max(other.last),
            };
        }
    }

    fn relocate(&mut self, position: impl Fn(u64) -> u64) {
        if self.count > 0 {
            (self.first, self.last) = (position(self.first), position(self.last));
        }
    }
}

/// Sums over the elements that are finite on both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sums {
    pub expected: f64,
    pub expected_squared: f64,
    pub actual_squared: f64,
    pub product: f64,
    /// The sum of actual − expected.
    pub error: f64,
    pub absolute_error: f64,
}

impl Sums {
    pub fn cosine(&self) -> f64 {
        (self.product / (self.expected_squared.sqrt() * self.actual_squared.sqrt())).clamp(-1.0, 1.0)
    }

    /// Pearson correlation over `count` elements.
    pub fn correlation(&self, count: f64) -> f64 {
        let actual = self.expected + self.error;
        let spread = |squares: f64, sum: f64| (squares - sum * sum / count).max(0.0).sqrt();
        (self.product - self.expected * actual / count)
            / (spread(self.expected_squared, self.expected) * spread(self.actual_squared, actual))
    }

    /// The norm of the error over the norm of the expected values.
    pub fn relative_error(&self) -> f64 {
        ((self.expected_squared - 2.0 * self.product + self.actual_squared).max(0.0) / self.expected_squared).sqrt()
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.expected += other.expected;
        self.expected_squared += other.expected_squared;
        self.actual_squared += other.actual_squared;
        self.product += other.product;
        self.error += other.error;
        self.absolute_error += other.absolute_error;
    }
}

/// Whenever an element fails, or passes only by the numeric tolerance, all statistics cover the whole tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    pub bits_differ: bool,
    pub values_differ: bool,
    /// Some tiles passed a quick test and are not in the sums.
    pub is_partial: bool,
    /// Outside the numeric tolerance.
    pub beyond: Marks,
    /// Outside it, and not explained by rounding either.
    pub unexplained: Marks,
    /// Unexplained, with NaN or infinity on a side.
    pub non_finite: u64,
    /// Finite in the source, and too large for the actual dtype.
    pub overflowed: u64,
    pub max_absolute: f64,
    pub max_relative: f64,
    pub sums: Sums,
    pub tally: Tally,
    pub excess: Option<Excess>,
}

impl Difference {
    /// The elements that fail.
    pub fn failing(&self, tolerance: Tolerance) -> Marks {
        if tolerance.allow_rounding { self.unexplained } else { self.beyond }
    }

    /// Whether the sums are needed, over the whole tensor.
    pub(super) fn calls_for_figures(&self) -> bool {
        self.max_absolute > 0.0 || self.beyond.count > 0
    }

    pub fn merge(&mut self, other: &Self) {
        self.bits_differ |= other.bits_differ;
        self.values_differ |= other.values_differ;
        self.is_partial |= other.is_partial;
        self.beyond.merge(other.beyond);
        self.unexplained.merge(other.unexplained);
        self.non_finite += other.non_finite;
        self.overflowed += other.overflowed;
        self.max_absolute = self.max_absolute.max(other.max_absolute);
        self.max_relative = self.max_relative.max(other.max_relative);
        self.sums.merge(&other.sums);
        self.tally.merge(&other.tally);
    }

    /// The difference of two single numbers.
    pub fn of_numbers(expected: Number, actual: Number, tolerance: Tolerance) -> Self {
        let mut difference = Self::default();
        difference.add(0, expected, actual, Rounding::None, tolerance);
        difference
    }

    /// Adds one pair of elements. The SIMD kernel must agree with this.
    pub(super) fn add(
        &mut self,
        position: u64,
        expected: Number,
        actual: Number,
        rounding: Rounding,
        tolerance: Tolerance,
    ) {
        let ((source, source_imaginary), (export, export_imaginary)) = (expected.parts(), actual.parts());
        let is_finite = [source, source_imaginary, export, export_imaginary].iter().all(|part| part.is_finite());
        let same = expected.same_value(actual);
        let error = match (expected, actual) {
            _ if same => 0.0,
            _ if !is_finite => f64::INFINITY,
            (Number::Integer(expected), Number::Integer(actual)) => actual.abs_diff(expected) as f64,
            _ => (export - source).hypot(export_imaginary - source_imaginary),
        };
        if is_finite {
            self.sums.expected_squared += source * source + source_imaginary * source_imaginary;
            self.sums.actual_squared += export * export + export_imaginary * export_imaginary;
            self.sums.product += source * export + source_imaginary * export_imaginary;
            self.sums.expected += source;
            self.sums.error += export - source;
        }
        if same {
            return;
        }
        let magnitude = source.hypot(source_imaginary);
        self.values_differ = true;
        self.sums.absolute_error += error;
        self.max_absolute = self.max_absolute.max(error);
        self.max_relative = self.max_relative.max(if is_finite { error / magnitude } else { f64::INFINITY });

        let is_inexact =
            !matches!(expected, Number::Integer(_)) && !matches!(actual, Number::Integer(_)) && error.is_finite();
        if is_inexact && error <= tolerance.absolute + tolerance.relative * magnitude {
            return;
        }
        self.beyond.merge(Marks::at(position));
        if is_inexact && rounding.explains(source, export) && rounding.explains(source_imaginary, export_imaginary) {
            return;
        }
        self.unexplained.merge(Marks::at(position));
        match rounding {
            Rounding::To(format) if overflows(format, source, export) => self.overflowed += 1,
            _ => self.non_finite += u64::from(!is_finite),
        }
    }
}

/// Some casts give infinity or NaN past the type's range, and others its largest value.
fn overflows(format: FloatFormat, source: f64, export: f64) -> bool {
    source.is_finite()
        && format.round(source).is_infinite()
        && (!export.is_finite() || export.abs() == format.largest())
}

/// The rounding that may lie between an expected element and an actual one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rounding {
    None,
    To(FloatFormat),
    Within(f64),
}

impl Rounding {
    pub fn of_cast(from: Dtype, to: Dtype) -> Self {
        match (from.component_format(), to.component_format()) {
            (Some(from), Some(to)) if from != to => Self::To(to),
            _ => Self::None,
        }
    }

    fn explains(self, source: f64, export: f64) -> bool {
        match self {
            Self::None => false,
            // PyTorch narrows an f64 by way of f32, and NumPy directly.
            Self::To(format) => {
                export == format.round(source) || export == format.round(FloatFormat::F32.round(source))
            }
            Self::Within(slack) => (export - source).abs() <= slack,
        }
    }
}

impl<'a> Comparison<'a> {
    pub fn new(expected: &'a Tensor, actual: &'a Tensor, tolerance: Tolerance) -> Self {
        Self { expected, actual, slack: None, tolerance }
    }

    /// A quantised tensor uses its scales instead of `slack`, which is negligible beside its quantisation noise.
    pub(super) fn operands(&self) -> Operands<'a> {
        let bounds = self.actual.scaling().map(|scaling| &scaling.scales).or(self.slack);
        [self.expected, self.actual].into_iter().chain(bounds).collect()
    }

    /// Positions are counted within the tile. With `may_skip`, a tile that clearly passes is not summed. A relative error
    /// up to `known_relative` may be left out.
    pub(super) fn of_tile(&self, data: &[&[u8]], may_skip: bool, known_relative: f64) -> Difference {
        let (dtypes, tolerance) = ((self.expected.dtype, self.actual.dtype), self.tolerance);
        let bits_differ = dtypes.0 != dtypes.1 || data[0] != data[1];
        if may_skip && !bits_differ {
            return Difference { is_partial: true, ..Difference::default() };
        }
        let tile = kernel::Tile { dtypes, expected: data[0], actual: data[1], slack: None, tolerance, known_relative };
        let found = if let Some(quantization) = &self.actual.quantization {
            dispatch!(Level::new(), simd => quantized::of_tile(simd, tile, quantization, data))
        } else {
            let tile = kernel::Tile { slack: self.slack.map(|slack| (slack.dtype, data[2])), ..tile };
            dispatch!(Level::new(), simd => tile.measure(simd, may_skip))
        };
        Difference { bits_differ, ..found }
    }
}

pub(super) struct Pass<'a> {
    pub comparison: &'a Comparison<'a>,
    may_skip: bool,
    is_copy: bool,
    audit: Option<ScaleAudit<'a>>,
}

impl<'a> Pass<'a> {
    pub fn new(comparison: &'a Comparison<'a>, may_skip: bool) -> Self {
        let (actual, audit) = (comparison.actual, comparison.actual.scaling().map(ScaleAudit::new));
        Self { comparison, may_skip, is_copy: actual.is_copy_of(comparison.expected), audit }
    }

    /// The pass's total, after applying the whole-tensor bounds.
    pub fn conclude(&self, total: Difference) -> Difference {
        match quantized::excess(&total, self.comparison.actual, self.audit.as_ref()) {
            None => total,
            excess => Difference { excess, unexplained: total.beyond, ..total },
        }
    }
}

impl Job for Pass<'_> {
    type Total = Difference;

    fn operands(&self) -> Operands<'_> {
        self.comparison.operands()
    }

    fn visit(&self, tile: &Region, data: &[&[u8]], total: &mut Difference) {
        let mut found = self.comparison.of_tile(data, self.may_skip, total.max_relative);
        let position = |local| tile.position_in(self.comparison.expected.shape(), local);
        found.beyond.relocate(position);
        found.unexplained.relocate(position);
        total.merge(&found);
        if let Some(audit) = &self.audit {
            audit.visit(tile, self.comparison.expected.dtype, data, self.comparison.tolerance);
        }
    }

    fn merge(total: &mut Difference, later: Difference) {
        total.merge(&later);
    }

    fn is_settled(&self) -> bool {
        self.is_copy
    }
}

/// Equal tiles are never decoded, so a tensor that differs only in places is read again for its sums.
pub(super) fn measure(comparisons: &[Comparison], progress: &Progress) -> Result<Vec<Difference>> {
    let mut differences = run_passes(comparisons, true, progress)?;
    let needs_sums = |found: &Difference| found.is_partial && found.calls_for_figures();
    let again: Vec<usize> = differences.iter().positions(needs_sums).collect();
    let full = run_passes(&again.iter().map(|&index| comparisons[index]).collect_vec(), false, progress)?;
    for (index, difference) in again.into_iter().zip(full) {
        differences[index] = difference;
    }
    Ok(differences)
}

fn run_passes(mut comparisons: &[Comparison], may_skip: bool, progress: &Progress) -> Result<Vec<Difference>> {
    let counts = in_order(comparisons, |it| it.actual.scaling().map_or(0, |scaling| scaling.groups.count()));
    let (mut counts, mut differences) = (counts.into_iter(), Vec::new());
    while !comparisons.is_empty() {
        let mut scales = 0;
        let has_room = |count: &u64| {
            scales += count;
            scales < SCALES_AT_ONCE
        };
        let (batch, rest) = comparisons.split_at(counts.by_ref().take_while_inclusive(has_room).count());
        let passes = in_order(batch, |it| Pass::new(it, may_skip));
        let mut totals = sweep::run(&passes, progress)?;
        totals.iter_mut().zip(&passes).for_each(|(total, pass)| *total = pass.conclude(*total));
        if differences.is_empty() {
            differences = totals;
        } else {
            differences.extend(totals);
        }
        comparisons = rest;
    }
    Ok(differences)
}
