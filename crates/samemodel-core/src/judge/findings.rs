//! Turns pair results into findings: grouped by cause, most informative first, with repeated layers collapsed.

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names::{self, FOLD_FROM, counted, figure};

use super::outcome::at_least;
use super::pair_result::PairResult;
use crate::pairing::onnx::is_made_up;
use crate::report::{Cause, Finding, Stats, Status, Step};

pub fn describe(results: &[PairResult]) -> Vec<Finding> {
    let failed = results
        .iter()
        .filter(|result| result.entry.status >= Status::Different && result.entry.status != Status::Ignored);
    let mut groups = names::group_by(failed, |result| {
        (result.entry.status, result.entry.cause, names::template(result.entry.name()))
    });
    groups.sort_by_key(|group| {
        (group[0].entry.status, group[0].entry.cause.unwrap_or(Cause::FewElements), group[0].entry.cause.is_none())
    });
    let lines = groups.iter().flat_map(|group| group.chunks(if group.len() < FOLD_FROM { 1 } else { group.len() }));
    let quantized = super::quantized::describe(results.iter().map(|result| &result.entry));
    lines.map(of_group).chain(advice(results)).chain(steps(results)).chain(quantized).collect()
}

fn of_group(group: &[&PairResult]) -> Finding {
    let (first, entry) = (group[0], &group[0].entry);
    let folded = || names::fold(group.iter().map(|result| result.entry.name()));
    // The user knows an exporter's constant by the weight that it holds, and a shared tensor may fit only one of its names.
    let is_unfamiliar = is_made_up(entry.name(), true) || entry.via.contains(&Step::Tie);
    let name = match &entry.source {
        Some(source) if source != entry.name() && is_unfamiliar => {
            format!("{} ({source})", entry.name())
        }
        _ => entry.name().to_owned(),
    };
    let mut message = match group.len() {
        1 => format!("{name}: {}", first.remark),
        count if group.iter().all(|result| result.remark == first.remark) => {
            format!("{} ({count}): {}", folded(), first.remark)
        }
        count => format!("{} ({count}), such as {name}: {}", folded(), first.remark),
    };
    let has_telling_figures = entry.cause.is_none_or(|cause| cause >= Cause::Unrelated && cause != Cause::Quantized)
        && first.largest_error.is_some();
    if has_telling_figures {
        message += &figures(&group.iter().filter_map(|result| result.entry.stats.as_deref()).collect_vec());
    }
    let shards = group.iter().filter_map(|result| result.entry.shard.as_deref()).unique().collect_vec();
    if !shards.is_empty() {
        message += &format!("; in {}", names::first_few(&shards));
    }
    let code = entry.cause.map_or_else(|| entry.status.code(), Cause::code);
    if entry.status == Status::Unread { Finding::error(code, message) } else { Finding::different(code, message) }
}

/// The worst value of each statistic.
fn figures(stats: &[&Stats]) -> String {
    let worst = |get: fn(&Stats) -> Option<f64>, pick: fn(f64, f64) -> f64| {
        stats.iter().map(|stats| get(stats)).reduce(|a, b| Some(pick(a?, b?))).flatten()
    };
    let errors = [
        ("max abs", worst(|it| it.max_abs, f64::max)),
        ("mean abs", worst(|it| it.mean_abs, f64::max)),
        ("max rel", worst(|it| it.max_rel, f64::max)),
    ];
    let errors = errors.into_iter().filter_map(|(label, value)| Some(format!("{label} {}", figure(value?))));
    let all = errors.chain(worst(|it| it.cosine, f64::min).map(|cosine| format!("cosine {cosine:.6}"))).join(", ");
    if all.is_empty() { all } else { format!(" ({all})") }
}

/// What to do next, once for each kind of failure.
fn advice(results: &[PairResult]) -> Vec<Finding> {
    let with = |status: Status| results.iter().filter(move |result| result.entry.status == status);
    let (rounded, rest): (Vec<_>, Vec<_>) =
        with(Status::Different).partition(|result| result.entry.passes_with.as_deref() == Some("--allow-cast"));
    let mut advice = Vec::new();
    if !rounded.is_empty() {
        advice.push(format!(
            "If the cast was meant, --allow-cast passes the {} correctly rounded.",
            counted(rounded.len(), "tensor")
        ));
    }
    let is_numeric = |result: &&PairResult| {
        result.entry.passes_with.is_some()
            && result.entry.quantized.is_none()
            && result.entry.cause.is_none_or(|cause| cause >= Cause::FewElements)
    };
    if !rest.is_empty() && rest.iter().all(is_numeric) {
        let errors = || rest.iter().filter_map(|result| result.largest_error);
        let absolute = at_least(errors().map(|it| it.absolute).fold(0.0, f64::max));
        let relative =
            Some(errors().map(|it| it.relative).fold(0.0, f64::max) * (1.0 + 1e-12)).filter(|&relative| relative < 1.0);
        let relative = relative.map(|relative| format!(" or --rtol {}", at_least(relative))).unwrap_or_default();
        advice.push(format!("The smallest tolerance that would pass these values is --atol {absolute}{relative}."));
    }
    match (with(Status::Missing).next().is_some(), with(Status::Extra).next().is_some()) {
        (true, true) => advice
            .push("If names were changed on purpose, pass --rename or --rules; --ignore leaves names out.".to_owned()),
        (true, false) => {
            advice.push("If they were left out on purpose, name them with --allow-missing or --ignore.".to_owned())
        }
        (false, true) => advice.push("If they were added on purpose, name them with --ignore.".to_owned()),
        (false, false) => {}
    }
    if with(Status::Unread).next().is_some() {
        advice.push("Save unread tensors as plain ones, or leave them out with --ignore.".to_owned());
    }
    advice.into_iter().map(|message| Finding::note(Code::Advice, message)).collect()
}

/// Lists the transformations that a pass depends on.
fn steps(results: &[PairResult]) -> Vec<Finding> {
    let passed = || results.iter().filter(|result| matches!(result.entry.status, Status::Equivalent | Status::Close));
    let (ties, others): (Vec<_>, Vec<_>) = passed().partition(|result| result.entry.via.contains(&Step::Tie));
    let mut notes = Vec::new();
    let tie = |result: &&PairResult| {
        format!("{} = {}", result.entry.source.as_deref().unwrap_or_default(), result.entry.name())
    };
    if !ties.is_empty() {
        notes.push(Finding::note(
            Code::Tie,
            format!("Tied, and stored once: {}.", names::first_few(&ties.iter().map(tie).collect_vec())),
        ));
    }
    let counts = others.iter().flat_map(|result| &result.entry.via).counts();
    let mut taken: Vec<_> = counts.into_iter().sorted().map(|(step, count)| format!("{step} ({count})")).collect();
    let by_bits =
        others.iter().filter(|result| result.entry.status == Status::Equivalent && result.entry.via.is_empty()).count();
    taken.extend((by_bits > 0).then(|| format!("-0 for 0 or another NaN ({by_bits})")));
    if !taken.is_empty() {
        notes.push(Finding::note(Code::Steps, format!("Steps from source to export: {}.", taken.join(", "))));
    }
    notes
}
