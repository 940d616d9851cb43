//! Accepts claims provisionally from a sample, so that several machines can split the full check afterwards.

use std::sync::{Mutex, PoisonError};

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

use super::claim::{self, Claim, Relation};
use crate::model::Region;

/// A claim on no more elements than this is proved outright.
const SAMPLE_ELEMENTS: u64 = 4096;

#[derive(Default)]
pub struct SampledClaims(Mutex<Vec<Claim>>);

impl SampledClaims {
    /// `false` is certain. `true` is certain only after every [`Self::share`] has been proved.
    pub(super) fn guess(&self, claims: &[Claim], progress: &Progress) -> Result<Vec<bool>> {
        let is_large = |claim: &Claim| {
            matches!(claim.relation, Relation::Agrees(_))
                && claim.is_testable()
                && claim.actual.quantization.is_none()
                && claim.actual.elements() > SAMPLE_ELEMENTS
        };
        let sampled = |claim: &Claim| if is_large(claim) { claim.sampled(SAMPLE_ELEMENTS) } else { claim.clone() };
        let truths = claim::prove(&claims.iter().map(sampled).collect::<Vec<_>>(), progress)?;
        let sampled = claims.iter().zip(&truths).filter(|(claim, holds)| **holds && is_large(claim));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(sampled.map(|(claim, _)| claim.clone()));
        Ok(truths)
    }

    /// Share number `index` of `count`, from 0. It holds a slice of each claim, so their order does not matter.
    pub fn share(self, index: u64, count: u64) -> Vec<Claim> {
        let slice = |claim: &Claim| {
            let (shape, axes) = (claim.actual.shape(), claim.actual.axes_by_cost());
            // Splitting the outermost stored axis leaves the longest contiguous runs, if it is long enough to split
            // evenly.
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
