//! Measures how far half precision alone can move a graph's outputs.
//!
//! The graph is run again with each weight moved by one step of that precision, or left alone, at random. Rounding its
//! weights and activations moves the outputs about as much.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::measure::Tolerance;
use samemodel_tensor::model::{Dtype, Region, Tensor};

use super::{Named, Trial};
use crate::runners::Program;

/// The tolerance is this many times the largest change that was measured.
const MARGIN: f64 = 3.0;
/// How many roundings of an output itself are allowed.
const ROUNDINGS: f64 = 4.0;
/// However unsteady the graph, the tolerance stays below this share of the size that nine in ten elements are under.
const LARGEST_SHARE: f64 = 0.15;
const SAMPLED: u64 = 1 << 20;

impl Trial<'_> {
    /// The tolerance for each output, if either graph computes in half precision. `actual` has the model's outputs for
    /// each case that it could run.
    pub(super) fn rounding(
        &self,
        reference: Option<&Program>,
        actual: &[Option<Named>],
    ) -> Result<HashMap<String, Tolerance>> {
        let sides = reference.map(|it| (0, it)).into_iter().chain([(1, self.model)]);
        let halves = sides.filter_map(|(side, program)| Some((side, program, program.half_precision()?)));
        let roundoff = |dtype: Dtype| dtype.float().map_or(0.0, |format| format.unit_roundoff());
        let narrowest = halves.max_by(|a, b| roundoff(a.2).total_cmp(&roundoff(b.2)));
        let Some((side, program, precision)) = narrowest.filter(|_| self.options.atol.or(self.options.rtol).is_none())
        else {
            return Ok(HashMap::default());
        };
        let (dithered, relative) = (program.dithered(precision), ROUNDINGS * roundoff(precision));
        let mut model = self.load(&dithered, dithered.output_names())?;
        let mut tolerances: HashMap<String, Tolerance> = HashMap::default();
        for (case, actual) in self.cases.iter().zip(actual) {
            let Some(steady) = [Some(&case.expected), actual.as_ref()][side] else { continue };
            let moved = model.run(&case.feeds[side])?.unwrap_or_else(|_| steady.clone());
            for ((name, steady), (_, moved)) in steady.iter().zip(&moved) {
                let expected = case.expected.iter().find(|(other, _)| other == name).map(|(_, it)| it);
                let Some(expected) = expected.filter(|it| it.is_readable() && it.dtype.float().is_some()) else {
                    continue;
                };
                let mut noise = 0.0;
                if steady.lines_up_with(moved) {
                    let changes = sample(steady)?.into_iter().zip(sample(moved)?);
                    let changes = changes.map(|(steady, moved)| (moved - steady).abs() - relative * steady.abs());
                    noise = changes.filter(|it| it.is_finite()).fold(0.0, f64::max);
                }
                // Quantiles, since a masked element may be as large as the type allows.
                let sizes = sample(expected)?.into_iter().map(f64::abs).filter(|it| it.is_finite() && *it > 0.0);
                let sizes = sizes.sorted_by(f64::total_cmp).collect_vec();
                let [usual, large] = [5, 9].map(|tenths| sizes.get(sizes.len() * tenths / 10).copied().unwrap_or(0.0));
                let absolute = (MARGIN * noise).max(relative * usual).min(LARGEST_SHARE * large);
                let tolerance = tolerances.entry(name.clone()).or_default();
                (tolerance.absolute, tolerance.relative) =
                    (tolerance.absolute.max(one_digit(absolute)), one_digit(relative));
            }
        }
        Ok(tolerances)
    }
}

fn sample(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.read_f64(&Region::middle(tensor.shape(), SAMPLED))
}

/// Rounded to one digit, so that like outputs share a tolerance.
fn one_digit(value: f64) -> f64 {
    format!("{value:.0e}").parse().unwrap_or(value)
}
