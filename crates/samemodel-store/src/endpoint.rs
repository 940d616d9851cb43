//! The address of a running inference server, and JSON calls to it.

use std::path::Path;
use std::time::Duration;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_base::progress::Progress;
use serde_json::Value;
use ureq::http::Request;
use ureq::tls::RootCerts;
use url::{Host, Url};

use crate::http::{self, Connections};

#[derive(Clone)]
pub struct Endpoint {
    /// As the user gave it.
    url: Url,
    key: Option<String>,
}

impl Endpoint {
    /// `None` unless `location` is a web address that has no path, or one that ends in `/v1`.
    ///
    /// The key has a variable of its own: `OPENAI_API_KEY` is not meant for whichever server is named.
    pub fn at(location: &Path) -> Option<Self> {
        let url = Url::parse(location.to_str()?).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        let path = url.path().trim_end_matches('/');
        let key = std::env::var("SAMEMODEL_API_KEY").ok().map(|key| key.trim().to_owned());
        (path.is_empty() || path.ends_with("/v1")).then(|| Self { url: url.clone(), key })
    }

    pub fn on_loopback(port: u16, key: String) -> Self {
        Self { url: Url::parse(&format!("http://127.0.0.1:{port}")).expect("this is an address"), key: Some(key) }
    }

    fn is_loopback(&self) -> bool {
        match self.url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }

    pub fn name(&self) -> String {
        http::name_of(&self.url)
    }

    /// What follows `#` in the address.
    pub fn model(&self) -> Option<String> {
        self.url.fragment().map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned())
    }

    /// Posts `body`, or else gets. `path` starts above `/v1`. An answer that is no JSON comes as a string.
    pub fn send(
        &self,
        path: &str,
        body: Option<&Value>,
        timeout: Duration,
        progress: &Progress,
    ) -> Result<(u16, Value)> {
        // A server may close an idle connection at any time, and a call is not sent twice, so each has its own.
        let connections = Connections::new(timeout, RootCerts::PlatformVerifier, progress)?;
        let agent = if self.is_loopback() { &connections.direct } else { connections.to(&self.url) };
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().trim_end_matches('/').trim_end_matches("/v1")));
        url.set_fragment(None);
        let mut request = Request::builder().uri(url.as_str()).header("content-type", "application/json");
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let answer = || -> std::result::Result<_, ureq::Error> {
            let response = match body {
                Some(body) => agent.run(request.method("POST").body(body.to_string())?),
                None => agent.run(request.body(())?),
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
}
