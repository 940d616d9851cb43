//! Traces initializer uses by value when the graph gives no hint.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::UnorderedHash;
use samemodel_tensor::model::{Dims, Dtype, Tensor, squeezed};

use super::call_order::usual_order;
use super::derivation::{Match, RELATED};
use super::formulas::Target;
use super::tracer::Tracer;
use crate::mapping::term::Term;

/// Up to this many candidates are tried one by one, or in pairs. Larger sets are looked up by unordered hash.
const FEW: usize = 8;
/// Bounds the work: how often in all a holder is tried for a constant that equals none.
const MOST_TRIALS: usize = 100_000;

/// The holders by their axes, in any order, and then by their values.
#[derive(Default)]
pub struct Index {
    by_axes: HashMap<Dims, Vec<usize>>,
    /// Each list is in reverse.
    by_values: HashMap<(Dims, Dtype), HashMap<UnorderedHash, Vec<usize>>>,
}

fn axes(tensor: &Tensor) -> Dims {
    squeezed(tensor.shape()).into_iter().sorted().collect()
}

impl Tracer<'_, '_> {
    pub fn index(&self) -> Index {
        let mut index = Index::default();
        for holder in self.matcher.slots[self.side.other()].iter().positions(super::is_counted) {
            self.held(holder).into_iter().for_each(|held| index.by_axes.entry(axes(held)).or_default().push(holder));
        }
        index
    }

    /// A few holders that may equal `stored`, the open ones first.
    fn shortlist(&self, index: &mut Index, stored: &Tensor) -> Result<Vec<usize>> {
        let alike = index.by_axes.get(&axes(stored)).map_or(&[][..], Vec::as_slice);
        if alike.len() <= FEW {
            return Ok(alike.iter().copied().sorted_by_key(|&it| self.is_spoken_for(it)).collect());
        }
        let key = (axes(stored), stored.dtype);
        if !index.by_values.contains_key(&key) {
            let tensors = alike.iter().filter_map(|&it| Some((self.held(it)?.clone(), stored.dtype))).collect_vec();
            let by_values = index.by_values.entry(key.clone()).or_default();
            for (hash, &holder) in self.meter.unordered_hashes(&tensors)?.into_iter().zip(alike).rev() {
                by_values.entry(hash).or_default().push(holder);
            }
        }
        let hash = self.meter.unordered_hashes(&[(stored.clone(), stored.dtype)])?.remove(0);
        let Some(equal) = index.by_values.get_mut(&key).and_then(|it| it.get_mut(&hash)) else { return Ok(Vec::new()) };
        while equal.len() > 1 && self.is_spoken_for(equal[equal.len() - 1]) {
            equal.pop();
        }
        Ok(equal.iter().rev().take(FEW).copied().collect())
    }

    fn is_nameless(&self, at: usize) -> bool {
        let usage = self.usage(at);
        self.is_anonymous(usage)
            && self.is_counted_constant(usage.constant)
            && !self.matcher.is_linked(self.side, usage.constant)
    }

    /// The open tensors of the module whose code made the node.
    fn open_members(&self, at: usize) -> Vec<usize> {
        let module = self.module(self.usage(at));
        let members = module.iter().flat_map(|it| self.directory.members(it)).map(|(_, at)| *at);
        members.filter(|&it| !self.is_spoken_for(it)).unique().take(FEW).collect()
    }

    /// Pairs the anonymous weights that equal a holder.
    pub fn follow_content(&mut self, index: &mut Index) -> Result<()> {
        for at in self.untraced() {
            let usage = self.usage(at);
            let Some(stored) = self.stored(usage).filter(|_| self.is_nameless(at)) else { continue };
            if self.operators(usage).changes_values() {
                continue;
            }
            let own = self.open_members(at).into_iter().filter(|&it| self.fits(usage, it)).collect_vec();
            if let Some(holder) = self.first_equal(at, &own)? {
                self.by_content.extend((own.len() > 1).then_some((at, holder)));
                self.claim(at, holder)?;
                continue;
            }
            // A layer that the other model lacks is extra, even if it equals one of that model's layers.
            let may_be_a_copy = self.module(usage).is_none_or(|module| self.directory.path(&module).is_some());
            let mut candidates = self.shortlist(index, stored)?;
            candidates.retain(|&it| may_be_a_copy || !self.is_spoken_for(it));
            match (self.first_equal(at, &candidates)?, &own[..]) {
                // It holds another module's tensor where its own belongs.
                (Some(other), &[holder]) if !self.is_below(other, at) => self.claim(at, holder)?,
                (Some(holder), _) => {
                    self.by_content.extend((!self.is_spoken_for(holder)).then_some((at, holder)));
                    self.claim(at, holder)?;
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    /// Whether `holder` belongs to a module inside the one whose code made the node.
    fn is_below(&self, holder: usize, at: usize) -> bool {
        let module = self.module(self.usage(at)).unwrap_or_default();
        let path = self.directory.path(&module).unwrap_or(&module);
        path.is_empty() || self.holder(holder).name.contains(&format!("{path}."))
    }

    /// Seeks a formula for each anonymous weight that equals no holder, among the holders that are left.
    pub fn search_formulas(&mut self) -> Result<()> {
        let (mut pool, mut trials) = (self.open_holders(), 0);
        pool.extend(self.cuts.keys().sorted());
        let mut pending = self.untraced_as_made();
        // Those that a formula gives come first, so that fewer holders are left for the others.
        for is_last_round in [false, true] {
            for at in std::mem::take(&mut pending) {
                let usage = self.usage(at);
                let is_open = self.is_anonymous(usage) && !self.matcher.is_linked(self.side, usage.constant);
                if !is_open || pool.is_empty() || trials > MOST_TRIALS {
                    continue;
                }
                // What looks like the graph's own table of sines may be cut from one that the model stores.
                let is_own = !self.is_counted_constant(usage.constant);
                let Some(target) = self.target(usage)?.filter(|it| !is_own || !it.is_uniform()) else { continue };
                trials += pool.len();
                let own = self.open_members(at);
                let near = self.nearest_formula(at, &target, &own)?.filter(|it| it.share > RELATED);
                let is_placed = near.is_some() && own.len() == 1;
                let found = if near.is_some() { near } else { self.nearest_formula(at, &target, &pool)? };
                match found {
                    Some(it) if it.share == 1.0 || is_last_round && it.share > RELATED => {
                        let inputs = &it.formula.term.inputs;
                        self.by_content.extend(inputs.first().filter(|_| !is_placed).map(|&holder| (at, holder)));
                        self.link_formula(at, it.formula);
                    }
                    _ if is_own => {}
                    _ if !is_last_round => pending.push(at),
                    // A layer's weight that is unlike the one of its shape that is left.
                    _ if usage.is_parameter() && self.other_wiring.is_none() => {
                        let fitting = own.iter().chain(&pool).copied().filter(|&it| self.fits(usage, it)).collect_vec();
                        let is_scaled =
                            |it| self.layout(usage, it).and_then(|layout| self.is_multiple(usage, it, layout));
                        let holder = fitting.iter().find_or_first(|&&it| is_scaled(it).unwrap_or(false));
                        holder.map_or(Ok(()), |&holder| self.claim(at, holder))?;
                    }
                    _ => {}
                }
                pool.retain(|it| !self.is_spoken_for(*it) || self.cuts.contains_key(it));
            }
        }
        Ok(())
    }

    fn nearest_formula(&self, at: usize, target: &Target, holders: &[usize]) -> Result<Option<Match>> {
        let in_order = holders.iter().sorted_by_key(|&&it| (usual_order(self.holder(it).name), it));
        let terms = in_order.filter_map(|&it| self.effective(it, self.usage(at))).collect_vec();
        let mut formulas = Vec::new();
        for term in &terms {
            formulas.extend(self.formulas(target, std::slice::from_ref(term))?);
        }
        let single = self.best(target, formulas)?;
        if single.as_ref().is_some_and(|it| it.share == 1.0) {
            return Ok(single);
        }
        // Tensors that are joined or added belong to one module, or to modules side by side.
        let parent = |term: &Term| self.holder(term.inputs[0]).name.rsplitn(3, '.').nth(2).unwrap_or_default();
        let mut formulas = Vec::from_iter(single.map(|it| it.formula));
        for near in samemodel_base::names::group_by(terms, parent).into_iter().filter(|it| it.len() <= FEW) {
            for terms in [2, 3].into_iter().flat_map(|count| near.iter().cloned().combinations(count)) {
                formulas.extend(self.formulas(target, &terms)?);
            }
        }
        self.best(target, formulas)
    }

    /// Exporters deduplicate equal tensors. Each further use of a constant accounts for one of them.
    pub fn follow_merges(&mut self, index: &mut Index) -> Result<()> {
        let mut spare: HashMap<usize, isize> = HashMap::default();
        self.wiring.uses.iter().for_each(|usage| *spare.entry(usage.constant).or_default() += 1);
        self.linked.keys().for_each(|(constant, _)| *spare.entry(*constant).or_default() -= 1);
        if self.open_holders().is_empty() {
            return Ok(());
        }
        for (at, usage) in self.wiring.uses.iter().enumerate() {
            let Some(stored) = self.stored(usage).filter(|_| spare[&usage.constant] > 0) else { continue };
            let is_weight =
                self.is_counted_constant(usage.constant) || self.matcher.is_linked(self.side, usage.constant);
            let mut candidates = match &usage.module {
                Some(module) if self.conventional(usage).is_empty() && stored.elements() > 1 => {
                    self.directory.members(module).iter().map(|(_, at)| *at).collect()
                }
                None if is_weight && usage.alias.is_none_or(|_| self.is_anonymous(usage)) => {
                    self.shortlist(index, stored)?
                }
                _ => continue,
            };
            candidates.retain(|&holder| !self.is_spoken_for(holder));
            if let Some(holder) = self.first_equal(at, &candidates)? {
                self.by_content.extend((!self.matcher.is_linked(self.side, usage.constant)).then_some((at, holder)));
                self.claim(at, holder)?;
                spare.entry(usage.constant).and_modify(|count| *count -= 1);
            }
        }
        Ok(())
    }
}
