//! Tracing a site by what the graph says: names, the node's module, the bias beside it and the exporter's notes.
//!
//! Values have no say here, so a weight in the wrong place is compared with the one that belongs there.

use foldhash::HashSet;
use itertools::Itertools;

use super::directory::{join, split};
use super::layout::Layout;
use super::tracer::{Derivation, Tracer};
use super::wiring::{Site, is_made_up};
use crate::fault::Result;
use crate::report::{Finding, Step};

impl<'m> Tracer<'_, 'm> {
    /// The module of the site's node or, without one, of the bias that only this site is followed by.
    pub fn module(&self, site: &Site) -> Option<String> {
        let by_bias = || {
            let bias = self.site(site.bias?);
            let is_its_own = bias.alias.is_some()
                || self.wiring.sites_of(bias.constant).filter(|it| it.alias.is_none()).count() == 1;
            let (module, key) = split(bias.alias.unwrap_or(self.constant(bias.constant).name));
            (is_its_own && (key == "bias" || key == "weight" && site.normalises())).then(|| module.to_owned())
        };
        let holds_tensors = |module: &String| !self.directory.members(module).is_empty();
        site.module.clone().filter(holds_tensors).or_else(by_bias).or_else(|| site.module.clone())
    }

    /// The holders that a PyTorch layer would use at this site.
    pub fn conventional(&self, site: &Site) -> Vec<usize> {
        let Some((module, key)) = self.module(site).zip(site.key()) else { return Vec::new() };
        let mut own = self.directory.find(&module, key).collect_vec();
        // MultiheadAttention reads the tensors of its `out_proj` without calling it.
        if own.is_empty() && split(split(self.constant(site.constant).name).0).1 == "out_proj" {
            own.extend(self.directory.find(&join(&module, "out_proj"), key));
        }
        let found = if own.is_empty() { self.directory.other_ends(&join(&module, key)).collect() } else { own };
        found.into_iter().filter(|&holder| self.fits(site, holder)).unique().collect()
    }

    /// What the constant is said to be, by its name or by the exporter's note.
    fn identity(&self, site: &Site) -> Option<usize> {
        let origins = self.wiring.constants[site.constant].origins().filter_map(|name| self.directory.find_name(name));
        self.namesake(site).or_else(|| origins.filter(|&holder| self.fits(site, holder)).exactly_one().ok())
    }

    pub fn follow_hints(&mut self, is_due: impl Fn(&Site) -> bool) -> Result<()> {
        let identified = self.wiring.sites.iter().filter_map(|site| {
            // Each input of a normalisation has its role, so a tensor in another one's place excuses nothing.
            let is_in_place = |holder: &usize| !site.normalises() || self.conventional(site).contains(holder);
            Some((self.module(site), self.identity(site).filter(is_in_place)?))
        });
        let identified: HashSet<_> = identified.collect();
        for at in self.untraced() {
            let site = self.site(at);
            if !is_due(site) {
                continue;
            }
            let (identity, module) = (self.identity(site), self.module(site));
            if let Some(holder) = identity {
                self.claim(at, holder)?;
            }
            // A module that reads its own weight elsewhere is reading something else here.
            let mut expected = self.conventional(site);
            expected.retain(|&holder| !identified.contains(&(module.clone(), holder)));
            match expected[..] {
                [holder] if identity.is_some_and(|it| it != holder) && self.is_miswired(site, holder)? => {
                    let (side, node, wanted) = (self.side, site.node, self.holder(holder).name);
                    let found = self.constant(site.constant).name;
                    let reason = format!("in the {side}, {node} reads {found} where {wanted} belongs");
                    self.put(at, &[holder], Vec::new(), Err(reason));
                }
                // GroupNorm is exported with a neutral InstanceNormalization before its own weights.
                [holder] if identity.is_some() || !site.node.is("InstanceNormalization") => self.claim(at, holder)?,
                _ => drop(self.claim_first_equal(at, &expected)?),
            }
        }
        Ok(())
    }

    /// Whether the graph stores `holder` under its name, but `site` reads other values.
    fn is_miswired(&self, site: &Site, holder: usize) -> Result<bool> {
        let Some((stored, held)) = self.stored(site).zip(self.held(holder)) else { return Ok(false) };
        Ok(self.is_spoken_for(holder)
            && self.namesakes.values().contains(&holder)
            && !self.agrees(self.layout(site, holder)?.apply(held, stored.shape()), stored)?)
    }

    /// Says that `site` reads `holder`, whatever their values.
    pub fn claim(&mut self, at: usize, holder: usize) -> Result<()> {
        let site = self.site(at);
        let Some((stored, held)) = self.stored(site).zip(self.held(holder)) else { return Ok(()) };
        let layout = self.layout(site, holder)?;
        if self.is_layout_open(site, holder, layout) {
            self.turned_by_value.push(self.holder(holder).name);
        }
        let is_new = !self.linked.contains_key(&(site.constant, holder));
        let are_both_paired = self.is_spoken_for(holder) && self.matcher.is_linked(self.side, site.constant);
        if is_new
            && are_both_paired
            && site.factor().1 == 1.0
            && self.agrees(layout.apply(held, stored.shape()), stored)?
        {
            self.is_traced[at] = true;
            return Ok(());
        }
        // An earlier site has settled the layout, and this one may use the weight the other way round.
        let is_settled = self.wiring.constants[site.constant].sites.iter().any(|&it| it < at && self.is_traced[it]);
        if !is_new && is_settled && site.factor().1 == 1.0 && self.conventional(site) != [holder] {
            self.is_traced[at] = true;
            return Ok(());
        }
        if layout == Layout::Transposed && self.namesake(site) == Some(holder) && self.agrees(held.clone(), stored)? {
            let (name, node) = (self.constant(site.constant).name, site.node);
            self.matcher.findings.push(Finding::note(
                "layout",
                format!(
                    "{name} is stored unchanged, but {node} multiplies by it the other way round from its layer: look \
                 at transB. If the layer does so too, say so with --rename {name}={name}."
                ),
            ));
        }
        self.link(at, holder, layout);
        Ok(())
    }

    /// Claims the first of `holders` that has the constant's values, either way round.
    pub fn claim_first_equal(&mut self, at: usize, holders: &[usize]) -> Result<bool> {
        let site = self.site(at);
        for &holder in holders.iter().filter(|&&holder| self.fits(site, holder)).collect_vec() {
            let Some((stored, held)) = self.stored(site).zip(self.held(holder)) else { continue };
            if self.agrees(Layout::Kept.apply(held, stored.shape()), stored)?
                || self.agrees(held.transposed(), stored)?
            {
                return self.claim(at, holder).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Whether the name under which `site` reads its constant was made up.
    pub fn is_anonymous(&self, site: &Site) -> bool {
        site.alias
            .map_or(self.wiring.constants[site.constant].is_anonymous, |it| is_made_up(it, self.wiring.is_from_torch))
    }

    /// MultiheadAttention keeps Q, K and V in one tensor, which tracing cuts up and reads in that order.
    pub fn follow_splits(&mut self) -> Result<()> {
        let open = self.untraced().into_iter().filter(|&at| {
            let site = self.site(at);
            let is_vector = self.stored(site).is_some_and(|it| it.elements() > 1);
            self.is_anonymous(site) && is_vector && ["MatMul", "Gemm", "Add"].contains(&&*site.node.op)
        });
        let groups = crate::names::group_by(open, |&at| (&self.site(at).module, self.site(at).key()));
        for sites in groups {
            let first = self.site(sites[0]);
            let Some((module, key)) = first.module.as_ref().zip(first.key()) else { continue };
            // With keys or values of another width, it keeps the three weights apart.
            let apart = ["q", "k", "v"].map(|it| self.directory.find(module, &format!("{it}_proj_{key}")).next());
            if sites.len() == apart.len() && apart.iter().all(Option::is_some) {
                sites.into_iter().zip(apart.into_iter().flatten()).try_for_each(|(at, it)| self.claim(at, it))?;
                continue;
            }
            let whole = self.directory.find(module, &format!("in_proj_{key}")).next();
            let Some((holder, held)) = whole.and_then(|it| Some((it, self.held(it)?))) else { continue };
            let is_turned = |at: usize| self.site(at).reads_outputs_first() == Some(false);
            let rows = |at: usize| {
                let shape = self.stored(self.site(at))?.shape();
                shape.get(usize::from(is_turned(at))).copied().filter(|_| shape.len() == held.shape().len())
            };
            let parts = sites.iter().filter_map(|&at| Some((at, rows(at)?, is_turned(at)))).collect_vec();
            if held.shape().first().copied() != parts.iter().try_fold(0u64, |sum, (_, rows, _)| sum.checked_add(*rows))
            {
                continue;
            }
            let (mut start, is_split) = (0, parts.len() > 1);
            for (at, rows, is_turned) in parts {
                let part = held.slice(0, start, rows);
                let via =
                    is_split.then_some(Step::Split).into_iter().chain(is_turned.then_some(Step::Transpose)).collect();
                let tensor = if is_turned { part.transposed() } else { part };
                let pair = (self.site(at).constant, holder);
                // Equal parts may be merged into one constant, and each of them must be compared.
                self.linked.remove(&pair);
                self.link_derived(at, Derivation { holders: vec![holder], via, tensor, adjustment: None });
                start += rows;
            }
        }
        Ok(())
    }
}
