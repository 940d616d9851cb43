//! From an address to a file or a folder: on disk, on the web, on the Hugging Face Hub or in S3. Knows no formats.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

mod bucket;
mod endpoint;
mod http;
mod hub;
mod locator;
#[cfg(feature = "s3")]
mod s3;

pub use endpoint::Endpoint;
pub use hub::{HubFile, PullRequest, Snapshot};
pub use locator::{Locator, without_secrets};
