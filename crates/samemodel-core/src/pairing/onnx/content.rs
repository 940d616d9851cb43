//! Traces initializer uses by value when the graph gives no hint.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Survey, UnorderedHash};
use samemodel_tensor::model::{Dtype, Region, Tensor, squeezed};

use super::directory::{join, split};
use super::layout::Layout;
use super::tracer::Tracer;
use crate::mapping::Op;
use crate::mapping::term::Term;
use crate::pairing::slot::Role;
use crate::report::{Finding, Step};

/// Up to this many candidates are tried one by one. Larger sets are first filtered by unordered hash.
const FEW: usize = 8;
const LARGEST_BATCH: u64 = 1024;

type UnorderedHashes = HashMap<(usize, Dtype), UnorderedHash>;

impl Tracer<'_, '_> {
    /// Pairs the anonymous weights that are left.
    pub fn follow_content(&mut self) -> Result<()> {
        let (mut unordered_hashes, mut unplaced) = (UnorderedHashes::default(), Vec::new());
        let holders = self.matcher.slots[self.side.other()].iter().positions(super::is_counted);
        let by_size = holders.filter_map(|at| Some((self.held(at)?.elements(), at))).into_group_map();
        for at in self.untraced() {
            let usage = self.usage(at);
            let (slot, Some(stored)) = (self.constant(usage.constant), self.stored(usage)) else { continue };
            if !self.is_anonymous(usage)
                || slot.role != Role::Required
                || self.matcher.is_linked(self.side, usage.constant)
            {
                continue;
            }
            let module = self.module(usage);
            let alike =
                by_size.get(&stored.elements()).into_iter().flatten().copied().filter(|&it| self.fits(usage, it));
            let (used, open): (Vec<_>, Vec<_>) = alike.partition(|&it| self.is_spoken_for(it));
            let members = module.iter().flat_map(|it| self.directory.members(it)).map(|(_, at)| *at);
            let own = members.filter(|holder| open.contains(holder)).unique().collect_vec();
            if self.claim_first_equal(at, &own)? {
                unplaced.extend((own.len() > 1).then_some(slot.name));
                continue;
            }
            // A layer that the other model lacks is extra, even if it equals one of that model's layers.
            let may_be_a_copy = module.as_ref().is_none_or(|module| self.directory.path(module).is_some());
            let candidates = [open.clone(), if may_be_a_copy { used } else { Vec::new() }].concat();
            let candidates = self.shortlist(candidates, stored, &mut unordered_hashes)?;
            if self.claim_first_equal(at, &candidates)? {
                unplaced.extend((open.len() > 1).then_some(slot.name));
            } else if let [holder] = own[..] {
                self.claim(at, holder)?;
            } else if !self.follow_repeat(at, stored)? {
                self.follow_crop(at, stored)?;
            }
        }
        if !unplaced.is_empty() {
            self.matcher.findings.push(Finding::warning(
                Code::ByContent,
                format!(
                    "The graph does not say where {} came from, so values alone paired them, which cannot show that \
                 two changed places. `parity` can.",
                    names::summary(&unplaced)
                ),
            ));
        }
        Ok(())
    }

    pub fn admit_open_layouts(&mut self) {
        let open = self.turned_by_value.iter().copied().unique().collect_vec();
        if !open.is_empty() {
            let message = format!(
                "The graph does not say which way round {} must lie, so values alone chose, which cannot show a wrong \
                 transposition. `parity` can.",
                names::summary(&open)
            );
            self.matcher.findings.push(Finding::warning(Code::ByContent, message));
        }
    }

    fn shortlist(
        &self,
        mut holders: Vec<usize>,
        stored: &Tensor,
        unordered_hashes: &mut UnorderedHashes,
    ) -> Result<Vec<usize>> {
        if holders.len() > FEW {
            let dtype = stored.dtype;
            let new = holders.iter().filter(|&&it| !unordered_hashes.contains_key(&(it, dtype)));
            let (keys, mut tensors): (Vec<_>, Vec<_>) =
                new.filter_map(|&it| Some(((it, dtype), (self.held(it)?.clone(), dtype)))).unzip();
            tensors.push((stored.clone(), dtype));
            let mut found = self.meter.unordered_hashes(&tensors)?;
            let wanted = found.pop();
            unordered_hashes.extend(keys.into_iter().zip(found));
            holders.sort_by_key(|&it| unordered_hashes.get(&(it, dtype)) != wanted.as_ref());
            holders.truncate(FEW);
        }
        Ok(holders)
    }

    /// With a fixed batch size, a class token is stored once for each example.
    fn follow_repeat(&mut self, at: usize, stored: &Tensor) -> Result<bool> {
        let [count @ 2..=LARGEST_BATCH, rest @ ..] = stored.shape() else { return Ok(false) };
        for holder in self.open_holders() {
            let one = self.term(holder).filter(|held| held.shape().split_first() == Some((&1, rest)));
            let repeated = one.and_then(|one| Term::apply(&Op::Concatenate { axis: 0 }, &vec![one; *count as usize]));
            if let Some(repeated) = repeated
                && self.agrees(repeated.tensor.clone(), stored)?
            {
                self.link_derived(at, repeated.named(Step::Concat));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Links a constant with the tensor that it is a leading slice of, so that the judge can report the crop.
    fn follow_crop(&mut self, at: usize, stored: &Tensor) -> Result<()> {
        for holder in self.open_holders() {
            let Some(held) = self.term(holder).and_then(|it| Layout::Kept.apply(&it, stored.shape())) else { continue };
            let (whole, part) = (held.shape(), stored.shape());
            let is_cut = whole.len() == part.len()
                && whole.iter().zip(part).all(|(whole, part)| whole >= part)
                && whole.iter().zip(part).filter(|(whole, part)| whole > part).count() == 1;
            if is_cut && !squeezed(part).is_empty() && self.agrees(held.tensor.window(&Region::whole(part)), stored)? {
                let name = self.holder(holder).name;
                self.matcher.findings.push(Finding::note(
                    Code::Cropped,
                    format!(
                        "Only part of {name} is in the graph, as when position embeddings are cut to the length of \
                     the example input. Export with that axis dynamic, or pass --ignore {name}."
                    ),
                ));
                self.link(at, holder, Layout::Kept);
                break;
            }
        }
        Ok(())
    }

    /// Exporters deduplicate equal tensors. Each further use of a constant that names no module accounts for one of
    /// them.
    pub fn follow_merges(&mut self) -> Result<()> {
        let mut spare: HashMap<usize, isize> = HashMap::default();
        self.wiring.uses.iter().for_each(|usage| *spare.entry(usage.constant).or_default() += 1);
        self.linked.keys().for_each(|(constant, _)| *spare.entry(*constant).or_default() -= 1);
        let open = self.open_holders();
        for (at, usage) in self.wiring.uses.iter().enumerate().filter(|_| !open.is_empty()) {
            let is_weight = self.constant(usage.constant).role == Role::Required
                || self.matcher.is_linked(self.side, usage.constant);
            let members = usage.module.iter().flat_map(|module| self.directory.members(module)).map(|(_, at)| *at);
            let mut candidates = match &usage.module {
                Some(_)
                    if self.conventional(usage).is_empty()
                        && self.stored(usage).is_some_and(|it| it.elements() > 1) =>
                {
                    members.collect()
                }
                None if is_weight && usage.alias.is_none_or(|_| self.is_anonymous(usage)) => open.clone(),
                _ => continue,
            };
            candidates.retain(|&holder| !self.is_spoken_for(holder));
            if spare[&usage.constant] > 0 && self.claim_first_equal(at, &candidates)? {
                spare.entry(usage.constant).and_modify(|count| *count -= 1);
            }
        }
        Ok(())
    }

    /// Dynamo leaves out a bias that is all zeros.
    pub fn excuse_zero_biases(&mut self) -> Result<()> {
        let side = self.side.other();
        let slots = &self.matcher.slots[side];
        let paired: foldhash::HashSet<_> =
            (0..slots.len()).filter(|&at| self.is_spoken_for(at)).map(|at| slots[at].name).collect();
        let is_bias = |at: &usize| matches!(split(slots[*at].name), (module, "bias") if paired.contains(&*join(module, "weight")));
        let biases =
            self.open_holders().into_iter().filter(is_bias).filter_map(|at| Some((at, self.held(at)?))).collect_vec();
        let surveys =
            biases.iter().map(|&(_, tensor)| Survey { tensor, moments: false, checksum: false }).collect_vec();
        let mut excused = Vec::new();
        for ((at, tensor), profile) in biases.into_iter().zip(self.meter.profiles(&surveys)?) {
            if profile.zeros == tensor.elements() && !self.holder(at).ignored {
                self.matcher.slots[side][at].role = Role::Optional;
                excused.push(self.holder(at).name);
            }
        }
        if !excused.is_empty() {
            let message =
                format!("All zeros in the {side}, and so left out of the graph: {}.", names::summary(&excused));
            self.matcher.findings.push(super::at_best_equivalent(Finding::note(Code::ZeroBias, message)));
        }
        Ok(())
    }
}
