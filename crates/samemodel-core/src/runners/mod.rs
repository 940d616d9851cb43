//! Running a model: inputs in, named tensors out. A runner knows no verdicts.
//!
//! ONNX engines get bytes that the first stage has read, never a path, so a model cannot make them open a file.

#[cfg(feature = "embedded")]
mod embedded;
mod environment;
pub mod language;
mod onnx_runtime;
mod program;
pub mod seeded;
pub mod values;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::Tensor;

pub use environment::prefer_python;
pub use onnx_runtime::prefer_onnx_runtime;
pub use program::Program;

use onnx_runtime::OnnxRuntime;

const INSTALL_ADVICE: &str = "Install ONNX Runtime with `pip install onnxruntime` in the active Python environment, \
                              or set ORT_DYLIB_PATH to its library.";

/// What runs an ONNX model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Engine {
    /// ONNX Runtime, loaded from `ORT_DYLIB_PATH`, the active Python environment or the system.
    #[value(name = "onnxruntime")]
    OnnxRuntime,
    /// The pure-Rust engine that is built in. It refuses a model that it cannot compute faithfully.
    Embedded,
}

/// The inputs of one run, by the graph's names.
pub type Feed = Vec<(String, Tensor)>;

/// Why a run gave no outputs.
pub enum Failure {
    /// The model cannot compute these inputs, in the engine's words.
    Model(String),
    /// The engine or the machine got in the way, which says nothing of the model.
    Other(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Other(fault)
    }
}

pub trait Runner {
    /// The engine's name and version.
    fn label(&self) -> &str;

    /// A session that gives the values named in `wanted`, which need not be outputs of the graph.
    fn load<'a>(&self, program: &'a Program, wanted: &[&'a str]) -> Result<Box<dyn Session + 'a>>;
}

pub trait Session {
    /// One tensor for each wanted value, in order. A value that is no plain tensor comes back unread.
    fn run(&mut self, feed: &Feed) -> std::result::Result<Vec<Tensor>, Failure>;
}

/// Without a choice, ONNX Runtime if it is installed and the embedded engine if not.
pub fn start(choice: Option<Engine>) -> Result<&'static dyn Runner> {
    if choice == Some(Engine::Embedded) {
        return embedded();
    }
    match OnnxRuntime::shared()? {
        Some(runtime) => Ok(runtime),
        None if choice.is_none() => embedded(),
        None => Err(Fault::error(Code::NoEngine, format!("ONNX Runtime was not found. {INSTALL_ADVICE}"))),
    }
}

fn embedded() -> Result<&'static dyn Runner> {
    #[cfg(feature = "embedded")]
    return Ok(&embedded::Embedded);
    #[cfg(not(feature = "embedded"))]
    Err(Fault::error(Code::NoEngine, format!("This build lacks the Cargo feature `embedded`. {INSTALL_ADVICE}")))
}
