//! A constant added to every element.

use super::{Adjustment, Compute, Dtype, FloatFormat, Region, Tensor};
use crate::bytes::Wants;
use crate::fault::Result;
use crate::report::Step;

impl Tensor {
    /// The sums as f32, and how far they may lie from those of a program that works in `precision`.
    pub fn plus(&self, constant: f64, precision: FloatFormat) -> (Self, Adjustment) {
        let computed = |dtype, slack_of| {
            Self::computed(dtype, self.shape().into(), Offset { inner: self.clone(), constant, slack_of })
        };
        let slack = computed(Dtype::F64, Some(precision));
        (computed(Dtype::F32, None), Adjustment { step: Step::Offset, slack, original: self.clone() })
    }
}

struct Offset {
    inner: Tensor,
    constant: f64,
    /// Gives the slack as f64, in place of the sums.
    slack_of: Option<FloatFormat>,
}

impl Compute for Offset {
    fn announce(&self, region: &Region, wants: &mut Wants) {
        self.inner.announce(region, wants);
    }

    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        for (at, value) in self.inner.read_f64(region)?.into_iter().enumerate() {
            let sum = value + self.constant;
            match self.slack_of {
                Some(format) => {
                    out.as_chunks_mut().0[at] = (format.spacing(sum.abs().max(value.abs())) / 2.0).to_le_bytes();
                }
                None => out.as_chunks_mut().0[at] = (sum as f32).to_le_bytes(),
            }
        }
        Ok(())
    }
}
