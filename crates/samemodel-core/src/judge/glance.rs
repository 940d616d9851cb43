//! What a few values tell of pairs that another machine judges.

use itertools::Itertools;

use super::outcome;
use super::suspect::Suspect;
use crate::fault::Result;
use crate::measure::{Claim, Meter, Tolerance};
use crate::pairing::Pair;
use crate::report::Cause;

const SAMPLE_ELEMENTS: u64 = 256;
/// Fewer, since each lies in another row of the source.
const TRANSPOSED_SAMPLE_ELEMENTS: u64 = 8;

/// `true` is certain, and `false` is not.
pub fn any_plainly_fails(pairs: &[Pair], tolerance: Tolerance, meter: &Meter) -> Result<bool> {
    let comparisons = pairs.iter().filter_map(|pair| outcome::comparison(pair, tolerance));
    let plain = comparisons.filter(|it| it.slack.is_none() && it.expected.encoding.or(it.actual.encoding).is_none());
    let claims =
        plain.map(|it| Claim::agrees(it.expected.clone(), it.actual.clone(), it.tolerance).sampled(SAMPLE_ELEMENTS));
    Ok(meter.prove(&claims.collect_vec())?.contains(&false))
}

/// Those of `among` that could get the cause `transposed`. None that does is left out.
pub fn possibly_transposed(
    pairs: &[Pair],
    among: impl Iterator<Item = usize>,
    tolerance: Tolerance,
    meter: &Meter,
) -> Result<Vec<usize>> {
    let claims_on = |at: usize| {
        let tensors = outcome::tensors(&pairs[at]);
        let suspect =
            tensors.map(|(expected, actual)| Suspect { expected, actual, difference: None, adjustment: None });
        let hypotheses = suspect.into_iter().flat_map(move |suspect| suspect.hypotheses(tolerance));
        let transposed = hypotheses.filter(|hypothesis| hypothesis.cause == Some(Cause::Transposed));
        transposed.map(move |hypothesis| (at, hypothesis.claim.sampled(TRANSPOSED_SAMPLE_ELEMENTS)))
    };
    let (places, claims): (Vec<_>, Vec<_>) = among.flat_map(claims_on).unzip();
    Ok(places.into_iter().zip(meter.prove(&claims)?).filter(|(_, holds)| *holds).map(|(at, _)| at).dedup().collect())
}
