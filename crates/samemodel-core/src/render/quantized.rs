//! Renders the type and signal-to-noise ratio of each quantised tensor as text.

use itertools::{Itertools, MinMaxResult};
use samemodel_base::names::{self, FOLD_FROM};

use super::escaped;
use crate::report::{Entry, Quantized};

/// Lines shown unless `all` are wanted.
const SHOWN: usize = 24;

/// Unless `all` are wanted, the layers of one kind and type share a line.
pub fn render(entries: &[Entry], all: bool) -> String {
    let quantized = entries.iter().filter_map(|entry| Some((telling_name(entry), entry.quantized.as_deref()?)));
    let measured = quantized.filter(|(_, quantized)| quantized.snr_db.is_some());
    let groups = names::group_by(measured, |(name, quantized)| (names::template(name), &quantized.kind));
    let is_folded = |group: &[_]| !all && group.len() >= FOLD_FROM;
    let lines = groups.iter().flat_map(|group| group.chunks(if is_folded(group) { group.len() } else { 1 }));
    let mut lines = lines.map(line).collect_vec();
    if lines.is_empty() {
        return String::new();
    }
    if !all && lines.len() > SHOWN + 1 {
        lines[SHOWN] = format!("… and {} more lines; --all lists every tensor\n", lines.len() - SHOWN);
        lines.truncate(SHOWN + 1);
    }
    format!("{:<10} {:<16} tensor\n{}", "type", "signal to noise", lines.concat())
}

/// An ONNX exporter generates names such as `onnx::MatMul_787`, which are less informative than the source's.
fn telling_name(entry: &Entry) -> &str {
    entry.source.as_deref().filter(|_| !entry.name().contains('.')).unwrap_or(entry.name())
}

fn line(group: &[(&str, &Quantized)]) -> String {
    let ratio = match group.iter().filter_map(|(_, quantized)| quantized.snr_db).minmax() {
        MinMaxResult::MinMax(least, most) => format!("{least:.1} to {most:.1} dB"),
        one => format!("{:.1} dB", one.into_option().unwrap_or_default().0),
    };
    let name = match group {
        [(name, _)] => (*name).to_owned(),
        _ => format!("{} ({})", names::fold(group.iter().map(|(name, _)| *name)), group.len()),
    };
    format!("{:<10} {ratio:<16} {}\n", group[0].1.kind, escaped(&name))
}
