//! Finds the source tensor that a quantised tensor was made from, by comparing signs, which mostly survive.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Claim, Tolerance};
use samemodel_tensor::model::{Region, Tensor};

use super::hypotheses::Hypothesis;
use super::origins::{MOST_TRIED, sample};
use super::outcome::{self, Outcome};
use crate::pairing::Pair;
use crate::report::Cause;

/// Bit masks of which sampled values are positive and which are negative.
#[derive(Clone, Copy)]
struct Signs([u128; 2]);

impl Signs {
    fn of(tensor: &Tensor) -> Result<Self> {
        let sample = sample(tensor);
        let values = sample.read_f64(&Region::whole(sample.shape()))?;
        let mask =
            |sign: f64| values.iter().take(128).fold(0, |mask, value| mask << 1 | u128::from(value * sign > 0.0));
        Ok(Self([1.0, -1.0].map(mask)))
    }

    /// The number of these signs that differ in `other`, if clearly fewer than by chance.
    fn distance(self, Self([up, down]): Self) -> Option<u32> {
        let Self([above, below]) = self;
        Some((above & !up | below & !down).count_ones()).filter(|misses| 4 * misses < (above | below).count_ones())
    }
}

/// For each outcome with a quantised export, the other pairs whose source it may have been made from.
pub fn hypotheses(open: &[&mut Outcome], pairs: &[Pair]) -> Result<Vec<Vec<Hypothesis>>> {
    let mut by_shape: HashMap<&[u64], Vec<(&Pair, &Tensor, Signs)>> = HashMap::default();
    let mut found = Vec::new();
    for outcome in open {
        let is_quantized = |actual: &&Tensor| actual.quantization.is_some() && actual.elements() > 1;
        let Some(actual) = outcome.tensors().map(|(_, actual)| actual).filter(is_quantized) else {
            found.push(Vec::new());
            continue;
        };
        if !by_shape.contains_key(actual.shape()) {
            let all = pairs.iter().filter_map(|pair| Some((pair, outcome::tensors(pair)?.0)));
            let alike = all.filter(|(_, expected)| expected.lines_up_with(actual));
            by_shape
                .insert(actual.shape(), alike.map(|(pair, it)| Ok((pair, it, Signs::of(it)?))).collect::<Result<_>>()?);
        }
        let signs = Signs::of(actual)?;
        let others = by_shape[actual.shape()].iter().filter(|(pair, ..)| !std::ptr::eq(*pair, outcome.pair));
        let near =
            others.filter_map(|&(pair, expected, theirs)| Some((signs.distance(theirs)?, pair.export?, expected)));
        let hypothesis = |(_, name, expected): (u32, &str, &Tensor)| Hypothesis {
            cause: Some(Cause::Swapped),
            remark: format!("holds what {name} should be"),
            claim: Claim::agrees(expected.clone(), actual.clone(), Tolerance::UP_TO_A_CAST),
        };
        found.push(near.sorted_by_key(|(distance, ..)| *distance).take(MOST_TRIED).map(hypothesis).collect());
    }
    Ok(found)
}
