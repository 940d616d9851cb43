//! Defines findings: errors, warnings and notes.

use samemodel_base::fault::{Blame, Code, Fault};
use serde::{Deserialize, Serialize};

use super::Verdict;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// A reason for not passing.
    Error,
    /// Fails only under `strict`.
    Warning,
    /// Worth knowing.
    Note,
}

/// One thing that the user should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub code: Code,
    /// How much it matters.
    pub severity: Severity,
    /// What was found, where, and what to do next. Holds text from the model unescaped.
    pub message: String,
    /// The verdict that this finding forces. Every error has one.
    #[serde(skip)]
    pub(crate) verdict: Option<Verdict>,
}

impl Finding {
    fn new(code: Code, severity: Severity, verdict: Option<Verdict>, message: String) -> Self {
        Self { code, severity, message, verdict }
    }

    /// "Safe to merge" or "do not merge", which is shown last.
    pub(crate) fn is_closing_advice(&self) -> bool {
        self.code == Code::Merge
    }

    /// That a model is quantised explains all else, so it is shown first.
    pub(crate) fn is_headline(&self) -> bool {
        self.code == Code::Quantization && self.severity == Severity::Error
    }

    /// Only a quoted log has several lines. Any other line break comes from the model, and is shown escaped.
    pub(crate) fn lines(&self) -> impl Iterator<Item = &str> {
        let quotes_a_log = matches!(self.code, Code::CommandFailed | Code::Timeout);
        self.message.split(move |it| quotes_a_log && it == '\n')
    }

    pub(crate) fn different(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Error, Some(Verdict::Different), message.into())
    }

    pub(crate) fn broken(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Error, Some(Verdict::Broken), message.into())
    }

    pub(crate) fn error(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Error, Some(Verdict::Error), message.into())
    }

    /// A difference that the user allowed, in something that has no entry.
    pub(crate) fn close(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Note, Some(Verdict::Close), message.into())
    }

    pub(crate) fn warning(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Warning, None, message.into())
    }

    pub(crate) fn note(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, Severity::Note, None, message.into())
    }
}

impl From<Fault> for Finding {
    fn from(fault: Fault) -> Self {
        match fault.blame {
            Blame::Model => Self::broken(fault.code, fault.message),
            Blame::Circumstance => Self::error(fault.code, fault.message),
        }
    }
}

/// For `#[serde(with)]`: findings together with the verdicts that they force, which a report does not show.
pub mod stored_findings {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Finding, Verdict};

    pub fn serialize<S: Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(findings.iter().map(|finding| (finding, finding.verdict)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Finding>, D::Error> {
        let stored = Vec::<(Finding, Option<Verdict>)>::deserialize(deserializer)?;
        Ok(stored.into_iter().map(|(finding, verdict)| Finding { verdict, ..finding }).collect())
    }
}
