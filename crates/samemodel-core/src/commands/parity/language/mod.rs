//! `parity` of whole models: the chat prompt, the token ids, the outputs, and where generation stops.

mod layers;
mod measurement;
mod predictions;
mod sequences;
mod sides;
mod sketch;
mod stages;
mod text;
mod tolerance;
mod vectors;
mod weights;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::Locator;
use samemodel_tensor::measure::Meter;

pub use sides::Subject;

use crate::options::ParityOptions;
use crate::report::{Finding, Report};
use crate::runners::Runner;
use crate::runners::language::{Patience, Python, Task};
use predictions::Predictions;
use sides::Side;
use stages::Stages;
use text::Script;
use vectors::Vectors;

/// `engine` is needed only for a side that is ONNX.
pub fn run(
    [source, export]: [&Subject; 2],
    engine: Result<&dyn Runner>,
    options: &ParityOptions,
    locator: &Locator,
    meter: &Meter,
    report: &mut Report,
) -> Result<()> {
    let (progress, own_texts) = (&options.progress, options.text.as_deref().map(text::read_own).transpose()?);
    let local = [source.fetch(locator, meter)?, export.fetch(locator, meter)?];
    progress.begin_step("Starting the runners");
    let patience = Patience { timeout: options.timeout, progress: progress.clone() };
    let mut python = Python::new(options.trust_remote_code, &patience);
    let mut open = |own, source| Side::open(own, source, engine.clone(), &mut python, &patience);
    let mut sides = [open(&local[0], None)?, open(&local[1], Some(&local[0]))?];
    let task = common_task(&sides)?;
    refuse_unused_options(task, options)?;

    progress.begin_step("Comparing prompts and token ids");
    let mut stages = Stages::new(&options.ignore, report);
    let script = Script::new(task, own_texts, &sides);
    let reading = script.compare(&mut sides, &mut stages);
    stages.report.engine = Some(sides::label(&sides));
    let reading = reading?;

    progress.begin_step("Comparing weights");
    let weights = weights::examine(local.each_ref(), options)?;
    for finding in weights::misstated(local.each_ref())? {
        // The noise of 8-bit activations would hide a setting that is known to be wrong.
        sides[1].precision = sides[1].precision.without_quantized_operands();
        let problem = finding.message.split(". ").next().unwrap_or_default();
        stages.report.findings.push(Finding::note(finding.code, format!("{problem}.")));
    }
    match task {
        Task::Predict => {
            let probe = Predictions::new(sequences::choose(&script, &reading, &sides, options.tokens, stages.report)?);
            let measured = measurement::measure(&probe, &mut sides, &weights, progress)?;
            tolerance::judge(&probe, &measured, &mut sides, &weights, options.max_kl, meter, &mut stages)?;
            text::compare_stops(&mut sides, measured.stops, &mut stages)?;
        }
        Task::Encode => {
            let probe = Vectors::new(&script, &reading, &mut sides)?;
            let measured = measurement::measure(&probe, &mut sides, &weights, progress)?;
            tolerance::judge(&probe, &measured, &mut sides, &weights, options.rtol, meter, &mut stages)?;
        }
    }
    stages.conclude();
    Ok(())
}

fn common_task(sides: &[Side; 2]) -> Result<Task> {
    match sides.each_ref().map(|side| side.runner.facts().task) {
        [Some(source), Some(export)] if source != export => {
            let [one, other] = if source == Task::Predict { ["source", "export"] } else { ["export", "source"] };
            let message = format!("The {one} predicts tokens, and the {other} is not loaded as a model that does.");
            Err(Fault::error(Code::Misfit, message))
        }
        [source, export] => Ok(source.or(export).unwrap_or(Task::Predict)),
    }
}

fn refuse_unused_options(task: Task, options: &ParityOptions) -> Result<()> {
    let message = match task {
        _ if options.inputs.is_some() => "--inputs is for two ONNX models. Give your own text with --text.",
        _ if options.atol.is_some() => "--atol is for ONNX models and recordings. Here the tolerance is measured.",
        Task::Predict if options.rtol.is_some() => "--rtol is not for logits. Bound a quantised model with --max-kl.",
        Task::Encode if options.max_kl.is_some() || options.tokens.is_some() => {
            "--max-kl and --tokens are for models that predict tokens. Bound a quantised model with --rtol."
        }
        _ => return Ok(()),
    };
    Err(Fault::error(Code::Usage, message))
}
