//! From what the user wrote to a place in some store.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use url::Url;

use super::http::{self, Client};
use super::hub::{self, Address, PullRequest, Settings};
use super::{Place, local, s3};
use crate::fault::{Fault, Result};
use crate::progress::Progress;

/// One for each command, so that its locations share connections and a cache.
pub struct Locator {
    use_token: bool,
    progress: Progress,
    /// Local work never looks at the Hub's settings.
    client: OnceLock<Result<Arc<Client>>>,
}

impl Locator {
    pub fn new(use_token: bool, progress: &Progress) -> Self {
        Self { use_token, progress: progress.clone(), client: OnceLock::new() }
    }

    fn client(&self) -> Result<Arc<Client>> {
        let connect = |settings| Arc::new(Client::new(settings, self.progress.clone()));
        self.client.get_or_init(|| Settings::from_environment(self.use_token).map(connect)).clone()
    }

    pub fn locate(&self, location: &Path) -> Result<Place> {
        let text = location.to_str().unwrap_or_default();
        match text.split_once("://") {
            Some(("hf", rest)) => {
                let message = || format!("{text} is not of the form hf://owner/name[@revision][/path].");
                hub::locate(&self.client()?, Address::parse(rest).ok_or_else(|| Fault::error("usage", message()))?)
            }
            Some(("https" | "http", _)) => {
                let url =
                    Url::parse(text).map_err(|why| Fault::error("usage", format!("Not a web address: {why}.")))?;
                let client = self.client()?;
                match Address::of_url(&url, &client.settings) {
                    Some(address) => hub::locate(&client, address),
                    None => http::locate(&client, url),
                }
            }
            Some(("s3", rest)) => s3::locate(rest, &self.progress),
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
        return s3::name_of(address);
    }
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "https" | "http"));
    url.map_or(text, |url| http::name_of(&url))
}
