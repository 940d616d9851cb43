//! The connections to one bucket, and the way from threads that block to a library that does not.

use std::pin::pin;
use std::sync::OnceLock;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, resolve_bucket_region};
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use samemodel_base::bytes::open_local;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_base::progress::Progress;
use tokio::runtime::{self, Runtime};
use tokio::time::timeout;

use super::refusal::refusal;
use super::settings::{self, Credentials, Settings};

/// They only move bytes from sockets, and undo TLS.
const MOST_WORKERS: usize = 4;
const CANCEL_CHECK: Duration = Duration::from_millis(50);
/// For a connection on which nothing moves.
const PATIENCE: Duration = Duration::from_secs(30);
/// Away from a cloud, nothing answers a request for the machine's role.
const ROLE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Client {
    pub store: AmazonS3,
    runtime: Runtime,
    progress: Progress,
    /// Once one request has run out of retries, the others need not.
    given_up: OnceLock<Fault>,
}

impl Client {
    pub fn connect(bucket: &str, progress: &Progress) -> Result<Self> {
        let Settings { mut values, credentials, attempts, ca_bundle, seeks_region } = Settings::from_environment()?;
        // It fails only if the program that embeds this library has chosen already.
        crate::http::cryptography().install_default().ok();
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
        let runtime = runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
        let runtime =
            runtime.map_err(|error| Fault::error(Code::Io, format!("No thread could be started: {error}.")))?;

        let mut options = ClientOptions::new().with_timeout_disabled().with_read_timeout(PATIENCE);
        if let Some(path) = ca_bundle {
            let file = open_local(&path)?;
            let bundle = Certificate::from_pem_bundle(&file.read_vec(0, file.len(), limits::DOCUMENT_BYTES)?);
            let bundle = bundle.map_err(|_| Fault::unsupported(file.name(), "these are not certificates in PEM."))?;
            options = bundle.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        if seeks_region && let Ok(region) = runtime.block_on(resolve_bucket_region(bucket, &options)) {
            values.push((object_store::aws::AmazonS3ConfigKey::Region, region));
        }
        let backoff = BackoffConfig { init_backoff: Duration::from_millis(250), ..BackoffConfig::default() };
        let retry = RetryConfig { backoff, max_retries: attempts - 1, ..RetryConfig::default() };
        let builder = AmazonS3Builder::new().with_client_options(options).with_retry(retry);
        let builder = values.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
        let store = builder.with_bucket_name(bucket).build();
        let store =
            store.map_err(|error| Fault::error(Code::Usage, format!("The AWS settings are wrong: {error}.")))?;

        let client = Self { store, runtime, progress: progress.clone(), given_up: OnceLock::new() };
        if credentials == Credentials::Role {
            let asked = async { timeout(ROLE_PATIENCE, client.store.credentials().get_credential()).await };
            client.wait(asked)?.ok().and_then(|answer| answer.ok()).ok_or_else(settings::no_credentials)?;
        }
        Ok(client)
    }

    /// Blocks until `future` is done, or no longer wanted.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        self.runtime.block_on(async {
            loop {
                self.progress.check_not_cancelled()?;
                self.given_up.get().cloned().map_or(Ok(()), Err)?;
                if let Ok(output) = timeout(CANCEL_CHECK, future.as_mut()).await {
                    return Ok(output);
                }
            }
        })
    }

    /// The answer to a request about `subject`, which does its own retrying.
    pub fn ask<T>(&self, subject: &str, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.wait(request)?.map_err(|error| self.fail(subject, &error))
    }

    pub fn fail(&self, subject: &str, error: &object_store::Error) -> Fault {
        match refusal(subject, error) {
            fault if fault.code == Code::Network => self.given_up.get_or_init(|| fault).clone(),
            fault => fault,
        }
    }
}
