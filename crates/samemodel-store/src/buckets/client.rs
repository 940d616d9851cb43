//! The connections to one bucket, and the way from threads that block to a library that does not.

use std::pin::pin;
use std::sync::OnceLock;
use std::time::Duration;

use object_store::{BackoffConfig, ObjectStore, RetryConfig};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use tokio::runtime::{self, Runtime};
use tokio::time::timeout;

use super::refusal::refusal;

pub const USUAL_ATTEMPTS: usize = 8;
const CANCEL_CHECK: Duration = Duration::from_millis(50);
/// For a machine's own role, which most machines lack.
const ROLE_PATIENCE: Duration = Duration::from_secs(3);

/// A bucket, as one provider's settings reach it.
pub struct Access {
    pub store: Box<dyn ObjectStore>,
    /// What to do when the store denies a request.
    pub advice: &'static str,
    pub is_anonymous: bool,
}

pub fn retries(attempts: usize) -> RetryConfig {
    let backoff = BackoffConfig { init_backoff: Duration::from_millis(250), ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: attempts.saturating_sub(1), ..RetryConfig::default() }
}

/// Runs the library's futures, each on the thread that waits for it.
pub struct Waiter {
    runtime: Runtime,
    pub progress: Progress,
}

impl Waiter {
    pub fn new(progress: &Progress) -> Result<Self> {
        // The one worker only keeps the timers.
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build();
        let runtime =
            runtime.map_err(|error| Fault::error(Code::Io, format!("No thread could be started: {error}.")))?;
        Ok(Self { runtime, progress: progress.clone() })
    }

    /// Whether the machine's metadata service gives credentials.
    pub fn finds_role<T>(&self, credentials: impl Future<Output = object_store::Result<T>>) -> bool {
        self.runtime.block_on(async { timeout(ROLE_PATIENCE, credentials).await.is_ok_and(|it| it.is_ok()) })
    }
}

pub struct Client {
    pub access: Access,
    waiter: Waiter,
    /// Once one request has run out of retries, the others need not.
    given_up: OnceLock<Fault>,
}

impl Client {
    pub fn new(access: Access, waiter: Waiter) -> Self {
        Self { access, waiter, given_up: OnceLock::new() }
    }

    /// Blocks until `future` is done, or no longer wanted.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let (mut future, Waiter { runtime, progress }) = (pin!(future), &self.waiter);
        runtime.block_on(async {
            loop {
                progress.check_not_cancelled()?;
                self.given_up.get().cloned().map_or(Ok(()), Err)?;
                if let Ok(output) = timeout(CANCEL_CHECK, future.as_mut()).await {
                    return progress.check_not_cancelled().map(|()| output);
                }
            }
        })
    }

    /// The answer to a request about `subject`, which does its own retrying.
    pub fn ask<T>(&self, subject: &str, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.wait(request)?.map_err(|error| self.fail(subject, &error))
    }

    pub fn fail(&self, subject: &str, error: &object_store::Error) -> Fault {
        match refusal(subject, error, &self.access) {
            fault if fault.code == Code::Network => self.given_up.get_or_init(|| fault).clone(),
            fault => fault,
        }
    }
}
