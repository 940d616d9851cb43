//! Enters the outcome of each stage in the report, and names the first at which the sides part.

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::glob;

use crate::pairing;
use crate::report::{Entry, Finding, Report, Status};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Prompt,
    Tokens,
    Logits,
    Outputs,
    Stops,
}

impl Stage {
    /// What the names of its entries start with, the code of its findings, and its name in a sentence.
    fn describe(self) -> (&'static str, Code, &'static str) {
        match self {
            Self::Prompt => ("prompt", Code::Prompt, "the chat prompt"),
            Self::Tokens => ("tokens", Code::Tokens, "the token ids"),
            Self::Logits => ("logits", Code::Logits, "the logits"),
            Self::Outputs => ("output", Code::Outputs, "the outputs"),
            Self::Stops => ("stops", Code::Stops, "the stop tokens"),
        }
    }

    pub fn code(self) -> Code {
        self.describe().1
    }

    /// The names by which `--ignore` may call a case: its entry's, its stage's and its own.
    fn names(self, case: &str) -> [String; 3] {
        let stage = self.describe().0;
        let own = if self == Self::Outputs { case } else { stage };
        [[stage, case].iter().filter(|it| !it.is_empty()).join("."), stage.to_owned(), own.to_owned()]
    }
}

pub struct Stages<'a> {
    pub report: &'a mut Report,
    ignore: &'a [String],
    entered: Vec<(Stage, Status)>,
    names: Vec<String>,
}

impl<'a> Stages<'a> {
    pub fn new(ignore: &'a [String], report: &'a mut Report) -> Self {
        Self { report, ignore, entered: Vec::new(), names: Vec::new() }
    }

    pub fn ignores(&self, stage: Stage, case: &str) -> bool {
        self.ignore.iter().cartesian_product(stage.names(case)).any(|(pattern, name)| glob::matches(pattern, &name))
    }

    pub fn enter(&mut self, stage: Stage, case: &str, status: Status) {
        let (names, status) = (stage.names(case), if self.ignores(stage, case) { Status::Ignored } else { status });
        self.report.entries.push(Entry::new(Some(names[0].clone()), Some(names[0].clone()), status));
        self.entered.push((stage, status));
        self.names.extend(names);
    }

    /// For a stage that must agree exactly. Only its first difference is put in words.
    pub fn enter_exact(&mut self, stage: Stage, case: &str, difference: Option<String>) {
        let is_first = !self.entered.contains(&(stage, Status::Different)) && !self.ignores(stage, case);
        self.enter(stage, case, if difference.is_some() { Status::Different } else { Status::Identical });
        self.report.findings.extend(difference.filter(|_| is_first).map(|it| Finding::different(stage.code(), it)));
    }

    pub fn skip(&mut self, stage: Stage, reason: impl std::fmt::Display) {
        let message = format!("Not compared: {}, since {reason}.", stage.describe().2);
        self.report.findings.push(Finding::note(Code::StageSkipped, message));
    }

    pub fn conclude(self) {
        let unused = self.ignore.iter().filter(|pattern| !self.names.iter().any(|name| glob::matches(pattern, name)));
        self.report.findings.extend(unused.map(|pattern| pairing::unused_pattern("--ignore", pattern)));
        let failed = self.entered.iter().filter(|(_, status)| *status == Status::Different);
        if let Some(first) = failed.map(|(stage, _)| *stage).min() {
            let message = format!("The two first part at {}.", first.describe().2);
            self.report.findings.push(Finding::note(Code::FirstStage, message));
        }
    }
}
