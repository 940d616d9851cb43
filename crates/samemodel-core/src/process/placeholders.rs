//! Substitutes placeholders such as `{out}` in a command's arguments.

use std::ffi::{OsStr, OsString};

use samemodel_base::fault::{Code, Fault, Result};

#[derive(Clone, Copy)]
pub struct CommandLine<'a>(&'a [OsString]);

impl<'a> CommandLine<'a> {
    pub fn new(words: &'a [OsString]) -> Result<Self> {
        if words.is_empty() {
            return Err(Fault::error(Code::Usage, "No command was given. Put it last, after `--`."));
        }
        Ok(Self(words))
    }

    pub fn uses(&self, placeholder: &str) -> bool {
        let braced = format!("{{{placeholder}}}");
        self.0.iter().filter_map(|word| word.to_str()).any(|word| word.contains(&braced))
    }

    /// `meaning` says what the placeholder stands for.
    pub fn require(&self, placeholder: &str, meaning: &str) -> Result<()> {
        if self.uses(placeholder) {
            return Ok(());
        }
        Err(Fault::error(Code::Placeholder, format!("The command lacks the placeholder {{{placeholder}}}: {meaning}.")))
    }

    /// Other braces stay as they are, and a value is never searched for placeholders itself.
    pub(super) fn filled(&self, values: &[(&str, &OsStr)]) -> Vec<OsString> {
        let fill = |word: &str| {
            let mut pieces = word.split('{');
            let mut filled = OsString::from(pieces.next().unwrap_or_default());
            for piece in pieces {
                let known = |(name, rest)| Some((values.iter().find(|(known, _)| *known == name)?.1, rest));
                let (value, rest) = piece.split_once('}').and_then(known).unwrap_or(("{".as_ref(), piece));
                filled.extend([value, rest.as_ref()]);
            }
            filled
        };
        self.0.iter().map(|word| word.to_str().map_or_else(|| word.clone(), fill)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_placeholders_are_filled_and_only_once() {
        let words = ["--to={out}/{steps}.pt", "{\"a\": {steps}}", "{other} {"].map(OsString::from);
        let filled = CommandLine(&words).filled(&[("out", "/a {steps}".as_ref()), ("steps", "3".as_ref())]);
        assert_eq!(filled, ["--to=/a {steps}/3.pt", "{\"a\": 3}", "{other} {"]);
    }
}
