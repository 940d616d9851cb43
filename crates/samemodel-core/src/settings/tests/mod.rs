//! The packages under `fixtures/` come from `tools/make_settings_fixtures.py`.

mod configs;
mod packages;
mod tokenizers;

use std::fs;
use std::path::Path;

use samemodel_base::bytes::Place;
use samemodel_store::Locator;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::report::Severity;

/// A package in a temporary folder.
struct Sample(TempDir);

impl Sample {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn fixture(name: &str) -> Self {
        let sample = Self::empty();
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/settings/fixtures").join(name);
        for file in fs::read_dir(stored).unwrap().map(|file| file.unwrap()) {
            fs::copy(file.path(), sample.0.path().join(file.file_name())).unwrap();
        }
        sample
    }

    fn config(config: Value) -> Self {
        Self::empty().with("config.json", config)
    }

    fn with(self, file: &str, content: impl ToString) -> Self {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
        self
    }

    fn without(self, file: &str) -> Self {
        fs::remove_file(self.0.path().join(file)).unwrap();
        self
    }

    /// Sets the key at a JSON pointer, or removes it.
    fn edited(self, file: &str, pointer: &str, value: Option<Value>) -> Self {
        let mut content: Value = serde_json::from_slice(&fs::read(self.0.path().join(file)).unwrap()).unwrap();
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match (content.pointer_mut(parent).unwrap(), value) {
            (Value::Object(fields), Some(value)) => _ = fields.insert(key.into(), value),
            (Value::Object(fields), None) => _ = fields.remove(key).unwrap(),
            (list, value) => list[key.parse::<usize>().unwrap()] = value.unwrap(),
        }
        self.with(file, content)
    }

    fn folder(&self) -> Folder {
        let Place::Folder(folder) = Locator::new(false, &Default::default()).locate(self.0.path()).unwrap() else {
            panic!("not a folder")
        };
        folder
    }
}

fn messages(source: &Sample, export: &Sample, ignored: &[&str], severity: Severity) -> Vec<String> {
    let ignored: Vec<_> = ignored.iter().map(|key| key.to_string()).collect();
    let findings =
        compare(&source.folder(), &export.folder(), &Allowances { ignored: &ignored, ..Allowances::default() })
            .unwrap();
    findings.into_iter().filter(|finding| finding.severity == severity).map(|finding| finding.message).collect()
}

#[track_caller]
fn assert_alike(a: &Sample, b: &Sample) {
    for severity in [Severity::Error, Severity::Warning] {
        assert_eq!([messages(a, b, &[], severity), messages(b, a, &[], severity)].concat(), [""; 0]);
    }
}

#[track_caller]
fn assert_differs(source: &Sample, export: &Sample, says: &str) {
    let errors = messages(source, export, &[], Severity::Error);
    assert!(errors.iter().any(|message| message.contains(says)), "{says}: {errors:?}");
}

#[track_caller]
fn assert_only_warns(source: &Sample, export: &Sample, says: &str) {
    assert_eq!(messages(source, export, &[], Severity::Error), [""; 0]);
    let warnings = messages(source, export, &[], Severity::Warning);
    assert!(matches!(&warnings[..], [only] if only.contains(says)), "{says}: {warnings:?}");
}
