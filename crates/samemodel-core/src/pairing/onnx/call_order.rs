//! Confirms a pairing by content, where transformers' order of calls leaves no other.
//!
//! Optimisers drop dynamo's notes but keep the numbered names of its nodes, which follow the order of the calls.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::squeezed;

use super::provenance::counter;
use super::tracer::Tracer;

/// The modules of a transformer in the order of their calls.
const CALLS: &str = "encoder decoder embed_tokens embeddings layers layer block h input_layernorm self_attn attn \
                     attention self_attention SelfAttention EncDecAttention q_proj q q_norm k_proj k k_norm v_proj v \
                     qkv_proj query_key_value Wqkv o_proj out_proj o dense post_attention_layernorm \
                     pre_feedforward_layernorm mlp DenseReluDense gate_proj gate_up_proj up_proj Wi wi wi_0 wi_1 \
                     down_proj Wo wo post_feedforward_layernorm norm head lm_head";
/// The types that call such modules in another order.
const CALLED_OTHERWISE: [&str; 3] = ["falcon_h1", "fsmt", "kosmos2_5"];
/// The words by which tensors are usually joined, in that order.
const JOINED: [&[&str]; 3] = [&["q", "query", "gate"], &["k", "key", "up"], &["v", "value"]];

/// Sorts Q before K and V, and a gate before its up projection.
pub fn usual_order(name: &str) -> Option<usize> {
    name.rsplit(['.', '_']).take(3).find_map(|word| JOINED.iter().position(|words| words.contains(&word)))
}

/// Whether the module of the first tensor is called before that of the second, if that is known.
fn is_called_before(first: &str, second: &str) -> Option<bool> {
    let (a, b) = first.split('.').zip(second.split('.')).find(|(a, b)| a != b)?;
    let rank = |name: &str| {
        if name == "model" || name == "transformer" { Some(0) } else { CALLS.split(' ').position(|it| it == name) }
    };
    match (a.parse::<u64>(), b.parse::<u64>()) {
        (Ok(a), Ok(b)) => Some(a < b).filter(|_| !first.contains("expert")),
        _ => Some(rank(a)? < rank(b)?),
    }
}

pub fn is_usual(model_type: &str) -> bool {
    !CALLED_OTHERWISE.contains(&model_type)
}

impl<'m> Tracer<'_, 'm> {
    /// The holders that were paired by content, and could have changed places with another.
    pub fn exchangeable(&self) -> Result<Vec<&'m str>> {
        let shape = |&&(_, holder): &&(usize, usize)| self.held(holder).map(|it| squeezed(it.shape()));
        let is_added = |&&(at, _): &&(usize, usize)| self.usage(at).is_added();
        let mut exchangeable = Vec::new();
        for alike in names::group_by(self.by_content.iter().unique_by(|(_, holder)| holder), shape) {
            // A bias cannot change places with a weight and still be added.
            let has_roles = alike.iter().all(|it| is_added(it) == self.holder(it.1).name.ends_with("bias"));
            for group in names::group_by(alike, |it| has_roles && is_added(it)) {
                if !self.are_equal(&group)? && !self.are_in_call_order(&group) {
                    exchangeable.extend(group.iter().map(|(_, holder)| self.holder(*holder).name));
                }
            }
        }
        Ok(exchangeable)
    }

    fn are_equal(&self, group: &[&(usize, usize)]) -> Result<bool> {
        for (first, second) in group.iter().filter_map(|(_, holder)| self.held(*holder)).tuple_windows() {
            if !self.agrees(first.clone(), second)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn are_in_call_order(&self, group: &[&(usize, usize)]) -> bool {
        let count = |at: usize| counter(self.usage(at).node).filter(|_| self.usage(at).module.is_none());
        let name = |holder: usize| self.holder(holder).name;
        let is_numbered =
            group.iter().map(|(at, _)| count(*at).map(|(stem, _)| stem)).all_equal_value().is_ok_and(|it| it.is_some());
        // One module of successive layers is in the order of the nodes, since each layer reads the one before.
        let is_one_module = group.iter().map(|(_, holder)| names::template(name(*holder))).all_equal();
        let in_order = group.iter().sorted_by_key(|(at, _)| (count(*at).filter(|_| !is_one_module), *at));
        self.directory.has_usual_calls
            && (is_one_module || is_numbered && self.wiring.is_from_torch)
            && in_order.tuple_windows().all(|(a, b)| is_called_before(name(a.1), name(b.1)) == Some(true))
    }
}
