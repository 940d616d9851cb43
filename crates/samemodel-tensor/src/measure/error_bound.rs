//! Bounds the quantisation error of each ggml type per block. docs/quantized.md derives the bounds.

use std::sync::LazyLock;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;
use serde::Deserialize;

use super::steps::StepSums;
use crate::model::BlockType;

/// A type's quantisation step is proportional to the largest magnitude in runs of about this many values.
const PEAK_RUN: usize = 32;
/// The shortest run that has a scale of its own in any type.
const CLIP_RUN: usize = 16;
const LONGEST_BLOCK: usize = 256;
/// The square of this is still a normal f32.
const LEAST_PEAK: f32 = 1e-18;

/// A line of the table that `tools/make_error_bound_table.py` measures.
#[derive(Deserialize)]
pub struct ErrorBound {
    #[serde(rename = "type")]
    kind: String,
    /// Applies to files that declare an importance matrix.
    weighted: bool,
    /// The quantiser may clip a run's outliers to represent its other values better.
    clips: bool,
    /// The minimum error for arbitrarily small values, since scales have a smallest step.
    floor: f32,
    least_slope: f32,
    /// The upper bound on each statistic of a [`Fit`].
    rms: f32,
    largest: f32,
    slope: f32,
    gain: f32,
    /// The same bounds for the means over a large tensor.
    mean_rms: f32,
    mean_slope: f32,
    mean_gain: f32,
}

static TABLE: LazyLock<Vec<ErrorBound>> = LazyLock::new(|| {
    let lines = csv::ReaderBuilder::new().delimiter(b'\t').from_reader(&include_bytes!("error_bounds.tsv")[..]);
    lines.into_deserialize().flatten().collect()
});

/// The error of one block, as fractions of the source's peak magnitudes.
#[derive(Clone, Copy)]
struct Fit {
    rms: f32,
    largest: f32,
    /// The factor that would bring the export nearest to the source: 1 at best, and 0 for unrelated values.
    slope: f32,
    /// The factor that would bring the source nearest to the export.
    gain: f32,
}

/// Sums over the blocks that pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    blocks: u64,
    rms: f64,
    slope: f64,
    gain: f64,
    /// Used instead for a calibrated tensor with scales.
    pub(super) steps: StepSums,
}

impl Tally {
    pub(super) fn merge(&mut self, other: &Self) {
        self.blocks += other.blocks;
        self.rms += other.rms;
        self.slope += other.slope;
        self.gain += other.gain;
        self.steps.merge(&other.steps);
    }
}

impl ErrorBound {
    /// `None` for the types that ggml uses only while it computes.
    pub fn of(kind: BlockType, is_weighted: bool) -> Option<&'static Self> {
        TABLE.iter().rfind(|error_bound| error_bound.kind == kind.name && (is_weighted || !error_bound.weighted))
    }

    /// Whether a correct quantiser could have made the block `export` from `source`. If so, it is added to `tally`.
    #[inline(always)]
    pub fn admits<S: Simd>(&self, simd: S, source: &[f32], export: &[f32], tally: &mut Tally) -> bool {
        let plain = self.fit(simd, source, source, export);
        let (mut fit, mut holds) = (plain, self.holds(plain));
        if !holds && self.clips {
            fit = self.fit(simd, source, &clipped(source, export)[..source.len()], export);
            holds = self.holds(fit);
        }
        if holds {
            // Clipping would hide that a whole tensor has shrunk.
            let slope = plain.slope.max(self.least_slope).min(self.slope);
            tally.blocks += 1;
            tally.rms += f64::from(fit.rms);
            tally.slope += f64::from(slope);
            tally.gain += f64::from(plain.gain);
        }
        holds
    }

    /// Whether the blocks' average error is within bounds. With fewer blocks, the bounds approach those of a single
    /// block.
    pub fn admits_on_average(&self, tally: &Tally) -> bool {
        let count = tally.blocks as f64;
        let bound = |of_many: f32, of_one: f32| count * f64::from(of_many) + count.sqrt() * f64::from(of_one - of_many);
        tally.rms <= bound(self.mean_rms, self.rms)
            && tally.slope <= bound(self.mean_slope, self.slope)
            && tally.gain <= bound(self.mean_gain, self.gain)
    }

    #[inline(always)]
    fn holds(&self, Fit { rms, largest, slope, gain }: Fit) -> bool {
        let is_near = (rms <= self.rms) & (largest <= self.largest);
        is_near & (self.least_slope <= slope) & (slope <= self.slope) & (gain <= self.gain)
    }

    /// Measures `export` against `target`, which is `source` or its clipped form. A NaN or an infinity makes `rms`
    /// non-finite.
    #[inline(always)]
    fn fit<S: Simd>(&self, simd: S, source: &[f32], target: &[f32], export: &[f32]) -> Fit {
        let zero = f32x8::splat(simd, 0.0);
        let [mut squared_error, mut largest, mut product, mut export_squared] = [zero; 4];
        let (mut peak, mut squared_peaks) = (0.0f32, 0.0);
        let runs = |values| <[f32]>::as_chunks::<PEAK_RUN>(values).0;
        for ((source, target), export) in runs(source).iter().zip(runs(target)).zip(runs(export)) {
            let mut peaks = f32x8::splat(simd, LEAST_PEAK);
            for vector in 0..PEAK_RUN / 8 {
                let load = |run: &[f32; PEAK_RUN]| f32x8::load_array_ref(simd, &run.as_chunks().0[vector]);
                let (wanted, stored) = (load(target), load(export));
                let error = stored - wanted;
                squared_error = error.mul_add(error, squared_error);
                largest = largest.max(error.abs());
                product = wanted.mul_add(stored, product);
                export_squared = stored.mul_add(stored, export_squared);
                peaks = peaks.max(load(source).abs());
            }
            let own = peaks.reduce_max();
            (peak, squared_peaks) = (peak.max(own), squared_peaks + own * own);
        }
        let (count, per_peak) = (source.len() as f32, peak.recip());
        let above_floor = |error: f32| if error < self.floor { 0.0 } else { error - self.floor };
        let [squared_error, product, export_squared] =
            [squared_error.reduce_sum(), product.reduce_sum(), export_squared.reduce_sum()];
        // Relax both ratios by the uncertainty that `floor` causes.
        let doubt = 2.0 * self.floor * per_peak;
        let ratio = |squares: f32| {
            let ratio = product / squares.max(f32::MIN_POSITIVE);
            if doubt >= 1.0 { 1.0 } else { (ratio - doubt).max(1.0).min(ratio + doubt) }
        };
        Fit {
            rms: above_floor((squared_error / count).sqrt()) / (squared_peaks * PEAK_RUN as f32 / count).sqrt(),
            largest: above_floor(largest.reduce_max()) * per_peak,
            slope: ratio(export_squared),
            gain: ratio(squared_error + 2.0 * product - export_squared),
        }
    }
}

/// `source`, clamped in each run to the export's range. It is never clamped below the run's mean magnitude, or a zeroed
/// run would count as a clipped one.
#[cold]
fn clipped(source: &[f32], export: &[f32]) -> [f32; LONGEST_BLOCK] {
    let mut all = [0.0; LONGEST_BLOCK];
    for ((out, source), export) in all.chunks_mut(CLIP_RUN).zip(source.chunks(CLIP_RUN)).zip(export.chunks(CLIP_RUN)) {
        let least = source.iter().map(|value| value.abs()).sum::<f32>() / CLIP_RUN as f32;
        let (low, high) = export.iter().fold((-least, least), |(low, high), &it| (low.min(it), high.max(it)));
        for (out, &value) in out.iter_mut().zip(source) {
            *out = if value.is_finite() { value.max(low).min(high) } else { value };
        }
    }
    all
}
