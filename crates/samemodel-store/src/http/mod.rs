//! HTTP: redirects, retries, and where the token may go.

mod connections;
mod download;
mod proxies;
mod refusal;
mod retry;
mod settings;
mod web;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use connections::Connections;
pub use download::{HttpFile, Resolved};
pub use refusal::refusal;
use retry::{Backoff, Setback};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_base::progress::Progress;
pub use settings::Settings;
#[cfg(feature = "buckets")]
pub use settings::{in_home, path_variable, variable};
use ureq::Body;
use ureq::http::Response;
use ureq::tls::RootCerts;
use url::Url;
pub use web::{locate, name_of};

use samemodel_base::bytes::remote::Blocks;

const MOST_REDIRECTS: usize = 20;
/// Reading this much that is not wanted costs less than a new connection.
const WORTH_DRAINING: u64 = 64 << 10;

/// One command's connections.
pub struct Client {
    pub settings: Settings,
    pub blocks: Arc<Blocks>,
    connections: Connections,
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

/// What is asked of an address.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    Content(Option<&'a Range<u64>>),
    /// Where its content is. The first redirect that does not lead to the Hub's `resolve` again is the answer.
    Location,
}

impl Client {
    pub fn new(settings: Settings, progress: Progress) -> Result<Self> {
        Ok(Self {
            connections: Connections::new(settings.timeout, RootCerts::PlatformVerifier, &progress)?,
            settings,
            blocks: Arc::default(),
            progress,
            has_been_answered: AtomicBool::new(false),
            given_up: OnceLock::new(),
        })
    }

    /// The first answer that is neither a redirect nor worth retrying. `subject` names what is asked for.
    pub fn get(&self, url: &Url, range: Option<&Range<u64>>, subject: &str) -> Result<Reply> {
        self.ask(url, Wanted::Content(range), subject)
    }

    fn ask(&self, url: &Url, wanted: Wanted, subject: &str) -> Result<Reply> {
        let mut backoff = Backoff::default();
        loop {
            self.check_still_wanted()?;
            match self.follow(url.clone(), wanted) {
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

    fn follow(&self, mut url: Url, wanted: Wanted) -> std::result::Result<Reply, Setback> {
        for _ in 0..=MOST_REDIRECTS {
            let agent = self.connections.to(&url);
            let mut request = match wanted {
                Wanted::Location => agent.head(url.as_str()),
                Wanted::Content(None) => agent.get(url.as_str()),
                Wanted::Content(Some(Range { start, end })) => {
                    agent.get(url.as_str()).header("Range", format!("bytes={start}-{}", end - 1))
                }
            };
            if let Some(token) = self.settings.token_for(&url) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| Setback::of_error(error, &url))?;
            self.has_been_answered.store(true, Relaxed);
            let reply = Reply { url, response };
            if let Some(setback) = Setback::of_reply(&reply, self.settings.may_sign_in) {
                return Err(setback);
            }
            let is_redirect = matches!(reply.status(), 301..=303 | 307 | 308);
            let Some(location) = reply.header("location").filter(|_| is_redirect) else { return Ok(reply) };
            let is_as_safe = |next: &Url| next.scheme() == "https" || next.scheme() == reply.url.scheme();
            let next = reply.url.join(location).ok().filter(is_as_safe);
            url = next.ok_or_else(|| Setback::lasting(&reply.url, "redirected to an address that is not HTTPS"))?;
            if matches!(wanted, Wanted::Location) && !self.settings.is_resolver(&url) {
                return Ok(Reply { url, ..reply });
            }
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
        self.check_still_wanted()?;
        let Some(mut wait) = backoff.next(setback, self.has_been_answered.load(Relaxed)) else {
            let message = format!("{subject} could not be read: {}. {}", setback.what, setback.advice);
            return Err(self
                .given_up
                .get_or_init(|| Fault::error(Code::Network, self.settings.redact(&message)))
                .clone());
        };
        while !wait.is_zero() {
            self.check_still_wanted()?;
            self.progress.begin_step(&format!("Waiting {:.0} s, since {}", wait.as_secs_f64().ceil(), setback.what));
            std::thread::sleep(wait.min(STEP));
            wait = wait.saturating_sub(STEP);
        }
        self.progress.end_step();
        Ok(())
    }
}
