//! Builds the links for a GGUF layout, in either direction.

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_tensor::model::{Adjustment, Datum, Dtype, FloatFormat, Item, Tensor, Value};

use super::Conversion;
use super::layout::Layout;
use crate::loaders::llama_cpp::{EMBEDDING, HEAD};
use crate::mapping::Misfit;
use crate::pairing::matcher::{Link, Matcher};
use crate::pairing::slot::{Converted, Expected, Mistake, Side};
use crate::report::{Finding, Step};

impl Conversion<'_> {
    /// `unsized_by` says why the layout's operations could not be worked out.
    pub(super) fn link(&self, layout: &Layout, unsized_by: Option<Misfit>, is_tie: bool, matcher: &mut Matcher) {
        let [sources, exports] = self.gguf.first_then_other(layout.gguf_slots.clone(), layout.slots().collect());
        let items = |side: Side, slots: &[usize]| slots.iter().map(|&at| matcher.slots[side][at].item).collect_vec();
        let (from, to) = (items(Side::Source, &sources), items(Side::Export, &exports));
        let mut made = match unsized_by {
            Some(why) => Ok(to.iter().map(|_| plain(Tensor::unread(why.as_str()))).collect()),
            None => self.convert(layout, &from, &to),
        };

        let is_trimmed = made.as_mut().is_ok_and(|made| self.trim(&mut made[0], to[0], &mut matcher.findings));
        let steps = [(Step::Rename, true), (Step::Tie, is_tie), (Step::Split, is_trimmed)];
        let via = steps.into_iter().filter_map(|(step, is_taken)| is_taken.then_some(step));
        // The judge adds the step of `layout.change` itself.
        let moves = layout.ops().into_iter().flat_map(|op| op.steps(self.gguf == Side::Source));
        let via = via.chain(moves).sorted().dedup().collect_vec();
        let expected = match made {
            Ok(made) => made.into_iter().map(|it| Ok(Expected::Converted(Box::new(it)))).collect_vec(),
            Err(why) => exports.iter().map(|_| Err(format!("the {} layout does not fit: {why}", self.name))).collect(),
        };
        for (&export, expected) in exports.iter().zip(expected) {
            matcher.add(Link { sources: sources[..].into(), export, via: via.clone(), expected });
        }
    }

    /// What each of `to` should be.
    fn convert(&self, layout: &Layout, from: &[&Item], to: &[&Item]) -> Result<Vec<Converted>, Misfit> {
        let [sources, exports] =
            [from, to].map(|items| items.iter().filter_map(|item| item.tensor().cloned()).collect_vec());
        // The judge reports these as unread.
        if let Some(unread) = sources.iter().chain(&exports).find(|tensor| !tensor.is_readable()) {
            let expected = sources.iter().find(|tensor| !tensor.is_readable()).unwrap_or(if exports.len() == 1 {
                &sources[0]
            } else {
                unread
            });
            return Ok(exports.iter().map(|_| plain(expected.clone())).collect());
        }
        let is_reverted = self.gguf == Side::Source;
        let arrange = |layout: &Layout, sources: &[Tensor]| match is_reverted {
            false => layout.to_gguf(sources, &exports),
            true => layout.to_hugging_face(sources, &exports),
        };
        // llama.cpp's converter widens every dtype but f16 before it computes.
        let is_f16 = [&exports[0], &sources[0]][self.gguf].dtype == Dtype::F16;
        let precision = if is_f16 { FloatFormat::F16 } else { FloatFormat::F32 };
        let make = |layout: &Layout| {
            let arranged = arrange(layout, &sources)?;
            Ok::<(Vec<_>, Vec<_>), Misfit>(match &layout.change {
                Some(change) => arranged.iter().map(|it| change.computed(it, is_reverted, precision)).unzip(),
                None => (arranged, Vec::new()),
            })
        };
        let (made, mut adjustments) = make(layout)?;
        let mut made = made.into_iter().map(plain).collect_vec();

        if adjustments.is_empty()
            && let Some(step) = from.iter().find_map(|item| Some(item.adjustment.as_ref()?.step))
        {
            let of_each = from.iter().zip(&sources).map(|(item, tensor)| {
                item.adjustment.as_deref().cloned().unwrap_or_else(|| Adjustment::none(step, tensor))
            });
            let (slacks, originals): (Vec<_>, Vec<_>) = of_each.map(|it| (it.slack, it.original)).unzip();
            let both = arrange(layout, &slacks)?.into_iter().zip(arrange(layout, &originals)?);
            adjustments.extend(both.map(|(slack, original)| Adjustment { step, slack, original }));
        }
        for ((made, mut adjustment), export) in made.iter_mut().zip(adjustments).zip(&exports) {
            if let Some(tensor) = made.value.tensor().filter(|_| self.allows_cast) {
                adjustment.slack = adjustment.slack_in(tensor, export.dtype);
            }
            made.adjustment = Some(adjustment);
        }

        for (mistaken, cause, remark) in self.common_mistakes(layout) {
            for (made, tensor) in made.iter_mut().zip(make(&mistaken).unwrap_or_default().0) {
                made.mistakes.push(Mistake { tensor, cause, remark: remark.clone() });
            }
        }
        Ok(made)
    }

    /// Cuts off the rows that `export` lacks, if no token uses them.
    fn trim(&self, made: &mut Converted, export: &Item, findings: &mut Vec<Finding>) -> bool {
        let may_trim = self.architecture.trims_vocabulary && [EMBEDDING, HEAD].contains(&&*export.name);
        let Some((whole, stored)) = made.value.tensor().zip(export.tensor()).filter(|_| may_trim) else { return false };
        let ([rows, _], [kept, _]) = (whole.shape(), stored.shape()) else { return false };
        let listed = self.metadata.get("tokenizer.ggml.tokens").and_then(Datum::list).map(|all| all.len() as u64);
        let (rows, kept) = (*rows, *kept);
        if kept >= rows || self.gguf_layout.tokens.or(listed).is_none_or(|tokens| kept < tokens) {
            return false;
        }
        let dropped = format!("{}: the last {} of {rows} rows were dropped", export.name, rows - kept);
        findings.push(match self.gguf_layout.tokens {
            Some(_) => Finding::note(Code::Trimmed, format!("{dropped}, and the source has no text token for them.")),
            None => Finding::warning(
                Code::Trimmed,
                format!("{dropped}. Give the source's folder with its tokenizer, to confirm that no token has them."),
            ),
        });
        made.value = Value::Tensor(whole.slice(0, 0, kept));
        if let Some(Adjustment { slack, original, .. }) = &mut made.adjustment {
            (*slack, *original) = (slack.slice(0, 0, kept), original.slice(0, 0, kept));
        }
        true
    }
}

fn plain(tensor: Tensor) -> Converted {
    Converted { value: Value::Tensor(tensor), adjustment: None, mistakes: Vec::new() }
}
