//! From what the user wrote to a place in some store.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use samemodel_base::bytes::{Place, local};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use url::Url;

use super::bucket_address::{BucketAddress, Provider};
use super::http::{self, Client, Settings};
use super::hub::{self, Address, PullRequest};

/// One for each command, so that its locations share connections and a cache.
pub struct Locator {
    use_token: bool,
    hashes_cache: bool,
    progress: Progress,
    /// Local work never looks at the Hub's settings.
    client: OnceLock<Result<Arc<Client>>>,
}

impl Locator {
    pub fn new(use_token: bool, progress: &Progress) -> Self {
        Self { use_token, hashes_cache: true, progress: progress.clone(), client: OnceLock::new() }
    }

    /// For a job that vouches for nothing, and so need not hash the files in the Hub's cache.
    pub fn for_listing(self) -> Self {
        Self { hashes_cache: false, ..self }
    }

    fn client(&self) -> Result<Arc<Client>> {
        let connect = |mut settings: Settings| {
            settings.hashes_cache = self.hashes_cache;
            Client::new(settings, self.progress.clone()).map(Arc::new)
        };
        self.client.get_or_init(|| Settings::from_environment(self.use_token).and_then(connect)).clone()
    }

    pub fn locate(&self, location: &Path) -> Result<Place> {
        let text = location.to_str().unwrap_or_default();
        match text.split_once("://") {
            Some(("hf", rest)) => {
                let message = || format!("{text} is not of the form hf://owner/name[@revision][/path].");
                hub::locate(&self.client()?, Address::parse(rest).ok_or_else(|| Fault::error(Code::Usage, message()))?)
            }
            Some(("https" | "http", _)) => {
                let url =
                    Url::parse(text).map_err(|why| Fault::error(Code::Usage, format!("Not a web address: {why}.")))?;
                if let Some(address) = BucketAddress::of_url(&url).filter(|_| cfg!(feature = "buckets")) {
                    return self.locate_in_bucket(&address);
                }
                let client = self.client()?;
                match Address::of_url(&url, &client.settings) {
                    Some(address) => hub::locate(&client, address),
                    None => http::locate(&client, url),
                }
            }
            Some((scheme, rest)) if let Some(provider) = Provider::of_scheme(scheme) => {
                let advice = "Credentials go in the environment or a profile.";
                let message = format!("Such an address has the form {scheme}://bucket/key. {advice}");
                self.locate_in_bucket(&BucketAddress::parse(provider, rest).ok_or(Fault::error(Code::Usage, message))?)
            }
            _ => local::locate(location),
        }
    }

    #[cfg(feature = "buckets")]
    fn locate_in_bucket(&self, address: &BucketAddress) -> Result<Place> {
        crate::buckets::locate(address, &self.progress)
    }

    #[cfg(not(feature = "buckets"))]
    fn locate_in_bucket(&self, _: &BucketAddress) -> Result<Place> {
        Err(Fault::error(Code::Unsupported, "This build lacks the Cargo feature `buckets`."))
    }

    pub fn pull_request(&self, repository_or_url: &str, number: Option<u64>) -> Result<PullRequest> {
        PullRequest::fetch(&self.client()?, repository_or_url, number)
    }
}

/// A location as a report may show it.
pub fn without_secrets(location: &Path) -> String {
    let text = location.display().to_string();
    if let Some((scheme, address)) = text.split_once("://")
        && let Some(provider) = Provider::of_scheme(scheme)
    {
        return provider.name_of(address);
    }
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "https" | "http"));
    url.map_or(text, |url| http::name_of(&url))
}
