//! Streams tensors through kernels on all cores. Knows no formats, names or policy.
//!
//! [`Meter`] is the only way in which any other stage learns about values.

mod claim;
mod copy;
mod difference;
mod error_bound;
mod figures;
mod fingerprint;
mod kernel;
mod profile;
#[cfg(test)]
mod properties;
mod quantized;
mod sampled_claims;
mod scale_audit;
mod sha256;
mod shared_comparison;
mod steps;
mod sweep;
mod tiling;
mod unordered_hash;

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

pub use claim::{Claim, Relation};
pub use difference::{Comparison, Difference, Tolerance};
pub use profile::{Profile, Survey};
pub use quantized::Excess;
pub use sampled_claims::SampledClaims;
pub use shared_comparison::{Reading, Share};
pub use sweep::in_order;
pub use unordered_hash::UnorderedHash;

use crate::model::{Dtype, Number, Region, Tensor};

pub struct Meter {
    progress: Progress,
    sampled_claims: Option<SampledClaims>,
}

impl Meter {
    pub fn new(progress: Progress) -> Self {
        Self { progress, sampled_claims: None }
    }

    /// Runs `work` with a meter whose `prove` only samples large claims, and returns the claims that it accepted.
    pub fn on_samples<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<(T, SampledClaims)> {
        let meter = Self { progress: self.progress.clone(), sampled_claims: Some(SampledClaims::default()) };
        Ok((work(&meter)?, meter.sampled_claims.unwrap_or_default()))
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Reads every element of each comparison, unless one side is a known copy of the other.
    pub fn differences(&self, comparisons: &[Comparison]) -> Result<Vec<Difference>> {
        difference::measure(comparisons, &self.progress)
    }

    /// Reads one share of a comparison whose other shares are read elsewhere.
    pub fn share(&self, comparison: &Comparison, share: &Share) -> Result<Reading> {
        shared_comparison::measure(comparison, share, &self.progress)
    }

    /// Whether each claim is true of every element. A false one stops at its first counterexample.
    pub fn prove(&self, claims: &[Claim]) -> Result<Vec<bool>> {
        match &self.sampled_claims {
            Some(sampled_claims) => sampled_claims.guess(claims, &self.progress),
            None => claim::prove(claims, &self.progress),
        }
    }

    /// The unordered hash of each tensor's values, first rounded to the given dtype.
    pub fn unordered_hashes(&self, tensors: &[(Tensor, Dtype)]) -> Result<Vec<UnorderedHash>> {
        sweep::run(tensors, &self.progress)
    }

    pub fn profiles(&self, surveys: &[Survey]) -> Result<Vec<Profile>> {
        sweep::run(surveys, &self.progress)
    }

    /// The BLAKE3 hash of each tensor's row-major bytes.
    pub fn hashes(&self, tensors: &[&Tensor]) -> Result<Vec<blake3::Hash>> {
        fingerprint::measure(tensors, &self.progress)
    }

    /// Gives `sink` the row-major bytes of `tensors`, each with its offset among them all.
    pub fn copy(&self, tensors: &[&Tensor], sink: copy::Sink) -> Result<()> {
        copy::run(tensors, sink, &self.progress)
    }

    /// The SHA-256 of each file, in hex. A file whose store publishes one is not read.
    pub fn sha256s(&self, files: &[Bytes]) -> Result<Vec<String>> {
        sha256::measure(files, &self.progress)
    }

    /// The value of a tensor without axes.
    pub fn scalar(&self, tensor: &Tensor) -> Result<Option<Number>> {
        let value = || Ok(tensor.dtype.number(&tensor.read_buffer(&Region::whole(&[]))?));
        tensor.shape().is_empty().then(value).transpose()
    }

    /// The CRC-32 of each blob.
    pub fn checksums(&self, blobs: &[Bytes]) -> Result<Vec<u32>> {
        let tensors: Vec<_> = blobs.iter().map(Tensor::of_bytes).collect::<Result<_>>()?;
        let surveys: Vec<_> = tensors.iter().map(|tensor| Survey { tensor, moments: false, checksum: true }).collect();
        Ok(self.profiles(&surveys)?.iter().map(Profile::checksum).collect())
    }
}
