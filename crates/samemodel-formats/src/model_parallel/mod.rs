//! Checkpoints whose ranks each hold a slice of every matrix under the same name, and do not say along which axis.

pub mod megatron;
pub(crate) mod meta;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Region, Tensor};

use crate::distributed::replicas;
use crate::shards::contradiction;

/// How tensor parallelism spreads one tensor.
#[derive(Clone, Copy)]
enum Split {
    Along(usize),
    /// Along the rows, and each rank has its share of the gate before its share of the other half.
    Gated,
    Replicated,
    Unknown,
}

type State<'m> = Vec<(&'m str, &'m Tensor)>;

/// The whole tensors of one tensor-parallel group.
fn join<'m>(folder: &str, ranks: &[State<'m>], split_of: impl Fn(&str) -> Split) -> Result<Vec<(&'m str, Tensor)>> {
    let by_name = ranks.iter().map(|rank| rank.iter().copied().collect::<HashMap<_, _>>()).collect_vec();
    let whole = |name: &'m str| {
        let parts = by_name.iter().map(|rank| rank.get(name).map(|&part| part.clone())).collect::<Option<Vec<_>>>();
        let parts = parts.ok_or_else(|| contradiction(folder, format_args!("only some of its ranks hold {name}")))?;
        Ok((name, join_parts(folder, name, &parts, split_of(name))?))
    };
    ranks.iter().flatten().map(|(name, _)| *name).unique().map(whole).collect()
}

fn join_parts(folder: &str, name: &str, parts: &[Tensor], split: Split) -> Result<Tensor> {
    let first = &parts[0];
    if let Some(only) = parts.iter().find(|part| parts.len() == 1 || !part.is_readable()) {
        return Ok(only.clone());
    }
    let whole = match (split, first.shape()) {
        (Split::Unknown, _) => Some(Tensor::unread("it is not known how the ranks share it")),
        _ if !parts.iter().map(|part| (part.dtype, part.shape())).all_equal() => None,
        (Split::Along(axis), _) => Tensor::concatenated(parts, axis),
        (Split::Gated, &[rows, ..]) if rows % 2 == 0 => {
            let halves = [0, rows / 2].map(|start| parts.iter().map(move |part| part.slice(0, start, rows / 2)));
            Tensor::concatenated(&halves.into_iter().flatten().collect_vec(), 0)
        }
        (Split::Gated, _) => None,
        (Split::Replicated, shape) => {
            let copies = parts.iter().map(|part| vec![(Region::whole(shape), part.clone())]).collect_vec();
            replicas::merge(folder, name, &copies).pop().map(|(_, tensor)| tensor)
        }
    };
    whole.ok_or_else(|| contradiction(folder, format_args!("its ranks' parts of {name} do not fit together")))
}
