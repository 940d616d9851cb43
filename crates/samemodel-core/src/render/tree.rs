//! Renders the contents of a model as a tree, with repeated layers collapsed.

use itertools::Itertools;
use samemodel_base::names::{self, FOLD_FROM, figure};

use super::{escaped, size};
use crate::report::{Content, ValueStats};

const MOST_LINES: usize = 200;
const MOST_DEPTH: usize = 32;
const WIDEST_NAME: usize = 60;

/// Similar entries under one collapsed name, split at its dots.
struct Row {
    path: Vec<String>,
    description: String,
}

pub fn render(contents: &[Content], all: bool) -> String {
    let groups = names::group_by(contents, |it| {
        (names::template(&it.name), &it.dtype, &it.shape, &it.unread, it.tied_to.is_some())
    });
    let rows = groups
        .iter()
        .flat_map(|group| group.chunks(if all || group.len() < FOLD_FROM { 1 } else { group.len() }))
        .map(row)
        .collect_vec();
    let mut lines = Vec::new();
    branches(rows.iter().collect(), 0, 0, &mut lines);
    let shown = if all { lines.len() } else { lines.len().min(MOST_LINES) };
    let width = lines[..shown].iter().map(|(name, _)| name.chars().count()).max().unwrap_or_default().min(WIDEST_NAME);
    let line = |(name, description): &(String, &str)| {
        format!("{}\n", format!("{name:<width$}  {}", escaped(description)).trim_end())
    };
    let cut = (shown < lines.len())
        .then(|| format!("… and {} more lines; --all lists everything, unfolded\n", lines.len() - shown));
    lines[..shown].iter().map(line).chain(cut).collect()
}

/// `rows` share their first `depth` segments. A chain without siblings stays on one line.
fn branches<'a>(rows: Vec<&'a Row>, depth: usize, indent: usize, lines: &mut Vec<(String, &'a str)>) {
    for group in names::group_by(rows, |row| (row.path.get(depth), row.path.len() <= depth + 1)) {
        let label = |segments: &[String]| format!("{}{}", "  ".repeat(indent), escaped(&segments.join(".")));
        let first = &group[0].path;
        let is_shared = |at: &usize| group.iter().all(|row| at + 1 < row.path.len() && row.path[*at] == first[*at]);
        match (depth..).take_while(is_shared).last() {
            Some(last) if group.len() > 1 && indent < MOST_DEPTH => {
                lines.push((label(&first[depth..=last]), ""));
                branches(group, last + 1, indent + 1, lines);
            }
            _ => lines.extend(group.iter().map(|row| (label(&row.path[depth..]), row.description.as_str()))),
        }
    }
}

fn row(group: &[&Content]) -> Row {
    let first = group[0];
    let mut facts = Vec::new();
    facts.extend(first.dtype.iter().zip(&first.shape).map(|(dtype, shape)| format!("{dtype} {shape:?}")));
    facts.extend(first.bytes.map(|bytes| size(bytes.saturating_mul(group.len() as u64))));
    facts.extend(
        first.value.as_ref().map(|_| names::first_few(&group.iter().filter_map(|it| it.value.as_ref()).collect_vec())),
    );
    facts.extend((group.len() > 1).then(|| format!("×{}", group.len())));
    facts.extend(first.tied_to.iter().map(|name| format!("tied to {name}")));
    facts.extend(first.unread.iter().map(|reason| format!("unread: {reason}")));
    facts.extend(statistics(&group.iter().filter_map(|it| it.stats.as_ref()).collect_vec()));
    let name = names::fold(group.iter().map(|it| it.name.as_str()));
    // The dots of a folded range, `{0..3}`, do not separate segments.
    let path = name.split('.').map(str::to_owned).coalesce(|a, b| {
        if a.matches('{').count() > a.matches('}').count() { Ok(format!("{a}.{b}")) } else { Err((a, b)) }
    });
    Row { path: path.collect(), description: facts.join("  ") }
}

/// The tensors of a group have one shape, so their statistics get equal weight.
fn statistics(group: &[&ValueStats]) -> Vec<String> {
    let over = |get: fn(&ValueStats) -> Option<f64>| group.iter().filter_map(move |stats| get(stats));
    let mean_of = |get| Some(over(get).sum::<f64>() / over(get).count() as f64).filter(|mean| mean.is_finite());
    let mean = mean_of(|it| it.mean);
    let spread = mean_of(|it| Some(it.std?.powi(2) + it.mean?.powi(2)))
        .zip(mean)
        .map(|(square, mean)| (square - mean * mean).max(0.0).sqrt());
    let figures = [
        ("min", over(|it| it.min).reduce(f64::min)),
        ("max", over(|it| it.max).reduce(f64::max)),
        ("mean", mean),
        ("std", spread),
    ];
    let total = |get: fn(&ValueStats) -> u64| group.iter().map(|stats| get(stats)).sum::<u64>();
    let counts =
        [("zero", total(|it| it.zeros)), ("NaN", total(|it| it.nans)), ("infinite", total(|it| it.infinities))];
    let figures = figures.into_iter().filter_map(|(label, value)| Some(format!("{label} {}", figure(value?))));
    figures
        .chain(counts.into_iter().filter(|(_, count)| *count > 0).map(|(label, count)| format!("{count} {label}")))
        .collect()
}
