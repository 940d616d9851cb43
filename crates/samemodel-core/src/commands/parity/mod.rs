//! The `parity` command: checks that a model computes the same outputs as a reference.

mod divergence;
mod language;
mod outputs;
mod recording;
mod sweep;
mod trial;

use std::path::Path;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::Endpoint;
use samemodel_tensor::measure::Meter;
use serde_json::json;

use super::CompareOptions;
use super::comparer::Comparer;
use super::receipt::{self, Request};
use crate::options::ParityOptions;
use crate::package::{Package, Selection};
use crate::report::{Input, Proof, Report, Verdict};
use crate::runners::{self, Program, Runner};
use language::Subject;
use trial::Trial;

/// Runs two models and compares what they compute. Each is a transformers or sentence-transformers folder, a GGUF or
/// ONNX file, or the address of a server. The reference of an ONNX file may also be a recording. Every failure is in
/// the report.
///
/// Unless the embedded engine is chosen, this sets the environment variable `ORT_DISABLE_TELEMETRY` if it is unset.
/// A program whose other threads may be reading the environment from C should set it at its start.
pub fn parity(reference: impl AsRef<Path>, model: impl AsRef<Path>, options: &ParityOptions) -> Report {
    let shared = CompareOptions {
        rtol: options.rtol.unwrap_or_default(),
        atol: options.atol.unwrap_or_default(),
        strict: options.strict,
        require: options.require,
        use_token: options.use_token,
        progress: options.progress.clone(),
        ..CompareOptions::default()
    };
    let request = Request::new(&options.receipt, &options.progress, Ok(json!(options)));
    receipt::run("parity", Verdict::Identical, shared.gate(), request, |report, evidence| {
        report.proves([Proof::Outputs]);
        let Comparer { locator, meter, .. } = Comparer::new(&shared)?;
        let engine = runners::start(options.engine);
        let mut open = |role: &str, location: &Path| -> Result<Subject> {
            if let Some(endpoint) = Endpoint::at(location) {
                let (role, location, format) = (role.to_owned(), endpoint.name(), Input::SERVER.to_owned());
                report.inputs.push(Input { role, location, format, ..Input::default() });
                return Ok(Subject::Served(endpoint));
            }
            let package = super::open_with(&locator, &options.live, location, &Selection::default(), &meter)?;
            super::introduce(&package, role, location, report);
            evidence.add(role, &package);
            Ok(Subject::Stored(package.into()))
        };
        let (source, export) = (open("source", reference.as_ref())?, open("export", model.as_ref())?);
        let inputs = options.inputs.as_deref().map(|location| open("inputs", location)).transpose()?;
        match source.as_graph_or_recording().zip(export.as_graph_or_recording()) {
            Some(both) => {
                of_graphs(both, inputs.as_ref().and_then(Subject::package), engine?, options, &meter, report)?
            }
            None => language::run([&source, &export], engine, options, &locator, &meter, report)?,
        }
        [source, export].iter().chain(&inputs).filter_map(Subject::package).try_for_each(Package::confirm_unchanged)
    })
}

fn of_graphs(
    (source, export): (&Package, &Package),
    inputs: Option<&Package>,
    runner: &dyn Runner,
    options: &ParityOptions,
    meter: &Meter,
    report: &mut Report,
) -> Result<()> {
    if options.text.is_some() || options.tokens.is_some() || options.max_kl.is_some() {
        let message = "--text, --tokens and --max-kl need a folder, a GGUF file or a server on one side.";
        return Err(Fault::error(Code::Usage, message));
    }
    report.engine = Some(runner.label().to_owned());
    let model = program(export)?;
    let reference = source.model.graph.is_some().then(|| program(source)).transpose()?;
    let mut trial = Trial::new(runner, &model, options, meter);
    match (&reference, inputs) {
        (None, None) => trial.replay(recording::read(source, &model, true)?, report),
        (None, Some(_)) => {
            return Err(Fault::error(Code::Usage, "--inputs is for two ONNX models. A recording holds its own."));
        }
        (Some(reference), _) => {
            require_common_names(reference, &model)?;
            match inputs {
                Some(inputs) => {
                    recording::read(inputs, reference, false)?;
                    trial.run_both(reference, recording::read(inputs, &model, false)?)?;
                }
                None => sweep::run(&mut trial, reference, report)?,
            }
        }
    }
    trial.conclude(reference.as_ref(), report)
}

fn program(package: &Package) -> Result<Program> {
    Program::of(&package.model, &package.files).ok_or_else(|| {
        let name = package.files.first().map_or("The model", |file| file.name());
        Fault::error(Code::Usage, format!("{name} is not an ONNX model. Name the reference first, then one ONNX file."))
    })
}

fn require_common_names(reference: &Program, model: &Program) -> Result<()> {
    let inputs = |program: &Program| program.graph.required_inputs().map(|it| it.name.clone()).sorted().collect_vec();
    let unshared = if inputs(reference) != inputs(model) {
        "The two models name different inputs"
    } else if reference.output_names().iter().all(|name| model.output(name).is_none()) {
        "The two models have no output of one name"
    } else {
        return Ok(());
    };
    Err(model.misfit(format_args!("{unshared}. {}", reference.signature().trim_end_matches('.'))))
}
