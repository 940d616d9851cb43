//! Lending Python's tensors to the engine. `_arrays.py` describes them.

use std::collections::HashSet;
use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use samemodel_core::live::{self, Array, Description, Elements, Fetch, LiveModels, Memory};

#[derive(FromPyObject)]
enum Described {
    InPlace(String, Vec<u64>, Vec<u64>, bool, usize, usize, Py<PyAny>),
    Fetched(String, Vec<u64>, Py<PyAny>),
    Unread(String),
}

impl From<Described> for Array {
    fn from(described: Described) -> Self {
        let (dtype, shape, elements) = match described {
            Described::InPlace(dtype, shape, strides, big_endian, address, size, _owner) => {
                let memory = Box::new(Span { address, size, _owner });
                (dtype, shape, Elements::InPlace { memory, strides, big_endian })
            }
            Described::Fetched(dtype, shape, fetch) => (dtype, shape, Elements::Fetched(Box::new(Callback(fetch)))),
            Described::Unread(reason) => (String::new(), Vec::new(), Elements::Unread(reason)),
        };
        Self { dtype, shape, elements }
    }
}

struct Span {
    address: usize,
    size: usize,
    _owner: Py<PyAny>,
}

impl Memory for Span {
    fn size(&self) -> u64 {
        self.size as u64
    }

    #[expect(unsafe_code)]
    fn copy_to(&self, offset: u64, out: &mut [u8]) {
        assert!(offset.checked_add(out.len() as u64).is_some_and(|end| end <= self.size()));
        let from = std::ptr::with_exposed_provenance::<u8>(self.address + offset as usize);
        // SAFETY: the range lies in the span, which `_arrays.py` took from the storage that `_owner` keeps alive. As
        // with any PyTorch operator, no other thread may resize that storage meanwhile.
        unsafe { from.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
    }
}

struct Callback(Py<PyAny>);

impl Fetch for Callback {
    fn fetch(&self, start: &[u64], extent: &[u64], out: &mut [u8]) -> Result<(), String> {
        let copy = |py: Python| {
            let fetched = self.0.bind(py).call1((start, extent)).map_err(|error| error.to_string())?;
            let bytes = fetched.cast::<PyBytes>().map_err(|error| error.to_string())?.as_bytes();
            if bytes.len() != out.len() {
                return Err(format!("it gave {} bytes where its dtype and shape call for {}.", bytes.len(), out.len()));
            }
            out.copy_from_slice(bytes);
            Ok(())
        };
        Python::try_attach(copy).unwrap_or_else(|| Err("Python is shutting down.".to_owned()))
    }
}

/// The fields of a [`Description`].
#[derive(FromPyObject)]
struct Lent {
    label: String,
    pickle: Vec<u8>,
    arrays: Vec<Described>,
    incidental: HashSet<String>,
    dispensable: HashSet<String>,
    config: Option<(String, Option<String>)>,
    rebuilt: Vec<(String, Described, Option<Described>)>,
}

/// It stands in a command line in place of a path.
#[pyclass(frozen, module = "samemodel._native")]
pub struct LiveModel(live::LiveModel);

#[pymethods]
impl LiveModel {
    #[new]
    fn new(py: Python, description: Lent) -> Self {
        let Lent { label, pickle, arrays, incidental, dispensable, config, rebuilt } = description;
        let arrays = arrays.into_iter().map(Array::from).collect();
        let rebuilt =
            rebuilt.into_iter().map(|(name, held, built)| (name, held.into(), built.map(Array::from))).collect();
        let description = Description { label, pickle, arrays, incidental, dispensable, config, rebuilt };
        Self(py.detach(|| live::LiveModel::new(description)))
    }
}

#[derive(FromPyObject)]
pub enum Word<'py> {
    Model(Bound<'py, LiveModel>),
    Text(OsString),
}

/// The words with a name in place of each model, and the models by those names.
pub fn command_line(words: Vec<Word>) -> (Vec<OsString>, LiveModels) {
    let mut models = LiveModels::default();
    let text = |word| match word {
        Word::Model(model) => models.add(model.get().0.clone()).into(),
        Word::Text(text) => text,
    };
    (words.into_iter().map(text).collect(), models)
}
