//! The `samemodel` binary.

use std::process::ExitCode;
#[cfg(unix)]
use std::sync::{Arc, atomic::AtomicBool};

/// With 100,000 tensors, the system allocator's page faults take longer than reading the weights.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for a while, and seldom reuses a large block, such as a tokenizer's text.
#[expect(unsafe_code)]
fn return_large_blocks_at_once() {
    const KIBIBYTES: std::ffi::c_long = 8 << 10;
    // SAFETY: it only stores a number, and no other thread runs yet.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_arena_purge_immediate_size, KIBIBYTES) };
}

fn main() -> ExitCode {
    return_large_blocks_at_once();
    // With a handler, a write past `ulimit -f` fails as on a full disk, and is reported.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false))).ok();
    samemodel::main(&std::env::args_os().collect::<Vec<_>>()).into()
}
