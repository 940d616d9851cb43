//! Reads the tables that the scripts in `tools/` generate: lines of a name, a tab and a JSON row.

use std::sync::OnceLock;

use serde::de::DeserializeOwned;

/// Rows are parsed on first use, so that a large table adds little to a small comparison.
pub struct Table<R> {
    text: &'static str,
    lines: OnceLock<Vec<Line<R>>>,
}

struct Line<R> {
    name: &'static str,
    json: &'static str,
    row: OnceLock<Option<Box<R>>>,
}

impl<R: DeserializeOwned> Table<R> {
    /// The lines of `text` are sorted by name.
    pub const fn new(text: &'static str) -> Self {
        Self { text, lines: OnceLock::new() }
    }

    pub fn row(&self, name: &str) -> Option<&R> {
        self.row_with(name, Some)
    }

    /// `complete` finishes a row that was just parsed.
    pub fn row_with(&self, name: &str, complete: impl FnOnce(R) -> Option<R>) -> Option<&R> {
        let line = &self.lines()[self.lines().binary_search_by_key(&name, |line| line.name).ok()?];
        line.row.get_or_init(|| serde_json::from_str(line.json).ok().and_then(complete).map(Box::new)).as_deref()
    }

    #[cfg(test)]
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.lines().iter().map(|line| line.name)
    }

    fn lines(&self) -> &[Line<R>] {
        self.lines.get_or_init(|| {
            let split = self.text.lines().filter_map(|line| line.split_once('\t'));
            split.map(|(name, json)| Line { name, json, row: OnceLock::new() }).collect()
        })
    }
}
