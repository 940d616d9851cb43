//! Computes W + scale · BA region by region, and bounds the rounding error of another program's merge.

use fearless_simd::{Level, dispatch};
use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::{Compute, Dtype, FloatFormat, Region, Tensor};

/// Bounds the memory of the factors' slices.
const MOST_RANK: u64 = 4096;

#[derive(Clone)]
pub struct LowRankUpdate {
    weight: Tensor,
    /// The weight's first axis, then the rank, then any axes of length one.
    left: Tensor,
    /// The rank, then the weight's other axes.
    right: Tensor,
    scale: f64,
    /// Another format to which the result may have been rounded.
    cast_to: Option<FloatFormat>,
    is_transposed: bool,
}

impl LowRankUpdate {
    /// `None` unless the shapes fit and all three hold floats. `is_transposed` means W + scale · (BA)ᵀ.
    pub fn new(
        weight: &Tensor,
        up: &Tensor,
        down: &Tensor,
        scale: f64,
        is_transposed: bool,
        cast_to: Option<FloatFormat>,
    ) -> Option<Self> {
        let with = |left: Tensor, right: Tensor, is_transposed| {
            let ([rows, rank, ones @ ..], [inner, rest @ ..]) = (left.shape(), right.shape()) else { return None };
            let fits = rank == inner
                && *rank <= MOST_RANK
                && ones.iter().all(|&one| one == 1)
                && weight.shape() == [&[*rows], rest].concat();
            fits.then(|| Self {
                weight: weight.clone(),
                left: left.clone(),
                right: right.clone(),
                scale,
                cast_to,
                is_transposed,
            })
        };
        if [weight, up, down].iter().any(|tensor| tensor.dtype.float().is_none() || !tensor.is_readable()) {
            return None;
        }
        // PEFT corrects a transpose flag that does not fit the layer's shape, so the flag matters only for square
        // weights.
        let (plain, turned) = (
            with(up.clone(), down.clone(), false),
            with(down.transposed(), up.transposed(), true).filter(|_| weight.shape().len() == 2),
        );
        if is_transposed { turned.or(plain) } else { plain.or(turned) }
    }

    /// The merged weight in the base's dtype, and its per-element rounding allowance.
    pub fn into_tensors(self) -> (Tensor, Tensor) {
        let (dtype, shape) = (self.weight.dtype, self.weight.shape());
        let exact = Tensor::computed(Dtype::F64, shape.into(), Merged(self.clone()));
        (exact.cast(dtype).unwrap_or(exact), Tensor::computed(Dtype::F64, shape.into(), Slack(self.clone())))
    }

    /// As `into_tensors`, for DoRA, which then gives each output's weights the norm in `magnitude`.
    pub fn with_magnitude(self, magnitude: &Tensor) -> Option<(Tensor, Tensor)> {
        if self.is_transposed {
            let (weight, left, right) = (self.weight.transposed(), self.right.transposed(), self.left.transposed());
            let (merged, slack) =
                Self { weight, left, right, is_transposed: false, ..self }.with_magnitude(magnitude)?;
            return Some((merged.transposed(), slack.transposed()));
        }
        let (dtype, shape) = (self.weight.dtype, self.weight.shape());
        let fits = magnitude.elements() == shape[0] && magnitude.dtype.float().is_some() && magnitude.is_readable();
        let [exact, slack] = [false, true].map(|gives_slack| {
            let rescaled = Rescaled { update: self.clone(), magnitude: magnitude.flattened(), gives_slack };
            Tensor::computed(Dtype::F64, shape.into(), rescaled)
        });
        fits.then(|| (exact.cast(dtype).unwrap_or(exact), slack))
    }

    /// The unit roundoff of the coarsest format that the merge may have passed through.
    fn coarsest(&self) -> f64 {
        let formats = [self.weight.dtype.float(), self.left.dtype.float(), self.cast_to].into_iter().flatten();
        formats.map(FloatFormat::unit_roundoff).fold(0.0, f64::max)
    }

    /// BA in `region`, and how far each of its elements may be off. It is summed in f32 and rounded up to three times.
    fn deltas(&self, region: &Region) -> Result<Vec<(f64, f64)>> {
        let (mut left, mut right) = self.factors(region)?;
        let deltas = self.product(region, &left, &right);
        left.iter_mut().chain(&mut right).for_each(|value| *value = value.abs());
        let (coarsest, summing) =
            (self.coarsest(), (self.right.shape()[0] + 2) as f64 * FloatFormat::F32.unit_roundoff());
        let with_error = |(delta, size): (f64, f64)| (delta, 3.0 * coarsest * delta.abs() + summing * size.abs());
        Ok(deltas.into_iter().zip(self.product(region, &left, &right)).map(with_error).collect())
    }

    /// How far from the stored `value` anything within `error` of it may end up.
    fn slack(&self, value: f64, error: f64) -> f64 {
        let own = self.weight.dtype.float().unwrap_or(FloatFormat::F64);
        let stored =
            |value: f64| own.round(if own == FloatFormat::F64 { value } else { FloatFormat::F32.round(value) });
        let results = [value - error, value + error].into_iter().flat_map(|bound| [stored(bound), own.round(bound)]);
        let results = results.flat_map(|result| [result, self.cast_to.map_or(result, |format| format.round(result))]);
        results.map(|result| (result - stored(value)).abs()).filter(|gap| gap.is_finite()).fold(0.0, f64::max)
    }

    /// The slices of both factors that `region` needs, as rows × rank and rank × columns.
    fn factors(&self, region: &Region) -> Result<(Vec<f64>, Vec<f64>)> {
        let (mut rows, mut columns) = (Region::whole(self.left.shape()), region.clone());
        (rows.start[0], rows.extent[0]) = (region.start[0], region.extent[0]);
        (columns.start[0], columns.extent[0]) = (0, self.right.shape()[0]);
        Ok((self.left.read_f64(&rows)?, self.right.read_f64(&columns)?))
    }

    fn product(&self, region: &Region, left: &[f64], right: &[f64]) -> Vec<f64> {
        let mut product = vec![0.0; region.elements() as usize];
        let (rank, columns) = (self.right.shape()[0] as usize, product.len() / region.extent[0] as usize);
        dispatch!(Level::new(), _simd => {
            for (row, factors) in product.chunks_exact_mut(columns).zip(left.chunks_exact(rank.max(1))) {
                for (factor, values) in factors.iter().zip(right.chunks_exact(columns)) {
                    row.iter_mut().zip(values).for_each(|(sum, value)| *sum += self.scale * factor * value);
                }
            }
        });
        product
    }
}

fn write(values: impl Iterator<Item = f64>, out: &mut [u8]) {
    out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(element, value)| *element = value.to_le_bytes());
}

struct Merged(LowRankUpdate);

impl Compute for Merged {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.weight.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (left, right) = self.0.factors(region)?;
        write(
            self.0
                .weight
                .read_f64(region)?
                .into_iter()
                .zip(self.0.product(region, &left, &right))
                .map(|(weight, delta)| weight + delta),
            out,
        );
        Ok(())
    }
}

struct Slack(LowRankUpdate);

impl Compute for Slack {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.weight.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let sums = self.0.weight.read_f64(region)?.into_iter().zip(self.0.deltas(region)?);
        write(sums.map(|(weight, (delta, error))| self.0.slack(weight + delta, error)), out);
        Ok(())
    }
}

struct Rescaled {
    update: LowRankUpdate,
    magnitude: Tensor,
    gives_slack: bool,
}

impl Compute for Rescaled {
    /// A norm needs its whole row, so the rows are taken one by one.
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (update, shape) = (&self.update, self.update.weight.shape());
        let (mut row, mut wanted) = (Region::whole(shape), region.clone());
        (row.extent[0], wanted.start[0], wanted.extent[0]) = (1, 0, 1);
        // The sum, the norm and the factor may each be rounded, and the norm is summed in f32.
        let relative = 3.0 * update.coarsest() + 16.0 * FloatFormat::F32.unit_roundoff();
        let magnitudes = self.magnitude.slice(0, region.start[0], region.extent[0]);
        let magnitudes = magnitudes.read_f64(&Region::whole(magnitudes.shape()))?;
        for ((at, magnitude), out) in
            (0..).zip(magnitudes).zip(out.chunks_exact_mut(8 * wanted.elements().max(1) as usize))
        {
            row.start[0] = region.start[0] + at;
            let sums = update.weight.read_f64(&row)?.into_iter().zip(update.deltas(&row)?);
            let sums: Vec<_> = sums.map(|(weight, (delta, error))| (weight + delta, error)).collect();
            let factor = magnitude / sums.iter().map(|(sum, _)| sum * sum).sum::<f64>().sqrt();
            let element = |local: u64| {
                let (sum, error) = sums[wanted.position_in(&row.extent, local) as usize];
                let value = sum * factor;
                if self.gives_slack {
                    update.slack(value, error * factor.abs() + relative * value.abs())
                } else {
                    value
                }
            };
            write((0..wanted.elements()).map(element), out);
        }
        Ok(())
    }
}
