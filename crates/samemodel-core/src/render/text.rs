//! Renders the report for a terminal: the inputs, the findings, then the verdict.

use std::fmt::{self, Display, Write};

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names::{self, counted};

use super::{escaped, size, tree};
use crate::report::{Counts, Finding, Input, Report, Severity, Verdict};

/// How many findings are shown for one code. Proposed rules have a higher limit.
const SHOWN: usize = 8;
const RULES_SHOWN: usize = 24;

/// How [`Report::to_text`] writes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TextOptions {
    /// Use ANSI colours.
    pub color: bool,
    /// Do not cut long lists.
    pub all: bool,
}

impl Report {
    /// The report for a person to read. Control characters from the model are escaped.
    pub fn to_text(&self, options: TextOptions) -> String {
        Text { report: self, options }.to_string()
    }
}

impl Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text { report: self, options: TextOptions::default() }.fmt(formatter)
    }
}

struct Text<'a> {
    report: &'a Report,
    options: TextOptions,
}

impl Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.report.inputs.iter().map(|input| self.input(input));
        let engine = self.report.engine.iter().map(|engine| format!("{:<8} {}\n", "engine", escaped(engine)));
        let inputs = inputs.chain(engine).join("");
        let sections = [
            self.findings(|finding| finding.is_headline())?,
            inputs,
            tree::render(&self.report.contents, self.options.all),
            super::quantized::render(&self.report.entries, self.options.all),
            self.findings(|finding| !finding.is_headline() && !finding.is_closing_advice())?,
            self.conclusion(),
            self.advice(),
        ];
        out.write_str(&sections.iter().filter(|section| !section.is_empty()).join("\n"))
    }
}

impl Text<'_> {
    fn paint(&self, style: Style, text: impl Display) -> String {
        if self.options.color { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    fn input(&self, input: &Input) -> String {
        let mut facts = input.facts(size(input.bytes));
        facts.extend(input.commit.iter().map(|commit| format!("commit {commit:.12}")));
        facts.extend(input.key.iter().map(|key| format!("under {key}")));
        if !input.files.is_empty() && input.files != [input.location.as_str()] {
            let relative = input.files.iter().map(|file| {
                file.strip_prefix(&input.location).map_or(file.as_str(), |it| it.trim_start_matches(['/', '\\']))
            });
            let files: Vec<_> = relative.filter(|file| !file.is_empty()).collect();
            facts.push(format!("read {}", if self.options.all { files.join(", ") } else { names::summary(&files) }));
        }
        let facts = self.paint(Style::new().dimmed(), escaped(&facts.join(" · ")));
        format!("{:<8} {}  {facts}\n", input.role, self.paint(Style::new().bold(), escaped(&input.location)))
    }

    fn findings(&self, is_wanted: fn(&Finding) -> bool) -> Result<String, fmt::Error> {
        let mut text = String::new();
        let groups = self.report.findings.chunk_by(|a, b| (&a.code, a.severity) == (&b.code, b.severity));
        for group in groups.filter(|group| is_wanted(&group[0])) {
            let most = if group[0].code == Code::ProposedRule { RULES_SHOWN } else { SHOWN };
            let shown = if self.options.all || group.len() <= most + 1 { group.len() } else { most };
            for finding @ Finding { severity, .. } in &group[..shown] {
                let style = match severity {
                    Severity::Error => AnsiColor::Red.on_default().bold(),
                    Severity::Warning => AnsiColor::Yellow.on_default().bold(),
                    Severity::Note => AnsiColor::Cyan.on_default(),
                };
                let message = finding.lines().map(escaped).join("\n         | ");
                writeln!(text, "{} {message}", self.paint(style, format_args!("{severity:<8}")))?;
            }
            if shown < group.len() {
                writeln!(text, "{:<8} … and {} more like these; --all lists them", "", group.len() - shown)?;
            }
        }
        Ok(text)
    }

    fn advice(&self) -> String {
        let advice = self.report.findings.iter().filter(|finding| finding.is_closing_advice());
        let advice = advice.map(|finding| self.paint(Style::new().bold(), escaped(&finding.message)) + "\n");
        let next = "To see whether it also behaves the same, run `samemodel parity`.\n".to_owned();
        let can_run = |input: &Input| input.role == "export" && ["gguf", "onnx"].contains(&&*input.format);
        let Report { command, passed, inputs, part, .. } = self.report;
        advice
            .chain((command == "compare" && *passed && part.is_none() && inputs.iter().any(can_run)).then_some(next))
            .collect()
    }

    fn conclusion(&self) -> String {
        let Report { verdict, passed, counts, .. } = self.report;
        let meaning = match verdict {
            Verdict::Identical if self.report.command == "reload" => "the same answers",
            Verdict::Different if self.report.command == "reload" => "not the same answers",
            Verdict::Identical => "same names, dtypes, shapes and bits",
            Verdict::Equivalent => "the same numbers, after steps that lose nothing",
            Verdict::Close => "differs only by what was allowed",
            Verdict::Sound if self.report.command == "inspect" => "read to the end",
            Verdict::Sound if self.report.command == "verify" => "still the model that passed",
            Verdict::Different | Verdict::Broken if self.report.command == "verify" => "the receipt does not hold",
            Verdict::Sound if self.report.part.is_some() => {
                "this part ran to the end, which is no verdict on the model"
            }
            Verdict::Sound => "no fault found",
            Verdict::Different => "not the same model",
            Verdict::Broken => "a model is damaged or contradicts itself",
            Verdict::Error => "no verdict",
        };
        let color = match verdict {
            _ if *passed => AnsiColor::Green,
            Verdict::Different | Verdict::Broken => AnsiColor::Red,
            _ => AnsiColor::Yellow,
        };
        let gated = if !passed && verdict.is_pass() { ", but not passed" } else { "" };
        let scope = super::scope(&self.report.scope).map(|scope| format!("{}\n", escaped(&scope))).unwrap_or_default();
        format!("{}{scope}{}: {meaning}{gated}\n", tally(counts), self.paint(color.on_default().bold(), verdict))
    }
}

pub(super) fn tally(counts: &Counts) -> String {
    let listed = |counts: &[(u64, &str)]| {
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, status)| format!("{count} {status}")).join(", ")
    };
    let compared = listed(&[
        (counts.identical, "identical"),
        (counts.equivalent, "equivalent"),
        (counts.close, "close"),
        (counts.different, "different"),
    ]);
    let parts = [
        counts
            .tensors
            .zip(counts.elements)
            .map(|(tensors, elements)| format!("{}, {}", counted(tensors, "tensor"), counted(elements, "element"))),
        (counts.compared > 0).then(|| format!("{} compared: {compared}", counts.compared)),
        Some(listed(&[
            (counts.missing, "missing"),
            (counts.extra, "extra"),
            (counts.ignored, "ignored"),
            (counts.unread, "unread"),
        ])),
    ];
    let line = parts.into_iter().flatten().filter(|part| !part.is_empty()).join("; ");
    if line.is_empty() { line } else { line + "\n" }
}
