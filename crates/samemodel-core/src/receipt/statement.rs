//! A receipt as it is stored: an in-toto Statement v1.

use std::collections::BTreeMap;

use samemodel_base::bytes::Blob;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats::json;
use samemodel_formats::receipt::{STATEMENT, version_of};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::files::Kind;
use super::location;

const THIS_VERSION: &str = "urn:samemodel:receipt:v1";
/// From the strongest to the weakest.
const PASSES: [&str; 3] = ["identical", "equivalent", "close"];
const FAILING_COUNTS: [&str; 4] = ["different", "missing", "extra", "unread"];

/// The statement's predicate. Enum-like values are plain strings, so that those of a later release can be read.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub tool: Value,
    pub command: String,
    pub verdict: String,
    pub passed: bool,
    pub counts: Value,
    /// Counts by severity, then by code. Messages may hold paths and values, and are left out.
    pub findings: BTreeMap<String, BTreeMap<String, u64>>,
    pub options: Value,
    pub timings: Value,
    pub models: Vec<ModelRecord>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ModelRecord {
    pub role: String,
    pub format: String,
    /// The base of the files' paths: relative to the receipt, or an address. `None` for a model without files.
    pub folder: Option<String>,
    /// The file that the user named. Without it, the whole folder is covered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The file or index in a repository that a pull request converts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub fingerprint: Option<Fingerprint>,
    pub files: Vec<FileRecord>,
    /// A short hash of each tensor, to name those that changed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tensors: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    pub path: String,
    pub kind: Kind,
    /// The fingerprint covers its content.
    pub read: bool,
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Serialize, Deserialize)]
pub struct Fingerprint {
    pub version: u64,
    pub tensors: u64,
    pub blake3: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graph: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
}

impl Fingerprint {
    pub const VERSION: u64 = 1;
}

impl ModelRecord {
    /// The folder or file that the user named.
    pub fn location(&self) -> Option<String> {
        let folder = self.folder.as_ref()?;
        Some(self.file.as_ref().map_or_else(|| folder.clone(), |file| location::join(folder, file)))
    }

    /// The first path that is not allowed in a receipt: only `folder` may point outside its base.
    fn stray_path(&self) -> Option<&String> {
        let leads_out = |path: &&String| location::is_absolute(path) || path.split(['/', '\\']).any(|it| it == "..");
        let mut paths = self.files.iter().map(|file| &file.path).chain(&self.file).chain(&self.part);
        let is_foreign = |folder: &&String| location::is_absolute(folder) && location::on_a_drive(folder).is_none();
        self.folder.as_ref().filter(is_foreign).or(paths.find(leads_out))
    }

    /// What a signature is checked against.
    fn artifacts(&self) -> Vec<Value> {
        let artifact = |name: &str, algorithm: &str, digest: &str| json!({"name": name, "digest": {algorithm: digest}});
        let Some(folder) = &self.folder else {
            return self
                .fingerprint
                .iter()
                .map(|it| artifact(&self.role, "samemodelFingerprint1", &it.blake3))
                .collect();
        };
        self.files.iter().map(|file| artifact(&location::join(folder, &file.path), "sha256", &file.sha256)).collect()
    }
}

impl Receipt {
    /// The role of the models that a receipt vouches for, among those that it names.
    pub fn subject_role<'a>(mut roles: impl Iterator<Item = &'a str>) -> &'static str {
        if roles.any(|role| role == "model") { "model" } else { "export" }
    }

    pub fn is_subject(&self, model: &ModelRecord) -> bool {
        model.role == Self::subject_role(self.models.iter().map(|model| &*model.role))
    }

    pub fn subjects(&self) -> impl Iterator<Item = &ModelRecord> {
        let role = Self::subject_role(self.models.iter().map(|model| &*model.role));
        self.models.iter().filter(move |model| model.role == role)
    }

    fn artifacts(&self) -> Vec<Value> {
        self.subjects().flat_map(ModelRecord::artifacts).collect()
    }

    pub fn to_json(&self) -> String {
        let statement =
            json!({"_type": STATEMENT, "predicateType": THIS_VERSION, "subject": self.artifacts(), "predicate": self});
        format!("{statement:#}\n")
    }

    pub fn read(file: &dyn Blob) -> Result<Self> {
        let refusal = |why: &str| Fault::error(Code::BadReceipt, format!("{} {why}", file.name()));
        let mut statement = json::read(file).map_err(|fault| match fault.code {
            Code::BadJson | Code::Encoding | Code::Limit => {
                refusal(&format!("is not a whole receipt. Name the file that --receipt wrote first. {}", fault.message))
            }
            _ => fault,
        })?;
        match version_of(&statement) {
            Some(THIS_VERSION) => {}
            Some(other) => return Err(refusal(&format!("has the unknown format {other}. Use a newer samemodel."))),
            None => return Err(refusal("is not a receipt. Name the file that --receipt wrote.")),
        }
        let receipt = Self::deserialize(statement["predicate"].take())
            .map_err(|error| refusal(&format!("is not a whole receipt: {error}. Run the check again.")))?;
        if let Some(path) = receipt.models.iter().find_map(ModelRecord::stray_path) {
            return Err(refusal(&format!("names {path}, a path that no receipt may hold, so nothing was read.")));
        }
        if let Some(what) = receipt.contradiction(&statement["subject"]) {
            let message = format!("{} contradicts itself: {what}. It was edited; run the check again.", file.name());
            return Err(Fault::broken(Code::EditedReceipt, message));
        }
        Ok(receipt)
    }

    /// Detects accidental edits. Only a signature detects deliberate ones.
    fn contradiction(&self, subject: &Value) -> Option<&'static str> {
        let rank = |verdict: &str| PASSES.iter().position(|pass| *pass == verdict);
        let is_pass = if self.command == "check" { self.verdict == "sound" } else { rank(&self.verdict).is_some() };
        let is_too_weak = self.options["require"].as_str().is_some_and(|required| rank(&self.verdict) > rank(required));
        let has = |severity| self.findings.contains_key(severity);
        let artifacts = self.artifacts();
        match () {
            _ if !self.passed => None,
            _ if !is_pass => Some("it says that it passed, with a verdict that is no pass"),
            _ if has("error") || FAILING_COUNTS.iter().any(|count| self.counts[count] != 0) => {
                Some("it says that it passed, but counts failures")
            }
            _ if is_too_weak || self.options["strict"] == true && has("warning") => {
                Some("it says that it passed, but does not meet its own --strict or --require")
            }
            _ if artifacts.is_empty() => Some("it says that it passed, but names no model"),
            _ if subject.as_array() != Some(&artifacts) => Some("its subject is not the files of its model"),
            _ => None,
        }
    }
}
