//! One profile of the shared `credentials` and `config` files.

use std::collections::BTreeMap;

/// Not `Debug`, since it holds secrets.
#[derive(Default)]
pub struct Profile {
    /// A nested setting is under `parent.name`.
    values: BTreeMap<String, String>,
    pub exists: bool,
}

impl Profile {
    pub fn find(name: &str, config: &str, credentials: &str) -> Self {
        let mut profile = Self::default();
        profile.add(config, |words| words == ["profile", name] || words == [name] && name == "default");
        profile.add(credentials, |words| words == [name]);
        if let Some(services) = profile.get("services").map(str::to_owned) {
            profile.add(config, |words| words == ["services", &services]);
        }
        if let Some(session) = profile.get("sso_session").map(str::to_owned) {
            profile.add(config, |words| words == ["sso-session", &session]);
        }
        profile
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Takes in the sections whose heading is wanted: its first word, and the rest if there is any.
    fn add(&mut self, text: &str, is_wanted: impl Fn(&[&str]) -> bool) {
        let (mut is_inside, mut parent) = (false, None::<(String, usize)>);
        for line in text.lines() {
            let (content, indent) = (line.trim(), line.len() - line.trim_start().len());
            if let Some((heading, _)) = content.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                let words = heading.trim().splitn(2, char::is_whitespace);
                let words: Vec<_> = words.map(|word| word.trim().trim_matches(['"', '\''])).collect();
                (is_inside, parent) = (is_wanted(&words) || is_wanted(&[heading.trim()]), None);
                self.exists |= is_inside;
            } else if is_inside
                && !content.starts_with(['#', ';'])
                && let Some((key, value)) = content.split_once(['=', ':'])
            {
                let mut key = key.trim().to_ascii_lowercase();
                match &parent {
                    Some((parent, outer)) if indent > *outer => key = format!("{parent}.{key}"),
                    _ => parent = value.trim().is_empty().then(|| (key.clone(), indent)),
                }
                self.values.insert(key, value.trim().to_owned());
            }
        }
    }
}
