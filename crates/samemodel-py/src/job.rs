//! Running a job while other Python threads go on and Ctrl-C is heard.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rayon::ThreadPoolBuilder;
use samemodel_core::Progress;

const POLL: Duration = Duration::from_millis(20);
/// How long a cancelled job gets to clean up. One that is stuck in a graph or a socket is left to end by itself, which
/// is safe since it keeps alive all that it reads.
const GRACE: Duration = Duration::from_secs(3);
/// What the binary's main thread has.
const STACK_BYTES: usize = 8 << 20;

pub fn interruptibly<T: Send + 'static>(py: Python, job: impl FnOnce(Progress) -> T + Send + 'static) -> PyResult<T> {
    let progress = Progress::default();
    // A pool for each job, since the threads of a lasting one would be missing in a child that Python forks.
    let pool = ThreadPoolBuilder::new().stack_size(STACK_BYTES).build();
    let pool = pool.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    let ((sender, receiver), watched) = (mpsc::channel(), progress.clone());
    thread::Builder::new().spawn(move || sender.send(pool.install(|| job(watched))).ok())?;

    let receiver = Mutex::new(receiver);
    let wait = || py.detach(|| receiver.lock().map_or(Err(RecvTimeoutError::Disconnected), |it| it.recv_timeout(POLL)));
    loop {
        match wait() {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("samemodel failed on this input. Please report it."));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        if let Err(interrupt) = py.check_signals() {
            progress.cancel();
            let cancelled = Instant::now();
            while matches!(wait(), Err(RecvTimeoutError::Timeout)) && cancelled.elapsed() < GRACE {
                py.check_signals()?;
            }
            return Err(interrupt);
        }
    }
}
