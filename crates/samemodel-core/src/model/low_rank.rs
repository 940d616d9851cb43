//! W + scale · BA, worked out box by box, and how far another program's result may lie from it.

use fearless_simd::{Level, dispatch};

use super::{Compute, Dtype, FloatFormat, Region, Tensor};
use crate::bytes::Wants;
use crate::fault::Result;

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
        let with = |left: Tensor, right: Tensor| {
            let ([rows, rank, ones @ ..], [inner, rest @ ..]) = (left.shape(), right.shape()) else { return None };
            let fits = rank == inner
                && *rank <= MOST_RANK
                && ones.iter().all(|&one| one == 1)
                && weight.shape() == [&[*rows], rest].concat();
            fits.then(|| Self { weight: weight.clone(), left: left.clone(), right: right.clone(), scale, cast_to })
        };
        if [weight, up, down].iter().any(|tensor| tensor.dtype.float().is_none() || !tensor.is_readable()) {
            return None;
        }
        // PEFT corrects a flag that does not fit a layer, and only a square shape cannot tell.
        let (plain, turned) = (
            with(up.clone(), down.clone()),
            with(down.transposed(), up.transposed()).filter(|_| weight.shape().len() == 2),
        );
        if is_transposed { turned.or(plain) } else { plain.or(turned) }
    }

    /// The merged weight in the base's dtype, and its slack.
    pub fn into_tensors(self) -> (Tensor, Tensor) {
        let (dtype, shape) = (self.weight.dtype, self.weight.shape());
        let exact = Tensor::computed(Dtype::F64, shape.into(), Merged(self.clone()));
        (exact.cast(dtype).unwrap_or(exact), Tensor::computed(Dtype::F64, shape.into(), Slack(self.clone())))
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
    fn announce(&self, region: &Region, wants: &mut Wants) {
        self.0.weight.announce(region, wants);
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
    fn announce(&self, region: &Region, wants: &mut Wants) {
        self.0.weight.announce(region, wants);
    }

    /// The product is summed in f32 and rounded up to three times. Whatever that range can round to is allowed.
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let update = &self.0;
        let (mut left, mut right) = update.factors(region)?;
        let deltas = update.product(region, &left, &right);
        left.iter_mut().chain(&mut right).for_each(|value| *value = value.abs());
        let magnitudes = update.product(region, &left, &right);

        let roundoff = |tensor: &Tensor| tensor.dtype.float().map_or(0.0, FloatFormat::unit_roundoff);
        let own = update.weight.dtype.float().unwrap_or(FloatFormat::F64);
        let coarsest = [Some(own), update.cast_to]
            .into_iter()
            .flatten()
            .map(FloatFormat::unit_roundoff)
            .fold(roundoff(&update.left), f64::max);
        let summing = (update.right.shape()[0] + 2) as f64 * FloatFormat::F32.unit_roundoff();
        let slack = |((weight, delta), magnitude): ((f64, f64), f64)| {
            let (sum, of_delta) = (weight + delta, 3.0 * coarsest * delta.abs() + summing * magnitude.abs());
            let stored =
                |value: f64| own.round(if own == FloatFormat::F64 { value } else { FloatFormat::F32.round(value) });
            let results =
                [sum - of_delta, sum + of_delta].into_iter().flat_map(|bound| [stored(bound), own.round(bound)]);
            let results =
                results.flat_map(|result| [result, update.cast_to.map_or(result, |format| format.round(result))]);
            results.map(|result| (result - stored(sum)).abs()).filter(|gap| gap.is_finite()).fold(0.0, f64::max)
        };
        write(update.weight.read_f64(region)?.into_iter().zip(deltas).zip(magnitudes).map(slack), out);
        Ok(())
    }
}
