//! Converts tensors between the Hugging Face and GGUF layouts.

use itertools::Itertools;
use samemodel_tensor::model::{FloatFormat, Tensor};

use crate::mapping::{self, Arrangement};
use crate::report::Step;

/// The error says why the shapes do not allow the conversion.
pub type Made<T> = Result<T, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Move {
    Keep,
    Interleave { heads: u64 },
    Deinterleave { heads: u64 },
    Transpose,
    Add(f64),
}

impl Move {
    pub fn inverse(self) -> Self {
        match self {
            Self::Interleave { heads } => Self::Deinterleave { heads },
            Self::Deinterleave { heads } => Self::Interleave { heads },
            Self::Add(constant) => Self::Add(-constant),
            Self::Keep | Self::Transpose => self,
        }
    }

    pub fn step(self) -> Option<Step> {
        match self {
            Self::Keep => None,
            Self::Interleave { .. } | Self::Deinterleave { .. } => Some(Step::Permute),
            Self::Transpose => Some(Step::Transpose),
            Self::Add(_) => Some(Step::Offset),
        }
    }

    fn apply(self, tensor: &Tensor) -> Made<Tensor> {
        let misfit = |heads| match heads {
            0 => "neither config.json nor attention.head_count gives the number of heads".to_owned(),
            _ => format!("the rows of {:?} are not {heads} heads of two halves", tensor.shape()),
        };
        match self {
            Self::Keep => Ok(tensor.clone()),
            Self::Interleave { heads } => tensor.interleaved(heads).ok_or_else(|| misfit(heads)),
            Self::Deinterleave { heads } => tensor.deinterleaved(heads).ok_or_else(|| misfit(heads)),
            Self::Transpose => Ok(tensor.transposed()),
            Self::Add(constant) => Ok(tensor.plus(constant, FloatFormat::F32).0),
        }
    }
}

/// The Hugging Face tensors behind one GGUF name.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub slots: Vec<usize>,
    /// They are experts, stacked along a new first axis.
    pub is_stack: bool,
    pub change: Move,
}

/// Several members make one fused GGUF tensor, or one member makes several.
#[derive(Clone)]
pub struct Layout {
    pub members: Vec<Member>,
    pub gguf_slots: Vec<usize>,
    /// The axis of the fusion.
    pub axis: i64,
}

impl Layout {
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flat_map(|member| member.slots.iter().copied())
    }

    /// `tensors` correspond to `slots()`, and `shapes` are those of the GGUF tensors.
    pub fn to_gguf(&self, tensors: &[Tensor], shapes: &[&[u64]]) -> Made<Vec<Tensor>> {
        let made = self.fuse_or_part(&self.members_of(tensors)?, shapes)?;
        Ok(made.iter().zip(shapes).map(|(tensor, shape)| in_rank_of(tensor, shape)).collect())
    }

    /// Converts the GGUF `tensors` to the expected values of `slots()`, whose actual tensors are `likes`.
    pub fn to_hugging_face(&self, tensors: &[Tensor], likes: &[Tensor]) -> Made<Vec<Tensor>> {
        let wanted = self.members_of(likes)?;
        let wholes = self.fuse_or_part(tensors, &wanted.iter().map(Tensor::shape).collect_vec())?;
        let mut made = Vec::new();
        for ((member, whole), wanted) in self.members.iter().zip(wholes).zip(&wanted) {
            let whole = member.change.inverse().apply(&in_rank_of(&whole, wanted.shape()))?;
            match whole.shape() {
                _ if !member.is_stack => made.push(whole),
                [experts, each @ ..] if *experts == member.slots.len() as u64 => {
                    made.extend((0..*experts).filter_map(|expert| whole.slice(0, expert, 1).with_unit_axes(each)));
                }
                shape => return Err(format!("{shape:?} is no stack of {} experts", member.slots.len())),
            }
        }
        Ok(made)
    }

    fn members_of(&self, mut tensors: &[Tensor]) -> Made<Vec<Tensor>> {
        let make = |member: &Member| {
            let own = tensors.split_off(..member.slots.len()).unwrap_or_default();
            member.change.apply(&if member.is_stack { mapping::stacked(own, 0)? } else { own[0].clone() })
        };
        self.members.iter().map(make).collect()
    }

    fn fuse_or_part(&self, tensors: &[Tensor], shapes: &[&[u64]]) -> Made<Vec<Tensor>> {
        Arrangement::along(self.axis).apply(&tensors.iter().collect_vec(), shapes)
    }
}

/// ggml does not tell `[1, n]` from `[n]`, and its tools write either.
pub fn in_rank_of(tensor: &Tensor, shape: &[u64]) -> Tensor {
    fn trimmed(shape: &[u64]) -> impl Iterator<Item = &u64> {
        shape.iter().skip_while(|&&length| length == 1)
    }
    let is_alike = trimmed(tensor.shape()).eq(trimmed(shape));
    tensor.with_unit_axes(shape).filter(|_| is_alike).unwrap_or_else(|| tensor.clone())
}
