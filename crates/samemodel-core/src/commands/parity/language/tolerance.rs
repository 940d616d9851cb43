//! Splits the gap between two runs into the cost of rounded weights and the rest, and holds the rest to the noise.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names::{counted, figure};
use samemodel_tensor::measure::Meter;

use super::layers;
use super::measurement::{Measured, Probe, Run};
use super::sides::Side;
use super::stages::{Stage, Stages};
use super::weights::Weights;
use crate::report::{Distance, DistancePart, Finding, Status};

/// How many times the noise an error may be. The noise is one sample, of another program's way to round.
const MEAN_MARGIN: f64 = 2.5;
const WORST_MARGIN: f64 = 6.0;
/// An error that always passes, since a noise of zero is no yardstick.
const NEGLIGIBLE: f64 = 1e-5;
const CAUSES_SHOWN: usize = 3;

fn allowed(noise: f64, margin: f64, power: i32) -> f64 {
    (noise * margin.powi(power)).max(NEGLIGIBLE.powi(power))
}

/// The distances of all cases between two runs.
struct Gap(Vec<Distance>);

impl Gap {
    fn whole(&self) -> Distance {
        Distance::of_all(&self.0)
    }

    /// The cases that go beyond `noise`.
    fn excess(&self, noise: &Self, power: i32) -> Vec<&Distance> {
        let whole = noise.whole();
        let is_beyond = |distance: &&Distance| {
            let own = noise.0.iter().filter(|it| it.case == distance.case).map(|it| it.mean).fold(whole.mean, f64::max);
            distance.mean > allowed(own, MEAN_MARGIN, power)
                || distance.worst > allowed(whole.worst, WORST_MARGIN, power)
                || !distance.worst.is_finite()
        };
        self.0.iter().filter(is_beyond).collect()
    }
}

fn figures<P: Probe>(distance: &Distance) -> String {
    if !distance.worst.is_finite() {
        return "NaN, infinity or another shape".to_owned();
    }
    let agreement = distance.same_top.map(|it| format!(", same likeliest token {:.1}%", it * 100.0));
    let (mean, worst) = (figure(distance.mean), figure(distance.worst));
    format!("mean {} {mean}, worst {worst}{}", P::MEASURE, agreement.unwrap_or_default())
}

/// `bound` is the most that the user lets quantisation cost.
pub fn judge<P: Probe>(
    probe: &P,
    measured: &Measured<P>,
    sides: &mut [Side; 2],
    weights: &Weights,
    bound: Option<f64>,
    meter: &Meter,
    stages: &mut Stages,
) -> Result<()> {
    let mut cases = Vec::new();
    let mut gap = |part, runs: Option<[&Run<P>; 2]>| -> Result<Gap> {
        let mut all =
            runs.map(|[from, to]| probe.distances(&from.outputs, &to.outputs)).transpose()?.unwrap_or_default();
        cases.extend(all.iter().filter(|_| part == DistancePart::Total).map(|it| it.case.clone()));
        all.retain(|it| cases.contains(&it.case) && !stages.ignores(P::STAGE, &it.case));
        stages.report.distances.extend(all.iter().map(|it| Distance { part, ..it.clone() }));
        Ok(Gap(all))
    };
    let Measured { source, decoded, export, precision, .. } = measured;
    let total = gap(DistancePart::Total, Some([source, export]))?;
    let cost = gap(DistancePart::Weights, decoded.as_ref().map(|decoded| [source, decoded]))?;
    let rest = gap(DistancePart::Rest, decoded.as_ref().map(|decoded| [decoded, export]))?;
    let noise = gap(DistancePart::Noise, measured.noise())?;
    if total.0.is_empty() || total.0.iter().any(|it| it.samples == 0) {
        return Err(Fault::error(Code::NothingCompared, "No output was compared, so there is no verdict."));
    }
    if !noise.whole().worst.is_finite() && total.whole().worst.is_finite() {
        return Err(Fault::error(
            Code::NonFinite,
            format!("At {precision} the model gives NaN, so its noise is unknown."),
        ));
    }
    let rest = if decoded.is_some() { &rest } else { &total };
    let mut excess = rest.excess(&noise, P::POWER);
    let is_finite = total.whole().worst.is_finite();
    let cost = match weights {
        Weights::Rounded { .. } => Some(cost.whole()),
        Weights::RoundedInPlace if is_finite => Some(total.whole()),
        Weights::Unproved(_) | Weights::Hidden if is_finite && bound.is_some() => Some(total.whole()),
        _ => None,
    };
    excess.retain(|_| cost.is_none() || decoded.is_some());

    let unit = if P::STAGE == Stage::Logits { "position" } else { "vector" };
    let overall = format!("Over {}: {}.", counted(total.whole().samples, unit), figures::<P>(&total.whole()));
    let mut findings = vec![Finding::note(Code::Distance, overall)];
    let is_too_costly = cost.as_ref().zip(bound).is_some_and(|(cost, bound)| cost.mean > bound);
    findings.extend(cost.as_ref().map(|cost| state_cost::<P>(cost, weights, bound, is_too_costly)));
    let yardstick = match measured.noise() {
        Some(_) => format!(
            "The model's own noise at {precision} has {}.",
            figures::<P>(&Distance { same_top: None, ..noise.whole() })
        ),
        None => "Neither side can show its own noise.".to_owned(),
    };
    let against = if decoded.is_some() { "the source with the export's weights" } else { "the source" };
    let mut failed = Status::Different;
    if let Some(worst) = excess.iter().max_by(|a, b| a.mean.total_cmp(&b.mean)) {
        let gap = format!("Against {against}, `{}` has {}. {yardstick}", worst.case, figures::<P>(worst));
        let advice = format!("To accept the whole gap, bound it with {}.", P::FLAG);
        let code = P::STAGE.code();
        match weights {
            Weights::Unproved(why) if is_finite => {
                failed = Status::Unread;
                let message = format!("{gap} Quantisation cannot be told from a fault, since {why}. {advice}");
                findings.push(Finding::error(code, message));
            }
            Weights::Hidden if is_finite => {
                findings.push(Finding::different(code, format!("{gap} The server's model may be quantised. {advice}")));
            }
            _ => findings.push(Finding::different(code, gap)),
        }
        if let Weights::NoExcuse(causes) = weights {
            findings.extend(causes.iter().take(CAUSES_SHOWN).map(|it| Finding::note(it.code, &it.message)));
        }
        let runs = [measured.expected(), export];
        let case = if P::STAGE == Stage::Logits { &*worst.case } else { "" };
        let noisy = measured.noise().map(|runs| runs.map(|run| &run.layers));
        layers::locate(
            case,
            runs.map(|run| &run.layers),
            noisy,
            |it| allowed(it, MEAN_MARGIN, 1),
            meter,
            stages.report,
        )?;
        let places = probe.worst_places(runs.map(|run| &run.outputs), sides)?;
        findings.extend(places.map(|it| Finding::note(Code::Divergence, it)));
    } else if cost.is_none() || decoded.is_some() {
        let rest = decoded.as_ref().map(|_| format!("Against {against}: {}. ", figures::<P>(&rest.whole())));
        findings.push(Finding::note(Code::Tolerance, rest.unwrap_or_default() + &yardstick));
    }
    for case in &cases {
        let status = match excess.iter().map(|it| &it.case).contains(case) {
            _ if is_too_costly => Status::Different,
            true => failed,
            false => Status::Close,
        };
        stages.enter(P::STAGE, case, status);
    }
    stages.report.findings.append(&mut findings);
    Ok(())
}

fn state_cost<P: Probe>(cost: &Distance, weights: &Weights, bound: Option<f64>, is_too_costly: bool) -> Finding {
    let subject = match weights {
        Weights::Rounded { .. } | Weights::RoundedInPlace => "The rounding of the weights costs",
        _ => "Quantisation and any fault of conversion together cost",
    };
    let cost = format!("{subject} {}.", figures::<P>(cost));
    match bound {
        Some(bound) if is_too_costly => {
            Finding::different(Code::QuantizationCost, format!("{cost} That is more than {} {bound}.", P::FLAG))
        }
        Some(_) => Finding::note(Code::QuantizationCost, cost),
        None => Finding::note(Code::QuantizationCost, format!("{cost} {} bounds the mean.", P::FLAG)),
    }
}
