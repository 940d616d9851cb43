//! Matching tensors by their prints, which survive a transpose and add up over a split.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use rayon::prelude::*;
use smallvec::{SmallVec, smallvec};

use super::{CLAIMS_AT_ONCE, Loose, Match, neighbours};
use crate::fault::Result;
use crate::measure::{Claim, Meter, Print, Tolerance};
use crate::model::{Dtype, Tensor};
use crate::names;
use crate::pairing::rules::Arrangement;

/// Sums of two parts are tabled, so the work grows with the square of a group's size.
const LARGEST_GROUP: usize = 400;
const LARGEST_GROUP_FOR_FOUR_PARTS: usize = 48;

type Places = SmallVec<[usize; 1]>;

/// Positions among the loose sources and exports.
pub struct Lead {
    pub sources: Places,
    pub exports: Places,
}

/// The search's state: which tensors of each side are still open.
pub struct Pool<'a, 'm> {
    pub sides: [&'a [Loose<'m>]; 2],
    pub is_open: [Vec<bool>; 2],
    pub matches: Vec<Match<'m>>,
    meter: &'a Meter,
}

pub fn by_content<'m>(sources: &[Loose<'m>], exports: &[Loose<'m>], meter: &Meter) -> Result<Vec<Match<'m>>> {
    if sources.is_empty() || exports.is_empty() {
        return Ok(Vec::new());
    }
    // Of tied names one is enough; the tie then accounts for the others.
    let mut views = HashSet::default();
    let is_first_view = sources
        .iter()
        .map(|loose| loose.tensor.identity().is_none_or(|view| views.insert(view)) || exports.len() >= sources.len());
    let mut pool = Pool {
        sides: [sources, exports],
        is_open: [is_first_view.collect(), vec![true; exports.len()]],
        matches: Vec::new(),
        meter,
    };
    let export_prints =
        meter.prints(&exports.iter().map(|loose| (loose.tensor.clone(), loose.tensor.dtype)).collect_vec())?;

    let mut lookalikes = Vec::new();
    for dtype in exports
        .iter()
        .map(|loose| loose.tensor.dtype)
        .counts()
        .into_iter()
        .sorted_by_key(|&(dtype, count)| (usize::MAX - count, dtype))
        .map(|(dtype, _)| dtype)
    {
        let prints = [
            pool.source_prints(dtype)?,
            pool.open(1).filter(|&at| exports[at].tensor.dtype == dtype).map(|at| (at, export_prints[at])).collect(),
        ];
        let mut by_print: HashMap<Print, [Places; 2]> = HashMap::default();
        for (side, prints) in prints.iter().enumerate() {
            prints.iter().for_each(|&(at, print)| by_print.entry(print).or_default()[side].push(at));
        }
        let is_unique = |print: &Print| by_print[print].iter().all(|places| places.len() <= 1);
        let leads = prints[0]
            .iter()
            .map(|(_, print)| &by_print[print])
            .filter(|[sources, exports]| sources.len() == 1 && exports.len() == 1);
        pool.settle(
            leads.map(|[sources, exports]| Lead { sources: sources.clone(), exports: exports.clone() }).collect(),
        )?;
        for grouping in [usize::MAX, 1, 0] {
            pool.settle(pool.fusions(&prints, grouping, is_unique))?;
        }
        lookalikes.extend(
            by_print.into_values().filter(|places| {
                places.iter().all(|places| !places.is_empty()) && places[0].len() + places[1].len() > 2
            }),
        );
    }
    lookalikes.sort();
    neighbours::follow_siblings(&mut pool)?;
    neighbours::pair_lookalikes(&mut pool, &lookalikes)?;
    let order: HashMap<_, _> = sources.iter().enumerate().map(|(at, loose)| (loose.name, at)).collect();
    pool.matches.sort_by_cached_key(|found| order[found.sources[0]]);
    Ok(pool.matches)
}

impl<'m> Pool<'_, 'm> {
    pub fn open(&self, side: usize) -> impl Iterator<Item = usize> {
        self.is_open[side].iter().positions(|&is_open| is_open)
    }

    /// The prints that the open sources would have as `dtype`.
    fn source_prints(&self, dtype: Dtype) -> Result<Vec<(usize, Print)>> {
        let could_become = |at: &usize| self.sides[0][*at].tensor.dtype.float().is_some() == dtype.float().is_some();
        let places: Vec<_> = self.open(0).filter(could_become).collect();
        let prints =
            self.meter.prints(&places.iter().map(|&at| (self.sides[0][at].tensor.clone(), dtype)).collect_vec())?;
        Ok(places.into_iter().zip(prints).collect())
    }

    /// Tensors whose print is the sum of two to four on the other side that share its first `numbers` numbers.
    fn fusions(
        &self,
        prints: &[Vec<(usize, Print)>; 2],
        numbers: usize,
        is_unique: impl Fn(&Print) -> bool,
    ) -> Vec<Lead> {
        let open = (0..2).flat_map(|side| {
            prints[side]
                .iter()
                .filter(move |(at, _)| self.is_open[side][*at])
                .map(move |&(at, print)| (side, at, print))
        });
        let layer = |&(side, at, _): &(usize, usize, Print)| {
            let name = self.sides[side][at].name;
            names::number_spans(name).take(numbers).map(|span| &name[span]).collect::<SmallVec<[_; 4]>>()
        };
        let mut leads = Vec::new();
        for group in names::group_by(open, layer).into_iter().filter(|group| group.len() <= LARGEST_GROUP) {
            for whole_side in 0..2 {
                let (wholes, parts): (Vec<_>, Vec<_>) = group.iter().partition(|(side, ..)| *side == whole_side);
                let sums = PartSums::of(parts.iter().map(|&(_, at, print)| (at, print)).collect());
                for (_, at, print) in wholes.into_iter().filter(|(.., print)| is_unique(print)) {
                    let Some(parts) = sums.making(print) else { continue };
                    leads.push(if whole_side == 0 {
                        Lead { sources: smallvec![at], exports: parts }
                    } else {
                        Lead { sources: parts, exports: smallvec![at] }
                    });
                }
            }
        }
        leads
    }

    /// Finds the order, axis and orientation of each lead. Values are read only where shapes leave a choice.
    pub fn settle(&mut self, leads: Vec<Lead>) -> Result<()> {
        leads.chunks(CLAIMS_AT_ONCE).try_for_each(|leads| self.settle_some(leads))
    }

    fn settle_some(&mut self, leads: &[Lead]) -> Result<()> {
        let options: Vec<_> = leads.par_iter().map(|lead| self.arrangements(lead)).collect();
        let claims =
            options.iter().filter(|options| options.len() > 1).flatten().flat_map(|(_, claims)| claims.iter().cloned());
        let mut truths = self.meter.prove(&claims.collect_vec())?.into_iter();
        for (lead, options) in leads.iter().zip(options) {
            let is_only = options.len() == 1;
            let holds = |(_, claims): &(Match, Vec<Claim>)| {
                is_only || truths.by_ref().take(claims.len()).fold(true, |all, holds| all & holds)
            };
            let proved: SmallVec<[_; 1]> = options.into_iter().filter(holds).collect();
            let places = [&lead.sources, &lead.exports];
            let is_open = (0..2).all(|side| places[side].iter().all(|&at| self.is_open[side][at]));
            if let Some((found, _)) = proved.into_iter().next().filter(|_| is_open) {
                (0..2).for_each(|side| places[side].iter().for_each(|&at| self.is_open[side][at] = false));
                self.matches.push(found);
            }
        }
        Ok(())
    }

    fn arrangements(&self, lead: &Lead) -> SmallVec<[(Match<'m>, Vec<Claim>); 1]> {
        let rank = self.sides[0][lead.sources[0]].tensor.shape().len();
        let is_fused = lead.sources.len() + lead.exports.len() > 2;
        let orders = |side: usize, places: &Places| {
            places.iter().map(|&at| self.sides[side][at]).permutations(places.len()).collect_vec()
        };
        let (source_orders, export_orders) = (orders(0, &lead.sources), orders(1, &lead.exports));
        let shapes = itertools::iproduct!(
            [false, true].into_iter().take(if rank >= 2 { 2 } else { 1 }),
            0..if is_fused { rank } else { 1 }
        );
        let fitting = itertools::iproduct!(shapes, &source_orders, &export_orders).filter_map(
            |((transpose, axis), sources, exports)| {
                let arrangement = Arrangement { transpose, axis: axis as i64 };
                let tensors: SmallVec<[&Tensor; 4]> = sources.iter().map(|loose| loose.tensor).collect();
                let shapes: SmallVec<[&[u64]; 4]> = exports.iter().map(|loose| loose.tensor.shape()).collect();
                let expected = arrangement
                    .apply(&tensors, &shapes)
                    .ok()
                    .filter(|made| made.iter().map(Tensor::shape).eq(shapes.iter().copied()))?;
                let claims = expected
                    .into_iter()
                    .zip(exports)
                    .map(|(expected, loose)| Claim::agrees(expected, loose.tensor.clone(), Tolerance::UP_TO_A_CAST));
                let names = |side: &[Loose<'m>]| side.iter().map(|loose| loose.name).collect();
                Some((Match { sources: names(sources), exports: names(exports), arrangement }, claims.collect()))
            },
        );
        fitting.collect()
    }
}

/// The prints of some parts, and of every two of them.
struct PartSums {
    parts: Vec<(usize, Print)>,
    pairs: HashMap<Print, [usize; 2]>,
}

impl PartSums {
    fn of(parts: Vec<(usize, Print)>) -> Self {
        let pairs = parts.iter().array_combinations().map(|[a, b]| (a.1 + b.1, [a.0, b.0])).collect();
        Self { parts, pairs }
    }

    fn making(&self, whole: Print) -> Option<Places> {
        let none = [(Places::new(), Print::default())].into_iter();
        let one = self.parts.iter().map(|&(at, print)| (smallvec![at], print));
        let few = &self.parts[..if self.parts.len() <= LARGEST_GROUP_FOR_FOUR_PARTS { self.parts.len() } else { 0 }];
        let two = few.iter().array_combinations().map(|[a, b]| (smallvec![a.0, b.0], a.1 + b.1));
        none.chain(one).chain(two).find_map(|(mut places, print): (Places, Print)| {
            places.extend(*self.pairs.get(&(whole - print))?);
            places.sort_unstable();
            places.iter().all_unique().then_some(places)
        })
    }
}
