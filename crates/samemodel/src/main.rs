//! The `samemodel` binary.

use std::process::ExitCode;

/// With 100,000 tensors, the system allocator's page faults take longer than reading the weights.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    samemodel::main(&std::env::args_os().collect::<Vec<_>>()).into()
}
