//! Builds the final finding of `pr`: whether to merge, and why.

use samemodel_base::fault::Code;
use samemodel_base::names::counted;

use crate::report::{Finding, Report, Severity, Verdict};

/// `report` is concluded. The advice is a note, since it follows from the verdict and must not change it.
pub fn closing(report: &Report) -> Finding {
    Finding::note(Code::Merge, if report.passed { why_safe(report) } else { why_not(report) })
}

fn why_safe(report: &Report) -> String {
    let how = match report.verdict {
        Verdict::Identical => "bit for bit",
        Verdict::Equivalent => "with nothing lost",
        _ => "within the allowed difference",
    };
    let caveat = match report.counts.ignored {
        0 => String::new(),
        count => format!(" As asked, {} went unchecked.", counted(count, "tensor")),
    };
    format!("Safe to merge: the safetensors hold the PyTorch weights {how}, and no code or setting changes.{caveat}")
}

fn why_not(report: &Report) -> String {
    let mut errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error);
    let count = errors.clone().count();
    let Some(decisive) = errors.clone().find(|finding| finding.verdict == Some(report.verdict)).or(errors.next())
    else {
        return format!(
            "Do not merge yet: the verdict is {}, but --strict or --require asks for more.",
            report.verdict
        );
    };
    let opening = if report.verdict == Verdict::Error { "No verdict on this pull request" } else { "Do not merge" };
    let others = if count > 1 { format!(" (See also {}.)", counted(count - 1, "other error")) } else { String::new() };
    format!("{opening}: {}.{others}", decisive.message.trim_end_matches('.'))
}
