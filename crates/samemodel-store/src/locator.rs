//! From what the user wrote to a place in some store.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use samemodel_base::bytes::{Place, local};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use url::Url;

use super::bucket::s3_name;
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
            Arc::new(Client::new(settings, self.progress.clone()))
        };
        self.client.get_or_init(|| Settings::from_environment(self.use_token).map(connect)).clone()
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
                let client = self.client()?;
                match Address::of_url(&url, &client.settings) {
                    Some(address) => hub::locate(&client, address),
                    None => http::locate(&client, url),
                }
            }
            #[cfg(feature = "s3")]
            Some(("s3", rest)) => crate::s3::locate(rest, &self.progress),
            #[cfg(not(feature = "s3"))]
            Some(("s3", _)) => Err(Fault::error(Code::Unsupported, "This build lacks the Cargo feature `s3`.")),
            _ => local::locate(location),
        }
    }

    pub fn pull_request(&self, repository_or_url: &str, number: Option<u64>) -> Result<PullRequest> {
        PullRequest::fetch(&self.client()?, repository_or_url, number)
    }
}

/// A location as a report may show it.
pub fn without_secrets(location: &Path) -> String {
    let text = location.display().to_string();
    if let Some(address) = text.strip_prefix("s3://") {
        return s3_name(address);
    }
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "https" | "http"));
    url.map_or(text, |url| http::name_of(&url))
}
