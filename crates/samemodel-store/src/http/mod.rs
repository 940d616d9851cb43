//! HTTP: redirects, retries, and where the token may go.

mod download;
mod refusal;
mod retry;
mod settings;
mod web;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use download::HttpFile;
pub use refusal::refusal;
use retry::{Backoff, Setback};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_base::progress::Progress;
pub use settings::Settings;
#[cfg(feature = "s3")]
pub use settings::{in_home, path_variable};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;
pub use web::{locate, name_of};

use samemodel_base::bytes::remote::Blocks;

const MOST_REDIRECTS: usize = 20;
const MOST_IDLE_CONNECTIONS: usize = 64;
/// Reading this much that is not wanted costs less than a new connection.
const WORTH_DRAINING: u64 = 64 << 10;

/// One command's connections.
pub struct Client {
    pub settings: Settings,
    pub blocks: Arc<Blocks>,
    agent: Agent,
    pub progress: Progress,
    has_been_answered: AtomicBool,
    /// Once one request has run out of retries, the others need not.
    given_up: OnceLock<Fault>,
}

pub struct Reply {
    /// Where the redirects ended.
    pub url: Url,
    response: Response<Body>,
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    fn discard(self) {
        drain(self.response.into_body().into_reader());
    }
}

/// A failure here only costs the connection.
fn drain(body: impl Read) {
    io::copy(&mut body.take(WORTH_DRAINING + 1), &mut io::sink()).ok();
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than AWS-LC")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn tls() -> TlsConfig {
    let config = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    config.unversioned_rustls_crypto_provider(Arc::new(cryptography())).build()
}

impl Client {
    pub fn new(settings: Settings, progress: Progress) -> Self {
        let patience: Option<Duration> = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls())
            .user_agent(concat!("samemodel/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(MOST_IDLE_CONNECTIONS)
            .max_idle_connections_per_host(MOST_IDLE_CONNECTIONS)
            .output_buffer_size(16 << 10)
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_write(patience)
            .timeout_per_read(patience);
        Self {
            settings,
            blocks: Arc::default(),
            agent: config.build().into(),
            progress,
            has_been_answered: AtomicBool::new(false),
            given_up: OnceLock::new(),
        }
    }

    /// The first answer that is neither a redirect nor worth retrying. `subject` names what is asked for.
    pub fn get(&self, url: &Url, range: Option<&Range<u64>>, subject: &str) -> Result<Reply> {
        let mut backoff = Backoff::default();
        loop {
            self.check_still_wanted()?;
            match self.follow(url.clone(), range) {
                Ok(reply) => return Ok(reply),
                Err(setback) => self.recover(&mut backoff, &setback, subject)?,
            }
        }
    }

    /// As `get`, with the whole body if the answer is a success.
    pub fn get_document(&self, url: &Url, subject: &str) -> Result<(Reply, Vec<u8>)> {
        let mut backoff = Backoff::default();
        loop {
            let (mut reply, mut body) = (self.get(url, None, subject)?, Vec::new());
            let limit = limits::HUB_ANSWER_BYTES;
            match reply.response.body_mut().as_reader().take(limit.most + 1).read_to_end(&mut body) {
                Ok(length) => return limit.check(subject, length as u64).map(|()| (reply, body)),
                Err(error) => self.recover(&mut backoff, &Setback::of_error(error.into(), &reply.url), subject)?,
            }
        }
    }

    fn follow(&self, mut url: Url, range: Option<&Range<u64>>) -> std::result::Result<Reply, Setback> {
        for _ in 0..=MOST_REDIRECTS {
            let mut request = self.agent.get(url.as_str());
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(token) = self.settings.token_for(&url) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| Setback::of_error(error, &url))?;
            self.has_been_answered.store(true, Relaxed);
            let reply = Reply { url, response };
            if let Some(setback) = Setback::of_reply(&reply) {
                return Err(setback);
            }
            let is_redirect = matches!(reply.status(), 301..=303 | 307 | 308);
            let Some(location) = reply.header("location").filter(|_| is_redirect) else { return Ok(reply) };
            let is_as_safe = |next: &Url| next.scheme() == "https" || next.scheme() == reply.url.scheme();
            let next = reply.url.join(location).ok().filter(is_as_safe);
            url = next.ok_or_else(|| Setback::lasting(&reply.url, "redirected to an address that is not HTTPS"))?;
            reply.discard();
        }
        Err(Setback::lasting(&url, "redirected too many times"))
    }

    fn check_still_wanted(&self) -> Result<()> {
        self.progress.check_not_cancelled()?;
        self.given_up.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until the next try is due, or fails if there is to be none.
    fn recover(&self, backoff: &mut Backoff, setback: &Setback, subject: &str) -> Result<()> {
        const STEP: Duration = Duration::from_millis(50);
        let Some(mut wait) = backoff.next(setback, self.has_been_answered.load(Relaxed)) else {
            let message = format!("{subject} could not be read: {}. {}", setback.what, setback.advice);
            return Err(self
                .given_up
                .get_or_init(|| Fault::error(Code::Network, self.settings.redact(&message)))
                .clone());
        };
        while !wait.is_zero() {
            self.check_still_wanted()?;
            std::thread::sleep(wait.min(STEP));
            wait = wait.saturating_sub(STEP);
        }
        Ok(())
    }
}
