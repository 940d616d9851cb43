//! The address of a running inference server, and JSON calls to it.

use std::path::Path;
use std::time::Duration;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use serde_json::Value;
use ureq::Agent;
use ureq::http::Request;
use url::{Host, Url};

use crate::http;

#[derive(Clone)]
pub struct Endpoint {
    /// As the user gave it.
    url: Url,
    key: Option<String>,
    agent: Agent,
}

impl Endpoint {
    /// `None` unless `location` is a web address that has no path, or one that ends in `/v1`.
    ///
    /// The key has a variable of its own: `OPENAI_API_KEY` is not meant for whichever server is named.
    pub fn at(location: &Path) -> Option<Self> {
        let url = Url::parse(location.to_str()?).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        let path = url.path().trim_end_matches('/');
        let key = std::env::var("SAMEMODEL_API_KEY").ok().map(|key| key.trim().to_owned());
        (path.is_empty() || path.ends_with("/v1")).then(|| Self::new(url.clone(), key))
    }

    pub fn on_loopback(port: u16, key: String) -> Self {
        Self::new(Url::parse(&format!("http://127.0.0.1:{port}")).expect("this is an address"), Some(key))
    }

    fn new(url: Url, key: Option<String>) -> Self {
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let config = Agent::config_builder().tls_config(http::tls()).http_status_as_error(false).max_redirects(0);
        // A server may close a connection at any time, and a call is not sent twice.
        let config = config.max_idle_connections(0);
        Self { url, key, agent: if is_loopback { config.proxy(None) } else { config }.build().into() }
    }

    pub fn name(&self) -> String {
        http::name_of(&self.url)
    }

    /// What follows `#` in the address.
    pub fn model(&self) -> Option<String> {
        self.url.fragment().map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned())
    }

    /// Posts `body`, or else gets. `path` starts above `/v1`. An answer that is no JSON comes as a string.
    pub fn send(&self, path: &str, body: Option<&Value>, timeout: Duration) -> Result<(u16, Value)> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().trim_end_matches('/').trim_end_matches("/v1")));
        url.set_fragment(None);
        let mut request = Request::builder().uri(url.as_str()).header("content-type", "application/json");
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let answer = || -> std::result::Result<_, ureq::Error> {
            let response = match body {
                Some(body) => self.run(request.method("POST").body(body.to_string())?, timeout),
                None => self.run(request.body(())?, timeout),
            }?;
            let status = response.status().as_u16();
            Ok((status, response.into_body().into_with_config().limit(limits::DOCUMENT_BYTES.most).read_to_vec()?))
        };
        let (status, bytes) = answer().map_err(|error| {
            Fault::error(Code::Network, format!("{} gave no answer: {error}. Is the server running?", self.name()))
        })?;
        let text = String::from_utf8_lossy(&bytes);
        Ok((status, serde_json::from_str(&text).unwrap_or_else(|_| text.into())))
    }

    fn run(
        &self,
        request: Request<impl ureq::AsSendBody>,
        timeout: Duration,
    ) -> std::result::Result<ureq::http::Response<ureq::Body>, ureq::Error> {
        self.agent.run(self.agent.configure_request(request).timeout_global(Some(timeout)).build())
    }
}
