//! Lists the layouts that common GGUF converter mistakes would produce.

use super::Conversion;
use super::layout::{Layout, Member};
use crate::mapping::Op;
use crate::pairing::slot::Side;
use crate::report::Cause;

impl Conversion<'_> {
    pub(super) fn common_mistakes(&self, layout: &Layout) -> Vec<(Layout, Cause, String)> {
        let left_out = |step: &str, duty: &str| {
            let (name, undone) = (self.name, if self.gguf == Side::Source { ", and that must be undone" } else { "" });
            format!("the `{step}` step was left out: it equals the source as stored, but a {name} GGUF {duty}{undone}")
        };
        let unchanged = |cause, remark| vec![(Layout { change: None, ..layout.clone() }, cause, remark)];
        match layout.change {
            Some(Op::Offset(_)) => {
                return unchanged(Cause::Shifted, left_out("offset", "holds each norm's weight plus 1"));
            }
            Some(Op::Scale(_)) => return unchanged(Cause::Scaled, left_out("scale", "holds it times a constant")),
            _ => {}
        }

        let mut mistakes = Vec::new();
        let mut add = |cause, remark: String, ops: &dyn Fn(&Member) -> Option<Op>| {
            let members = layout.members.iter().map(|it| Member { ops: Vec::from_iter(ops(it)), ..it.clone() });
            let mistaken = Layout { members: members.collect(), ..layout.clone() };
            if mistaken.ops() != layout.ops() {
                mistakes.push((mistaken, cause, remark));
            }
        };
        let count = |key| self.size(key)?.as_u64();
        let (queries, keys) = (count("attention.head_count"), count("attention.head_count_kv"));
        let heads = |member: &Member| match member.name.rsplit('.').nth(1)? {
            "attn_q" => queries,
            "attn_k" => keys,
            _ => None,
        };
        match layout.members[0].ops[..] {
            [Op::Deinterleave { inverse: true, .. }] => {
                add(Cause::Reordered, left_out("permute", "interleaves each head's rows for RoPE"), &|_| None);
                add(Cause::Reordered, "the `permute` step was taken in the wrong direction".to_owned(), &|member| {
                    heads(member).map(|groups| Op::Deinterleave { axis: 0, groups, inverse: false, only: None })
                });
                if let Some((queries, keys)) = queries.zip(keys) {
                    for wrong in [queries, keys] {
                        let remark = format!(
                            "the `permute` step used the wrong head count, {wrong}: Q has {queries} heads, and K has \
                             {keys} key-value heads"
                        );
                        add(Cause::Reordered, remark, &|member| heads(member).map(|_| Op::interleave(wrong)));
                    }
                }
            }
            [Op::Regroup { .. }] => {
                add(Cause::Reordered, left_out("permute", "holds each part whole, not head by head"), &|_| None);
            }
            [Op::Transpose { .. }] => {
                add(Cause::Transposed, left_out("transpose", "holds this matrix transposed"), &|_| None);
            }
            [] => {
                let remark = format!("permuted as for Llama, but a {} GGUF has no `permute` step", self.name);
                add(Cause::Reordered, remark, &|member| heads(member).map(Op::interleave));
            }
            _ => {}
        }
        mistakes
    }
}
