//! The reference engine: ONNX Runtime on the CPU, loaded when it is first needed.

mod exchange;
mod library;

use std::ffi::CStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use ort::ErrorCode;
use ort::environment::Environment;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::Tensor;

use super::{Failure, Feed, INSTALL_ADVICE, Program, Runner, Session};
pub use library::prefer_onnx_runtime;

pub struct OnnxRuntime {
    environment: Environment,
    label: String,
}

impl OnnxRuntime {
    /// A process can hold only one. `None` when it is not installed.
    pub fn shared() -> Result<Option<&'static Self>> {
        static SHARED: OnceLock<Result<Option<OnnxRuntime>>> = OnceLock::new();
        SHARED.get_or_init(Self::find).as_ref().map(Option::as_ref).map_err(Fault::clone)
    }

    fn find() -> Result<Option<Self>> {
        silence_telemetry();
        let Some(path) = library::named() else {
            return Ok(library::candidates().find_map(|path| Self::open(&path).ok()));
        };
        Self::open(&path).map(Some).map_err(|why| {
            let message = format!("ORT_DYLIB_PATH names no usable ONNX Runtime: {why}. Unset it or correct it.");
            Fault::error(Code::NoEngine, format!("{message} {INSTALL_ADVICE}"))
        })
    }

    fn open(path: &Path) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let builder = ort::init_from(path)?;
        // What matters in the log is also in the errors that calls return.
        let environment = builder.with_telemetry(false).with_logger(Arc::new(|_, _, _, _, _| {})).build()?;
        Ok(Self { environment, label: format!("ONNX Runtime {}", version(path)?) })
    }

    /// The graph runs as it is written. Optimising it would test the optimiser too, and takes longer than it saves.
    fn builder(&self, side_files: Vec<(&str, Vec<u8>)>, empty_folder: &Path) -> ort::Result<SessionBuilder> {
        let mut builder = SessionBuilder::new(&self.environment)?
            .with_optimization_level(GraphOptimizationLevel::Disable)?
            .with_prepacking(false)?
            .with_intra_op_spinning(false)?
            .with_config_entry("session.load_model_format", "ONNX")?
            .with_config_entry(
                "session.model_external_initializers_file_folder_path",
                empty_folder.to_string_lossy(),
            )?;
        for (name, bytes) in side_files {
            builder = builder.with_external_initializer_file_in_memory(name, bytes.into())?;
        }
        Ok(builder)
    }
}

/// Recent builds start to report as the library loads, before the switch in its API can be reached.
#[expect(unsafe_code)]
fn silence_telemetry() {
    const SWITCH: &str = "ORT_DISABLE_TELEMETRY";
    if std::env::var_os(SWITCH).is_none() {
        // SAFETY: Rust's own readers of the environment take a lock, and no command calls C on another thread while it
        // starts the engine. The documentation of `parity` tells a program with other threads to set the variable first.
        unsafe { std::env::set_var(SWITCH, "1") };
    }
}

/// `ort` checks the version, but does not give it out.
#[expect(unsafe_code)]
fn version(path: &Path) -> std::result::Result<String, libloading::Error> {
    // SAFETY: `ort` has loaded this library for good and has made the same two calls. The text is static.
    unsafe {
        let library = libloading::Library::new(path)?;
        let base = library.get::<unsafe extern "system" fn() -> *const ort::sys::OrtApiBase>(b"OrtGetApiBase")?();
        Ok(CStr::from_ptr(((*base).GetVersionString)()).to_string_lossy().into_owned())
    }
}

impl Runner for OnnxRuntime {
    fn label(&self) -> &str {
        &self.label
    }

    fn load<'a>(&self, program: &'a Program, wanted: &[&'a str]) -> Result<Box<dyn Session + 'a>> {
        // Side files come from memory. Should the engine look for one itself, it looks here.
        let empty_folder = tempfile::tempdir().map_err(|error| Fault::io("The temporary folder", &error))?;
        let (mut model, side_files) = (program.read()?, program.read_side_files()?);
        model.extend(further_outputs(wanted.iter().copied().filter(|name| program.output(name).is_none())));
        let mut builder = self.builder(side_files, empty_folder.path());
        for replacement in program.replacements() {
            let (name, tensor) = replacement?;
            let value = exchange::to_engine(name, &tensor)?;
            builder = builder.and_then(|it| Ok(it.with_initializer(name, value)?));
        }
        let session = builder.and_then(|mut it| it.commit_from_memory(&model));
        let session = session.map_err(|error| {
            let message = format!("{} cannot load {}: {}", self.label, program.name(), error.message().trim());
            match error.code() {
                ErrorCode::InvalidProtobuf => Fault::broken(Code::Damaged, message),
                _ => Fault::error(
                    Code::EngineLimit,
                    format!("{message} `samemodel check` tells if the graph is at fault."),
                ),
            }
        })?;
        Ok(Box::new(Loaded { session, wanted: wanted.to_vec() }))
    }
}

/// Protobuf merges a repeated message, so these bytes after a model add outputs to its graph.
fn further_outputs<'a>(names: impl Iterator<Item = &'a str>) -> Vec<u8> {
    const MODEL_GRAPH: u8 = 7;
    const GRAPH_OUTPUT: u8 = 12;
    const VALUE_NAME: u8 = 1;
    fn field(number: u8, content: &[u8]) -> Vec<u8> {
        let (mut bytes, mut length) = (vec![number << 3 | 2], content.len());
        while length >= 0x80 {
            bytes.push(length as u8 | 0x80);
            length >>= 7;
        }
        [&bytes, &[length as u8][..], content].concat()
    }
    let outputs: Vec<_> = names.flat_map(|name| field(GRAPH_OUTPUT, &field(VALUE_NAME, name.as_bytes()))).collect();
    if outputs.is_empty() { outputs } else { field(MODEL_GRAPH, &outputs) }
}

struct Loaded<'a> {
    session: ort::session::Session,
    wanted: Vec<&'a str>,
}

impl Session for Loaded<'_> {
    fn run(&mut self, feed: &Feed) -> std::result::Result<Vec<Tensor>, Failure> {
        let inputs = feed.iter().map(|(name, tensor)| Ok((name.as_str(), exchange::to_engine(name, tensor)?)));
        let mut outputs = self.session.run(inputs.collect::<Result<Vec<_>>>()?).map_err(blame)?;
        let take = |name: &&str| match outputs.remove(name) {
            Some(value) => exchange::from_engine(&value),
            None => Ok(Tensor::unread("ONNX Runtime gave no such value")),
        };
        Ok(self.wanted.iter().map(take).collect::<Result<_>>()?)
    }
}

fn blame(error: ort::Error) -> Failure {
    let message = error.message().trim().to_owned();
    let lacks_memory = message.contains("Failed to allocate memory") || message.contains("bad_alloc");
    if lacks_memory || error.code() == ErrorCode::NotImplemented {
        return Fault::error(Code::EngineLimit, format!("ONNX Runtime cannot run the model here: {message}")).into();
    }
    // A failed assertion comes with its place in the C++ source, its function and its condition.
    match message.split_once("Status Message: ").zip(message.split_once(" was false. ")) {
        Some(((node, _), (_, reason))) if !reason.is_empty() => Failure::Model(format!("{node}{reason}")),
        _ => Failure::Model(message),
    }
}
