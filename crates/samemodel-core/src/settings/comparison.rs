//! Walks two documents side by side, and words what differs.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::Value;

use super::document::{Document, Unset};
use super::ignore::Ignored;
use super::package::{Format, Package};
use super::value::{self, Fields};
use crate::report::{Finding, Severity};

pub const SIDES: [&str; 2] = ["source", "export"];

/// How many findings the keys of one object may give, such as a thousand labels.
const LISTED: usize = 10;

pub struct Comparison<'a> {
    ignored: Ignored<'a>,
    /// The subfolder in hand, with its slash.
    prefix: String,
    files: BTreeSet<String>,
    findings: Vec<Finding>,
}

impl<'a> Comparison<'a> {
    pub fn new(ignored: &'a [String]) -> Self {
        Self { ignored: Ignored::new(ignored), prefix: String::new(), files: BTreeSet::new(), findings: Vec::new() }
    }

    pub fn enter(&mut self, prefix: &str, packages: [&Package; 2]) {
        self.prefix = prefix.to_owned();
        let is_read = |name: &&str| match Format::of(name) {
            Some(Format::Code | Format::BinaryTokenizer) => packages.iter().all(|package| package.has(name)),
            format => format.is_some(),
        };
        self.files
            .extend(packages.into_iter().flat_map(Package::files).filter(is_read).map(|name| prefix.to_owned() + name));
    }

    /// Lists a file among those that were compared.
    pub fn read(&mut self, file: &str) {
        self.files.insert(file.to_owned());
    }

    pub fn note(&mut self, message: String) {
        self.findings.push(Finding::note("settings-skipped", message));
    }

    pub fn finish(self) -> Vec<Finding> {
        let note = Finding::note("settings-compared", format!("Settings compared: {}.", self.files.iter().join(", ")));
        let findings = self.findings.into_iter().unique_by(|finding| finding.message.clone());
        findings.chain(self.ignored.unused()).chain([note]).collect()
    }

    pub fn ignores_nothing(&self) -> bool {
        self.ignored.is_empty()
    }

    pub fn ignores(&mut self, path: &[&str]) -> bool {
        self.ignored.covers(path)
    }

    /// Records what `problem` says of the setting `path`, unless that is ignored.
    pub fn report(&mut self, severity: Severity, files: [&str; 2], path: &[&str], problem: &str) {
        if !self.ignores(path) {
            self.findings.push(self.finding(severity, files, path, problem));
        }
    }

    fn finding(&self, severity: Severity, files: [&str; 2], path: &[&str], problem: &str) -> Finding {
        let is_of_tokenizer =
            files.iter().any(|file| super::tokenizer::owns(file)) || path.first() == Some(&"tokenizer");
        let code = if is_of_tokenizer { "tokenizer" } else { "setting" };
        let place = files.iter().dedup().map(|file| format!("{}{file}", self.prefix)).join(" and ");
        let flag = format!("--ignore-setting {}", path.join("."));
        match severity {
            Severity::Error => Finding::different(
                code,
                format!("{place}: {problem}. Correct the export, or pass {flag} if that is meant."),
            ),
            _ => Finding::warning(code, format!("{place}: {problem}. If that does no harm, pass {flag}.")),
        }
    }

    /// Reports a whole part that only one side has. Losing it is a difference; gaining it changes nothing that was.
    pub fn one_sided(&mut self, name: &str, file: &str, in_source: bool) {
        let (severity, problem) = match in_source {
            true => (Severity::Error, format!("the export has lost the source's {name}")),
            false => (Severity::Warning, format!("the source has no {name}, so the export's was not checked")),
        };
        self.report(severity, [file; 2], &[name], &problem);
    }

    /// Compares documents that a package cannot do without, once it has one.
    pub fn required(&mut self, name: &str, documents: &[Option<Document>; 2]) {
        match documents {
            [Some(source), Some(export)] => self.documents([source, export]),
            [Some(only), None] | [None, Some(only)] => self.one_sided(name, only.file, documents[0].is_some()),
            [None, None] => {}
        }
    }

    pub fn documents(&mut self, documents: [&Document; 2]) {
        if !documents.iter().any(|document| self.ignored.covers(&[document.file])) {
            let found = self.objects(documents, &[], documents.map(|document| Some(&document.fields)));
            self.findings.extend(found);
        }
    }

    fn objects(&mut self, documents: [&Document; 2], path: &[&str], objects: [Option<&Fields>; 2]) -> Vec<Finding> {
        let mut found = Vec::new();
        for key in objects.into_iter().flatten().flat_map(Fields::keys).unique() {
            let path = [path, &[key.as_str()]].concat();
            if !self.ignores(&path) && !is_bookkeeping(&path) {
                found.extend(self.values(documents, &path, objects.map(|object| object?.get(key))));
            }
        }
        if !path.is_empty() && found.len() > LISTED {
            found.sort_by_key(|finding| finding.severity);
            let rest = found.split_off(LISTED / 2);
            let problem = format!("more keys of {} differ than are listed here", path.join("."));
            found.push(self.finding(rest[0].severity, documents.map(|side| side.file_of(path)), path, &problem));
        }
        found
    }

    fn values(&mut self, documents: [&Document; 2], path: &[&str], values: [Option<&Value>; 2]) -> Vec<Finding> {
        let has_keys = |value: &Value| value.as_object().is_some_and(|fields| !fields.is_empty());
        if values.into_iter().flatten().all(Value::is_object) && values.into_iter().flatten().any(has_keys) {
            return self.objects(documents, path, values.map(|value| value?.as_object()));
        }
        let judged = match values {
            [Some(source), Some(export)] => changed(path, [source, export]),
            [Some(value), None] => left_out(path, value, 1, documents[1].unset(path)),
            [None, Some(value)] => left_out(path, value, 0, documents[0].unset(path)),
            [None, None] => None,
        };
        let files = documents.map(|document| document.file_of(path));
        judged.map(|(severity, problem)| self.finding(severity, files, path, &problem)).into_iter().collect()
    }
}

fn changed(path: &[&str], values: [&Value; 2]) -> Option<(Severity, String)> {
    if value::same(values[0], values[1]) || values.into_iter().all(value::is_blank) {
        return None;
    }
    let [source, export] = value::show_both(values);
    Some((severity(path), format!("{} is {source} in the source and {export} in the export", path.join("."))))
}

/// Judges a key that has `value` on one side and is left out on the side `lacking`.
fn left_out(path: &[&str], value: &Value, lacking: usize, unset: Unset) -> Option<(Severity, String)> {
    let (severity, consequence) = match unset {
        Unset::Harmless => return None,
        Unset::Is(default) => {
            (changed(path, [value, &default])?.0, format!(", where it defaults to {}", value::show(&default)))
        }
        _ if value::is_blank(value) => return None,
        // A quantised export has to add it, and its tensors are judged on their own.
        Unset::Matters if lacking == 0 && path.contains(&"quantization_config") => (Severity::Warning, String::new()),
        Unset::Matters => (severity(path), String::new()),
        Unset::Computed => (Severity::Warning, ", where a loader works it out from other keys".into()),
        Unset::Unknown => (Severity::Warning, "; what this key does is not known".into()),
    };
    let (key, value, has, lacks) = (path.join("."), value::show(value), SIDES[1 - lacking], SIDES[lacking]);
    Some((severity, format!("{key} is {value} in the {has} and is not set in the {lacks}{consequence}")))
}

/// A change is a warning where the tensors have the last word, or where it alters only speed or a per-call option.
fn severity(path: &[&str]) -> Severity {
    match path {
        [.., "dtype" | "use_cache" | "cache_implementation"] | ["truncation" | "padding", ..] => Severity::Warning,
        _ => Severity::Error,
    }
}

/// Keys that record who saved a file, where and with what.
fn is_bookkeeping(path: &[&str]) -> bool {
    const KEYS: &str = "__type __version__ _attn_implementation_autoset _commit_hash _diffusers_version \
        _from_model_config _from_pipeline _name_or_path _use_default_values _valid_processor_keys auto_mapping \
        base_model_name_or_path full_tokenizer_file gradient_checkpointing inference_mode init_inputs is_local \
        local_files_only merges_file name_or_path peft_version revision special_tokens_map_file tokenizer_file \
        transformers_version unsloth_fixed unsloth_version use_fast vocab_file";
    if path == ["backend"] {
        return true;
    }
    // Under these, keys are the user's own words.
    !matches!(path, [.., "label2id" | "prompts", _])
        && path.last().is_some_and(|key| KEYS.split(' ').any(|known| known == *key))
}
