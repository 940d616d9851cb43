//! Describes operators that take quantised inputs with scales and zero points, as in ONNX Runtime's QOperator format.

use samemodel_tensor::model::graph::{Attribute, Node};

use super::quantized_nodes::{Edit, Flow, Reading};

/// What an operator computes, and the indices of its inputs.
pub struct Operator<'m> {
    float: &'m str,
    /// Each is followed by its scale and its zero point.
    operands: Vec<usize>,
    output_scale: usize,
    bias: Option<usize>,
    /// The axis along which the second operand's scales may vary.
    axis: Option<i64>,
}

impl<'m> Operator<'m> {
    pub fn of(node: &'m Node) -> Option<Self> {
        let float = if node.op == "QGemm" { "Gemm" } else { node.op.strip_prefix("QLinear")? };
        let is_plain = node.attribute("alpha").is_none_or(|alpha| matches!(alpha, Attribute::Float(1.0)));
        let (operands, output_scale, bias, axis) = match (&*node.domain, float) {
            ("", "MatMul") => (vec![0, 3], 6, None, Some(-1)),
            ("" | "com.microsoft", "Conv") => (vec![0, 3], 6, Some(8), Some(0)),
            ("com.microsoft", "Gemm") if is_plain => {
                (vec![0, 3], 7, Some(6), Some(i64::from(node.integer("transB").unwrap_or(0) == 0)))
            }
            ("com.microsoft", "Add" | "Mul") => (vec![0, 3], 6, None, None),
            ("com.microsoft", "AveragePool" | "GlobalAveragePool" | "LeakyRelu" | "Sigmoid" | "Softmax") => {
                (vec![0], 3, None, None)
            }
            ("com.microsoft", "Concat") => ((2..node.inputs.len()).step_by(3).collect(), 0, None, None),
            _ => return None,
        };
        Some(Self { float, operands, output_scale, bias, axis })
    }
}

impl<'m> Flow<'m, '_> {
    pub fn of_operator(&self, at: usize, node: &'m Node) -> Option<Edit<'m>> {
        let Operator { float, operands, output_scale, bias, axis } = Operator::of(node)?;
        let input = |place: usize| node.inputs.get(place).filter(|name| !name.is_empty());
        let scale = |place| self.constant(input(place)?);
        let (mut edit, mut inputs) = (Edit { at, ..Edit::default() }, Vec::new());
        for place in operands {
            let (value, scale) = (input(place)?, scale(place + 1)?);
            match self.origin(value) {
                Some(_) => {
                    edit.readings.push(self.reading(value, scale, input(place + 2), axis.filter(|_| place > 0))?)
                }
                None => edit.activation_scales.push(scale),
            }
            inputs.push(value.clone());
        }
        if let Some(bias) = bias.and_then(input) {
            let scales @ [of_input, of_weight] = [scale(1)?, scale(4)?];
            let reading = self.reading(bias, of_weight, None, Some(-1))?;
            edit.readings.push(Reading { factor: Some(of_input), layer_scales: Some(scales), ..reading });
            inputs.push(bias.clone());
        }
        if input(output_scale).is_some() {
            edit.activation_scales.push(scale(output_scale)?);
        }
        edit.replacement = Some(Node { op: float.to_owned(), domain: String::new(), inputs, ..node.clone() });
        Some(edit)
    }
}
