//! Sends object_store's requests over the same connections as all others.
//!
//! Each future is polled by the one thread that waits for it, so the calls here may block.

use std::io::Read;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use bytes::Bytes;
use http_body::Frame;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use ureq::tls::RootCerts;
use ureq::{Agent, BodyReader};
use url::{Host, Url};

use crate::http::Connections;

/// For a connection on which nothing moves.
const PATIENCE: Duration = Duration::from_secs(30);
/// Away from a cloud, nothing answers at the address of the machine's metadata.
const METADATA_PATIENCE: Duration = Duration::from_secs(2);
const FRAME_BYTES: u64 = 128 << 10;

#[derive(Clone)]
pub struct Transport(Arc<Shared>);

struct Shared {
    usual: Connections,
    metadata: Connections,
    region: OnceLock<String>,
}

impl Transport {
    pub fn new(roots: RootCerts, progress: &Progress) -> Result<Self> {
        let metadata = Connections::new(METADATA_PATIENCE, roots.clone(), progress)?;
        Ok(Self(Arc::new(Shared {
            usual: Connections::new(PATIENCE, roots, progress)?,
            metadata,
            region: OnceLock::new(),
        })))
    }

    /// Where Amazon said that the bucket is, in refusing a request.
    pub fn region(&self) -> Option<&str> {
        self.0.region.get().map(String::as_str)
    }

    /// A proxy would answer for its own machine.
    pub fn agent(&self, url: &Url) -> &Agent {
        match url.host() {
            Some(Host::Ipv4(address)) if address.is_link_local() => &self.0.metadata.direct,
            Some(Host::Domain("metadata.google.internal")) => &self.0.metadata.direct,
            _ => self.0.usual.to(url),
        }
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let url =
            Url::parse(&request.uri().to_string()).map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        let (agent, (head, body)) = (self.agent(&url), request.into_parts());
        let response = match body.as_bytes().filter(|_| !head.method.is_safe()) {
            Some(body) => agent.run(ureq::http::Request::from_parts(head, &body[..])),
            None => agent.run(ureq::http::Request::from_parts(head, ())),
        };
        let response = response.map_err(|error| {
            // A certificate that is not trusted stays so.
            let is_lasting = matches!(&error, ureq::Error::Io(it) if it.kind() == io::ErrorKind::InvalidData);
            HttpError::new(if is_lasting { HttpErrorKind::Unknown } else { HttpErrorKind::Interrupted }, error)
        })?;
        let region = response.headers().get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        if let Some(region) = region.filter(|_| !response.status().is_success()) {
            self.0.region.get_or_init(|| region.to_owned());
        }
        Ok(response.map(|body| HttpResponseBody::new(Body { reader: body.into_reader().into(), failure: None })))
    }
}

struct Body {
    reader: Mutex<BodyReader<'static>>,
    /// Held back until the bytes before it are taken.
    failure: Option<io::Error>,
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<std::result::Result<Frame<Bytes>, HttpError>>> {
        let (Self { reader, failure }, mut data) = (self.get_mut(), Vec::with_capacity(FRAME_BYTES as usize));
        if failure.is_none() {
            let reader = reader.get_mut().unwrap_or_else(PoisonError::into_inner);
            *failure = reader.take(FRAME_BYTES).read_to_end(&mut data).err();
        }
        Poll::Ready(match data.is_empty() {
            true => failure.take().map(|error| Err(HttpError::new(HttpErrorKind::Interrupted, error))),
            false => Some(Ok(Frame::data(data.into()))),
        })
    }
}
