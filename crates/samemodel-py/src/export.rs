//! The steps of `export_onnx` and of a live `parity` that are no commands.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use samemodel_core::{CompareOptions, live};

use crate::job::interruptibly;
use crate::report::Report;

#[pyclass(frozen, module = "samemodel._native")]
pub struct Weight(live::Weight);

#[pymethods]
impl Weight {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn dtype(&self) -> &str {
        self.0.dtype()
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        let fill = |out: &mut [u8]| py.detach(|| self.0.read(out)).map_err(PyOSError::new_err);
        PyByteArray::new_with(py, self.0.byte_len() as usize, fill)
    }
}

/// `words` are those of `compare FILE MODULE`.
#[pyfunction]
pub fn weights_for(py: Python, words: Vec<OsString>) -> PyResult<(Report, Vec<Weight>)> {
    let paired = interruptibly(py, move |progress| {
        samemodel::comparison(&words, progress)
            .map(|(file, module, options)| live::weights_for(&file, &module, &options))
    });
    let (report, weights) = paired?.map_err(PyValueError::new_err)?;
    Ok((Report(report), weights.into_iter().map(Weight).collect()))
}

#[pyfunction]
pub fn graph_names(py: Python, model: PathBuf) -> PyResult<(Report, Vec<String>, Vec<String>)> {
    let (report, [inputs, outputs]) = interruptibly(py, move |progress| {
        let mut options = CompareOptions::default();
        options.progress = progress;
        live::graph_names(&model, &options)
    })?;
    Ok((Report(report), inputs, outputs))
}

#[pyfunction]
pub fn join(loading: Option<Bound<Report>>, steps: Vec<Bound<Report>>, staged: &str, destination: &str) -> Report {
    let steps: Vec<_> = steps.iter().map(|step| &step.get().0).collect();
    Report(live::join(loading.as_ref().map(|it| &it.get().0), &steps, [staged, destination]))
}
