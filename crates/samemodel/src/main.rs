//! The `samemodel` binary.

use std::process::ExitCode;
#[cfg(unix)]
use std::sync::{Arc, atomic::AtomicBool};

/// With 100,000 tensors, the system allocator's page faults take longer than reading the weights.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // With a handler, a write past `ulimit -f` fails as on a full disk, and is reported.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false))).ok();
    samemodel::main(&std::env::args_os().collect::<Vec<_>>()).into()
}
