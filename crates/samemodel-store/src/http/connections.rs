//! The one HTTP stack: TLS, proxies, and waits that end when the job is cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport};
use ureq::{Agent, Error, Proxy};
use url::Url;

use super::proxies::Proxies;

const MOST_IDLE: usize = 64;
const CANCEL_CHECK: Duration = Duration::from_millis(200);

pub struct Connections {
    proxies: Proxies,
    pub direct: Agent,
    for_http: Agent,
    for_https: Agent,
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than AWS-LC")]
fn tls(roots: RootCerts) -> TlsConfig {
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(cryptography).build()
}

impl Connections {
    /// `patience` is for a connection on which nothing moves.
    pub fn new(patience: Duration, roots: RootCerts, progress: &Progress) -> Result<Self> {
        let (proxies, patience) = (Proxies::from_environment()?, Some(patience));
        let agent = |proxy: Option<Proxy>| {
            let config = Agent::config_builder()
                .proxy(proxy)
                .tls_config(tls(roots.clone()))
                .user_agent(concat!("samemodel/", env!("CARGO_PKG_VERSION")))
                .accept_encoding("identity")
                .http_status_as_error(false)
                .max_redirects(0)
                .max_idle_connections(MOST_IDLE)
                .max_idle_connections_per_host(MOST_IDLE)
                .output_buffer_size(16 << 10)
                .timeout_resolve(patience)
                .timeout_connect(patience)
                .timeout_per_write(patience)
                .timeout_per_read(patience);
            let connector = DefaultConnector::new().chain(Watcher(progress.clone()));
            Agent::with_parts(config.build(), connector, DefaultResolver::default())
        };
        let (for_http, for_https) = (agent(proxies.http.clone()), agent(proxies.https.clone()));
        Ok(Self { direct: agent(None), for_http, for_https, proxies })
    }

    pub fn to(&self, url: &Url) -> &Agent {
        match url.scheme() {
            _ if self.proxies.exempts(url) => &self.direct,
            "https" => &self.for_https,
            _ => &self.for_http,
        }
    }
}

#[derive(Debug)]
struct Watcher(Progress);

impl<T: Transport> Connector<T> for Watcher {
    type Out = Watched<T>;

    fn connect(&self, _: &ConnectionDetails, inner: Option<T>) -> std::result::Result<Option<Watched<T>>, Error> {
        Ok(inner.map(|inner| Watched { inner, progress: self.0.clone() }))
    }
}

/// A connection that times out early once its job is cancelled.
#[derive(Debug)]
struct Watched<T> {
    inner: T,
    progress: Progress,
}

impl<T: Transport> Transport for Watched<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> std::result::Result<(), Error> {
        self.inner.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> std::result::Result<bool, Error> {
        let (started, timeout) = (Instant::now(), timeout.for_read());
        let keeps_waiting =
            |progress: &Progress| started.elapsed() < *timeout.after && progress.check_not_cancelled().is_ok();
        loop {
            match self.inner.await_input(NextTimeout { after: CANCEL_CHECK.into(), ..timeout }) {
                Err(Error::Timeout(_)) if keeps_waiting(&self.progress) => {}
                outcome => return outcome,
            }
        }
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
