//! Traces an initializer use by the graph's hints: names, the node's module, the adjacent bias and exporter metadata.
//!
//! Values are not consulted, so a weight in the wrong place is compared with the one that belongs there.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};

use super::directory::{join, split};
use super::layout::Layout;
use super::tracer::Tracer;
use super::wiring::{InitializerUse, is_made_up};
use crate::report::{Finding, Step};

impl<'m> Tracer<'_, 'm> {
    /// The module of the node that reads the constant or, failing that, of the bias that follows only this use.
    pub fn module(&self, usage: &InitializerUse) -> Option<String> {
        let by_bias = || {
            let bias = self.usage(usage.bias?);
            let is_its_own =
                bias.alias.is_some() || self.wiring.uses_of(bias.constant).filter(|it| it.alias.is_none()).count() == 1;
            let (module, key) = split(bias.alias.unwrap_or(self.constant(bias.constant).name));
            (is_its_own && (key == "bias" || key == "weight" && usage.normalises())).then(|| module.to_owned())
        };
        let holds_tensors = |module: &String| !self.directory.members(module).is_empty();
        usage.module.clone().filter(holds_tensors).or_else(by_bias).or_else(|| usage.module.clone())
    }

    /// The holders that a PyTorch layer would pass to this node input.
    pub fn conventional(&self, usage: &InitializerUse) -> Vec<usize> {
        let Some((module, key)) = self.module(usage).zip(usage.key()) else { return Vec::new() };
        let mut own = self.directory.find(&module, key).collect_vec();
        // MultiheadAttention reads the tensors of its `out_proj` without calling it.
        if own.is_empty() && split(split(self.constant(usage.constant).name).0).1 == "out_proj" {
            own.extend(self.directory.find(&join(&module, "out_proj"), key));
        }
        let found = if own.is_empty() { self.directory.other_ends(&join(&module, key)).collect() } else { own };
        found.into_iter().filter(|&holder| self.fits(usage, holder)).unique().collect()
    }

    /// The holder that the constant's name or the exporter's metadata identifies.
    fn identity(&self, usage: &InitializerUse) -> Option<usize> {
        let origins = self.wiring.constants[usage.constant].origins().filter_map(|name| self.directory.find_name(name));
        self.same_name_slot(usage).or_else(|| origins.filter(|&holder| self.fits(usage, holder)).exactly_one().ok())
    }

    pub fn follow_hints(&mut self, is_due: impl Fn(&InitializerUse) -> bool) -> Result<()> {
        let identified = self.wiring.uses.iter().filter_map(|usage| {
            // Each input of a normalisation has a fixed role, so a tensor at the wrong input is not accepted.
            let is_in_place = |holder: &usize| !usage.normalises() || self.conventional(usage).contains(holder);
            Some((self.module(usage), self.identity(usage).filter(is_in_place)?))
        });
        let identified: HashSet<_> = identified.collect();
        for at in self.untraced() {
            let usage = self.usage(at);
            if !is_due(usage) {
                continue;
            }
            let (identity, module) = (self.identity(usage), self.module(usage));
            if let Some(holder) = identity {
                self.claim(at, holder)?;
            }
            // Skip a module's own weight if another use has already been identified as reading it.
            let mut expected = self.conventional(usage);
            expected.retain(|&holder| !identified.contains(&(module.clone(), holder)));
            match expected[..] {
                [holder] if identity.is_some_and(|it| it != holder) && self.is_miswired(usage, holder)? => {
                    let (side, node, wanted) = (self.side, usage.node, self.holder(holder).name);
                    let found = self.constant(usage.constant).name;
                    let reason = format!("in the {side}, {node} reads {found} where {wanted} belongs");
                    self.put(at, &[holder], Vec::new(), Err(reason));
                }
                // GroupNorm is exported with a neutral InstanceNormalization before its own weights.
                [holder] if identity.is_some() || !usage.node.is("InstanceNormalization") => self.claim(at, holder)?,
                _ => drop(self.claim_first_equal(at, &expected)?),
            }
        }
        Ok(())
    }

    /// Whether the graph stores `holder` under its name, but `usage` reads other values.
    fn is_miswired(&self, usage: &InitializerUse, holder: usize) -> Result<bool> {
        let Some(stored) = self.stored(usage) else { return Ok(false) };
        Ok(self.is_spoken_for(holder)
            && self.namesakes.values().contains(&holder)
            && !self.agrees_as(holder, self.layout(usage, holder)?, stored)?)
    }

    /// Records that use number `at` reads `holder`, whatever their values.
    pub fn claim(&mut self, at: usize, holder: usize) -> Result<()> {
        let usage = self.usage(at);
        let Some((stored, held)) = self.stored(usage).zip(self.held(holder)) else { return Ok(()) };
        let layout = self.layout(usage, holder)?;
        if self.is_layout_open(usage, holder, layout) {
            self.turned_by_value.push(self.holder(holder).name);
        }
        let is_new = !self.linked.contains_key(&(usage.constant, holder));
        let are_both_paired = self.is_spoken_for(holder) && self.matcher.is_linked(self.side, usage.constant);
        if is_new && are_both_paired && usage.factor().1 == 1.0 && self.agrees_as(holder, layout, stored)? {
            self.is_traced[at] = true;
            return Ok(());
        }
        // An earlier use has fixed the layout, and this one may read the weight transposed.
        let is_settled = self.wiring.constants[usage.constant].uses.iter().any(|&it| it < at && self.is_traced[it]);
        if !is_new && is_settled && usage.factor().1 == 1.0 && self.conventional(usage) != [holder] {
            self.is_traced[at] = true;
            return Ok(());
        }
        if layout == Layout::Transposed
            && self.same_name_slot(usage) == Some(holder)
            && self.agrees(held.clone(), stored)?
        {
            let (name, node) = (self.constant(usage.constant).name, usage.node);
            self.matcher.findings.push(Finding::note(
                Code::Layout,
                format!(
                    "{name} is stored unchanged, but {node} multiplies by it the other way round from its layer: look \
                 at transB. If the layer does so too, say so with --rename {name}={name}."
                ),
            ));
        }
        self.link(at, holder, layout);
        Ok(())
    }

    /// Claims the first of `holders` that has the constant's values, transposed or not.
    pub fn claim_first_equal(&mut self, at: usize, holders: &[usize]) -> Result<bool> {
        let usage = self.usage(at);
        for &holder in holders.iter().filter(|&&holder| self.fits(usage, holder)).collect_vec() {
            let Some(stored) = self.stored(usage) else { continue };
            if self.agrees_as(holder, Layout::Kept, stored)? || self.agrees_as(holder, Layout::Transposed, stored)? {
                return self.claim(at, holder).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Whether the exporter generated the name under which `usage` reads its constant.
    pub fn is_anonymous(&self, usage: &InitializerUse) -> bool {
        usage
            .alias
            .map_or(self.wiring.constants[usage.constant].is_anonymous, |it| is_made_up(it, self.wiring.is_from_torch))
    }

    /// MultiheadAttention keeps Q, K and V in one tensor, which tracing cuts up and reads in that order.
    pub fn follow_splits(&mut self) -> Result<()> {
        let open = self.untraced().into_iter().filter(|&at| {
            let usage = self.usage(at);
            let is_vector = self.stored(usage).is_some_and(|it| it.elements() > 1);
            self.is_anonymous(usage) && is_vector && ["MatMul", "Gemm", "Add"].contains(&&*usage.node.op)
        });
        let groups = samemodel_base::names::group_by(open, |&at| (&self.usage(at).module, self.usage(at).key()));
        for uses in groups {
            let first = self.usage(uses[0]);
            let Some((module, key)) = first.module.as_ref().zip(first.key()) else { continue };
            // With keys or values of another width, it keeps the three weights apart.
            let apart = ["q", "k", "v"].map(|it| self.directory.find(module, &format!("{it}_proj_{key}")).next());
            if uses.len() == apart.len() && apart.iter().all(Option::is_some) {
                uses.into_iter().zip(apart.into_iter().flatten()).try_for_each(|(at, it)| self.claim(at, it))?;
                continue;
            }
            let whole = self.directory.find(module, &format!("in_proj_{key}")).next();
            let Some((holder, held)) = whole.and_then(|it| Some((it, self.term(it)?))) else { continue };
            let is_turned = |at: usize| self.usage(at).reads_outputs_first() == Some(false);
            let rows = |at: usize| {
                let shape = self.stored(self.usage(at))?.shape();
                shape.get(usize::from(is_turned(at))).copied().filter(|_| shape.len() == held.shape().len())
            };
            let parts = uses.iter().filter_map(|&at| Some((at, rows(at)?, is_turned(at)))).collect_vec();
            if held.shape().first().copied() != parts.iter().try_fold(0u64, |sum, (_, rows, _)| sum.checked_add(*rows))
            {
                continue;
            }
            let (mut start, is_split) = (0, parts.len() > 1);
            for (at, rows, is_turned) in parts {
                let part = held.slice(0, start, rows).and_then(|it| if is_turned { it.transposed() } else { Some(it) });
                let Some(part) = part.map(|it| if is_split { it.named(Step::Split) } else { it }) else { continue };
                let pair = (self.usage(at).constant, holder);
                // Equal parts may be merged into one constant, and each of them must be compared.
                self.linked.remove(&pair);
                self.link_derived(at, part);
                start += rows;
            }
        }
        Ok(())
    }
}
