//! Lists the layouts that common GGUF converter mistakes would produce.

use super::Heads;
use super::layout::{Layout, Member, Move};
use crate::pairing::slot::Side;
use crate::report::Cause;

/// `gguf` is the side that the GGUF file is on.
pub fn of(layout: &Layout, architecture: &str, heads: Heads, gguf: Side) -> Vec<(Layout, Cause, String)> {
    let mut mistakes = Vec::new();
    let mut add = |cause, remark: String, change: &dyn Fn(&Member) -> Move| {
        if layout.members.iter().any(|member| change(member) != member.change) {
            let members = layout.members.iter().map(|member| Member { change: change(member), ..member.clone() });
            mistakes.push((Layout { members: members.collect(), ..layout.clone() }, cause, remark));
        }
    };
    let left_out = |step: &str, duty: &str| {
        let undone = if gguf == Side::Source { ", and that must be undone" } else { "" };
        format!(
            "the `{step}` step was left out: it equals the source as stored, but a {architecture} GGUF {duty}{undone}"
        )
    };
    let count = |member: &Member| heads.of(&member.name);
    match layout.members[0].change {
        Move::Interleave { .. } | Move::Deinterleave { .. } => {
            add(Cause::Reordered, left_out("permute", "interleaves each head's rows for RoPE"), &|_| Move::Keep);
            let remark = "the `permute` step was taken in the wrong direction".to_owned();
            add(Cause::Reordered, remark, &|member| member.change.inverse());
            if let Heads { queries: Some(queries), keys: Some(keys) } = heads {
                for wrong in [queries, keys] {
                    let remark = format!(
                        "the `permute` step used the wrong head count, {wrong}: Q has {queries} heads, and K has \
                         {keys} key-value heads"
                    );
                    add(Cause::Reordered, remark, &|member| {
                        count(member).map_or(Move::Keep, |_| Move::Interleave { heads: wrong })
                    });
                }
            }
        }
        Move::Transpose => {
            add(Cause::Transposed, left_out("transpose", "holds this matrix transposed"), &|_| Move::Keep)
        }
        Move::Add(_) => add(Cause::Shifted, left_out("offset", "holds each norm's weight plus 1"), &|_| Move::Keep),
        Move::Keep => {
            let remark = format!("permuted as for Llama, but a {architecture} GGUF has no `permute` step");
            add(Cause::Reordered, remark, &|member| {
                count(member).map_or(Move::Keep, |heads| Move::Interleave { heads })
            });
        }
    }
    mistakes
}
