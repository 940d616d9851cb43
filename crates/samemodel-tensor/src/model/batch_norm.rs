//! Folds a BatchNorm into the preceding layer, and bounds the rounding error of another program's fold.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;

use super::Step;
use super::{Adjustment, Compute, Dtype, FloatFormat, Region, Tensor};

/// A fold takes up to seven operations, each rounded once.
const ROUNDINGS: f64 = 8.0;

/// Vectors of one length. A BatchNorm without affine parameters has no `scale` or `shift`.
#[derive(Clone)]
pub struct BatchNorm {
    pub mean: Tensor,
    pub variance: Tensor,
    pub scale: Option<Tensor>,
    pub shift: Option<Tensor>,
    pub epsilon: f64,
}

impl BatchNorm {
    /// `axis` of `weight` must be as long as the vectors.
    pub fn fold_weight(&self, weight: &Tensor, axis: usize) -> (Tensor, Adjustment) {
        self.fold(weight, axis, false)
    }

    pub fn fold_bias(&self, bias: &Tensor) -> (Tensor, Adjustment) {
        self.fold(bias, 0, true)
    }

    fn fold(&self, original: &Tensor, axis: usize, is_bias: bool) -> (Tensor, Adjustment) {
        let computed = |is_slack| {
            let folded = Folded { norm: self.clone(), original: original.clone(), axis, is_bias, is_slack };
            Tensor::computed(Dtype::F64, original.shape().into(), folded)
        };
        let adjustment = Adjustment { step: Step::Fold, slack: computed(true), original: original.clone() };
        (computed(false).cast(original.dtype).unwrap_or_else(|| computed(false)), adjustment)
    }
}

struct Folded {
    norm: BatchNorm,
    original: Tensor,
    axis: usize,
    is_bias: bool,
    is_slack: bool,
}

impl Compute for Folded {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.original.announce(region, prefetch);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (norm, axis) = (&self.norm, self.axis);
        let channels = Region { start: region.start[axis..=axis].into(), extent: region.extent[axis..=axis].into() };
        let count = channels.elements() as usize;
        let read =
            |vector: Option<&Tensor>, default| vector.map_or(Ok(vec![default; count]), |it| it.read_f64(&channels));
        let (variances, scales) = (norm.variance.read_f64(&channels)?, read(norm.scale.as_ref(), 1.0)?);
        let means = read(Some(&norm.mean).filter(|_| self.is_bias), 0.0)?;
        let shifts = read(norm.shift.as_ref().filter(|_| self.is_bias), 0.0)?;

        let format = self.original.dtype.float().unwrap_or(FloatFormat::F32);
        let (relative, least) = (ROUNDINGS * format.unit_roundoff(), format.spacing(0.0));
        let run = region.extent[axis + 1..].iter().product::<u64>() as usize;
        let values = self.original.read_f64(region)?;
        let runs = out.as_chunks_mut().0.chunks_mut(run).zip(values.chunks(run));
        for ((elements, values), at) in runs.zip((0..count).cycle()) {
            let (factor, mean, shift) = (scales[at] / (variances[at] + norm.epsilon).sqrt(), means[at], shifts[at]);
            for (element, value) in elements.iter_mut().zip(values) {
                let slack = || relative * ((value.abs() + mean.abs()) * factor.abs() + shift.abs()) + least;
                *element = if self.is_slack { slack() } else { (value - mean) * factor + shift }.to_le_bytes();
            }
        }
        Ok(())
    }
}

impl Adjustment {
    /// The per-element rounding allowance of `made` once it has also been rounded to `dtype`.
    pub fn slack_in(&self, made: &Tensor, dtype: Dtype) -> Tensor {
        match dtype.float().filter(|_| dtype != made.dtype) {
            Some(format) => {
                Tensor::computed(Dtype::F64, made.shape().into(), Widened(self.slack.clone(), made.clone(), format))
            }
            None => self.slack.clone(),
        }
    }
}

/// A rounding allowance, plus half the spacing of a format at each value.
struct Widened(Tensor, Tensor, FloatFormat);

impl Compute for Widened {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let pairs = self.0.read_f64(region)?.into_iter().zip(self.1.read_f64(region)?);
        for (element, (slack, value)) in out.as_chunks_mut().0.iter_mut().zip(pairs) {
            *element = (slack + self.2.spacing(value.abs() + slack) / 2.0).to_le_bytes();
        }
        Ok(())
    }
}
