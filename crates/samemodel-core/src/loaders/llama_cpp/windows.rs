//! Compares sliding windows, which GGUF gives as a size and a pattern of layers.

use serde_json::Value;

use super::facts::{Fact, Facts};
use crate::report::Severity;
use crate::settings::comparison::Comparison;

pub const WINDOW: &str = "attention.sliding_window";
pub const PATTERN: &str = "attention.sliding_window_pattern";

/// Whether each layer slides, for a pattern that is the period of the layers that do not.
pub fn of_period(period: u64, layers: u64, is_full_first: bool) -> Value {
    let full = if is_full_first { 0 } else { period.saturating_sub(1) };
    (0..layers).map(|layer| layer.checked_rem(period) != Some(full)).collect()
}

/// Removes what has no effect: the pattern without a window, and all that is said of sliding layers if there are none.
pub fn simplify(facts: &mut Facts) {
    let is_off = |value: &Value| *value == false || *value == 0;
    let has_window = facts.get(WINDOW).is_some_and(|window| !is_off(window.value()));
    let slides = |pattern: &Fact| pattern.value().as_array().is_none_or(|layers| !layers.iter().all(is_off));
    if !has_window || !facts.get(PATTERN).is_none_or(slides) {
        facts.retain(|key, _| !key.ends_with("_swa"));
        for (key, off) in [(WINDOW, Value::from(0)), (PATTERN, false.into())] {
            facts.entry(key.to_owned()).and_modify(|fact| fact.values = vec![off]);
        }
    }
}

/// Compares the sizes, and takes them out of the facts. The patterns stay where the sizes agree.
pub fn compare(comparison: &mut Comparison, mut sides: [&mut Facts; 2]) {
    let contexts = sides.iter().filter_map(|facts| facts.get("context_length")?.value().as_u64());
    let context = contexts.max().unwrap_or(u64::MAX);
    let [Some(source), Some(export)] = sides.each_mut().map(|facts| facts.remove(WINDOW)) else { return };
    // A window as long as the context hides nothing.
    let reach = |fact: &Fact| fact.value().as_u64().filter(|size| (1..context).contains(size));
    if reach(&source) == reach(&export) {
        return;
    }
    sides.iter_mut().for_each(|facts| _ = facts.remove(PATTERN));
    if !comparison.ignores(&export.path()) {
        let first = reach(&source).into_iter().chain(reach(&export)).min().unwrap_or(0) + 1;
        let (ours, theirs) = (source.describe(0), export.describe(1));
        let problem = format!("{ours}, but {theirs}, so the two differ from token {first} on");
        comparison.report(Severity::Error, [&source.file, &export.file], &source.path(), &problem);
    }
}
