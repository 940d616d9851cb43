//! Holds the state shared by the ONNX tracing steps, and creates links in either direction.
//!
//! A *constant* is a slot of the graph's side. A *holder* is a slot of the other side.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Adjustment, Dtype, Tensor, Value};
use smallvec::smallvec;

use super::directory::{Directory, split};
use super::formulas::Cut;
use super::layout::{Conventions, Layout};
use super::wiring::{InitializerUse, Wiring};
use crate::mapping::term::Term;
use crate::pairing::matcher::{Link, Matcher};
use crate::pairing::slot::{Expected, Role, Side, Slot};
use crate::report::Step;

pub struct Tracer<'a, 'm> {
    pub matcher: &'a mut Matcher<'m>,
    /// The side of the graph that is traced.
    pub side: Side,
    pub wiring: &'a Wiring<'m>,
    /// Set when the other side is a graph too.
    pub other_wiring: Option<&'a Wiring<'m>>,
    pub directory: &'a Directory,
    pub conventions: Conventions,
    pub meter: &'a Meter,
    pub tolerance: Tolerance,
    /// For each constant that paired by name, its holder.
    pub namesakes: HashMap<usize, usize>,
    /// For each initializer use, whether it has been traced.
    pub is_traced: Vec<bool>,
    /// The link for each pair of a constant and a holder.
    pub linked: HashMap<(usize, usize), usize>,
    /// The holders that a file reads through a constant which is linked with an equal one.
    pub repeated: Vec<(&'m str, usize)>,
    /// The holders by their stored names.
    pub places: HashMap<&'m str, usize>,
    /// The type of most holders.
    pub usual_dtype: Dtype,
    /// The holders whose layout was decided only by their values.
    pub arranged_by_value: Vec<&'m str>,
    /// The uses that only their values paired, each with its holder.
    pub by_content: Vec<(usize, usize)>,
    /// The holders that are only read in slices, with those.
    pub cuts: HashMap<usize, Vec<Cut>>,
    /// Those of them that are no tables of positions.
    pub cut_weights: HashSet<usize>,
    /// The constants whose formula is not known, each with the holders that went into it.
    pub unproved: Vec<(usize, Vec<usize>)>,
}

impl<'a, 'm> Tracer<'a, 'm> {
    pub fn new(
        matcher: &'a mut Matcher<'m>,
        side: Side,
        wiring: &'a Wiring<'m>,
        other_wiring: Option<&'a Wiring<'m>>,
        directory: &'a Directory,
        tolerance: Tolerance,
        meter: &'a Meter,
    ) -> Self {
        let (mut namesakes, mut linked) = (HashMap::default(), HashMap::default());
        let mut is_traced = vec![false; wiring.uses.len()];
        for (number, link) in matcher.links.iter().enumerate() {
            let (constant, holder) = (link.place(side), link.place(side.other()));
            namesakes.insert(constant, holder);
            linked.insert((constant, holder), number);
            // A user's rule decides the layout, whether it rearranges the tensor or leaves it unchanged.
            let is_arranged = !matches!(link.expected, Ok(Expected::AsStored(_)));
            if is_arranged || number < matcher.by_rule && link.via.is_empty() {
                wiring.constants[constant].uses.iter().for_each(|&usage| is_traced[usage] = true);
            }
        }
        let holders = &matcher.slots[side.other()];
        let (conventions, places) = (Conventions::of(holders), holders.iter().map(|it| it.name).zip(0..).collect());
        let dtypes = holders.iter().filter_map(|slot| Some(slot.item.tensor()?.dtype)).counts();
        let usual_dtype = dtypes.into_iter().max_by_key(|&(dtype, count)| (count, dtype)).map_or(Dtype::F32, |it| it.0);
        Self {
            matcher,
            side,
            wiring,
            other_wiring,
            directory,
            conventions,
            meter,
            tolerance,
            namesakes,
            is_traced,
            linked,
            repeated: Vec::new(),
            places,
            usual_dtype,
            arranged_by_value: Vec::new(),
            by_content: Vec::new(),
            cuts: HashMap::default(),
            cut_weights: HashSet::default(),
            unproved: Vec::new(),
        }
    }

    pub fn usage(&self, at: usize) -> &'a InitializerUse<'m> {
        &self.wiring.uses[at]
    }

    pub fn untraced(&self) -> Vec<usize> {
        self.is_traced.iter().positions(|is_traced| !is_traced).collect()
    }

    pub fn constant(&self, at: usize) -> Slot<'m> {
        self.matcher.slots[self.side][at]
    }

    pub fn holder(&self, at: usize) -> Slot<'m> {
        self.matcher.slots[self.side.other()][at]
    }

    pub fn stored(&self, usage: &InitializerUse) -> Option<&'m Tensor> {
        self.constant(usage.constant).item.tensor().filter(|tensor| tensor.is_readable())
    }

    pub fn held(&self, holder: usize) -> Option<&'m Tensor> {
        self.holder(holder).item.tensor().filter(|tensor| tensor.is_readable())
    }

    pub fn term(&self, holder: usize) -> Option<Term> {
        Term::of(holder, self.holder(holder).item)
    }

    /// Whether the constant is a weight, as opposed to one of the graph's own.
    pub fn is_counted_constant(&self, constant: usize) -> bool {
        self.constant(constant).role == Role::Required
    }

    pub fn is_spoken_for(&self, holder: usize) -> bool {
        self.matcher.is_linked(self.side.other(), holder)
    }

    pub fn open_holders(&self) -> Vec<usize> {
        self.matcher.free(self.side.other()).filter(|(_, slot)| super::is_counted(slot)).map(|(at, _)| at).collect()
    }

    /// The holder that has the name under which `usage` reads its constant.
    pub fn same_name_slot(&self, usage: &InitializerUse) -> Option<usize> {
        match usage.alias {
            Some(alias) => self.directory.find_name(alias),
            None => self.namesakes.get(&usage.constant).copied(),
        }
    }

    /// Whether `made`, derived from a holder, equals the `stored` constant up to a cast or the user's tolerance.
    pub fn agrees(&self, made: Tensor, stored: &Tensor) -> Result<bool> {
        let [source, export] = self.side.first_then_other(stored.clone(), made);
        Ok(self.meter.prove(&[Claim::agrees(source, export, self.tolerance.or_a_cast())])? == [true])
    }

    /// Whether `holder`, in `layout`, has the values of the `stored` constant.
    pub fn agrees_as(&self, holder: usize, layout: Layout, stored: &Tensor) -> Result<bool> {
        let made = self.term(holder).and_then(|term| layout.apply(&term, stored.shape()));
        made.map_or(Ok(false), |made| self.agrees(made.tensor, stored))
    }

    /// Records that use number `at` reads `holder` in `layout`.
    pub fn link(&mut self, at: usize, holder: usize, layout: Layout) {
        let usage = self.usage(at);
        let (constant, held) = (self.constant(usage.constant), self.holder(holder));
        let [source, export] = self.side.first_then_other(constant, held);
        let term = Term::of(holder, source.item).zip(export.item.tensor());
        let Some(Term { steps, tensor, adjustment, .. }) = term.and_then(|(it, to)| layout.apply(&it, to.shape()))
        else {
            return;
        };
        let expected = match source.item.tensor() {
            Some(stored) if layout == Layout::Kept && stored.shape() == tensor.shape() => {
                Expected::AsStored(source.item)
            }
            _ => Expected::Arranged(Box::new((Value::Tensor(tensor), adjustment))),
        };
        self.put(at, &[holder], steps, Ok(expected));
    }

    /// Records that use number `at` reads `term`, whose inputs are holders.
    pub fn link_derived(&mut self, at: usize, Term { inputs, mut steps, tensor, adjustment }: Term) {
        // The rounding of a step must not excuse a cast that the user did not allow.
        let stored = self.stored(self.usage(at)).map_or(tensor.dtype, |it| it.dtype);
        let is_allowed = stored == tensor.dtype || self.tolerance.allow_rounding;
        steps.extend(adjustment.as_ref().filter(|_| !is_allowed).map(|it| it.step));
        let adjustment =
            adjustment.filter(|_| is_allowed).map(|it| Adjustment { slack: it.slack_in(&tensor, stored), ..it });
        let made = || Box::new((Value::Tensor(tensor.clone()), adjustment.clone()));
        match self.side {
            Side::Export => self.put(at, &inputs, steps, Ok(Expected::Arranged(made()))),
            Side::Source => {
                inputs
                    .iter()
                    .for_each(|&holder| self.put(at, &[holder], steps.clone(), Ok(Expected::Reversed(made()))));
            }
        }
    }

    /// Makes or replaces a link. There may be several holders only if the graph is the export.
    pub fn put(
        &mut self,
        at: usize,
        holders: &[usize],
        mut via: Vec<Step>,
        expected: std::result::Result<Expected<'m>, String>,
    ) {
        let (usage, first) = (self.usage(at), holders[0]);
        self.is_traced[at] = true;
        let expected =
            self.scaled_otherwise(usage, first).or_else(|| self.added_otherwise(usage, first)).map_or(expected, Err);
        let is_plain =
            holders.len() == 1 && !matches!(expected, Ok(Expected::Reversed(_))) && !via.contains(&Step::Split);
        let earlier = self.linked.get(&(usage.constant, first)).copied();
        match earlier.map(|link| &self.matcher.links[link]) {
            Some(link) if link.expected.is_err() => return,
            Some(link) => via.extend(link.via.iter().filter(|step| **step <= Step::Tie)),
            None if is_plain && self.matcher.is_linked(self.side, usage.constant) => {
                via.push(Step::Tie);
            }
            None => via.extend((self.holder(first).name != self.constant(usage.constant).name).then_some(Step::Rename)),
        }
        let via = via.into_iter().sorted().dedup().collect();
        self.matcher.add(match self.side {
            Side::Export => Link { sources: holders.into(), export: usage.constant, via, expected },
            Side::Source => Link { sources: smallvec![usage.constant], export: first, via, expected },
        });
        match earlier {
            Some(link) => drop(self.matcher.links.swap_remove(link)),
            None => drop(self.linked.insert((usage.constant, first), self.matcher.links.len() - 1)),
        }
    }

    /// A layer's bias that is stored as a column is added along the wrong axis.
    fn added_otherwise(&self, usage: &InitializerUse, holder: usize) -> Option<String> {
        let (stored, held) = (self.stored(usage)?.shape(), self.held(holder)?.shape());
        let is_bias = usage.is_row && split(self.holder(holder).name).1 == "bias";
        (is_bias && matches!((held, stored), ([(2..)], [_, .., 1]))).then(|| {
            format!("in the {} it has the shape {stored:?}, so {} adds it along another axis", self.side, usage.node)
        })
    }

    /// A Gemm that scales a weight by a factor effectively uses a different weight.
    fn scaled_otherwise(&self, usage: &InitializerUse, holder: usize) -> Option<String> {
        let (attribute, factor) = usage.factor();
        let theirs = self.other_wiring.into_iter().flat_map(|wiring| wiring.uses_of(holder)).map(|it| it.factor().1);
        let theirs = theirs.collect_vec();
        let is_same = if theirs.is_empty() { factor == 1.0 } else { theirs.contains(&factor) };
        (!is_same).then(|| {
            let (side, node, other) = (self.side, usage.node, theirs.first().unwrap_or(&1.0));
            format!(
                "in the {side}, {node} multiplies it by {attribute} = {factor}, not {other}. If the model does so \
                 too, check it with `parity`"
            )
        })
    }
}
