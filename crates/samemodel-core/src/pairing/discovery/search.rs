//! Matches tensors by unordered hash, which is invariant under a transpose and additive over a split.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Claim, Meter, Tolerance, UnorderedHash};
use samemodel_tensor::model::{Dtype, Tensor};
use smallvec::{SmallVec, smallvec};

use super::known_layouts::{self, KnownLayout};
use super::{CLAIMS_AT_ONCE, Match, Unpaired, neighbours};
use crate::mapping::{Arrangement, Op};
use crate::report::Finding;
use crate::settings::Config;

/// Sums of two parts are tabled, so the work grows with the square of a group's size.
const LARGEST_GROUP: usize = 400;
const LARGEST_GROUP_FOR_FOUR_PARTS: usize = 48;

/// Keras and Flax put the channels of a convolution last, and PyTorch first. A depthwise one has them the other way round.
const CONVOLUTIONS: [&[i64]; 7] =
    [&[2, 1, 0], &[3, 2, 0, 1], &[2, 3, 0, 1], &[2, 3, 1, 0], &[4, 3, 0, 1, 2], &[3, 4, 0, 1, 2], &[2, 3, 4, 1, 0]];

type Places = SmallVec<[usize; 1]>;

/// Indices into the unpaired sources and exports.
pub struct Candidate {
    pub sources: Places,
    pub exports: Places,
}

/// The search's state: which tensors of each side are still unmatched.
pub struct Pool<'a, 'm> {
    pub sides: [&'a [Unpaired<'m>]; 2],
    pub is_open: [Vec<bool>; 2],
    pub matches: Vec<Match<'m>>,
    /// Findings on tensors that hold the source's values, but not in the known required layout.
    misfits: Vec<Finding>,
    config: Option<&'a Config>,
    meter: &'a Meter,
}

/// `config` tells how many heads there are.
pub fn by_content<'m>(
    sources: &[Unpaired<'m>],
    exports: &[Unpaired<'m>],
    config: Option<&Config>,
    meter: &Meter,
) -> Result<(Vec<Match<'m>>, Vec<Finding>)> {
    if sources.is_empty() || exports.is_empty() {
        return Ok(Default::default());
    }
    // Keep one name of each set of tied weights; the tie accounts for the others.
    let mut views = HashSet::default();
    let is_first_view = sources.iter().map(|unpaired| {
        unpaired.tensor.identity().is_none_or(|view| views.insert(view)) || exports.len() >= sources.len()
    });
    let mut pool = Pool {
        sides: [sources, exports],
        is_open: [is_first_view.collect(), vec![true; exports.len()]],
        matches: Vec::new(),
        misfits: Vec::new(),
        config,
        meter,
    };
    let export_hashes = meter.unordered_hashes(
        &exports.iter().map(|unpaired| (unpaired.tensor.clone(), unpaired.tensor.dtype)).collect_vec(),
    )?;

    let mut lookalikes = Vec::new();
    for dtype in exports
        .iter()
        .map(|unpaired| unpaired.tensor.dtype)
        .counts()
        .into_iter()
        .sorted_by_key(|&(dtype, count)| (usize::MAX - count, dtype))
        .map(|(dtype, _)| dtype)
    {
        let unordered_hashes = [
            pool.source_hashes(dtype)?,
            pool.open(1).filter(|&at| exports[at].tensor.dtype == dtype).map(|at| (at, export_hashes[at])).collect(),
        ];
        let mut by_hash: HashMap<UnorderedHash, [Places; 2]> = HashMap::default();
        for (side, unordered_hashes) in unordered_hashes.iter().enumerate() {
            unordered_hashes.iter().for_each(|&(at, hash)| by_hash.entry(hash).or_default()[side].push(at));
        }
        let is_unique = |hash: &UnorderedHash| by_hash[hash].iter().all(|places| places.len() <= 1);
        let candidates = unordered_hashes[0]
            .iter()
            .map(|(_, hash)| &by_hash[hash])
            .filter(|[sources, exports]| sources.len() == 1 && exports.len() == 1);
        pool.settle(
            candidates
                .map(|[sources, exports]| Candidate { sources: sources.clone(), exports: exports.clone() })
                .collect(),
        )?;
        for grouping in [usize::MAX, 1, 0] {
            pool.settle(pool.fusions(&unordered_hashes, grouping, is_unique))?;
        }
        lookalikes.extend(
            by_hash.into_values().filter(|places| {
                places.iter().all(|places| !places.is_empty()) && places[0].len() + places[1].len() > 2
            }),
        );
    }
    lookalikes.sort();
    neighbours::follow_siblings(&mut pool)?;
    neighbours::pair_lookalikes(&mut pool, &lookalikes)?;
    let order: HashMap<_, _> = sources.iter().enumerate().map(|(at, unpaired)| (unpaired.name, at)).collect();
    pool.matches.sort_by_cached_key(|found| order[found.sources[0]]);
    Ok((pool.matches, pool.misfits))
}

impl<'m> Pool<'_, 'm> {
    pub fn open(&self, side: usize) -> impl Iterator<Item = usize> {
        self.is_open[side].iter().positions(|&is_open| is_open)
    }

    /// The unordered hashes that the unmatched sources would have as `dtype`.
    fn source_hashes(&self, dtype: Dtype) -> Result<Vec<(usize, UnorderedHash)>> {
        let could_become = |at: &usize| self.sides[0][*at].tensor.dtype.float().is_some() == dtype.float().is_some();
        let places: Vec<_> = self.open(0).filter(could_become).collect();
        let unordered_hashes = self
            .meter
            .unordered_hashes(&places.iter().map(|&at| (self.sides[0][at].tensor.clone(), dtype)).collect_vec())?;
        Ok(places.into_iter().zip(unordered_hashes).collect())
    }

    /// Tensors whose unordered hash is the sum of two to four on the other side that share its first `numbers` numbers.
    fn fusions(
        &self,
        unordered_hashes: &[Vec<(usize, UnorderedHash)>; 2],
        numbers: usize,
        is_unique: impl Fn(&UnorderedHash) -> bool,
    ) -> Vec<Candidate> {
        let open = (0..2).flat_map(|side| {
            unordered_hashes[side]
                .iter()
                .filter(move |(at, _)| self.is_open[side][*at])
                .map(move |&(at, hash)| (side, at, hash))
        });
        let layer = |&(side, at, _): &(usize, usize, UnorderedHash)| {
            let name = self.sides[side][at].name;
            names::number_spans(name).take(numbers).map(|span| &name[span]).collect::<SmallVec<[_; 4]>>()
        };
        let mut candidates = Vec::new();
        for group in names::group_by(open, layer).into_iter().filter(|group| group.len() <= LARGEST_GROUP) {
            for whole_side in 0..2 {
                let (wholes, parts): (Vec<_>, Vec<_>) = group.iter().partition(|(side, ..)| *side == whole_side);
                let sums = PartSums::of(parts.iter().map(|&(_, at, hash)| (at, hash)).collect());
                for (_, at, hash) in wholes.into_iter().filter(|(.., hash)| is_unique(hash)) {
                    let Some(parts) = sums.making(hash) else { continue };
                    candidates.push(if whole_side == 0 {
                        Candidate { sources: smallvec![at], exports: parts }
                    } else {
                        Candidate { sources: parts, exports: smallvec![at] }
                    });
                }
            }
        }
        candidates
    }

    /// Finds the order, axis and orientation of each candidate. Values are read only where shapes leave a choice.
    pub fn settle(&mut self, candidates: Vec<Candidate>) -> Result<()> {
        candidates.chunks(CLAIMS_AT_ONCE).try_for_each(|candidates| self.settle_some(candidates))
    }

    fn settle_some(&mut self, candidates: &[Candidate]) -> Result<()> {
        let layouts: Vec<_> = candidates.par_iter().map(|candidate| self.known_layout(candidate)).collect();
        let options: Vec<_> =
            candidates.par_iter().zip(&layouts).map(|(it, &layout)| self.arrangements(it, layout)).collect();
        let doubtful = options.iter().zip(&layouts).filter(|(options, layout)| options.len() > 1 || layout.is_some());
        let claims = doubtful.flat_map(|(options, _)| options).flat_map(|(_, claims)| claims.iter().cloned());
        let mut truths = self.meter.prove(&claims.collect_vec())?.into_iter();
        for (candidate, options, layout) in itertools::izip!(candidates, options, layouts) {
            let is_only = options.len() == 1 && layout.is_none();
            let holds = |(_, claims): &(Match, Vec<Claim>)| {
                is_only || truths.by_ref().take(claims.len()).fold(true, |all, holds| all & holds)
            };
            let proved: SmallVec<[_; 1]> = options.into_iter().filter(holds).collect();
            let places = [&candidate.sources, &candidate.exports];
            let is_open = (0..2).all(|side| places[side].iter().all(|&at| self.is_open[side][at]));
            match (proved.into_iter().next(), layout) {
                _ if !is_open => continue,
                (Some((found, _)), _) => self.matches.push(found),
                (None, Some(KnownLayout { reason, .. })) => {
                    let [source, export] = [0, 1].map(|side| self.sides[side][places[side][0]].name);
                    let message = format!("{export} holds values of {source} in the wrong order: {reason}.");
                    self.misfits.push(Finding::different(Code::Layout, message));
                }
                (None, None) => continue,
            }
            (0..2).for_each(|side| places[side].iter().for_each(|&at| self.is_open[side][at] = false));
        }
        Ok(())
    }

    fn known_layout(&self, candidate: &Candidate) -> Option<&'static KnownLayout> {
        let layout =
            known_layouts::of(self.sides[0][candidate.sources[0]].name, self.sides[1][candidate.exports[0]].name);
        layout.filter(|it| !it.steps.is_empty() || it.groups.is_some() && candidate.exports.len() > 1)
    }

    /// The possible group counts of a fused tensor. `None` means that the parts are not interleaved.
    fn groupings(&self, candidate: &Candidate, layout: Option<&KnownLayout>) -> Vec<Option<u64>> {
        let count = |key: &str| self.config?.value(key)?.as_u64();
        match layout.and_then(|layout| layout.groups.as_deref()) {
            Some(key) => count(key).map(Some).into_iter().collect(),
            None if candidate.sources.len() + candidate.exports.len() == 4 => {
                [None, count("num_key_value_heads"), count("num_attention_heads")].into_iter().unique().collect()
            }
            None => vec![None],
        }
    }

    fn arrangements(
        &self,
        candidate: &Candidate,
        layout: Option<&KnownLayout>,
    ) -> SmallVec<[(Match<'m>, Vec<Claim>); 1]> {
        let rank = self.sides[0][candidate.sources[0]].tensor.shape().len();
        let is_fused = candidate.sources.len() + candidate.exports.len() > 2;
        let orders = |side: usize, places: &Places| {
            places.iter().map(|&at| self.sides[side][at]).permutations(places.len()).collect_vec()
        };
        let (source_orders, export_orders) = (orders(0, &candidate.sources), orders(1, &candidate.exports));
        let steps = layout.map(|layout| layout.steps.clone()).unwrap_or_default();
        let turns = [false, true].into_iter().take(if rank >= 2 { 2 } else { 1 }).map(|turn| (turn, steps.clone()));
        let convolutions = CONVOLUTIONS.iter().filter(|axes| axes.len() == rank && !is_fused && layout.is_none());
        let shapes = itertools::iproduct!(
            turns.chain(convolutions.map(|axes| (false, vec![Op::Permute(axes.to_vec())]))),
            0..if is_fused { rank } else { 1 },
            self.groupings(candidate, layout)
        );
        let fitting = itertools::iproduct!(shapes, &source_orders, &export_orders).filter_map(
            |(((transpose, steps), axis, groups), sources, exports)| {
                let arrangement = Arrangement { transpose, steps, groups, ..Arrangement::along(axis as i64) };
                let tensors: SmallVec<[&Tensor; 4]> = sources.iter().map(|unpaired| unpaired.tensor).collect();
                let shapes: SmallVec<[&[u64]; 4]> = exports.iter().map(|unpaired| unpaired.tensor.shape()).collect();
                let expected = arrangement
                    .apply(&tensors, &shapes)
                    .ok()
                    .filter(|made| made.iter().map(Tensor::shape).eq(shapes.iter().copied()))?;
                let claims = expected.into_iter().zip(exports).map(|(expected, unpaired)| {
                    Claim::agrees(expected, unpaired.tensor.clone(), Tolerance::UP_TO_A_CAST)
                });
                let names = |side: &[Unpaired<'m>]| side.iter().map(|unpaired| unpaired.name).collect();
                Some((Match { sources: names(sources), exports: names(exports), arrangement }, claims.collect()))
            },
        );
        fitting.collect()
    }
}

/// The unordered hashes of some parts, and their pairwise sums.
struct PartSums {
    parts: Vec<(usize, UnorderedHash)>,
    pairs: HashMap<UnorderedHash, [usize; 2]>,
}

impl PartSums {
    fn of(parts: Vec<(usize, UnorderedHash)>) -> Self {
        let pairs = parts.iter().array_combinations().map(|[a, b]| (a.1 + b.1, [a.0, b.0])).collect();
        Self { parts, pairs }
    }

    fn making(&self, whole: UnorderedHash) -> Option<Places> {
        let none = [(Places::new(), UnorderedHash::default())].into_iter();
        let one = self.parts.iter().map(|&(at, hash)| (smallvec![at], hash));
        let few = &self.parts[..if self.parts.len() <= LARGEST_GROUP_FOR_FOUR_PARTS { self.parts.len() } else { 0 }];
        let two = few.iter().array_combinations().map(|[a, b]| (smallvec![a.0, b.0], a.1 + b.1));
        none.chain(one).chain(two).find_map(|(mut places, hash): (Places, UnorderedHash)| {
            places.extend(*self.pairs.get(&(whole - hash))?);
            places.sort_unstable();
            places.iter().all_unique().then_some(places)
        })
    }
}
