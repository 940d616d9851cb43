//! Runs the test cases on both sides and compares the outputs.

mod rounding;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::measure::{Claim, Meter};
use samemodel_tensor::model::Tensor;

use super::outputs::{self, Outputs, entry_name};
use super::recording::{self, Case};
use super::{ParityOptions, divergence};
use crate::report::{Finding, Report, Status};
use crate::runners::{Failure, Feed, Program, Runner, Session};

/// Bounds the runs that look for two exchanged inputs.
const MOST_EXCHANGES: usize = 28;

pub type Named = Vec<(String, Tensor)>;

/// One model, loaded.
pub struct LoadedModel<'a> {
    session: Box<dyn Session + 'a>,
    program: &'a Program,
    wanted: Vec<&'a str>,
    meter: &'a Meter,
}

impl LoadedModel<'_> {
    /// The inner error is the model's own failure on these inputs.
    pub fn run(&mut self, feed: &Feed) -> Result<std::result::Result<Named, String>> {
        self.meter.progress().check_not_cancelled()?;
        let feed = feed.iter().map(|(name, tensor)| (name.clone(), self.program.as_input(name, tensor))).collect();
        match self.session.run(&feed) {
            Ok(tensors) => Ok(Ok(self.wanted.iter().map(|&name| name.to_owned()).zip(tensors).collect())),
            Err(Failure::Model(words)) => Ok(Err(words)),
            Err(Failure::Other(fault)) => Err(fault),
        }
    }
}

/// A test case that the reference has run and the model has not.
pub struct Pending {
    pub name: String,
    /// For the reference, and for the model.
    pub feeds: [Feed; 2],
    pub expected: Named,
}

pub struct Trial<'a> {
    runner: &'a dyn Runner,
    pub model: &'a Program,
    pub options: &'a ParityOptions,
    pub meter: &'a Meter,
    pub cases: Vec<Pending>,
}

impl<'a> Trial<'a> {
    pub fn new(runner: &'a dyn Runner, model: &'a Program, options: &'a ParityOptions, meter: &'a Meter) -> Self {
        Self { runner, model, options, meter, cases: Vec::new() }
    }

    pub fn load<'p>(&self, program: &'p Program, wanted: Vec<&'p str>) -> Result<LoadedModel<'p>>
    where
        'a: 'p,
    {
        Ok(LoadedModel { session: self.runner.load(program, &wanted)?, program, wanted, meter: self.meter })
    }

    /// Takes the expected outputs from a recording.
    pub fn replay(&mut self, cases: Vec<Case>, report: &mut Report) {
        report.findings.extend(recording::note_on_sizes(&cases, self.model));
        let pending =
            |case: Case| Pending { name: case.name, feeds: [Feed::new(), case.inputs], expected: case.outputs };
        self.cases.extend(cases.into_iter().map(pending));
    }

    /// Takes the expected outputs from a run of the reference.
    pub fn run_both(&mut self, reference: &'a Program, cases: Vec<Case>) -> Result<()> {
        let mut runner = self.load(reference, reference.output_names())?;
        for Case { name, inputs, .. } in cases {
            let expected = runner.run(&inputs)?.map_err(|words| {
                let message = format!("{} fails on the given {}: {words}", reference.name(), describe(&inputs));
                Fault::error(Code::ReferenceFails, message)
            })?;
            self.cases.push(Pending { name, feeds: [inputs.clone(), inputs], expected });
        }
        Ok(())
    }

    /// Runs the model on every case. The reference's session has been dropped, so only one model is in memory at a
    /// time.
    pub fn conclude(&self, reference: Option<&'a Program>, report: &mut Report) -> Result<()> {
        let (mut outputs, mut runner) = (Outputs::default(), self.load(self.model, self.model.output_names())?);
        let mut results = Vec::new();
        for Pending { name, feeds: [_, feed], expected } in &self.cases {
            outputs.expected.items.extend(outputs::items(name, expected));
            let result = runner.run(feed)?;
            match &result {
                Ok(actual) => outputs.actual.items.extend(outputs::items(name, actual)),
                Err(words) => {
                    let case = if name.is_empty() { String::new() } else { format!(" in case {name}") };
                    let (model, inputs) = (self.model.name(), describe(feed));
                    let message = format!("{model} fails on a shape that it declares, {inputs}{case}: {words}");
                    report.findings.push(Finding::different(Code::RunFails, message));
                }
            }
            results.push(result.ok());
        }
        drop(runner);
        outputs.measured = self.rounding(reference, &results)?;
        let has_failed = report.findings.iter().any(|finding| finding.code == Code::RunFails);
        outputs.judge(self.options, self.meter, report)?;
        if !has_failed && report.entries.iter().any(|entry| matches!(entry.status, Status::Missing | Status::Extra)) {
            let message = format!("{} Leave an output out on purpose with --ignore.", self.model.signature());
            report.findings.push(Finding::note(Code::Advice, message));
        }
        report.findings.extend(self.baked_size(&outputs, report));
        let mismatch = self.first_mismatch(report);
        let failed = self.cases.iter().zip(&results).find(|(_, result)| result.is_none()).map(|(case, _)| case);
        if let Some(case) = mismatch.as_ref().map(|(case, _)| *case).or(failed)
            && let Some(finding) = self.exchanged_inputs(case, &outputs)?
        {
            report.findings.push(finding);
        } else if let Some((reference, (case, failing))) = reference.zip(mismatch) {
            divergence::locate(self, reference, case, &failing, report);
        }
        Ok(())
    }

    /// Looks for two inputs of one type and shape, with whose values exchanged the model gives the expected outputs.
    fn exchanged_inputs(&self, case: &Pending, outputs: &Outputs) -> Result<Option<Finding>> {
        let feed = &case.feeds[1];
        let kind = |at: usize| (feed[at].1.dtype, feed[at].1.shape());
        let pairs = (0..feed.len())
            .array_combinations()
            .filter(|&[a, b]| kind(a) == kind(b))
            .take(MOST_EXCHANGES)
            .collect_vec();
        if pairs.is_empty() {
            return Ok(None);
        }
        let mut model = self.load(self.model, self.model.output_names())?;
        for [first, second] in pairs {
            let mut exchanged = feed.clone();
            (exchanged[first].1, exchanged[second].1) = (feed[second].1.clone(), feed[first].1.clone());
            let Ok(actual) = model.run(&exchanged)? else { continue };
            let both = case.expected.iter().cartesian_product(&actual).filter(|(ours, theirs)| ours.0 == theirs.0);
            let claims = both.map(|((name, expected), (_, actual))| {
                let tolerance = outputs.tolerance(self.options, name, [expected.dtype, actual.dtype]);
                Claim::agrees(expected.clone(), actual.clone(), tolerance)
            });
            if self.meter.prove(&claims.collect_vec())?.iter().all_equal_value() == Ok(&true) {
                let (model, first, second) = (self.model.name(), &feed[first].0, &feed[second].0);
                let message = format!(
                    "{first} and {second} changed places: {model} agrees once they are exchanged. Give input_names in \
                     the order of the arguments of forward."
                );
                return Ok(Some(Finding::different(Code::ExchangedInputs, message)));
            }
        }
        Ok(None)
    }

    /// Detects a hard-coded size: the model is correct at one size, but fails or gives the wrong shape at another.
    fn baked_size(&self, outputs: &Outputs, report: &Report) -> Option<Finding> {
        let shapes: HashMap<_, _> = outputs.actual.tensors().map(|(name, tensor)| (name, tensor.shape())).collect();
        let passed = report.entries.iter().filter(|entry| entry.status <= Status::Close);
        let passed: HashSet<_> = passed.map(|entry| entry.name()).collect();
        let named = |case: &Pending| case.expected.iter().map(|(name, _)| entry_name(&case.name, name)).collect_vec();
        let right = self.cases.iter().find(|case| named(case).iter().all(|name| passed.contains(&**name)))?;
        let is_misshapen = |case: &&Pending| {
            let mut both = named(case).into_iter().zip(&case.expected);
            both.any(|(name, (_, tensor))| shapes.get(&*name) != Some(&tensor.shape()))
        };
        let wrong = self.cases.iter().find(is_misshapen)?;
        let [right, wrong] = [right, wrong].map(|case| describe(&case.feeds[1]));
        let message = format!(
            "The model agrees on {right} but not on {wrong}, so a size may be baked in. Declare the axis dynamic, \
             and look for len(), int() or a loop over it in the code that was exported."
        );
        (right != wrong).then(|| Finding::note(Code::BakedSize, message))
    }

    /// The first case with outputs that differ, and their names.
    fn first_mismatch(&self, report: &Report) -> Option<(&Pending, Vec<&'a str>)> {
        let differs = |name: &str| report.entries.iter().any(|it| it.status == Status::Different && it.name() == name);
        self.cases.iter().find_map(|case| {
            let mut failing = self.model.output_names();
            failing.retain(|output| differs(&entry_name(&case.name, output)));
            (!failing.is_empty()).then_some((case, failing))
        })
    }
}

pub fn describe(feed: &Feed) -> String {
    feed.iter().map(|(name, tensor)| format!("{name}: {} {:?}", tensor.dtype, tensor.shape())).join(", ")
}
