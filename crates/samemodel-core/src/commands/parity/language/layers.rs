//! Finds the first layer whose hidden states diverge. It only explains a verdict that the outputs have decided.

use samemodel_base::fault::{Code, Result};
use samemodel_base::names::figure;
use samemodel_tensor::measure::{Comparison, Meter, Tolerance};
use samemodel_tensor::model::{Region, Tensor};

use crate::judge;
use crate::report::{Entry, Finding, Report, Status};

/// How many positions' hidden states are kept, at the end of a case's first sequence.
pub const WATCHED: usize = 16;

/// The case, the layer's name and its output.
pub type Layers = Vec<(&'static str, String, Tensor)>;

pub fn length(values: &[f64]) -> f64 {
    values.iter().filter(|it| it.is_finite()).map(|it| it * it).sum::<f64>().sqrt()
}

pub fn relative_error(from: &[f64], to: &[f64]) -> f64 {
    let squares = from.iter().zip(to).filter(|(a, b)| a != b).map(|(a, b)| (a - b).powi(2));
    match squares.sum::<f64>().sqrt() {
        0.0 => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error / length(from),
    }
}

/// `runs` are the expected one and the export's. A layer diverges if its error is over `allowed` of its noise.
pub fn locate(
    case: &str,
    runs: [&Layers; 2],
    noise: Option<[&Layers; 2]>,
    allowed: impl Fn(f64) -> f64,
    meter: &Meter,
    report: &mut Report,
) -> Result<()> {
    let states = |runs: [&Layers; 2], layer: &str| {
        let find = |run: &Layers| Some(run.iter().find(|it| (it.0, &*it.1) == (case, layer))?.2.clone());
        find(runs[0]).zip(find(runs[1])).filter(|(from, to)| from.shape() == to.shape())
    };
    let error = |(from, to): &(Tensor, Tensor)| -> Result<f64> {
        let whole = Region::whole(from.shape());
        Ok(relative_error(&from.read_f64(&whole)?, &to.read_f64(&whole)?))
    };
    let mut first = None;
    for (_, layer, _) in runs[0].iter().filter(|it| it.0 == case) {
        let Some((pair, noisy)) = states(runs, layer).zip(noise.and_then(|it| states(it, layer))) else { continue };
        let (error, noise, tolerance) = (error(&pair)?, error(&noisy)?, Tolerance::default());
        let status = if error > allowed(noise) { Status::Different } else { Status::Close };
        first = first.or((status == Status::Different).then_some((layer, error, noise)));
        let difference = meter.differences(&[Comparison::new(&pair.0, &pair.1, tolerance)])?.pop();
        report.nodes.push(Entry {
            stats: difference.filter(|it| it.values_differ).map(|it| judge::stats(&it, pair.0.shape(), tolerance)),
            ..Entry::new(Some(layer.clone()), Some(layer.clone()), status)
        });
    }
    let message = match first {
        _ if report.nodes.is_empty() => return Ok(()),
        Some((layer, error, noise)) => format!(
            "The first to diverge is {layer}: its output has a relative error of {}, where rounding explains {}.",
            figure(error),
            figure(noise)
        ),
        None => "No layer diverges by more than rounding explains. Look at what follows the last.".to_owned(),
    };
    report.findings.push(Finding::note(Code::Divergence, message));
    Ok(())
}
