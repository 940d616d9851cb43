//! Finds the source tensor that a mismatched export tensor equals, without comparing all pairs.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Dtype, Model, Region, Tensor};

use super::hypotheses::Hypothesis;
use super::outcome::Outcome;
use crate::pairing::{Expected, Pair, Work};
use crate::report::Cause;

const SAMPLE_ELEMENTS: u64 = 256;
pub const MOST_TRIED: usize = 4;

pub fn sample(tensor: &Tensor) -> Tensor {
    tensor.window(&Region::middle(tensor.shape(), SAMPLE_ELEMENTS))
}

/// The possible origins of a tensor: source tensors as stored, or as a pair rearranges them.
#[derive(Clone, Copy)]
pub struct Origins<'a> {
    pub source: &'a Model,
    pub pairs: &'a [Pair<'a>],
}

impl Origins<'_> {
    /// For each outcome, the source tensors of its shape whose sample agrees.
    pub fn hypotheses(self, open: &[&mut Outcome], meter: &Meter) -> Result<Vec<Vec<Hypothesis>>> {
        // Single numbers are equal by chance too often to count as evidence.
        let actuals = || {
            open.iter()
                .map(|outcome| outcome.tensors().map(|(_, actual)| actual).filter(|actual| actual.elements() > 1))
        };
        let kinds: HashSet<(&[u64], Dtype)> =
            actuals().flatten().map(|actual| (actual.shape(), actual.dtype)).collect();
        let dtypes: Vec<_> = kinds.iter().map(|(_, dtype)| *dtype).sorted().dedup().collect();

        let in_rule_terms = self.pairs.iter().filter(|_| !kinds.is_empty()).filter_map(|pair| {
            let Work::Compare { expected, .. } = &pair.work else { return None };
            let arranged = expected.value().tensor().filter(|_| !matches!(expected, Expected::AsStored(_)))?;
            Some((format!("what {} should be", pair.export?), arranged))
        });
        let stored = self
            .source
            .tensors()
            .filter(|(_, tensor)| dtypes.iter().any(|&dtype| kinds.contains(&(tensor.shape(), dtype))));
        let known = stored
            .map(|(name, tensor)| (format!("the source's {name}"), tensor))
            .chain(in_rule_terms)
            .filter(|(_, tensor)| tensor.is_readable());
        let known: Vec<_> = known
            .cartesian_product(dtypes.iter().copied())
            .filter(|((_, tensor), dtype)| kinds.contains(&(tensor.shape(), *dtype)))
            .collect();

        let samples = known.iter().map(|((_, tensor), dtype)| (sample(tensor), *dtype));
        let samples: Vec<_> = samples.chain(actuals().flatten().map(|actual| (sample(actual), actual.dtype))).collect();
        let mut unordered_hashes = meter.unordered_hashes(&samples)?.into_iter();
        let mut by_hash: HashMap<_, Vec<_>> = HashMap::default();
        for ((origin, dtype), hash) in known.iter().zip(unordered_hashes.by_ref()) {
            by_hash.entry((origin.1.shape(), *dtype, hash)).or_default().push(origin);
        }
        let for_one = |(outcome, actual): (&&mut Outcome, Option<&Tensor>)| {
            let Some(((expected, actual), hash)) =
                actual.and(outcome.tensors()).zip(actual.and_then(|_| unordered_hashes.next()))
            else {
                return Vec::new();
            };
            let origins = by_hash.get(&(actual.shape(), actual.dtype, hash)).into_iter().flatten();
            let hypothesis = |(description, origin): &(String, &Tensor)| Hypothesis {
                cause: Some(Cause::Swapped),
                remark: format!("holds {description}"),
                claim: Claim::agrees((*origin).clone(), actual.clone(), Tolerance::UP_TO_A_CAST),
            };
            origins
                .filter(|(_, origin)| !std::ptr::eq(*origin, expected) && !std::ptr::eq(*origin, actual))
                .take(MOST_TRIED)
                .map(|origin| hypothesis(origin))
                .collect()
        };
        Ok(open.iter().zip(actuals()).map(for_one).collect())
    }
}
