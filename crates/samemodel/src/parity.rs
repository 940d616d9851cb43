//! The arguments of `parity`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use samemodel_core::{Engine, ParityOptions, Progress, Report};

use crate::arguments::Gate;
use crate::output::Receipt;

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    /// ONNX Runtime, from ORT_DYLIB_PATH, the active Python environment or the system
    Onnxruntime,
    /// The engine that is built in
    Embedded,
}

#[derive(Args)]
pub struct ParityArguments {
    /// A recording of inputs and outputs, or another ONNX model
    reference: PathBuf,
    /// The ONNX model to run
    model: PathBuf,

    /// Run two ONNX models on the inputs in this file, instead of seeded ones
    #[arg(long, value_name = "FILE", help_heading = "Running")]
    inputs: Option<PathBuf>,
    /// What runs the models [default: onnxruntime if it is installed]
    #[arg(long, value_name = "NAME", help_heading = "Running")]
    engine: Option<EngineName>,

    /// Floats pass when |model - reference| <= A + R * |reference| [default: 1e-4 for both, more for half precision]
    #[arg(long, value_name = "R", help_heading = "Outputs")]
    rtol: Option<f64>,
    /// The absolute part of the tolerance. If only one part is given, the other is 0
    #[arg(long, value_name = "A", help_heading = "Outputs")]
    atol: Option<f64>,
    /// Leave these outputs out on both sides; * spans dots
    #[arg(long, value_name = "GLOB", help_heading = "Outputs")]
    ignore: Vec<String>,

    #[command(flatten)]
    gate: Gate,
    #[command(flatten)]
    receipt: Receipt,
}

impl ParityArguments {
    pub fn run(self, progress: Progress) -> Report {
        let mut options = ParityOptions::default();
        options.engine = self.engine.map(|name| match name {
            EngineName::Onnxruntime => Engine::OnnxRuntime,
            EngineName::Embedded => Engine::Embedded,
        });
        (options.inputs, options.ignore) = (self.inputs, self.ignore);
        (options.rtol, options.atol) = (self.rtol, self.atol);
        (options.strict, options.require) = self.gate.resolve();
        options.receipt = self.receipt.path;
        options.progress = progress;
        samemodel_core::parity(&self.reference, &self.model, &options)
    }
}
