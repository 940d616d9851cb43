//! Accounts for what tracing left unpaired, partly read or paired on a guess.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Comparison, Survey};
use samemodel_tensor::model::graph::{Dim, Graph};

use super::call_order::usual_order;
use super::constants::is_computed_table;
use super::derivation::RELATED;
use super::directory::{join, split};
use super::formulas::{Cut, FIRST_POSITIONS};
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::pairing::slot::{Expected, Role, Side, Slot};
use crate::report::Finding;

const CROSS_ATTENTION: [&str; 4] = ["encoder_attn", "cross_attn", "crossattention", "EncDecAttention"];
const PARITY: &str = "`samemodel parity` settles it.";

impl Tracer<'_, '_> {
    fn excuse(&mut self, holders: &[usize], finding: impl FnOnce(String) -> Finding) {
        let holders = holders.iter().copied().filter(|&it| !self.holder(it).ignored).collect_vec();
        holders.iter().for_each(|&it| self.matcher.slots[self.side.other()][it].role = Role::Optional);
        let names = holders.iter().map(|&it| self.holder(it).name).collect_vec();
        self.matcher.findings.extend((!names.is_empty()).then(|| finding(names::summary(&names))));
    }

    /// Dynamo leaves out a bias that is all zeros.
    pub fn excuse_zero_biases(&mut self) -> Result<()> {
        let is_paired = |name: &str| self.places.get(name).is_some_and(|&it| self.is_spoken_for(it));
        let is_bias = |at: &usize| {
            let name = self.holder(*at).name;
            name.strip_suffix("bias").is_some_and(|stem| is_paired(&format!("{stem}weight")))
                || matches!(split(name), (module, "final_logits_bias") if !is_paired(&join(module, "lm_head.bias")))
        };
        let biases = self.open_holders().into_iter().filter(is_bias);
        let (biases, surveys): (Vec<_>, Vec<_>) = biases
            .filter_map(|at| Some((at, Survey { tensor: self.held(at)?, moments: false, checksum: false })))
            .unzip();
        let are_zero = self.meter.profiles(&surveys)?.into_iter().zip(&surveys);
        let zero = are_zero.positions(|(profile, survey)| profile.zeros == survey.tensor.elements());
        let side = self.side.other();
        self.excuse(&zero.map(|at| biases[at]).collect_vec(), |names| {
            let message = format!("All zeros in the {side}, and so left out of the graph: {names}.");
            super::at_best_equivalent(Finding::note(Code::ZeroBias, message))
        });
        Ok(())
    }

    /// A base model's pooler only makes an output of its own, and its mask token only serves training.
    pub fn excuse_unused_parts(&mut self, graph: &Graph) {
        let counted = || self.matcher.slots[self.side.other()].iter().positions(super::is_counted);
        let name = |at: usize| self.holder(at).name;
        let pooler = counted().filter(|&at| name(at).split('.').contains(&"pooler")).collect_vec();
        let root = pooler.first().and_then(|&at| name(at).split_once("pooler.")).map(|(root, _)| root);
        let is_base_model = root.is_some_and(|root| {
            let parts =
                counted().map(|at| name(at).strip_prefix(root)?.split('.').next()).collect::<Option<HashSet<_>>>();
            let is_head = |part: &&str| ["head", "class", "cls", "score", "output"].iter().any(|it| part.contains(it));
            parts.is_some_and(|parts| parts.contains("embeddings") && !parts.iter().any(is_head))
        });
        let is_wanted = graph.outputs.iter().any(|output| output.name.contains("pooler"));
        let is_unused = is_base_model && !is_wanted && pooler.iter().all(|&it| !self.is_spoken_for(it));
        let takes_masks = graph.inputs.iter().any(|it| it.name.contains("masked_pos") || it.name.contains("mask_time"));
        let is_mask_token =
            |at: &usize| !takes_masks && ["mask_token", "masked_spec_embed"].contains(&split(name(*at)).1);
        let tokens = self.open_holders().into_iter().filter(is_mask_token);
        let unused = pooler.into_iter().filter(|_| is_unused).chain(tokens).collect_vec();
        self.excuse(&unused, |names| {
            let message = format!("The graph lacks {names}, which none of its outputs needs.");
            super::at_best_equivalent(Finding::note(Code::UnusedWeight, message))
        });
    }

    /// A holder that is only read in slices must be read whole, unless it is a table of positions for one length.
    pub fn account_for_cuts(&mut self, graph: &Graph) {
        let inputs = std::iter::once(graph).chain(&graph.parts).flat_map(Graph::required_inputs);
        let mut lengths = inputs.filter_map(|it| it.declared_shape().filter(|it| it.len() < 4)?.get(1));
        let has_free_length = lengths.any(|dim| !matches!(dim, Dim::Fixed(_)));
        for (&holder, cuts) in self.cuts.iter().sorted_by_key(|(holder, _)| **holder) {
            let cuts = cuts.iter().sorted().dedup().collect_vec();
            let follow = |end: u64, cut: &&Cut| (cut.start <= end).then(|| end.max(cut.start + cut.length));
            let (first, slot) = (cuts[0], self.holder(holder));
            let end = cuts.iter().filter(|it| it.axis == first.axis).try_fold(first.start, follow);
            if slot.ignored || first.start == 0 && end == Some(first.of) {
                continue;
            }
            let is_table = !self.cut_weights.contains(&holder)
                && !slot.name.ends_with("bias")
                && FIRST_POSITIONS.contains(&first.start)
                && end.is_some();
            let read = cuts.iter().map(|it| format!("{}..{}", it.start, it.start + it.length)).join(", ");
            let part =
                format!("The graph holds only {read} of the {} along axis {} of {}", first.of, first.axis, slot.name);
            self.matcher.findings.push(match is_table {
                true if has_free_length && first.length > 1 => Finding::different(
                    Code::Cropped,
                    format!(
                        "{part}, as when position embeddings are cut to the length of the example, but it declares \
                         that length as free. Export without len() or int() of that axis."
                    ),
                ),
                true => Finding::note(Code::Cropped, format!("{part}, since its inputs have a fixed length.")),
                false => Finding::error(Code::Cropped, format!("{part}, and the model may read more. {PARITY}")),
            });
        }
    }

    /// A table that the source's class computes, such as Marian's sines, is one of the graph's own constants.
    pub fn excuse_computed_tables(&mut self) -> Result<()> {
        let is_computed = |(at, slot): &(usize, &Slot)| {
            self.wiring.constants[*at].origins().chain([slot.name]).any(|it| self.directory.computed.contains(it))
        };
        let tables = self.matcher.unlinked(self.side).filter(is_computed);
        for (at, table) in tables.filter_map(|(at, slot)| Some((at, slot.item.tensor()?))).collect_vec() {
            if is_computed_table(table, self.meter)? {
                self.matcher.slots[self.side][at].role = Role::Optional;
                self.unproved.retain(|(constant, _)| *constant != at);
            }
        }
        Ok(())
    }

    /// Leaves no verdict on a constant whose formula is not known, nor on the holders that it may have been made from.
    pub fn account_for_unproved(&mut self) {
        let (mut constants, holders): (Vec<_>, Vec<_>) = std::mem::take(&mut self.unproved).into_iter().unzip();
        let (mut holders, open) = (holders.concat(), self.open_holders());
        for (at, _) in self.matcher.unlinked(self.side).filter(|(_, slot)| super::is_counted(slot) && !slot.ignored) {
            let constant = &self.wiring.constants[at];
            let is_extra = constant.lists_origins()
                && constant.origins().any(|it| it.ends_with("weight") || it.ends_with("bias"))
                || open.is_empty() && self.wiring.uses_of(at).any(|usage| usage.is_parameter());
            if constant.is_anonymous && constant.is_read && !is_extra {
                constants.push(at);
            }
        }
        constants.retain(|&at| !self.constant(at).ignored && !self.matcher.is_linked(self.side, at));
        if constants.iter().any(|&at| !self.wiring.constants[at].lists_origins()) {
            holders = open;
        }
        constants.iter().for_each(|&at| self.matcher.slots[self.side][at].role = Role::Optional);
        let constants = constants.iter().unique().map(|&at| self.constant(at).name).collect_vec();
        let holders = holders.into_iter().unique().filter(|&it| !self.is_spoken_for(it)).collect_vec();
        let unknown = format!("It is not known how the graph's {} came about", names::summary(&constants));
        if holders.is_empty() && !constants.is_empty() {
            let message = format!("{unknown}. If the model's code computes that, pass --ignore. {PARITY}");
            self.matcher.findings.push(Finding::error(Code::Unproved, message));
        }
        self.excuse(&holders, |names| {
            Finding::error(Code::Unproved, format!("{unknown}, so {names} is unproved. {PARITY}"))
        });
    }

    /// Leaves no verdict on a stored mask, table or number that the graph may have folded into one of its own constants.
    pub fn account_for_tables(&mut self) -> Result<()> {
        let is_number = |usage: &InitializerUse| {
            let is_float = self.stored(usage).is_some_and(|it| it.elements() == 1 && it.dtype.float().is_some());
            is_float && self.is_anonymous(usage) && !self.wiring.constants[usage.constant].lists_origins()
        };
        let (has_numbers, mut tables) = (self.wiring.uses.iter().any(is_number), Vec::new());
        for holder in self.open_holders() {
            let name = self.holder(holder).name;
            let Some(held) = self.held(holder).filter(|_| split(name).1 != "weight") else { continue };
            let is_number = held.elements() == 1 && has_numbers && !name.ends_with("bias");
            tables.extend((is_number || is_computed_table(held, self.meter)?).then_some(holder));
        }
        self.excuse(&tables, |names| {
            let message = format!(
                "The graph does not hold {names} as it is, and may have folded it. If the model's code computes that, \
                 pass --allow-missing. {PARITY}"
            );
            Finding::error(Code::Unproved, message)
        });
        Ok(())
    }

    /// A program runs any one of a model's decoders, so each needs the layers that the others have. One that is given
    /// a cache need not project the encoder's states again.
    pub fn require_whole_decoders(&mut self, graph: &Graph) {
        let is_decoder = |part: &&str| !part.starts_with("encoder");
        let links = self.matcher.links.iter().filter(|_| self.side == Side::Export);
        let read = links.flat_map(|link| link.sources.iter().map(|&it| (self.wiring.constants[link.export].part, it)));
        let read: HashSet<_> = read.chain(self.repeated.iter().copied()).filter(|(part, _)| is_decoder(part)).collect();
        let all = read.iter().map(|(_, holder)| *holder).sorted().dedup().collect_vec();
        for part in graph.parts.iter().map(|part| &*part.name).filter(is_decoder) {
            let is_cached = |name: &str| {
                part.contains("with_past")
                    && CROSS_ATTENTION.iter().any(|it| name.contains(it))
                    && usual_order(name) > Some(0)
            };
            let lacking = all.iter().filter(|&&it| !read.contains(&(part, it))).map(|&it| self.holder(it));
            let lacking = lacking.filter(|it| !it.ignored && names::is_in_a_layer(it.name) && !is_cached(it.name));
            let lacking = lacking.map(|it| it.name).collect_vec();
            let message = format!("{part} lacks {}, which another decoder reads.", names::summary(&lacking));
            self.matcher.findings.extend((!lacking.is_empty()).then(|| Finding::different(Code::Missing, message)));
        }
    }

    pub fn admit_guesses(&mut self) -> Result<()> {
        let is_ignored = |name: &&str| self.holder(self.places[name]).ignored;
        let guesses = [
            (self.exchangeable()?, "where", "belongs", "that two changed places"),
            (self.arranged_by_value.clone(), "which way round", "must lie", "a wrong transposition"),
        ];
        let findings = guesses.into_iter().filter_map(|(names, question, verb, fault)| {
            let names = names.into_iter().filter(|it| !is_ignored(it)).unique().collect_vec();
            let message = format!(
                "The graph does not say {question} {} {verb}, and values alone cannot show {fault}. {PARITY}",
                names::summary(&names)
            );
            (!names.is_empty()).then(|| Finding::error(Code::ByContent, message))
        });
        self.matcher.findings.extend(findings.collect_vec());
        Ok(())
    }

    /// Between two graphs that gave the same outputs, keeps only the links that show a weight, changed or not. An
    /// optimiser may have folded the others into something else.
    pub fn defer_to_outputs(&mut self) -> Result<()> {
        let mut unrelated = HashSet::default();
        for link in &self.matcher.links {
            let (constant, holder) = (link.place(self.side), link.place(self.side.other()));
            let theirs = self.other_wiring.into_iter().flat_map(|wiring| wiring.uses_of(holder));
            let is_lookup =
                self.wiring.uses_of(constant).chain(theirs).all(|it| ["Gather", "MatMul"].contains(&it.op()));
            let Some(usage) = self.wiring.uses_of(constant).next() else { continue };
            let made = link.expected.as_ref().ok().and_then(|it| it.value().tensor());
            let actual = match link.expected {
                Ok(Expected::Reversed(_)) => self.stored(usage),
                _ => self.matcher.slots[Side::Export][link.export].item.tensor(),
            };
            let is_related = match made.zip(actual).filter(|(made, actual)| made.lines_up_with(actual)) {
                Some((made, actual)) if !is_lookup && actual.quantization.is_none() => {
                    let comparison = Comparison::new(made, actual, self.tolerance.or_a_cast());
                    let failing = self.meter.differences(&[comparison])?[0].failing(comparison.tolerance).count;
                    (failing as f64) < (1.0 - RELATED) * made.elements() as f64
                }
                found => found.is_some(),
            };
            unrelated.extend((!is_related).then_some((link.sources[0], link.export)));
        }
        self.matcher.unlink(|link| unrelated.contains(&(link.sources[0], link.export)));
        let paired: HashSet<_> = (self.matcher.links.iter())
            .flat_map(|link| link.sources.iter().map(|&it| (Side::Source, it)).chain([(Side::Export, link.export)]))
            .collect();
        let mut left = Vec::new();
        for side in Side::BOTH {
            for (at, slot) in self.matcher.slots[side].iter_mut().enumerate() {
                if super::is_counted(slot) && !slot.ignored && !paired.contains(&(side, at)) {
                    slot.role = Role::Optional;
                    left.push(slot.name);
                }
            }
        }
        let message = format!("Only the outputs vouch for {}, which one graph alone holds.", names::summary(&left));
        self.matcher.findings.extend((!left.is_empty()).then(|| Finding::note(Code::Graph, message)));
        Ok(())
    }
}
