//! What the steps of tracing share: the two sides, and the making of links in either direction.
//!
//! A *constant* is a slot of the graph's side. A *holder* is a slot of the other side.

use foldhash::HashMap;
use itertools::Itertools;
use smallvec::smallvec;

use super::directory::{Directory, split};
use super::layout::{Conventions, Layout};
use super::wiring::{Site, Wiring};
use crate::fault::Result;
use crate::measure::{Claim, Meter, Tolerance};
use crate::model::{Adjustment, Tensor, Value};
use crate::pairing::matcher::{Link, Matcher};
use crate::pairing::slot::{Expected, Side, Slot};
use crate::report::Step;

pub struct Tracer<'a, 'm> {
    pub matcher: &'a mut Matcher<'m>,
    /// The side of the graph that is traced.
    pub side: Side,
    pub wiring: &'a Wiring<'m>,
    /// When the other side is a graph too.
    pub other_wiring: Option<&'a Wiring<'m>>,
    pub directory: &'a Directory,
    pub conventions: Conventions,
    pub meter: &'a Meter,
    pub tolerance: Tolerance,
    /// For each constant that paired by name, its holder.
    pub namesakes: HashMap<usize, usize>,
    /// For each site, whether it is known what it reads.
    pub is_traced: Vec<bool>,
    /// For a constant and a holder, their link.
    pub linked: HashMap<(usize, usize), usize>,
    /// The square holders whose values alone chose their layout.
    pub turned_by_value: Vec<&'m str>,
}

/// A constant's value, worked out from one or more holders.
pub struct Derivation {
    pub holders: Vec<usize>,
    pub via: Vec<Step>,
    pub tensor: Tensor,
    pub adjustment: Option<Adjustment>,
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
        let mut is_traced = vec![false; wiring.sites.len()];
        for (number, link) in matcher.links.iter().enumerate() {
            let (constant, holder) = (link.place(side), link.place(side.other()));
            namesakes.insert(constant, holder);
            linked.insert((constant, holder), number);
            // The user has the last word on a layout: by a rule that arranges, or by one that changes nothing.
            let is_arranged = !matches!(link.expected, Ok(Expected::AsStored(_)));
            if is_arranged || number < matcher.by_rule && link.via.is_empty() {
                wiring.constants[constant].sites.iter().for_each(|&site| is_traced[site] = true);
            }
        }
        let conventions = Conventions::of(&matcher.slots[side.other()]);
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
            turned_by_value: Vec::new(),
        }
    }

    pub fn site(&self, at: usize) -> &'a Site<'m> {
        &self.wiring.sites[at]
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

    pub fn stored(&self, site: &Site) -> Option<&'m Tensor> {
        self.constant(site.constant).item.tensor().filter(|tensor| tensor.is_readable())
    }

    pub fn held(&self, holder: usize) -> Option<&'m Tensor> {
        self.holder(holder).item.tensor().filter(|tensor| tensor.is_readable())
    }

    pub fn is_spoken_for(&self, holder: usize) -> bool {
        self.matcher.is_linked(self.side.other(), holder)
    }

    pub fn open_holders(&self) -> Vec<usize> {
        self.matcher.free(self.side.other()).filter(|(_, slot)| super::is_counted(slot)).map(|(at, _)| at).collect()
    }

    /// The holder that has the name under which `site` reads its constant.
    pub fn namesake(&self, site: &Site) -> Option<usize> {
        match site.alias {
            Some(alias) => self.directory.find_name(alias),
            None => self.namesakes.get(&site.constant).copied(),
        }
    }

    /// Whether `made` from a holder is the `stored` constant, but for a cast or what the user allows.
    pub fn agrees(&self, made: Tensor, stored: &Tensor) -> Result<bool> {
        let [source, export] = self.side.first_then_other(stored.clone(), made);
        Ok(self.meter.prove(&[Claim::agrees(source, export, self.tolerance.or_a_cast())])? == [true])
    }

    /// Says that `site` reads `holder`, laid out so.
    pub fn link(&mut self, at: usize, holder: usize, layout: Layout) {
        let site = self.site(at);
        let (constant, held) = (self.constant(site.constant), self.holder(holder));
        let [source, export] = self.side.first_then_other(constant, held);
        let Some((tensor, wanted)) = source.item.tensor().zip(export.item.tensor()) else { return };
        let arrange = |tensor: &Tensor| layout.apply(tensor, wanted.shape());
        let is_as_stored = layout == Layout::Kept && arrange(tensor).shape() == tensor.shape();
        let expected = if is_as_stored {
            Expected::AsStored(source.item)
        } else {
            let adjustment = source.item.adjustment.as_deref().map(|it| Adjustment {
                step: it.step,
                slack: arrange(&it.slack),
                original: arrange(&it.original),
            });
            Expected::Arranged(Box::new((Value::Tensor(arrange(tensor)), adjustment)))
        };
        let via = (layout == Layout::Transposed).then_some(Step::Transpose).into_iter().collect();
        self.put(at, &[holder], via, Ok(expected));
    }

    pub fn link_derived(&mut self, at: usize, Derivation { holders, via, tensor, adjustment }: Derivation) {
        let made = || Box::new((Value::Tensor(tensor.clone()), adjustment.clone()));
        match self.side {
            Side::Export => self.put(at, &holders, via, Ok(Expected::Arranged(made()))),
            Side::Source => {
                holders.iter().for_each(|&holder| self.put(at, &[holder], via.clone(), Ok(Expected::Reversed(made()))));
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
        let (site, first) = (self.site(at), holders[0]);
        self.is_traced[at] = true;
        let expected =
            self.scaled_otherwise(site, first).or_else(|| self.added_otherwise(site, first)).map_or(expected, Err);
        let is_plain =
            holders.len() == 1 && !matches!(expected, Ok(Expected::Reversed(_))) && !via.contains(&Step::Split);
        let earlier = self.linked.get(&(site.constant, first)).copied();
        match earlier.map(|link| &self.matcher.links[link]) {
            Some(link) if link.expected.is_err() => return,
            Some(link) => via.extend(link.via.iter().filter(|step| **step <= Step::Tie)),
            None if is_plain && self.matcher.is_linked(self.side, site.constant) => {
                via.push(Step::Tie);
            }
            None => via.extend((self.holder(first).name != self.constant(site.constant).name).then_some(Step::Rename)),
        }
        let via = via.into_iter().sorted().dedup().collect();
        self.matcher.add(match self.side {
            Side::Export => Link { sources: holders.into(), export: site.constant, via, expected },
            Side::Source => Link { sources: smallvec![site.constant], export: first, via, expected },
        });
        match earlier {
            Some(link) => drop(self.matcher.links.swap_remove(link)),
            None => drop(self.linked.insert((site.constant, first), self.matcher.links.len() - 1)),
        }
    }

    /// A layer's bias that is stored as a column is added along the wrong axis.
    fn added_otherwise(&self, site: &Site, holder: usize) -> Option<String> {
        let (stored, held) = (self.stored(site)?.shape(), self.held(holder)?.shape());
        let is_bias = site.is_row && split(self.holder(holder).name).1 == "bias";
        (is_bias && matches!((held, stored), ([(2..)], [_, .., 1]))).then(|| {
            format!("in the {} it has the shape {stored:?}, so {} adds it along another axis", self.side, site.node)
        })
    }

    /// A Gemm that multiplies a weight by a factor computes with another weight.
    fn scaled_otherwise(&self, site: &Site, holder: usize) -> Option<String> {
        let (attribute, factor) = site.factor();
        let theirs = self.other_wiring.into_iter().flat_map(|wiring| wiring.sites_of(holder)).map(|it| it.factor().1);
        let theirs = theirs.collect_vec();
        let is_same = if theirs.is_empty() { factor == 1.0 } else { theirs.contains(&factor) };
        (!is_same).then(|| {
            let (side, node, other) = (self.side, site.node, theirs.first().unwrap_or(&1.0));
            format!(
                "in the {side}, {node} multiplies it by {attribute} = {factor}, not {other}. If the model does so \
                 too, check it with `parity`"
            )
        })
    }
}
