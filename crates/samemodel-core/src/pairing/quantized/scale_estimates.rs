//! Fits factors for the rows and columns of a quantised matrix to its source, from a band of each.

use itertools::{Itertools, izip};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::{Region, Tensor};

use super::calibration::Counterparts;

/// The rows and columns that are read at once, and from which a column's or a row's factor is estimated.
const ROWS: u64 = 128;
const COLUMNS: u64 = 1024;
/// Bounds memory, since a broadcast view can declare any length.
const MOST_CHANNELS: u64 = 1 << 20;
/// Values that are further off, in standard deviations, were clipped and would bias a fit.
const OUTLIER: f32 = 2.5;
/// A column's own factor may be this many standard errors outside the range that clipping explains.
const STANDARD_ERRORS: f32 = 6.0;
const CLIPPED_RANGE: [f32; 2] = [0.5, 1.2];

#[derive(Default)]
pub struct Factors {
    pub rows: Option<Vec<f32>>,
    pub columns: Option<Vec<f32>>,
    /// Some were fitted to quantised values.
    pub is_estimated: bool,
}

/// No quantiser moves any other scale, so it is left for the comparison to report.
pub fn or_one(factor: f32) -> f32 {
    if factor.is_normal() && factor > 0.0 { factor } else { 1.0 }
}

fn read(tensor: &Tensor, region: &Region) -> Result<Vec<f32>> {
    Ok(tensor.read_f32(region)?.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value)).collect())
}

fn channels(tensor: &Tensor) -> Result<u64> {
    let too_many = || Fault::error(Code::Limit, format!("A smoothed layer may have {MOST_CHANNELS} channels at most."));
    tensor.shape().first().copied().filter(|&length| length <= MOST_CHANNELS).ok_or_else(too_many)
}

pub fn vector(tensor: &Tensor) -> Result<Vec<f32>> {
    read(tensor, &Region::whole(&[channels(tensor)?]))
}

/// The source's and the export's values in a box.
fn both(pair: &Counterparts, start: [u64; 2], extent: [u64; 2]) -> Result<[Vec<f32>; 2]> {
    let region = Region { start: start[..].into(), extent: extent[..].into() };
    Ok([read(pair.source, &region)?, read(pair.export, &region)?])
}

/// A factor for each row, once the columns have theirs. It is 1 for all but the last `count`.
pub fn of_last_rows(pair: &Counterparts, count: u64, columns: Option<&[f32]>) -> Result<Vec<f32>> {
    let (rows, width) = (channels(pair.export)?, pair.export.shape()[1].min(COLUMNS));
    let mut factors = vec![1.0; (rows - count) as usize];
    for first in (rows - count..rows).step_by(ROWS as usize) {
        let (height, step) = (ROWS.min(rows - first), width.max(1) as usize);
        let [mut source, export] = both(pair, [first, 0], [height, width])?;
        for (source, export) in source.chunks_mut(step).zip(export.chunks(step)) {
            source.iter_mut().zip(columns.unwrap_or_default()).for_each(|(value, factor)| *value *= factor);
            factors.push(or_one(robust_factor(source, export)));
        }
    }
    factors.resize(rows as usize, 1.0);
    Ok(factors)
}

/// Least squares, repeated without the values that the last fit leaves far off.
fn robust_factor(source: &[f32], export: &[f32]) -> f32 {
    let (mut factor, mut limit) = (0.0, f32::INFINITY);
    for _ in 0..3 {
        let kept = source.iter().zip(export).filter(|(x, y)| (*y - factor * *x).abs() <= limit);
        let [count, xx, xy, yy] = kept
            .map(|(&x, &y)| (f64::from(x), f64::from(y)))
            .fold([0.0; 4], |[count, xx, xy, yy], (x, y)| [count + 1.0, xx + x * x, xy + x * y, yy + y * y]);
        let variance = (yy - xy * xy / xx).max(1e-10 * yy) / count;
        (factor, limit) = ((xy / xx) as f32, OUTLIER * variance.sqrt() as f32);
    }
    factor
}

/// How much squared error `scales` remove, as factors of the columns. `None` if some column shows another factor.
pub fn gain_of_columns(pair: &Counterparts, rows: Option<&[f32]>, scales: &[f32]) -> Result<Option<f64>> {
    let (height, mut gain) = (pair.export.shape()[0].min(ROWS), 0.0);
    for (first, scales) in (0..).step_by(COLUMNS as usize).zip(scales.chunks(COLUMNS as usize)) {
        let [source, export] = both(pair, [0, first], [height, scales.len() as u64])?;
        // For each column, the sums of x², of x · error and of error², where the error is that left by its scale.
        let mut sums = vec![[0f32; 3]; scales.len()];
        for (row, (source, export)) in source.chunks(scales.len()).zip(export.chunks(scales.len())).enumerate() {
            let factor = rows.map_or(1.0, |rows| rows[row]);
            for ([xx, xe, ee], x, y, scale) in izip!(&mut sums, source, export, scales) {
                let (x, error) = (x * factor, y - x * factor * scale);
                (*xx, *xe, *ee) = (*xx + x * x, *xe + x * error, *ee + error * error);
            }
        }
        let noises = sums.iter().map(|&[xx, xe, ee]| (ee - xe * xe / xx).max(0.0) / height as f32).collect_vec();
        // A column that is rounded to zero shows no noise of its own.
        let usual_noise = noises.iter().sum::<f32>() / noises.len() as f32;
        for (&[xx, xe, _], noise, scale) in izip!(&sums, noises, scales) {
            let (own, doubt) = (scale + xe / xx, STANDARD_ERRORS * (noise.max(usual_noise) / xx).sqrt());
            if own + doubt < CLIPPED_RANGE[0] * scale || own - doubt > CLIPPED_RANGE[1] * scale {
                return Ok(None);
            }
            gain += f64::from((scale - 1.0) * ((scale - 1.0) * xx + 2.0 * xe));
        }
    }
    Ok(Some(gain))
}
