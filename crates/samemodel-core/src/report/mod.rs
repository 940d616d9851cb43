//! The one result type of every command.

mod distance;
mod entry;
mod finding;
mod inventory;
mod scope;
mod state;

use itertools::Itertools;
use samemodel_base::fault::Code;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use distance::{Distance, DistancePart};
pub use entry::{Cause, Entry, Quantized, Stats, Status};
pub use finding::{Finding, Severity, stored_findings};
pub use inventory::{Content, Input, ValueStats};
pub use samemodel_tensor::model::Step;
pub use scope::{Proof, Scope};
pub use state::StateKind;

/// The answer to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Same names, dtypes, shapes and bits.
    Identical,
    /// The same numbers after steps that lose nothing.
    Equivalent,
    /// Differs only by what the user allowed.
    Close,
    /// One model was read and no fault was found, or one part of a comparison ran to the end.
    Sound,
    /// No verdict could be reached.
    Error,
    /// Something differs, is missing or is extra.
    Different,
    /// A model is damaged or contradicts itself.
    Broken,
}

impl Verdict {
    /// If several verdicts apply, the highest rank wins.
    fn rank(self) -> u8 {
        self as u8
    }

    pub(crate) fn is_pass(self) -> bool {
        self.rank() < Self::Error.rank()
    }
}

/// What a pass must also satisfy. The verdict stays; only `passed` changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub strict: bool,
    pub require: Option<Verdict>,
}

impl Gate {
    /// A gate that passes only what both gates pass.
    pub fn and(self, other: Self) -> Self {
        let require = self.require.into_iter().chain(other.require).min_by_key(|verdict| verdict.rank());
        Self { strict: self.strict || other.strict, require }
    }
}

/// How many entries have each status.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each field is named after the status that it counts")]
pub struct Counts {
    /// The sum of the next four.
    pub compared: u64,
    pub identical: u64,
    pub equivalent: u64,
    pub close: u64,
    pub different: u64,
    pub missing: u64,
    pub extra: u64,
    pub ignored: u64,
    pub unread: u64,
    /// Tensors in the model, for commands that read one model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensors: Option<u64>,
    /// Their elements.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elements: Option<u64>,
}

impl Counts {
    fn add(&mut self, status: Status, count: u64) {
        self.compared += if status <= Status::Different { count } else { 0 };
        *match status {
            Status::Identical => &mut self.identical,
            Status::Equivalent => &mut self.equivalent,
            Status::Close => &mut self.close,
            Status::Different => &mut self.different,
            Status::Missing => &mut self.missing,
            Status::Extra => &mut self.extra,
            Status::Ignored => &mut self.ignored,
            Status::Unread => &mut self.unread,
        } += count;
    }
}

/// Everything that a command found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The version of the JSON form.
    pub schema: u32,
    /// The command that was run.
    pub command: String,
    /// The answer.
    pub verdict: Verdict,
    /// Whether the verdict is a pass that also meets `strict` and `require`.
    pub passed: bool,
    /// What a pass proves.
    #[serde(skip_serializing_if = "Scope::is_empty")]
    pub scope: Scope,
    /// The entries by status.
    pub counts: Counts,
    /// The part of `counts` that has no entries.
    #[serde(skip)]
    unlisted: Counts,
    /// The models that were read.
    pub inputs: Vec<Input>,
    /// What became of each tensor, in an order that depends on the inputs alone.
    pub entries: Vec<Entry>,
    /// Errors, then warnings, then notes.
    pub findings: Vec<Finding>,
    /// What `inspect` found.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub contents: Vec<Content>,
    /// TOML rules that would explain the unpaired tensors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proposed_rules: Option<String>,
    /// The name and version of the engine that `parity` used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// After a mismatch of two ONNX models: the error at each node, in graph order. `export` is the node, and `source`
    /// the reference's value that it was compared with. For two whole models, the error after each layer. These do not
    /// affect the verdict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Entry>,
    /// How far the runs of two whole models are apart.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub distances: Vec<Distance>,
    /// Marks the report of one part of a comparison, and holds what `merge` needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) part: Option<PartRecord>,
}

/// JSON that only `merge` reads.
#[derive(Clone, Debug, Serialize)]
pub struct PartRecord(Box<RawValue>);

impl PartRecord {
    pub fn of(record: &impl Serialize) -> Self {
        Self(serde_json::value::to_raw_value(record).expect("a record holds only strings, numbers and lists"))
    }
}

impl PartialEq for PartRecord {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

impl Report {
    /// A report with the verdict `error`, for a failure outside the library such as a wrong call.
    pub fn failure(command: &str, code: Code, message: &str) -> Self {
        let mut report = Self::open(command);
        report.findings.push(Finding::error(code, message));
        report
    }

    /// 0 for a pass, 2 for `error`, otherwise 1.
    pub fn exit_code(&self) -> u8 {
        match self.verdict {
            _ if self.passed => 0,
            Verdict::Error => 2,
            _ => 1,
        }
    }

    /// `--allow-cast` or `--allow-quantized`, if that flag would pass every entry that failed.
    pub fn passes_with(&self) -> Option<&str> {
        let mut flags =
            self.entries.iter().filter(|entry| entry.has_failed()).map(|entry| entry.passes_with.as_deref());
        flags.all_equal_value().ok()?.filter(|flag| flag.starts_with("--allow-"))
    }

    /// A report to fill in. It fails until it is concluded.
    pub(crate) fn open(command: &str) -> Self {
        Self {
            schema: 1,
            command: command.to_owned(),
            verdict: Verdict::Error,
            passed: false,
            scope: Scope::default(),
            counts: Counts::default(),
            unlisted: Counts::default(),
            inputs: Vec::new(),
            entries: Vec::new(),
            findings: Vec::new(),
            contents: Vec::new(),
            proposed_rules: None,
            engine: None,
            nodes: Vec::new(),
            distances: Vec::new(),
            part: None,
        }
    }

    /// Records proofs, which are kept only if the report passes.
    pub(crate) fn proves(&mut self, proofs: impl IntoIterator<Item = Proof>) {
        self.scope.proved.extend(proofs);
    }

    /// Counts rows that are too many to list. At least one of their status must have an entry, for the verdict.
    pub(crate) fn count_unlisted(&mut self, status: Status, count: u64) {
        self.unlisted.add(status, count);
    }

    /// The only place where a verdict is decided: the worst that any entry or finding implies, or else `best`.
    pub(crate) fn conclude(mut self, best: Verdict, gate: Gate) -> Self {
        self.counts = Counts { tensors: self.counts.tensors, elements: self.counts.elements, ..self.unlisted.clone() };
        self.entries.iter().for_each(|entry| self.counts.add(entry.status, 1));
        let of_entries = self.entries.iter().filter_map(|entry| match entry.status {
            Status::Identical | Status::Ignored => None,
            Status::Equivalent => Some(Verdict::Equivalent),
            Status::Close => Some(Verdict::Close),
            Status::Different | Status::Missing | Status::Extra => Some(Verdict::Different),
            Status::Unread => Some(Verdict::Error),
        });
        let of_findings = self.findings.iter().filter_map(|finding| finding.verdict);
        self.verdict = of_entries.chain(of_findings).chain([best]).max_by_key(|it| it.rank()).unwrap_or(best);
        self.passed = self.verdict.is_pass();
        if self.passed {
            self.apply(gate);
        }
        if !self.passed {
            self.scope = Scope::default();
        }
        self.findings.sort_by_key(|finding| finding.severity);
        self
    }

    fn apply(&mut self, gate: Gate) {
        if gate.strict && self.findings.iter().any(|finding| finding.severity == Severity::Warning) {
            self.passed = false;
            self.findings.push(Finding::note(Code::Strict, "Not passed: --strict allows no warning."));
        }
        if let Some(required) = gate.require.filter(|required| self.verdict.rank() > required.rank()) {
            self.passed = false;
            self.findings.push(Finding::note(Code::Require, format!("Not passed: --require asks for {required}.")));
        }
    }
}

/// These print as they are spelled in JSON.
macro_rules! display_as_json_name {
    ($($kind:ty),*) => {$(
        impl std::fmt::Display for $kind {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}
display_as_json_name!(Verdict, Status, Cause, Severity);
