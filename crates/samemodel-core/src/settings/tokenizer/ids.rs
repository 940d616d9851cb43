//! A vocabulary's ids by token. As a tree of values, a large one would take longer to build than the weights to read.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use serde_json::Value;

/// In the order in which the tokens were first given. As in Python, the last id of a repeated token wins.
#[derive(Clone, Default)]
pub struct Ids {
    text: String,
    /// Where each token ends in `text`, and its id.
    tokens: Vec<(usize, u64)>,
    /// What stands in the place of an id and is none, by position.
    others: BTreeMap<usize, Value>,
    positions: HashTable<u32>,
    hasher: RandomState,
}

fn token_at<'a>(text: &'a str, tokens: &[(usize, u64)], at: usize) -> &'a str {
    &text[at.checked_sub(1).map_or(0, |previous| tokens[previous].0)..tokens[at].0]
}

impl Ids {
    pub fn insert(&mut self, token: &str, id: Value) {
        let Self { text, tokens, others, positions, hasher } = self;
        let known = |at: &u32| token_at(text, tokens, *at as usize);
        let entry = positions.entry(hasher.hash_one(token), |at| known(at) == token, |at| hasher.hash_one(known(at)));
        // The limit on a file's bytes keeps the count far below 2³².
        let at = *entry.or_insert(tokens.len() as u32).get() as usize;
        if at == tokens.len() {
            text.push_str(token);
            tokens.push((text.len(), 0));
        }
        others.remove(&at);
        match id.as_u64() {
            Some(id) => tokens[at].1 = id,
            None => _ = others.insert(at, id),
        }
    }

    fn at(&self, at: usize) -> (&str, Value) {
        let id = self.others.get(&at).cloned().unwrap_or_else(|| self.tokens[at].1.into());
        (token_at(&self.text, &self.tokens, at), id)
    }

    pub fn get(&self, token: &str) -> Option<Value> {
        let is_it = |at: &u32| token_at(&self.text, &self.tokens, *at as usize) == token;
        Some(self.at(*self.positions.find(self.hasher.hash_one(token), is_it)? as usize).1)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Value)> {
        (0..self.tokens.len()).map(|at| self.at(at))
    }
}

/// The same tokens and ids, in the same order.
impl PartialEq for Ids {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.tokens, &self.others) == (&other.text, &other.tokens, &other.others)
    }
}

impl<T: AsRef<str>> FromIterator<(T, Value)> for Ids {
    fn from_iter<I: IntoIterator<Item = (T, Value)>>(entries: I) -> Self {
        let mut ids = Self::default();
        entries.into_iter().for_each(|(token, id)| ids.insert(token.as_ref(), id));
        ids
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_repeated_token_keeps_its_place_and_its_last_id() {
        let given = [("a", json!("no id")), ("", json!(1)), ("b", json!(2)), ("a", json!(3)), ("b", json!(-1))];
        let ids: Ids = given.into_iter().collect();
        assert_eq!(ids.iter().collect::<Vec<_>>(), [("a", json!(3)), ("", json!(1)), ("b", json!(-1))]);
        assert_eq!([ids.get("a"), ids.get("ab")], [Some(json!(3)), None]);
    }
}
