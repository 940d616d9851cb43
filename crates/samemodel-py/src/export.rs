//! The steps of `export_onnx` and of a live `parity` that are no commands.

use std::path::PathBuf;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use samemodel_core::{CompareOptions, export};

use crate::job::interruptibly;
use crate::live::{Word, command_line};
use crate::report::Report;

#[pyclass(frozen, module = "samemodel._native")]
pub struct Weight(export::Weight);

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
pub fn weights_for(py: Python, words: Vec<Word>) -> PyResult<(Report, Vec<Weight>)> {
    let (words, models) = command_line(words);
    let (file, module, mut options) = samemodel::comparison(&words).map_err(PyValueError::new_err)?;
    let (report, weights) = interruptibly(py, move |progress| {
        (options.progress, options.live) = (progress, models);
        export::weights_for(&file, &module, &options)
    })?;
    Ok((Report(report), weights.into_iter().map(Weight).collect()))
}

#[pyfunction]
pub fn graph_names(py: Python, model: PathBuf) -> PyResult<(Report, Vec<String>, Vec<String>)> {
    let (report, [inputs, outputs]) = interruptibly(py, move |progress| {
        let mut options = CompareOptions::default();
        options.progress = progress;
        export::graph_names(&model, &options)
    })?;
    Ok((Report(report), inputs, outputs))
}

#[pyfunction]
pub fn join(loading: Option<Bound<Report>>, steps: Vec<Bound<Report>>, staged: &str, destination: &str) -> Report {
    let steps: Vec<_> = steps.iter().map(|step| &step.get().0).collect();
    Report(export::join(loading.as_ref().map(|it| &it.get().0), &steps, [staged, destination]))
}
