//! Runs the models in turn, so that only one is in memory at a time.

use std::collections::BTreeSet;

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

use super::layers::Layers;
use super::sides::{Kind, Side};
use super::stages::Stage;
use super::weights::Weights;
use crate::report::Distance;
use crate::runners::language::{ModelRunner, Precision, Stops};

/// One way to run a model, and to say how far two runs are apart.
pub trait Probe {
    type Outputs;

    const STAGE: Stage;
    /// The name of the distance, and the flag that bounds it.
    const MEASURE: &str;
    const FLAG: &str;
    /// The power of the outputs' error with which the distance grows.
    const POWER: i32;

    /// `source` is the first run's outputs, unless this is that run.
    fn run(
        &self,
        runner: &mut dyn ModelRunner,
        source: Option<&Self::Outputs>,
        layers: &mut Layers,
        on_progress: &dyn Fn(usize, usize),
    ) -> Result<Self::Outputs>;

    /// Brings the export's outputs into the form of the source's.
    fn align(&self, _export: &mut Self::Outputs, _source: &Self::Outputs, _sides: &mut [Side; 2]) -> Result<()> {
        Ok(())
    }

    /// One for each case.
    fn distances(&self, from: &Self::Outputs, to: &Self::Outputs) -> Result<Vec<Distance>>;

    /// A sentence on where two runs differ most.
    fn worst_places(&self, _runs: [&Self::Outputs; 2], _sides: &mut [Side; 2]) -> Result<Option<String>> {
        Ok(None)
    }
}

pub struct Run<P: Probe> {
    pub outputs: P::Outputs,
    pub layers: Layers,
}

pub struct Measured<P: Probe> {
    pub source: Run<P>,
    /// The source's code with the export's weights.
    pub decoded: Option<Run<P>>,
    pub export: Run<P>,
    /// The run with added noise, and whether it was the export's. `None` if neither side can add any.
    noisy: Option<(Run<P>, bool)>,
    pub precision: Precision,
    pub stops: [Option<Stops>; 2],
}

impl<P: Probe> Measured<P> {
    /// What the export should give.
    pub fn expected(&self) -> &Run<P> {
        self.decoded.as_ref().unwrap_or(&self.source)
    }

    /// One model's runs without and with added noise.
    pub fn noise(&self) -> Option<[&Run<P>; 2]> {
        self.noisy.as_ref().map(|(noisy, is_export)| [if *is_export { &self.export } else { self.expected() }, noisy])
    }
}

pub fn measure<P: Probe>(
    probe: &P,
    sides: &mut [Side; 2],
    weights: &Weights,
    progress: &Progress,
) -> Result<Measured<P>> {
    let precision = sides[0].precision.or_coarser(sides[1].precision);
    let is_export_noisy = sides[1].kind < sides[0].kind;
    let run = |side: &mut Side, how: &str, source: Option<&Run<P>>| -> Result<Run<P>> {
        let (mut layers, role) = (Layers::new(), side.role);
        let on_progress = |done, all| progress.begin_step(&format!("Running the {role}{how}: {done} of {all}"));
        let outputs = probe.run(&mut *side.runner, source.map(|it| &it.outputs), &mut layers, &on_progress)?;
        Ok(Run { outputs, layers })
    };
    let with_noise = |side: &mut Side, is_wanted: bool, source| {
        let is_noisy = is_wanted && !matches!(weights, Weights::RoundedInPlace) && side.runner.add_noise(precision)?;
        is_noisy.then(|| run(side, &format!(" at {precision}"), Some(source))).transpose()
    };
    let stops_of = |side: &mut Side, candidates: &BTreeSet<u32>| match P::STAGE {
        Stage::Logits => side.runner.stops(candidates),
        _ => Ok(None),
    };

    let source = run(&mut sides[0], "", None)?;
    let mut decoded = None;
    if let (Weights::Rounded { tensors, head }, Some(runner)) = (weights, sides[0].runner.as_transformers()) {
        progress.begin_step("Decoding the export's weights");
        runner.take_weights(tensors.clone(), head.clone())?;
        decoded = Some(run(&mut sides[0], " with the export's weights", Some(&source))?);
    }
    let noisy_source = with_noise(&mut sides[0], !is_export_noisy, &source)?;
    let source_stops = stops_of(&mut sides[0], &BTreeSet::new())?;
    sides[0].runner.unload()?;

    let mut export = run(&mut sides[1], "", Some(&source))?;
    let mut noisy_export = with_noise(&mut sides[1], is_export_noisy, &source)?;
    let candidates = source_stops.iter().flat_map(|it| &it.stated).copied().collect();
    let export_stops = stops_of(&mut sides[1], &candidates)?;
    sides[1].runner.unload()?;
    // A server stops at tokens that it can only be asked about.
    let source_stops = match (&export_stops, sides[0].kind) {
        (Some(stops), Kind::Server) => stops_of(&mut sides[0], &stops.stated)?,
        _ => source_stops,
    };
    for run in [&mut export].into_iter().chain(&mut noisy_export) {
        probe.align(&mut run.outputs, &source.outputs, sides)?;
    }
    let noisy = noisy_source.or(noisy_export).map(|run| (run, is_export_noisy));
    Ok(Measured { source, decoded, export, noisy, precision, stops: [source_stops, export_stops] })
}
