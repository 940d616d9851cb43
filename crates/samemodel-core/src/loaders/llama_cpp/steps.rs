//! The operations that an architecture's file lists, whose sizes are formulas over GGUF keys.

use serde::Deserialize;
use serde_json::Value;

use crate::loaders::formula::Formula;
use crate::mapping::{Misfit, Op};

/// Limits the list that a file can cause to be made.
const MOST_PARTS: usize = 256;

/// Each becomes one [`Op`].
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Step {
    /// The two halves of the rows of each of this many heads are interleaved.
    Interleave(Formula),
    /// The even positions along this axis go before the odd ones.
    Deinterleave(i64),
    Regroup {
        #[serde(default)]
        axis: i64,
        groups: Formula,
        sizes: Vec<Formula>,
    },
    /// Like `Regroup`, with this many equal parts.
    Tile {
        #[serde(default)]
        axis: i64,
        groups: Formula,
        parts: Formula,
    },
    Split {
        #[serde(default)]
        axis: i64,
        sizes: Vec<Formula>,
    },
    Each(Vec<Vec<Step>>),
    Concatenate(i64),
    Transpose([i64; 2]),
    Permute(Vec<i64>),
    Reshape(Vec<Formula>),
    Squeeze,
    DropRows(Formula),
    Offset(f64),
    Scale(Formula),
    NegatedExp,
}

/// The value of a GGUF key, without its architecture's prefix.
pub type Sizes<'a> = &'a dyn Fn(&str) -> Option<Value>;

pub fn ops(steps: &[Step], sizes: Sizes) -> Result<Vec<Op>, Misfit> {
    steps.iter().map(|step| step.op(sizes)).collect()
}

impl Step {
    fn op(&self, sizes: Sizes) -> Result<Op, Misfit> {
        let unknown =
            |key: Option<&str>| format!("neither config.json nor the metadata gives {}", key.unwrap_or("a size"));
        let number = |formula: &Formula| {
            let value = formula.evaluate(sizes, &[]).and_then(|value| value.as_f64());
            value.ok_or_else(|| unknown(formula.settings().find(|key| sizes(key).is_none())))
        };
        let counts = |all: &[Formula]| all.iter().map(|it| Ok(number(it)? as u64)).collect::<Result<_, Misfit>>();
        Ok(match self {
            // llama.cpp's default for the number of heads is 0.
            Self::Interleave(heads) if number(heads)? == 0.0 => return Err(unknown(heads.settings().next())),
            Self::Interleave(heads) => Op::interleave(number(heads)? as u64),
            &Self::Deinterleave(axis) => Op::Deinterleave { axis, groups: 1, inverse: false, only: None },
            Self::Regroup { axis, groups, sizes } => {
                Op::Regroup { axis: *axis, groups: number(groups)? as u64, sizes: counts(sizes)? }
            }
            Self::Tile { axis, groups, parts } => {
                let sizes = vec![1; (number(parts)? as usize).min(MOST_PARTS)];
                Op::Regroup { axis: *axis, groups: number(groups)? as u64, sizes }
            }
            Self::Split { axis, sizes } => Op::Split { axis: *axis, sizes: counts(sizes)? },
            Self::Each(lists) => Op::Each(lists.iter().map(|steps| ops(steps, sizes)).collect::<Result<_, _>>()?),
            &Self::Concatenate(axis) => Op::Concatenate { axis },
            &Self::Transpose(axes) => Op::Transpose { axes },
            Self::Permute(axes) => Op::Permute(axes.clone()),
            Self::Reshape(shape) => {
                Op::Reshape(shape.iter().map(|size| Ok(number(size)? as i64)).collect::<Result<_, Misfit>>()?)
            }
            Self::Squeeze => Op::Squeeze,
            Self::DropRows(count) => Op::DropRows(number(count)? as u64),
            &Self::Offset(term) => Op::Offset(term.into()),
            Self::Scale(factor) => Op::Scale(number(factor)?.into()),
            Self::NegatedExp => Op::NegatedExp,
        })
    }
}
