//! The operations that make some GGUF tensors of some Hugging Face ones.

use itertools::Itertools;
use samemodel_tensor::model::Tensor;

use crate::mapping::{self, Lists, Misfit, Op};

/// The Hugging Face tensors behind one GGUF name.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub slots: Vec<usize>,
    /// They are experts, stacked along a new first axis before `ops`.
    pub is_stack: bool,
    /// These only move elements.
    pub ops: Vec<Op>,
}

/// Several members make one fused GGUF tensor, or one member makes one or several.
#[derive(Clone)]
pub struct Layout {
    pub members: Vec<Member>,
    /// What joins the members, or cuts the only one.
    pub fusion: Vec<Op>,
    /// What is done to each value.
    pub change: Option<Op>,
    pub gguf_slots: Vec<usize>,
}

impl Layout {
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flat_map(|member| member.slots.iter().copied())
    }

    /// All but `change`.
    pub fn ops(&self) -> Vec<Op> {
        let of_member = |member: &Member| {
            member.is_stack.then_some(Op::Stack { axis: 0 }).into_iter().chain(member.ops.clone()).collect()
        };
        [Op::Each(self.members.iter().map(of_member).collect())].into_iter().chain(self.fusion.clone()).collect()
    }

    /// Arranges `tensors`, which correspond to `slots()`, as the tensors `gguf` are.
    pub fn to_gguf(&self, tensors: &[Tensor], gguf: &[Tensor]) -> Result<Vec<Tensor>, Misfit> {
        Ok(in_ranks_of(&mapping::apply(&self.ops(), self.in_lists(tensors))?.concat(), gguf))
    }

    /// Arranges the tensors `gguf` as `like`, which correspond to `slots()`.
    pub fn to_hugging_face(&self, gguf: &[Tensor], like: &[Tensor]) -> Result<Vec<Tensor>, Misfit> {
        let (ops, like) = (self.ops(), self.in_lists(like));
        let stored = in_ranks_of(gguf, &mapping::apply(&ops, like.clone())?.concat());
        Ok(mapping::revert(&ops, stored.into_iter().map(|tensor| vec![tensor]).collect(), &like)?.concat())
    }

    fn in_lists(&self, mut tensors: &[Tensor]) -> Lists {
        self.members.iter().map(|member| tensors.split_off(..member.slots.len()).unwrap_or_default().to_vec()).collect()
    }
}

fn in_ranks_of(tensors: &[Tensor], like: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().zip(like).map(|(tensor, like)| in_rank_of(tensor, like.shape())).collect_vec()
}

/// ggml does not tell `[1, n]` from `[n]`, and its tools write either.
pub fn in_rank_of(tensor: &Tensor, shape: &[u64]) -> Tensor {
    fn trimmed(shape: &[u64]) -> impl Iterator<Item = &u64> {
        shape.iter().skip_while(|&&length| length == 1)
    }
    let is_alike = trimmed(tensor.shape()).eq(trimmed(shape));
    tensor.with_unit_axes(shape).filter(|_| is_alike).unwrap_or_else(|| tensor.clone())
}
