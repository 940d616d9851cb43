//! Judges the outputs of all cases as two models, with a tolerance for each precision.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::glob;
use samemodel_base::names::{self, figure};
use samemodel_tensor::measure::{Meter, Survey, Tolerance};
use samemodel_tensor::model::{Dtype, Item, Model, Tensor, Value};

use super::ParityOptions;
use crate::judge;
use crate::pairing::rules::Rules;
use crate::pairing::{self, Pair, Policy, Work};
use crate::report::{Entry, Finding, Report, Status};

/// The outputs of the reference and the model, named as in a recording.
#[derive(Default)]
pub struct Outputs {
    pub expected: Model,
    pub actual: Model,
    /// For a graph that computes in half precision: the tolerance that was measured for each output.
    pub measured: HashMap<String, Tolerance>,
}

pub fn entry_name(case: &str, output: &str) -> String {
    if case.is_empty() { format!("output.{output}") } else { format!("{case}.output.{output}") }
}

/// The outputs of one case, as items of a model.
pub fn items<'a>(case: &'a str, outputs: &'a [(String, Tensor)]) -> impl Iterator<Item = Item> + 'a {
    outputs.iter().map(move |(name, tensor)| Item::new(entry_name(case, name), Value::Tensor(tensor.clone())))
}

/// The user's tolerance, or else the default for the less precise dtype.
pub fn tolerance(options: &ParityOptions, dtypes: [Dtype; 2]) -> Tolerance {
    let default = |dtype| match dtype {
        Dtype::F16 => 1e-2,
        Dtype::Bf16 => 5e-2,
        _ => 1e-4,
    };
    let is_given = options.atol.or(options.rtol).is_some();
    let otherwise = if is_given { 0.0 } else { f64::max(default(dtypes[0]), default(dtypes[1])) };
    let [absolute, relative] = [options.atol, options.rtol].map(|given| given.unwrap_or(otherwise));
    Tolerance { absolute, relative, ..Tolerance::default() }
}

fn tensors<'a>(pair: &'a Pair) -> Option<[&'a Tensor; 2]> {
    let Work::Compare { expected, actual, .. } = &pair.work else { return None };
    Some([expected.value().tensor()?, actual.tensor()?])
}

impl Outputs {
    /// For the output of this name, in any case.
    pub fn tolerance(&self, options: &ParityOptions, output: &str, dtypes: [Dtype; 2]) -> Tolerance {
        self.measured.get(output).copied().unwrap_or_else(|| tolerance(options, dtypes))
    }

    pub fn judge(&self, options: &ParityOptions, meter: &Meter, report: &mut Report) -> Result<()> {
        let ignore = options.ignore.iter().map(|pattern| self.in_every_case(pattern)).collect_vec();
        let policy = Policy {
            loaders: Default::default(),
            source_key: None,
            export_key: None,
            ignore: &ignore,
            allow_missing: &[],
            rules: &Rules::default(),
            tolerance: Tolerance::default(),
            same_loader: true,
            is_whole: false,
            weights_only: false,
            outputs_agree: false,
        };
        let mut plan = pairing::plan([&self.expected, &self.actual], &policy, meter)?;
        report.findings.append(&mut plan.findings);
        let compares_a_tensor = plan.compares_a_tensor();
        let tolerance_of = |pair: &Pair| {
            let entry = pair.export.unwrap_or_default();
            let mut outputs = entry.match_indices("output.").map(|(at, marker)| &entry[at + marker.len()..]);
            let output = outputs.find(|it| self.measured.contains_key(*it)).unwrap_or_default();
            self.tolerance(options, output, tensors(pair).map_or([Dtype::F32; 2], |both| both.map(|it| it.dtype)))
        };
        if !self.measured.is_empty() {
            let message = "A graph computes in half precision, so the tolerance was measured: it was run again with its \
                           weights moved by one rounding step.";
            report.findings.push(Finding::note(Code::Tolerance, message));
        }
        plan.pairs.sort_by(|a, b| tolerance_of(a).absolute.total_cmp(&tolerance_of(b).absolute));
        for pairs in plan.pairs.chunk_by(|a, b| tolerance_of(a) == tolerance_of(b)) {
            let mut judgement = judge::judge(pairs, &self.expected, tolerance_of(&pairs[0]), meter)?;
            report.findings.extend(judgement.findings.into_iter().filter_map(of_outputs));
            report.findings.extend(refuse_nans(pairs, &mut judgement.entries, meter)?);
            let Tolerance { absolute, relative, .. } = tolerance_of(&pairs[0]);
            if pairs.iter().filter_map(tensors).any(|[it, _]| it.dtype.float().is_some()) {
                report.scope.add_options(&serde_json::json!({"rtol": relative, "atol": absolute}));
            }
            report.findings.extend(state_tolerance(pairs, &judgement.entries, tolerance_of(&pairs[0])));
            report.entries.append(&mut judgement.entries);
        }
        if !compares_a_tensor && report.entries.iter().all(|entry| entry.status != Status::Missing) {
            let message = "No output was compared, so there is no verdict. Check the reference and any --ignore.";
            report.findings.push(Finding::error(Code::NothingCompared, message));
        }
        Ok(())
    }

    /// A pattern may name one entry, or one output across all test cases.
    fn in_every_case(&self, pattern: &str) -> String {
        let widened = format!("*output.{pattern}");
        let mut names = self.expected.items.iter().chain(&self.actual.items).map(|item| &item.name);
        if names.any(|name| glob::matches(&widened, name)) { widened } else { pattern.to_owned() }
    }
}

/// Adapts a finding to outputs. The judge's wording assumes weights: it mentions `compare` flags and training.
fn of_outputs(mut finding: Finding) -> Option<Finding> {
    for guess in [", as by training", ", as if initialised again"] {
        finding.message = finding.message.replace(guess, "");
    }
    (finding.code != Code::Advice).then_some(finding)
}

/// Two NaN weights count as equal, but two NaN outputs do not show that the computations agree.
fn refuse_nans(pairs: &[Pair], entries: &mut [Entry], meter: &Meter) -> Result<Option<Finding>> {
    let passing = pairs.iter().zip(entries).filter(|(_, entry)| entry.status <= Status::Close);
    let (surveys, entries): (Vec<_>, Vec<_>) = passing
        .filter_map(|(pair, entry)| {
            Some((Survey { tensor: tensors(pair)?[1], moments: false, checksum: false }, entry))
        })
        .unzip();
    let mut spoiled = Vec::new();
    let profiles = meter.profiles(&surveys)?;
    let are_spoiled = profiles
        .iter()
        .zip(&surveys)
        .map(|(it, survey)| it.nans > 0 || it.infinities >= survey.tensor.elements().max(1));
    for (_, entry) in are_spoiled.zip(entries).filter(|(is_spoiled, _)| *is_spoiled) {
        entry.status = Status::Unread;
        spoiled.push(entry.name().to_owned());
    }
    let message = format!(
        "{}: NaN, or only infinities, on both sides proves nothing. Check the weights, or use inputs that give \
         numbers.",
        names::first_few(&spoiled)
    );
    Ok((!spoiled.is_empty()).then(|| Finding::error(Code::NonFinite, message)))
}

fn state_tolerance(pairs: &[Pair], entries: &[Entry], tolerance: Tolerance) -> Option<Finding> {
    let dtypes = pairs.iter().filter_map(tensors).flatten().map(|it| it.dtype).filter(|it| it.float().is_some());
    let dtypes = Some(dtypes.unique().join(" and ")).filter(|dtypes| !dtypes.is_empty())?;
    let (absolute, relative) = (figure(tolerance.absolute), figure(tolerance.relative));
    let is_beyond_help =
        |entry: &Entry| entry.status > Status::Close && entry.status != Status::Ignored && entry.passes_with.is_none();
    let smallest = if entries.iter().any(is_beyond_help) {
        "No tolerance would pass.".to_owned()
    } else {
        let worst = entries.iter().filter_map(|entry| entry.stats.as_ref()?.max_abs).fold(0.0, f64::max);
        format!("The smallest that would pass is --atol {}.", judge::at_least(worst))
    };
    let message = format!("Tolerance for {dtypes} outputs: --atol {absolute} --rtol {relative}. {smallest}");
    Some(Finding::note(Code::Tolerance, message))
}
