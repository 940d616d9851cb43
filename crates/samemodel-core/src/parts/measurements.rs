//! Holds the results of reading two models' weights, from which the report is built.

use samemodel_base::fault::Code;
use samemodel_tensor::model::Value;
use serde::{Deserialize, Serialize};

use crate::judge::{self, PairResult};
use crate::pairing::{Pair, Plan, Work};
use crate::report::{Finding, Report, Status, stored_findings};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    pub plan: Outline,
    /// This part found the shared plan to be wrong, and judged every pair by the correct one.
    pub stands_alone: bool,
    pub results: Vec<PairResult>,
    /// Computed by the first part that sees a failure.
    pub diagnosis: Option<Diagnosis>,
}

/// A serialisable summary of a [`Plan`], without its models.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub(super) pairs: usize,
    /// A digest of the pairs. Empty when there is only one part.
    pub(super) digest: String,
    keys: [Option<String>; 2],
    pub compares_a_tensor: bool,
    #[serde(with = "stored_findings")]
    findings: Vec<Finding>,
}

/// Possible explanations for the failures of the model as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    #[serde(with = "stored_findings")]
    pub findings: Vec<Finding>,
    pub proposed_rules: Option<String>,
}

impl super::Part {
    pub fn outline(self, plan: &Plan) -> Outline {
        let form = |value: &Value| value.tensor().map(|tensor| (tensor.dtype.to_string(), tensor.shape().to_vec()));
        let pair = |pair: &Pair| {
            let work = match &pair.work {
                Work::Compare { expected, actual, .. } => ("compare", form(expected.value()), form(actual)),
                Work::Missing(value) | Work::Extra(value) => ("unpaired", form(value), None),
                Work::Misfit(_) => ("misfit", None, None),
                Work::Tie => ("tie", None, None),
                Work::Ignored => ("ignored", None, None),
            };
            super::digest(&(&pair.sources, pair.export, &pair.via, work))
        };
        let digest = || super::digest(&plan.pairs.iter().map(pair).collect::<Vec<_>>());
        Outline {
            pairs: plan.pairs.len(),
            digest: if self == Self::ONLY { String::new() } else { digest() },
            keys: plan.keys.clone(),
            compares_a_tensor: plan.compares_a_tensor(),
            findings: plan.findings.clone(),
        }
    }
}

impl Measurements {
    /// Adds the entries and findings to `report`. Every pair must have a result.
    pub fn enter_in(self, report: &mut Report) {
        let Self { plan, results, diagnosis, .. } = self;
        for (role, key) in ["source", "export"].into_iter().zip(plan.keys) {
            if let Some(input) = report.inputs.iter_mut().rfind(|input| input.role == role) {
                input.key = key;
            }
        }
        let gives_a_verdict = |result: &PairResult| result.has_failed() || result.entry.status == Status::Unread;
        if !plan.compares_a_tensor && !results.iter().any(gives_a_verdict) {
            let message = "No tensor was compared, so there is no verdict. Check the paths and the --ignore patterns.";
            report.findings.push(Finding::error(Code::NothingCompared, message));
        }
        let (judgement, diagnosis) = (judge::sum_up(results), diagnosis.unwrap_or_default());
        report.findings.extend([judgement.findings, plan.findings, diagnosis.findings].into_iter().flatten());
        report.entries.extend(judgement.entries);
        report.proposed_rules = diagnosis.proposed_rules;
    }
}
