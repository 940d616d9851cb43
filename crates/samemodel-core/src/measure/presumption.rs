//! Claims that are taken as true on a sample, for several machines to prove between them afterwards.

use std::sync::{Mutex, PoisonError};

use super::claim::{self, Claim, Relation};
use crate::fault::Result;
use crate::model::Region;
use crate::progress::Progress;

/// A claim on no more elements than this is proved outright.
const SAMPLE_ELEMENTS: u64 = 4096;

#[derive(Default)]
pub struct Presumptions(Mutex<Vec<Claim>>);

impl Presumptions {
    /// `false` is certain. `true` is so only once every share is [`Self::share`]d out and proved.
    pub(super) fn guess(&self, claims: &[Claim], progress: &Progress) -> Result<Vec<bool>> {
        let is_large = |claim: &Claim| {
            matches!(claim.relation, Relation::Agrees(_))
                && claim.is_testable()
                && claim.actual.quantization.is_none()
                && claim.actual.elements() > SAMPLE_ELEMENTS
        };
        let sampled = |claim: &Claim| if is_large(claim) { claim.sampled(SAMPLE_ELEMENTS) } else { claim.clone() };
        let truths = claim::prove(&claims.iter().map(sampled).collect::<Vec<_>>(), progress)?;
        let presumed = claims.iter().zip(&truths).filter(|(claim, holds)| **holds && is_large(claim));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(presumed.map(|(claim, _)| claim.clone()));
        Ok(truths)
    }

    /// Share number `index` of `count`, from 0. It holds a slice of each claim, so their order does not matter.
    pub fn share(self, index: u64, count: u64) -> Vec<Claim> {
        let slice = |claim: &Claim| {
            let (shape, axes) = (claim.actual.shape(), claim.actual.axes_by_cost());
            // The dearest axis leaves the longest runs, if it is long enough to be shared evenly.
            let axis = axes.into_iter().max_by_key(|&axis| shape[axis].min(8 * count)).unwrap_or_default();
            let [start, end] =
                [index, index + 1].map(|at| (u128::from(shape[axis]) * u128::from(at) / u128::from(count)) as u64);
            let mut region = Region::whole(shape);
            (region.start[axis], region.extent[axis]) = (start, end - start);
            claim.within(&region)
        };
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).iter().map(slice).collect()
    }
}
