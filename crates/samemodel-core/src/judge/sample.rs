//! Samples pairs that belong to other parts.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};

use super::hypotheses::Mismatch;
use super::outcome;
use crate::pairing::Pair;
use crate::report::Cause;

const SAMPLE_ELEMENTS: u64 = 256;
/// Fewer elements, since each is in a different row of the source.
const TRANSPOSED_SAMPLE_ELEMENTS: u64 = 8;

/// `true` is certain. `false` means only that the samples show no failure.
pub fn any_plainly_fails(pairs: &[Pair], tolerance: Tolerance, meter: &Meter) -> Result<bool> {
    let comparisons = pairs.iter().filter_map(|pair| outcome::comparison(pair, tolerance));
    let plain = comparisons.filter(|it| it.slack.is_none() && it.expected.encoding.or(it.actual.encoding).is_none());
    let claims =
        plain.map(|it| Claim::agrees(it.expected.clone(), it.actual.clone(), it.tolerance).sampled(SAMPLE_ELEMENTS));
    Ok(meter.prove(&claims.collect_vec())?.contains(&false))
}

/// The pairs in `among` that may be transposed. There are no false negatives.
pub fn possibly_transposed(
    pairs: &[Pair],
    among: impl Iterator<Item = usize>,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<Vec<usize>> {
    let claims_on = |at: usize| {
        let tensors = outcome::tensors(&pairs[at]);
        let hypothesis =
            tensors.map(|(expected, actual)| Mismatch { expected, actual, difference: None, adjustment: None });
        let hypotheses = hypothesis.into_iter().flat_map(move |hypothesis| hypothesis.hypotheses(tolerance));
        let transposed = hypotheses.filter(|hypothesis| hypothesis.cause == Some(Cause::Transposed));
        transposed.map(move |hypothesis| (at, hypothesis.claim.sampled(TRANSPOSED_SAMPLE_ELEMENTS)))
    };
    let (places, claims): (Vec<_>, Vec<_>) = among.flat_map(claims_on).unzip();
    Ok(places.into_iter().zip(meter.prove(&claims)?).filter(|(_, holds)| *holds).map(|(at, _)| at).dedup().collect())
}
