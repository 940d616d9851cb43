//! The fifth stage: streams tensors through kernels on all cores. Knows no formats, names or policy.
//!
//! [`Meter`] is the only way in which any other stage learns about values.

mod checksum;
mod claim;
mod difference;
mod kernel;
mod print;
mod profile;
#[cfg(test)]
mod properties;
mod sweep;
mod tiling;

pub use claim::{Claim, Relation};
pub use difference::{Comparison, Difference, Sums, Tolerance};
pub use print::Print;
pub use profile::Profile;

use crate::bytes::Bytes;
use crate::fault::Result;
use crate::model::{Dtype, Tensor};
use crate::progress::Progress;

pub struct Meter {
    progress: Progress,
}

impl Meter {
    pub fn new(progress: Progress) -> Self {
        Self { progress }
    }

    /// Reads every element of each comparison.
    pub fn differences(&self, comparisons: &[Comparison]) -> Result<Vec<Difference>> {
        difference::measure(comparisons, &self.progress)
    }

    /// Whether each claim is true of every element. A false one stops at its first counterexample.
    pub fn prove(&self, claims: &[Claim]) -> Result<Vec<bool>> {
        claim::prove(claims, &self.progress)
    }

    /// The print of each tensor's values, first rounded to the dtype beside it.
    pub fn prints(&self, tensors: &[(Tensor, Dtype)]) -> Result<Vec<Print>> {
        print::measure(tensors, &self.progress)
    }

    /// Without `moments`, only the counts of zeros, NaNs and infinities are gathered, which is faster.
    pub fn profiles(&self, tensors: &[&Tensor], moments: bool) -> Result<Vec<Profile>> {
        profile::measure(tensors, moments, &self.progress)
    }

    /// The CRC-32 of each blob.
    pub fn checksums(&self, blobs: &[Bytes]) -> Result<Vec<u32>> {
        checksum::measure(blobs, &self.progress)
    }
}
