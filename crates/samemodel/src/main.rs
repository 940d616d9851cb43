//! The `samemodel` binary.

use std::process::ExitCode;
#[cfg(unix)]
use std::sync::{Arc, atomic::AtomicBool};

/// With 100,000 tensors, the system allocator's page faults take longer than reading the weights.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // By default freed memory is kept for a second, which is longer than most runs and a third of their peak.
    // SAFETY: it only stores a number, and no other thread has started.
    #[expect(unsafe_code)]
    unsafe {
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0);
    }
    // With a handler, a write past `ulimit -f` fails as on a full disk, and is reported.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false))).ok();
    samemodel::main(&std::env::args_os().collect::<Vec<_>>()).into()
}
