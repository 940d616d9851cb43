//! Renders the report as one self-contained HTML page.
//!
//! The verdict and the findings are written here, so they show where scripts are blocked. The map, the plot and the
//! table are drawn by the page's script from the entries, which it holds as JSON.

use askama::Template;
use samemodel_base::fault::Code;
use samemodel_base::names::counted;

use super::text::tally;
use super::{escaped, scope, size};
use crate::report::{Finding, Input, Report, Verdict};

/// Later findings are collapsed, so that the map stays near the top of the page.
const OPEN_FINDINGS: usize = 8;

const STYLE: &str = concat!(include_str!("page.css"), include_str!("figures.css"));

/// The files share one scope, and each uses only those before it.
const SCRIPT: &str = concat!(
    include_str!("elements.js"),
    include_str!("entries.js"),
    include_str!("map.js"),
    include_str!("plot.js"),
    include_str!("noise.js"),
    include_str!("table.js"),
    include_str!("main.js"),
);

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    report: &'a Report,
    /// A pull request's "safe to merge" or "do not merge", which stands beside the verdict.
    advice: Option<&'a Finding>,
    findings: Vec<&'a Finding>,
}

impl Page<'_> {
    /// The style class and the sign that stands in for its colour.
    fn tone(&self) -> (&'static str, &'static str) {
        match self.report.exit_code() {
            0 => ("pass", "✓"),
            1 => ("fail", "✕"),
            _ => ("unsure", "?"),
        }
    }

    /// What explains the whole report, and so stands beside the verdict.
    fn headlines(&self) -> impl Iterator<Item = &str> {
        let cause = self.report.passes_with().map(|flag| match flag {
            "--allow-cast" => "Every tensor that differs is the source's, correctly rounded to another float type.",
            _ => "Every tensor that differs is the source's, quantised as well as its type allows.",
        });
        let status = self.report.findings.iter().filter(|finding| finding.code == Code::Status);
        cause.into_iter().chain(status.map(|finding| &*finding.message))
    }

    fn meaning(&self) -> &'static str {
        match self.report.verdict {
            Verdict::Identical if self.report.command == "reload" => "The same answers.",
            Verdict::Identical => "Same names, dtypes, shapes and bits.",
            Verdict::Equivalent => "The same numbers, after steps that lose nothing.",
            Verdict::Close => "Differs only by what was allowed.",
            Verdict::Sound if self.report.command == "inspect" => "Read to the end.",
            Verdict::Sound if self.report.part.is_some() => {
                "This part ran to the end, which is no verdict on the model."
            }
            Verdict::Sound => "No fault was found.",
            Verdict::Different => "Something differs, is missing or is extra.",
            Verdict::Broken => "A model is damaged or contradicts itself.",
            Verdict::Error => "No verdict could be reached.",
        }
    }
}

impl Report {
    /// One HTML page that needs no other file and makes no request.
    pub fn to_html(&self) -> String {
        let (advice, findings): (Vec<_>, _) = self.findings.iter().partition(|finding| finding.is_closing_advice());
        Page { report: self, advice: advice.first().copied(), findings }.to_string()
    }
}

/// The line under a model's location.
fn describe(input: &Input) -> String {
    let mut facts = input.facts(size(input.bytes));
    facts.extend((!input.files.is_empty()).then(|| counted(input.files.len(), "file")));
    facts.extend(input.commit.iter().map(|commit| format!("commit {commit:.12}")));
    facts.extend(input.key.iter().map(|key| format!("under {key}")));
    escaped(&facts.join(" · ")).into_owned()
}
