//! `samemodel._native`: the glue under python/samemodel, whose `_native.pyi` gives its types.

mod export;
mod job;
mod live;
mod report;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// As in the binary. Python's own allocations are not affected.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a command line as the binary would, and returns its exit status.
#[pyfunction]
fn main(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| samemodel::main(&words))
}

/// Runs a command line without printing.
#[pyfunction]
fn run(py: Python, words: Vec<live::Word>) -> PyResult<report::Report> {
    let (words, models) = live::command_line(words);
    let report = job::interruptibly(py, move |progress| samemodel::report(&words, models, progress))?;
    report.map(report::Report).map_err(PyValueError::new_err)
}

#[pyfunction]
fn prefer_onnx_runtime(package: PathBuf) {
    samemodel_core::prefer_onnx_runtime(package);
}

#[pyfunction]
fn prefer_python(interpreter: PathBuf) {
    samemodel_core::prefer_python(interpreter);
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::export::{Weight, graph_names, join, weights_for};
    #[pymodule_export]
    use super::live::LiveModel;
    #[pymodule_export]
    use super::report::Report;
    #[pymodule_export]
    use super::{main, prefer_onnx_runtime, prefer_python, run};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
