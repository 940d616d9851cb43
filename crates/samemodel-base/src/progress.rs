//! What another thread can see of a running job.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use crate::fault::{Code, Fault, Result};

/// A handle to watch or cancel a job. Clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<State>);

#[derive(Debug, Default)]
struct State {
    done: AtomicU64,
    total: AtomicU64,
    failed_on_headers: AtomicU64,
    cancelled: AtomicBool,
    step: Mutex<Option<String>>,
}

impl Progress {
    /// Bytes dealt with so far.
    pub fn done(&self) -> u64 {
        self.0.done.load(Relaxed)
    }

    /// Bytes of work known so far. It grows when a difference needs a second look.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    /// Tensors that the headers alone show to be missing, extra or of another shape. Known before any weights move.
    pub fn failed_on_headers(&self) -> u64 {
        self.0.failed_on_headers.load(Relaxed)
    }

    /// What is being done or waited for, while the work is not measured in bytes.
    pub fn step(&self) -> Option<String> {
        self.0.step.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    #[doc(hidden)]
    pub fn begin_step(&self, step: &str) {
        *self.0.step.lock().unwrap_or_else(PoisonError::into_inner) = Some(step.to_owned());
    }

    #[doc(hidden)]
    pub fn end_step(&self) {
        self.0.step.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// Ends the job soon, with the verdict `error`.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    #[doc(hidden)]
    pub fn add_work(&self, bytes: u64) {
        self.0.total.fetch_add(bytes, Relaxed);
    }

    #[doc(hidden)]
    pub fn add_failed_on_headers(&self, tensors: usize) {
        self.0.failed_on_headers.fetch_add(tensors as u64, Relaxed);
    }

    #[doc(hidden)]
    pub fn advance(&self, bytes: u64) {
        self.0.done.fetch_add(bytes, Relaxed);
    }

    #[doc(hidden)]
    pub fn check_not_cancelled(&self) -> Result<()> {
        if self.0.cancelled.load(Relaxed) {
            return Err(Fault::error(Code::Cancelled, "Cancelled before there was a verdict."));
        }
        Ok(())
    }
}
