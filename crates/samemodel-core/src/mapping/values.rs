//! The operations that change values, with the error that another program's rounding may add.

use samemodel_tensor::model::{Adjustment, Dtype, FloatFormat, Tensor};

use super::{Constant, Op};

impl Op {
    pub fn changes_values(&self) -> bool {
        matches!(self, Self::Scale(_) | Self::Offset(_) | Self::NegatedExp)
    }

    /// The operation, or its inverse, as f32. The adjustment allows for a program that applied it in `precision`.
    pub fn computed(&self, tensor: &Tensor, is_reverted: bool, precision: FloatFormat) -> (Tensor, Adjustment) {
        let spacing = move |value: f64| precision.spacing(value.abs());
        let (exact, slack) = match (self, is_reverted) {
            (&Self::Offset(Constant(term)), _) => {
                let term = if is_reverted { -term } else { term };
                let error = move |x: f64| spacing((x + term).abs().max(x.abs())) / 2.0;
                (tensor.mapped(move |x| x + term), tensor.mapped(error))
            }
            // The factor is rounded too, and may be applied in two steps.
            (&Self::Scale(Constant(factor)), _) => {
                let factor = if is_reverted { factor.recip() } else { factor };
                (tensor.mapped(move |x| x * factor), tensor.mapped(move |x| 4.0 * spacing(x * factor)))
            }
            // Libraries compute exp to within one unit in the last place.
            (Self::NegatedExp, false) => (tensor.mapped(|x| -x.exp()), tensor.mapped(move |x| 2.0 * spacing(x.exp()))),
            (Self::NegatedExp, true) => {
                let error = move |x: f64| 2.0 * spacing(x) / x.abs() + spacing((-x).ln());
                (tensor.mapped(|x| (-x).ln()), tensor.mapped(error))
            }
            _ => return (tensor.clone(), Adjustment::none(self.step(is_reverted), tensor)),
        };
        let adjustment = Adjustment { step: self.step(is_reverted), slack, original: tensor.clone() };
        (exact.cast(Dtype::F32).unwrap_or(exact), adjustment)
    }
}
