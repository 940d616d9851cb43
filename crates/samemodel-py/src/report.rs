//! A report, and its renderers.

use pyo3::prelude::*;
use samemodel_core::TextOptions;

#[pyclass(frozen, module = "samemodel._native")]
pub struct Report(pub samemodel_core::Report);

#[pymethods]
impl Report {
    #[getter]
    fn verdict(&self) -> String {
        self.0.verdict.to_string()
    }

    #[getter]
    fn passed(&self) -> bool {
        self.0.passed
    }

    /// `form` is `json`, `html`, `markdown`, `text` or `whole text`.
    fn render(&self, py: Python, form: &str) -> String {
        py.detach(|| match form {
            "json" => self.0.to_json(),
            "html" => self.0.to_html(),
            "markdown" => self.0.to_markdown(),
            _ => {
                let mut options = TextOptions::default();
                options.all = form == "whole text";
                self.0.to_text(options)
            }
        })
    }
}
