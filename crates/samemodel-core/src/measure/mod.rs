//! Streams tensors through kernels on all cores. Knows no formats, names or policy.
//!
//! [`Meter`] is the only way in which any other stage learns about values.

mod claim;
mod difference;
mod fingerprint;
mod kernel;
mod presumption;
mod print;
mod profile;
#[cfg(test)]
mod properties;
mod quantized;
mod reach;
mod sha256;
mod stretch;
mod sweep;
mod tiling;

pub use claim::{Claim, Relation};
pub use difference::{Comparison, Difference, Tolerance};
pub use presumption::Presumptions;
pub use print::Print;
pub use profile::{Profile, Survey};
pub use quantized::Excess;
pub use stretch::{Reading, Stretch};

use crate::bytes::Bytes;
use crate::fault::Result;
use crate::model::{Dtype, Number, Region, Tensor};
use crate::progress::Progress;

pub struct Meter {
    progress: Progress,
    presumptions: Option<Presumptions>,
}

impl Meter {
    pub fn new(progress: Progress) -> Self {
        Self { progress, presumptions: None }
    }

    /// Runs `work` with a meter whose `prove` only samples large claims, and returns those that it took as true.
    pub fn presuming<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<(T, Presumptions)> {
        let meter = Self { progress: self.progress.clone(), presumptions: Some(Presumptions::default()) };
        Ok((work(&meter)?, meter.presumptions.unwrap_or_default()))
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Reads every element of each comparison, unless one side is a known copy of the other.
    pub fn differences(&self, comparisons: &[Comparison]) -> Result<Vec<Difference>> {
        difference::measure(comparisons, &self.progress)
    }

    /// Reads one stretch of a comparison whose other stretches are read elsewhere.
    pub fn stretch(&self, comparison: &Comparison, stretch: &Stretch) -> Result<Reading> {
        stretch::measure(comparison, stretch, &self.progress)
    }

    /// Whether each claim is true of every element. A false one stops at its first counterexample.
    pub fn prove(&self, claims: &[Claim]) -> Result<Vec<bool>> {
        match &self.presumptions {
            Some(presumptions) => presumptions.guess(claims, &self.progress),
            None => claim::prove(claims, &self.progress),
        }
    }

    /// The print of each tensor's values, first rounded to the dtype beside it.
    pub fn prints(&self, tensors: &[(Tensor, Dtype)]) -> Result<Vec<Print>> {
        sweep::run(tensors, &self.progress)
    }

    pub fn profiles(&self, surveys: &[Survey]) -> Result<Vec<Profile>> {
        sweep::run(surveys, &self.progress)
    }

    /// The BLAKE3 hash of each tensor's row-major bytes.
    pub fn hashes(&self, tensors: &[&Tensor]) -> Result<Vec<blake3::Hash>> {
        fingerprint::measure(tensors, &self.progress)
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
