//! Traces a constant that the exporter computed from weights, by evaluating the formulas that it may have used.
//!
//! The graph says which tensors went into the constant. Values only choose among the formulas of those tensors, so a
//! weight in the wrong place is compared with the one that belongs there.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::Dtype;

use super::call_order::usual_order;
use super::directory::{join, split};
use super::formulas::{Formula, Target};
use super::provenance::{Operators, counter};
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::mapping::term::Term;

/// Tensors that agree in a larger share of their elements are one tensor, changed in places.
pub const RELATED: f64 = 0.25;
/// Weight norm's direction and gain, as PyTorch has spelled them.
const WEIGHT_NORMS: [[&str; 2]; 2] = [["original1", "original0"], ["_v", "_g"]];

pub struct Match {
    pub formula: Formula,
    /// The share of the sampled elements that it gives.
    pub share: f64,
}

impl<'a, 'm> Tracer<'a, 'm> {
    /// The uses that are left, in the order in which the model's code made their nodes, which optimisers reorder.
    pub fn untraced_as_made(&self) -> Vec<usize> {
        let count = |&at: &usize| counter(self.usage(at).node).map(|(_, count)| count);
        self.untraced().into_iter().sorted_by_cached_key(count).collect()
    }

    pub fn operators(&self, usage: &InitializerUse) -> Operators<'a> {
        let constant = &self.wiring.constants[usage.constant];
        let values = constant.origins().filter(|name| self.named_term(name).is_none());
        Operators::of(&constant.name, values, constant.lists_origins())
    }

    /// `None` unless the use reads floats.
    pub fn target(&self, usage: &InitializerUse) -> Result<Option<Target<'a>>> {
        let Some(stored) = self.stored(usage).filter(|it| it.dtype.float().is_some()) else { return Ok(None) };
        let target = Target::new(stored, self.operators(usage), self.precision(usage))?;
        Ok(target.map(|mut target| {
            target.turns_linear = usage.reads_outputs_first().map(|is_first| !is_first);
            target.is_scale = usage.key() == Some("weight") && (usage.node.is("Mul") || usage.normalises());
            target
        }))
    }

    /// The type in which a constant was computed. A narrower one than the model's is a cast, which must be allowed.
    fn precision(&self, usage: &InitializerUse) -> Dtype {
        let stored = self.stored(usage).map_or(Dtype::F32, |it| it.dtype);
        if self.tolerance.allow_rounding || stored.width() > 2 || stored == self.usual_dtype {
            stored
        } else {
            Dtype::F32
        }
    }

    fn named_term(&self, name: &str) -> Option<Term> {
        self.directory.find_name(name).and_then(|it| self.term(it)).or_else(|| self.directory.converted(name).cloned())
    }

    /// The other half of the weight norm that `holder` belongs to, and whether `holder` is its direction.
    fn weight_norm_partner(&self, holder: usize) -> Option<(usize, bool)> {
        WEIGHT_NORMS.iter().cartesian_product([0, 1]).find_map(|(ends, own)| {
            let stem = self.holder(holder).name.strip_suffix(ends[own])?;
            Some((*self.places.get(&*format!("{stem}{}", ends[1 - own]))?, own == 0))
        })
    }

    /// `holder` as its layer uses it. The gain of a weight norm has no term of its own.
    pub fn effective(&self, holder: usize, usage: &InitializerUse) -> Option<Term> {
        match self.weight_norm_partner(holder) {
            Some((gain, true)) => self.term(holder)?.normalised(&self.term(gain)?, self.precision(usage)),
            Some(_) => None,
            None => self.term(holder),
        }
    }

    /// The tensors from which the graph says that the constant was made, in their usual order.
    pub fn origins(&self, usage: &InitializerUse) -> Vec<Term> {
        let constant = &self.wiring.constants[usage.constant];
        let term = |name: &str| match self.directory.find_name(name) {
            Some(holder) => self.effective(holder, usage),
            None => self.directory.converted(name).cloned(),
        };
        let own = self.directory.converted(&constant.name).cloned();
        let terms = own.into_iter().chain(constant.origins().filter_map(term));
        let order = |term: &Term| (usual_order(self.holder(term.inputs[0]).name), term.inputs[0]);
        terms.sorted_by_cached_key(order).collect()
    }

    /// The tensors of the node's module that have the role of this input, such as `in_proj_weight` for a weight.
    fn members_in_role(&self, usage: &InitializerUse) -> Vec<Term> {
        let Some((module, key)) = self.module(usage).zip(usage.key()) else { return Vec::new() };
        if let Some(converted) = self.directory.converted(&join(&module, key)) {
            return vec![converted.clone()];
        }
        let members = self.directory.members(&module).iter();
        let in_role = members.filter(|(name, _)| name.contains(key) && !name.contains("_l")).map(|(_, at)| *at);
        let parametrized = self.directory.find_name(&join(&module, &format!("parametrizations.{key}.original1")));
        let holders = in_role.chain(parametrized).unique();
        let holders = holders.sorted_by_key(|&it| usual_order(self.holder(it).name));
        holders.filter_map(|holder| self.effective(holder, usage)).collect()
    }

    pub fn formulas(&self, target: &Target, terms: &[Term]) -> Result<Vec<Formula>> {
        let mut formulas = match terms {
            [] => Vec::new(),
            [term] if self.is_relative_table(term.inputs[0]) => [target.of_one(term), target.of_rows(term)?].concat(),
            [term] => target.of_one(term),
            terms => target.of_several(terms),
        };
        // Equal parts of one tensor are read in their order, as Q, K and V are.
        formulas.retain(|formula| {
            formula.cuts.iter().all(|cut| {
                let earlier = self.cuts.get(&cut.holder).into_iter().flatten();
                let alike = earlier.filter(|it| (it.axis, it.length) == (cut.axis, cut.length));
                let starts = alike.map(|it| it.start).unique().collect_vec();
                let is_called_again = starts.len() as u64 * cut.length == cut.of;
                is_called_again || starts.iter().all(|&start| start <= cut.start)
            })
        });
        Ok(formulas)
    }

    fn is_relative_table(&self, holder: usize) -> bool {
        let (module, key) = split(self.holder(holder).name);
        [key, names::last_segment(module)].iter().any(|name| name.starts_with("rel"))
    }

    /// The first formula that gives the whole sample, or else the nearest.
    pub fn best(&self, target: &Target, formulas: impl IntoIterator<Item = Formula>) -> Result<Option<Match>> {
        let mut best: Option<Match> = None;
        for formula in formulas {
            let share = match target.stored.quantization {
                Some(_) => f64::from(self.agrees(formula.term.tensor.clone(), target.stored)?),
                None => {
                    target.share(&formula.term, |it| self.tolerance.absolute + self.tolerance.relative * it.abs())?
                }
            };
            if share == 1.0 {
                return Ok(Some(Match { formula, share }));
            }
            if best.as_ref().is_none_or(|best| share > best.share.max(RELATED)) {
                best = Some(Match { formula, share });
            }
        }
        Ok(best)
    }

    pub fn link_formula(&mut self, at: usize, Formula { term, cuts, is_guess }: Formula) {
        let constant = self.usage(at).constant;
        if is_guess {
            self.arranged_by_value.push(self.holder(term.inputs[0]).name);
        }
        // Equal parts may be merged into one constant, and each of them must be compared.
        if !cuts.is_empty() {
            self.linked.remove(&(constant, term.inputs[0]));
        }
        for &holder in &term.inputs {
            let cut = cuts.iter().find(|cut| cut.holder == holder);
            match cut {
                Some(cut) if self.cuts.contains_key(&holder) || !self.is_spoken_for(holder) => {
                    self.cuts.entry(holder).or_default().push(*cut);
                }
                Some(_) => {}
                None => drop(self.cuts.remove(&holder)),
            }
            if cut.is_some() && !self.usage(at).is_added() && !self.holder(holder).name.contains("position") {
                self.cut_weights.insert(holder);
            }
        }
        self.link_derived(at, term);
    }

    /// Traces the generated constants whose tensors the graph names, unless they hold one of those as it is.
    pub fn follow_formulas(&mut self, is_due: impl Fn(&InitializerUse) -> bool) -> Result<()> {
        let mut calls: foldhash::HashMap<_, usize> = foldhash::HashMap::default();
        for at in self.untraced_as_made() {
            let usage = self.usage(at);
            let constant = &self.wiring.constants[usage.constant];
            let is_converted = self.directory.converted(&constant.name).is_some();
            if !is_due(usage) || !(self.is_anonymous(usage) || is_converted) || self.same_name_slot(usage).is_some() {
                continue;
            }
            let (origins, mut members) = (self.origins(usage), self.members_in_role(usage));
            if members.len() > 1 && usage.reads_outputs_first().is_some() {
                // MultiheadAttention keeps three weights apart if its keys or values have another width.
                let earlier = calls.entry(&usage.module).or_default();
                members = vec![members.swap_remove(*earlier % members.len())];
                *earlier += 1;
            }
            let is_own = !self.is_counted_constant(usage.constant) || usage.node.is("InstanceNormalization");
            // Equal constants are stored once, under the notes of the first.
            let is_merged = constant.uses.len() > 1 && origins.len() == 1 && members.len() == 1;
            let terms = match origins.is_empty() || is_merged {
                true if is_merged || !is_own && !constant.lists_origins() && members.len() == 1 => &members,
                true => continue,
                false => &origins,
            };
            let Some(target) = self.target(usage)? else { continue };
            let whole = match &terms[..] {
                [Term { inputs, steps, .. }] if steps.is_empty() && !is_converted => inputs.iter().exactly_one().ok(),
                _ => None,
            };
            let whole = whole.copied().filter(|&it| self.fits(usage, it) && !target.operators.changes_values());
            let is_settled = constant.lists_origins() || !target.is_scale;
            let found = match whole {
                Some(_) if is_settled && target.operators.are_known() && !target.operators.turns() => None,
                _ => self.best(&target, self.formulas(&target, terms)?)?,
            };
            let is_understood = target.operators.are_known();
            match (found, whole) {
                (Some(it), _) if it.share == 1.0 && (whole.is_none() || it.formula.term.adjustment.is_some()) => {
                    self.link_formula(at, it.formula);
                }
                (Some(it), _) if it.share > RELATED && it.formula.term.adjustment.is_some() && is_understood => {
                    self.link_formula(at, it.formula);
                }
                (_, Some(holder)) if self.conventional(usage).is_empty() && (origins.is_empty() || is_merged) => {
                    self.claim(at, holder)?;
                }
                (_, Some(_)) => {}
                (Some(it), _)
                    if is_understood && (it.share > RELATED || !origins.is_empty() || usage.is_parameter()) =>
                {
                    self.link_formula(at, it.formula);
                }
                (Some(it), _) if it.share > RELATED && !target.operators.changes_values() => {
                    self.link_formula(at, it.formula);
                }
                _ if origins.is_empty() => {}
                _ => {
                    self.is_traced[at] = true;
                    self.unproved.push((usage.constant, origins.into_iter().flat_map(|it| it.inputs).collect()));
                }
            }
        }
        Ok(())
    }
}
