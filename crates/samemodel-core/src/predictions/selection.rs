//! Selects the fields to compare, by `--field` and `--ignore`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::{glob, names};

use super::IdField;
use crate::report::Finding;

pub struct Selection<'a> {
    fields: Vec<Pattern<'a>>,
    ignored: Vec<Pattern<'a>>,
}

struct Pattern<'a> {
    text: &'a str,
    has_matched: AtomicBool,
}

impl Pattern<'_> {
    fn note(&self, matches: bool) -> bool {
        // Load before storing, to avoid contention on the flag.
        if matches && !self.has_matched.load(Relaxed) {
            self.has_matched.store(true, Relaxed);
        }
        matches
    }

    /// A pattern names a value or anything that holds it, with or without the indexes of lists.
    fn matches(&self, path: &str, scopes: &[&str]) -> bool {
        let in_scope = scopes.iter().filter_map(|scope| names::below(self.text, scope));
        let mut patterns = in_scope.flat_map(|rest| [rest, rest.strip_prefix("*.").unwrap_or(rest)]).chain([self.text]);
        let is_index = |segment: &&str| segment.bytes().all(|byte| byte.is_ascii_digit());
        let bare =
            path.split('.').any(|it| is_index(&it)).then(|| path.split('.').filter(|it| !is_index(it)).join("."));
        let covers = |pattern: &str, path: &str| {
            path.match_indices('.').map(|(at, _)| &path[..at]).chain([path]).any(|part| glob::matches(pattern, part))
        };
        self.note(
            scopes.contains(&self.text)
                || patterns.any(|it| covers(it, path) || bare.as_ref().is_some_and(|bare| covers(it, bare))),
        )
    }
}

impl<'a> Selection<'a> {
    pub fn new(fields: &'a [String], ignored: &'a [String]) -> Self {
        let patterns =
            |texts: &'a [String]| texts.iter().map(|text| Pattern { text, has_matched: false.into() }).collect();
        Self { fields: patterns(fields), ignored: patterns(ignored) }
    }

    /// Whether the value at `path` counts. `scopes` are the keys under which its row stands, which a pattern may name.
    pub fn takes(&self, path: &str, scopes: &[&str]) -> bool {
        // Every pattern is tried, so that none is wrongly reported as unused.
        let any = |patterns: &[Pattern]| patterns.iter().filter(|it| it.matches(path, scopes)).count() > 0;
        (self.fields.is_empty() || any(&self.fields)) & !any(&self.ignored)
    }

    /// Whether `--ignore` spells out this very name.
    pub fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|pattern| pattern.note(pattern.text == name))
    }

    /// Reports requested fields that occur nowhere, and so were not checked. Ids are not fields, but may be named.
    pub fn unused(&self, id_field: IdField) -> Vec<Finding> {
        let is_unused = |pattern: &&Pattern| !pattern.has_matched.load(Relaxed) && !id_field.is(pattern.text);
        let message =
            |flag, it: &Pattern| format!("{flag} '{}' matches no field of an answer. Check its spelling.", it.text);
        let fields =
            self.fields.iter().filter(is_unused).map(|it| Finding::error(Code::NoField, message("--field", it)));
        let ignored = self.ignored.iter().filter(is_unused);
        fields.chain(ignored.map(|it| Finding::warning(Code::UnusedPattern, message("--ignore", it)))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_names_a_value_or_what_holds_it() {
        let takes = |pattern: &str| Selection::new(&[pattern.to_owned()], &[]).takes("spans.2.score", &["rows"]);
        for pattern in ["spans", "spans.2", "spans.score", "spans.*.score", "*score", "rows", "rows.*.spans"] {
            assert!(takes(pattern), "{pattern}");
        }
        for pattern in ["span", "score", "spans.1", "spans.label", "rows.label"] {
            assert!(!takes(pattern), "{pattern}");
        }
    }
}
