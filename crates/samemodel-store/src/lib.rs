//! From an address to a file or a folder: on disk, on the web, on the Hugging Face Hub or in a bucket. Knows no formats.

#![expect(missing_docs, reason = "only the crates of this workspace use it")]

mod bucket_address;
#[cfg(feature = "buckets")]
mod buckets;
mod endpoint;
mod http;
mod hub;
mod locator;

pub use endpoint::Endpoint;
pub use hub::{HubFile, PullRequest, Snapshot};
pub use locator::{Locator, without_secrets};
