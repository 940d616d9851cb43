//! Renders the report as Markdown for a pull request comment.

use std::fmt::{self, Display};

use super::{escaped, text};
use crate::report::{Report, Verdict};

/// Keeps a comment far below the size limit of code hosting sites.
const FINDINGS_SHOWN: usize = 30;
const INPUTS_SHOWN: usize = 24;

impl Report {
    /// The report as Markdown. All text that a model could have chosen is in code spans.
    pub fn to_markdown(&self) -> String {
        Markdown(self).to_string()
    }
}

/// Inside a code span there is no markup, link or mention; only a run of as many backticks ends it.
fn code(text: &str) -> String {
    let longest_run = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run + 1);
    format!("{fence} {} {fence}", escaped(text))
}

struct Markdown<'a>(&'a Report);

impl Display for Markdown<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { command, verdict, passed, counts, inputs, findings, .. } = self.0;
        let (advice, findings): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.is_closing_advice());
        let heading = match (advice.is_empty(), passed) {
            _ if *verdict == Verdict::Error => "No verdict",
            (false, true) => "Safe to merge",
            (false, false) => "Do not merge",
            (true, true) => "Passed",
            (true, false) => "Not passed",
        };
        writeln!(out, "### {heading}\n\n{} found: **{verdict}**.", code(&format!("samemodel {command}")))?;
        writeln!(out, "{}", text::tally(counts))?;
        if let Some(scope) = super::scope(&self.0.scope) {
            writeln!(out, "- {}", code(&scope))?;
        }
        for input in inputs.iter().take(INPUTS_SHOWN) {
            let commit = input.commit.as_deref().map(|commit| format!(" at {}", code(commit))).unwrap_or_default();
            let tensors = input.amount();
            writeln!(out, "- {}{commit}, {tensors}", code(&format!("{}: {}", input.role, input.location)))?;
        }
        if let Some(engine) = &self.0.engine {
            writeln!(out, "- {}", code(&format!("engine: {engine}")))?;
        }
        for finding in findings.iter().take(FINDINGS_SHOWN) {
            writeln!(out, "- **{}** {}", finding.severity, code(&finding.message))?;
        }
        let left_out = findings.len().saturating_sub(FINDINGS_SHOWN) + inputs.len().saturating_sub(INPUTS_SHOWN);
        if left_out > 0 {
            writeln!(out, "- … and {left_out} more, which `--json` lists")?;
        }
        advice.iter().try_for_each(|finding| writeln!(out, "\n> {}", code(&finding.message)))
    }
}
