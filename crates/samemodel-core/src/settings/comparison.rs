//! Compares two settings documents key by key, and reports the differences.

use std::collections::BTreeSet;

use itertools::Itertools;
use samemodel_base::fault::Code;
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
    /// The export may gain a `quantization_config`.
    pub allows_quantization: bool,
    /// The current subfolder, with its trailing slash.
    prefix: String,
    files: BTreeSet<String>,
    findings: Vec<Finding>,
}

impl<'a> Comparison<'a> {
    pub fn new(ignored: &'a [String]) -> Self {
        Self {
            ignored: Ignored::new(ignored),
            allows_quantization: false,
            prefix: String::new(),
            files: BTreeSet::new(),
            findings: Vec::new(),
        }
    }

    pub fn enter(&mut self, prefix: &str, packages: [&Package; 2]) {
        self.prefix = prefix.to_owned();
        let is_read = |name: &&str| match Format::of(name) {
            Some(Format::Code) => false,
            Some(Format::BinaryTokenizer) => packages.iter().all(|package| package.has(name)),
            format => format.is_some(),
        };
        self.files
            .extend(packages.into_iter().flat_map(Package::files).filter(is_read).map(|name| prefix.to_owned() + name));
    }

    /// Lists a file among those that were compared.
    pub fn read(&mut self, file: &str) {
        self.files.insert(format!("{}{file}", self.prefix));
    }

    pub fn note(&mut self, code: Code, message: String) {
        self.findings.push(Finding::note(code, message));
    }

    pub fn finish(self) -> Vec<Finding> {
        let note =
            Finding::note(Code::SettingsCompared, format!("Settings compared: {}.", self.files.iter().join(", ")));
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

    /// Like `report`, for a difference that may or may not change the model.
    pub fn unproved(&mut self, files: [&str; 2], path: &[&str], problem: &str) {
        if !self.ignores(path) {
            self.findings.push(unproved(self.finding(Severity::Warning, files, path, problem)));
        }
    }

    fn finding(&self, severity: Severity, files: [&str; 2], path: &[&str], problem: &str) -> Finding {
        let is_of_tokenizer =
            files.iter().any(|file| super::tokenizer::owns(file)) || path.first() == Some(&"tokenizer");
        let code = if is_of_tokenizer { Code::Tokenizer } else { Code::Setting };
        let place = files.iter().dedup().map(|file| format!("{}{file}", self.prefix)).join(" and ");
        let place = if place.is_empty() { "Settings".to_owned() } else { place };
        let flag = format!("--ignore-setting {}", path.join("."));
        match severity {
            Severity::Error => Finding::different(
                code,
                format!("{place}: {problem}. Correct the export, or pass {flag} if that is meant."),
            ),
            _ => Finding::warning(code, format!("{place}: {problem}. If that does no harm, pass {flag}.")),
        }
    }

    /// Reports a component that only one side has. Losing it is a difference; gaining it changes no existing behaviour.
    pub fn one_sided(&mut self, name: &str, file: &str, in_source: bool) {
        let (severity, problem) = match in_source {
            true => (Severity::Error, format!("the export has lost the source's {name}")),
            false => (Severity::Warning, format!("the source has no {name}, so the export's was not checked")),
        };
        self.report(severity, [file; 2], &[name], &problem);
    }

    /// Compares documents that the export must keep if the source has them.
    pub fn required(&mut self, name: &str, documents: &[Option<Document>; 2]) {
        match documents {
            [Some(source), Some(export)] => self.documents([source, export]),
            [Some(only), None] | [None, Some(only)] => self.one_sided(name, only.file, documents[0].is_some()),
            [None, None] => {}
        }
    }

    /// Like `required`, for a file whose mere presence changes what a loader does.
    pub fn decisive(&mut self, file: &str, documents: &[Option<Document>; 2]) {
        match documents {
            [None, Some(_)] => self.report(
                Severity::Error,
                [file; 2],
                &[file],
                "only the export has this file, which its loader heeds",
            ),
            _ => self.required(file, documents),
        }
    }

    /// Compares two values of any form, of which every part counts.
    pub fn contents(&mut self, name: &str, values: [Value; 2]) {
        let document = |value| Document::new("", Fields::from_iter([(name.to_owned(), value)]), |_, _| Unset::Counts);
        self.documents(values.map(document).each_ref());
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
            if !self.ignores(&path) && (documents[1].takes_only_known_keys || !is_bookkeeping(&path)) {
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
        let (files, one_sided) =
            (documents.map(|document| document.file_of(path)), values.iter().position(Option::is_none));
        let unset = one_sided.map(|lacking| documents[lacking].unset(path));
        let is_computed = matches!(unset, Some(Unset::Computed));
        let judged = match (values, one_sided.zip(unset)) {
            // The decoded tensors are judged on their own.
            _ if self.allows_quantization && (path.contains(&"quantization_config") || path[0] == "quantization") => {
                None
            }
            ([Some(source), Some(export)], _) => changed(path, [source, export]),
            ([Some(value), _] | [_, Some(value)], Some((lacking, unset))) => left_out(path, value, lacking, unset),
            _ => None,
        };
        let finding = |(severity, problem): (_, String)| self.finding(severity, files, path, &problem);
        judged.map(finding).map(|it| if is_computed { unproved(it) } else { it }).into_iter().collect()
    }
}

fn unproved(finding: Finding) -> Finding {
    Finding::error(finding.code, finding.message)
}

fn changed(path: &[&str], values: [&Value; 2]) -> Option<(Severity, String)> {
    if value::same(values[0], values[1]) || values.into_iter().all(value::is_blank) {
        return None;
    }
    let [source, export] = value::show_both(values);
    Some((severity(path, &values), format!("{} is {source} in the source and {export} in the export", path.join("."))))
}

/// Judges a key that has `value` on one side and is omitted on the side `lacking`.
fn left_out(path: &[&str], value: &Value, lacking: usize, unset: Unset) -> Option<(Severity, String)> {
    let (severity, consequence) = match unset {
        Unset::Harmless => return None,
        Unset::Is(default) => {
            (changed(path, [value, &default])?.0, format!(", where it defaults to {}", value::show(&default)))
        }
        Unset::Counts => (Severity::Error, String::new()),
        _ if value::is_blank(value) => return None,
        Unset::Matters | Unset::Unknown => (severity(path, &[value]), String::new()),
        Unset::Computed => {
            (Severity::Warning, ", where the loader works it out by a formula that is not known here".into())
        }
    };
    let (key, value, has, lacks) = (path.join("."), value::show(value), SIDES[1 - lacking], SIDES[lacking]);
    Some((severity, format!("{key} is {value} in the {has} and is not set in the {lacks}{consequence}")))
}

/// A change is a warning if it affects only speed.
fn severity(path: &[&str], values: &[&Value]) -> Severity {
    match path {
        [.., "cache_implementation"] if values.iter().any(|value| *value == "quantized") => Severity::Error,
        [.., "use_cache" | "cache_implementation"] => Severity::Warning,
        _ => Severity::Error,
    }
}

/// Keys that record who saved a file, where and with what.
fn is_bookkeeping(path: &[&str]) -> bool {
    const KEYS: &str = "__type __version__ _attn_implementation_autoset _commit_hash _diffusers_version \
        _from_model_config _from_pipeline _name_or_path _valid_processor_keys auto_mapping \
        base_model_name_or_path full_tokenizer_file gradient_checkpointing inference_mode init_inputs is_local \
        local_files_only merges_file name_or_path peft_version revision special_tokens_map_file tokenizer_file \
        transformers_version unsloth_fixed unsloth_version use_fast vocab_file";
    if path == ["backend"] {
        return true;
    }
    // Keys under these are user-defined.
    !matches!(path, [.., "label2id" | "prompts", _])
        && path.last().is_some_and(|key| KEYS.split(' ').any(|known| known == *key))
}
