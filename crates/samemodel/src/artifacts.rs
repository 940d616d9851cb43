//! The files that a command line asks for. They are read off the words, since a call that cannot be parsed fails too.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use samemodel_core::Artifact;

const OPTIONS: [(&str, Artifact); 3] =
    [("--html", Artifact::Page), ("--receipt", Artifact::Receipt), ("--write-rules", Artifact::Rules)];

/// Removes the verdicts that an earlier run left under those names, unless one of the files is also an input.
pub fn withdraw(words: &[OsString]) -> Result<(), String> {
    let words: Vec<_> = words.iter().skip(2).flat_map(split_at_equals).collect();
    let own_words = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let mut refusal = Ok(());
    for (at, pair) in words[..own_words].windows(2).enumerate() {
        let Some((option, artifact)) = OPTIONS.iter().find(|(option, _)| pair[0] == *option) else { continue };
        let path = Path::new(&pair[1]);
        let Ok(file) = path.canonicalize() else { continue };
        let mut others = words.iter().enumerate().filter(|(other, _)| *other != at + 1);
        if others.any(|(_, word)| PathBuf::from(word).canonicalize().is_ok_and(|other| other == file)) {
            refusal =
                Err(format!("{} is also an input, so {option} cannot write it. Choose another path.", path.display()));
        } else if !matches!(artifact, Artifact::Rules) {
            artifact.withdraw(path);
        }
    }
    refusal
}

fn split_at_equals(word: &OsString) -> Vec<OsString> {
    match word.to_str().filter(|word| word.starts_with("--")).and_then(|word| word.split_once('=')) {
        Some((option, value)) => vec![option.into(), value.into()],
        None => vec![word.clone()],
    }
}
