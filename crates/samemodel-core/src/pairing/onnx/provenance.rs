//! Reads what a constant's name and an exporter's notes say of how it was computed.
//!
//! Dynamo names each value after the PyTorch operator that made it, as in `add_4`, and lists for a folded constant the
//! values that went into it. It gives neither their order nor the scalars among them.

use samemodel_base::names;
use samemodel_tensor::model::graph::Node;

/// Operators that only move, repeat or create elements.
const MOVES: &str = "_to_copy _unsafe_view alias chunk clone contiguous convert_element_type \
                     copy detach expand expand_as flatten full getitem lift_fresh_copy narrow ones repeat reshape \
                     scalar_tensor select slice split split_with_sizes squeeze to type_as unbind unflatten unsqueeze val \
                     view zeros";
const TURNS: &str = "numpy_t permute t transpose";
const JOINS: &str = "cat concat stack";
const LOOKUPS: &str = "embedding gather index index_select";
/// The arithmetic that is evaluated.
const ARITHMETIC: &str = "add addmm div exp linalg_vector_norm linear mul neg sigmoid tanh";
/// What else models make their masks, positions and frequencies with.
const OTHERS: &str = "abs arange bitwise_and bitwise_not bitwise_or bmm clamp cos cumsum eq fill floor floor_divide \
                      full_like ge gt le linspace log logical_and logical_not lt masked_fill matmul max maximum mean \
                      meshgrid min minimum ne new_ones new_zeros ones_like outer pad pow reciprocal remainder \
                      repeat_interleave roll rsqrt rsub sin softmax softplus sqrt sub sum tril triu where zeros_like";
/// Buffers that models compute, and leave out of their state.
const BUFFERS: &str = "inv_freq position_ids token_type_ids";

fn is_among(lists: &[&str], word: &str) -> bool {
    lists.iter().any(|list| list.split(' ').any(|it| it == word))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

/// `add` of `add_4`.
fn operator(value: &str) -> &str {
    let value = value.rsplit_once('_').filter(|(_, count)| is_number(count)).map_or(value, |(operator, _)| operator);
    value.strip_suffix("_default").unwrap_or(value)
}

fn is_operator(value: &str) -> bool {
    is_among(&[MOVES, TURNS, JOINS, LOOKUPS, ARITHMETIC, OTHERS], operator(value))
}

pub fn is_buffer(name: &str) -> bool {
    is_among(&[BUFFERS], names::last_segment(name))
}

/// Whether a value that went into a constant was written by the model's code, and not by training.
pub fn is_computed(value: &str) -> bool {
    is_operator(value) || is_buffer(value)
}

/// The tensor that ONNX Runtime's optimiser started from, as in `ConvMulFusion_W_conv.weight`.
pub fn before_fusion(name: &str) -> Option<&str> {
    let (_, rest) = name.rsplit_once("Fusion_")?;
    ["W_", "B_", "Mul_B_", "Add_B_", "BN_B_", "GemmB_", "GemmBias_"].iter().find_map(|role| rest.strip_prefix(role))
}

/// Whether a program generated `name`, such as `onnx::MatMul_12`, `/fc/Constant_output_0`, `val_3` or `val_3_weight`.
/// PyTorch never generates one like `scale1`.
pub fn is_made_up(name: &str, is_from_torch: bool) -> bool {
    let name = super::quantized::float_name(name);
    let is_numbered =
        name.split('_').any(is_number) || !is_from_torch && name.ends_with(|it: char| it.is_ascii_digit());
    let is_generated =
        is_numbered || name.ends_with("_fused") || name.ends_with("_cast") || is_from_torch && is_operator(name);
    name.contains([':', '/']) || before_fusion(name).is_some() || !name.contains('.') && is_generated
}

/// Whether an optimiser multiplied or added something into the constant.
pub fn is_fused(name: &str) -> bool {
    name.ends_with("_fused") || before_fusion(name).is_some()
}

/// The stem of a node's name and its counter, which rises as the exporter follows the model's code. Tracing counts
/// within each module.
pub fn counter(node: &Node) -> Option<(&str, u64)> {
    let name = before_rewriting(&node.name).rsplit('/').next().filter(|name| !name.is_empty())?;
    let (stem, rest) = name.split_at(name.find(|it: char| it.is_ascii_digit()).unwrap_or(name.len()));
    let digits = rest.split('_').next().filter(|digits| !digits.is_empty()).unwrap_or("0");
    Some((stem.trim_end_matches('_'), digits.parse().ok()?))
}

/// The name that a node had before ONNX Runtime fused it with others.
pub fn before_rewriting(name: &str) -> &str {
    let mut name = name.trim_start_matches("fused ").trim_end_matches('/');
    let is_added = |last: &str| last.contains("Fusion") || last.ends_with("Transformer");
    while let Some((rest, _)) = name.rsplit_once('/').filter(|(_, last)| is_added(last)) {
        name = rest.trim_end_matches('/');
    }
    name
}

/// The operators that are known to have made a constant.
#[derive(Default)]
pub struct Operators<'m> {
    operators: Vec<&'m str>,
    /// The exporter listed them all.
    is_complete: bool,
}

impl<'m> Operators<'m> {
    /// `values` are those that went into the constant `name`, other than weights.
    pub fn of(name: &'m str, values: impl Iterator<Item = &'m str>, is_complete: bool) -> Self {
        let own = Some(name).filter(|name| is_operator(name));
        let values = values.filter(|value| !is_buffer(value));
        Self { operators: own.into_iter().chain(values).map(operator).collect(), is_complete }
    }

    pub fn has(&self, operator: &str) -> bool {
        self.operators.contains(&operator)
    }

    pub fn may_have(&self, operator: &str) -> bool {
        !self.is_complete || self.has(operator)
    }

    pub fn turns(&self) -> bool {
        self.operators.iter().any(|it| is_among(&[TURNS], it))
    }

    pub fn may_join(&self) -> bool {
        !self.is_complete || self.operators.iter().any(|it| is_among(&[JOINS], it))
    }

    /// With a lookup, all the arithmetic may be that of its indices.
    fn looks_up(&self) -> bool {
        self.operators.iter().any(|it| is_among(&[LOOKUPS], it))
    }

    /// Whether the constant cannot hold a weight's values unchanged.
    pub fn changes_values(&self) -> bool {
        !self.looks_up() && self.operators.iter().any(|it| is_among(&[ARITHMETIC, OTHERS], it))
    }

    /// Whether all that the exporter lists can be evaluated.
    pub fn are_known(&self) -> bool {
        self.operators.iter().all(|it| is_among(&[MOVES, TURNS, JOINS, LOOKUPS, ARITHMETIC], it))
    }
}
