//! Traces an initializer use by the graph's hints: names, the node's module, the adjacent bias and exporter metadata.
//!
//! Values are not consulted, so a weight in the wrong place is compared with the one that belongs there.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};

use super::directory::{join, split};
use super::layout::Layout;
use super::provenance::{is_fused, is_made_up};
use super::quantized::float_name;
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::report::Finding;

impl<'m> Tracer<'_, 'm> {
    /// The module of the node that reads the constant or, failing that, of the bias that follows only this use.
    pub fn module(&self, usage: &InitializerUse) -> Option<String> {
        let by_bias = || {
            let bias = self.usage(usage.bias?);
            // A layer may be called several times.
            let mut uses = self.wiring.uses_of(bias.constant).filter(|it| it.alias.is_none());
            let is_its_own = bias.alias.is_some() || uses.all(|it| it.weight == Some(usage.constant));
            let (module, key) = split(bias.alias.unwrap_or(&self.wiring.constants[bias.constant].name));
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
        if own.is_empty() && split(split(&self.wiring.constants[usage.constant].name).0).1 == "out_proj" {
            own.extend(self.directory.find(&join(&module, "out_proj"), key));
        }
        let found = if own.is_empty() { self.directory.other_ends(&join(&module, key)).collect() } else { own };
        found.into_iter().filter(|&holder| self.fits(usage, holder)).unique().collect()
    }

    /// The holder that the constant's name or the exporter's metadata identifies.
    pub fn identity(&self, usage: &InitializerUse) -> Option<usize> {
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
        let named: HashSet<_> = self.namesakes.values().copied().collect();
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
                [holder]
                    if identity.is_some_and(|it| it != holder)
                        && named.contains(&holder)
                        && self.is_miswired(usage, holder)? =>
                {
                    let (side, node, wanted) = (self.side, usage.node, self.holder(holder).name);
                    let found = self.constant(usage.constant).name;
                    let reason = format!("in the {side}, {node} reads {found} where {wanted} belongs");
                    self.put(at, &[holder], Vec::new(), Err(reason));
                }
                // GroupNorm is exported with a neutral InstanceNormalization before its own weights.
                [holder] if identity.is_some() || !usage.node.is("InstanceNormalization") => self.claim(at, holder)?,
                _ => self.first_equal(at, &expected)?.map_or(Ok(()), |holder| self.claim(at, holder))?,
            }
        }
        Ok(())
    }

    /// Whether `holder` is paired elsewhere, and `usage` reads other values.
    fn is_miswired(&self, usage: &InitializerUse, holder: usize) -> Result<bool> {
        let Some(stored) = self.stored(usage) else { return Ok(false) };
        Ok(self.is_spoken_for(holder) && !self.agrees_as(holder, self.layout(usage, holder)?, stored)?)
    }

    /// Whether the constant is `holder` times one number, which only the model's code could confirm.
    pub fn is_multiple(&self, usage: &InitializerUse, holder: usize, layout: Layout) -> Result<bool> {
        let Some((target, term)) = self.target(usage)?.zip(self.term(holder)) else { return Ok(false) };
        layout.apply(&term, target.stored.shape()).map_or(Ok(false), |term| target.is_multiple_of(&term))
    }

    /// Records that use number `at` reads `holder`, whatever their values.
    pub fn claim(&mut self, at: usize, holder: usize) -> Result<()> {
        let usage = self.usage(at);
        let Some((stored, held)) = self.stored(usage).zip(self.held(holder)) else { return Ok(()) };
        let layout = self.layout(usage, holder)?;
        if is_fused(&self.wiring.constants[usage.constant].name) && self.is_multiple(usage, holder, layout)? {
            self.is_traced[at] = true;
            self.unproved.push((usage.constant, vec![holder]));
            return Ok(());
        }
        if self.is_layout_open(usage, holder, layout) {
            self.arranged_by_value.push(self.holder(holder).name);
        }
        let is_new = !self.linked.contains_key(&(usage.constant, holder));
        let are_both_paired = self.is_spoken_for(holder) && self.matcher.is_linked(self.side, usage.constant);
        if is_new && are_both_paired && usage.factor().1 == 1.0 && self.agrees_as(holder, layout, stored)? {
            self.is_traced[at] = true;
            self.repeated.push((self.wiring.constants[usage.constant].part, holder));
            return Ok(());
        }
        // An earlier use has fixed the layout, and this one may read the weight transposed.
        let is_settled = || self.wiring.constants[usage.constant].uses.iter().any(|&it| it < at && self.is_traced[it]);
        if !is_new && is_settled() && usage.factor().1 == 1.0 && self.conventional(usage) != [holder] {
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

    /// The first of `holders` that has the constant's values, transposed or not.
    pub fn first_equal(&self, at: usize, holders: &[usize]) -> Result<Option<usize>> {
        let usage = self.usage(at);
        let Some(stored) = self.stored(usage) else { return Ok(None) };
        for &holder in holders.iter().filter(|&&holder| self.fits(usage, holder)) {
            if self.agrees_as(holder, Layout::Kept, stored)? || self.agrees_as(holder, Layout::Transposed, stored)? {
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Finds the holder of each named constant that the other model stores under another name.
    pub fn recall_names(&mut self) {
        for (at, constant) in self.wiring.constants.iter().enumerate().filter(|(_, it)| !it.is_anonymous) {
            let is_quantized = self.constant(at).item.tensor().is_some_and(|tensor| tensor.quantization.is_some());
            let name = if is_quantized { float_name(&constant.name) } else { &constant.name };
            if !self.matcher.is_linked(self.side, at)
                && let Some(holder) = self.directory.find_name(name)
            {
                self.namesakes.insert(at, holder);
            }
        }
    }

    /// Whether the exporter generated the name under which `usage` reads its constant.
    pub fn is_anonymous(&self, usage: &InitializerUse) -> bool {
        usage
            .alias
            .map_or(self.wiring.constants[usage.constant].is_anonymous, |it| is_made_up(it, self.wiring.is_from_torch))
    }
}
