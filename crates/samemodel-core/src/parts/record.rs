//! Writes and reads the `part` field of a part's JSON report, which `merge` consumes.

use std::collections::BTreeMap;
use std::path::Path;

use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats as formats;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Identity, Measurements, Part, digest};
use crate::report::{Finding, Gate, Input, Scope, Verdict, stored_findings};

/// Raise it with any change to [`Results`] or to what its fields mean.
const FORMAT: u32 = 2;
const TOOL: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    samemodel: String,
    number: u32,
    count: u32,
    /// Absent when the part did not run to the end.
    results: Option<Results>,
    /// A checksum of the three preceding fields. It detects damage, not forgery.
    checksum: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// By flag, each option that can change the report.
    pub options: BTreeMap<String, String>,
    pub gate: Gate,
    /// The rules in force, as TOML.
    pub rules: String,
    pub inputs: Vec<Input>,
    /// The files of the source and of the export.
    pub files: [Vec<Identity>; 2],
    #[serde(with = "stored_findings")]
    pub on_opening: Vec<Finding>,
    pub weights: Measurements,
    /// Findings on settings, which only the first part compares.
    #[serde(with = "stored_findings")]
    pub on_settings: Vec<Finding>,
    #[serde(default)]
    pub scope: Scope,
}

impl Record {
    pub fn new(Part { number, count }: Part, results: Option<Results>) -> Self {
        let checksum = digest(&(number, count, &results));
        Self { format: FORMAT, samemodel: TOOL.to_owned(), number, count, results, checksum }
    }
}

/// A part that ran to the end, as read from a file.
pub struct Stored {
    pub file: String,
    pub part: Part,
    pub results: Results,
}

/// The rest of a part's report, as far as it tells how the part ended.
#[derive(Deserialize)]
struct Envelope {
    verdict: Verdict,
    findings: Vec<Finding>,
    part: Record,
}

impl Stored {
    pub fn read(path: &Path) -> Result<Self> {
        let blob = bytes::open_local(path)?;
        let file = blob.name().to_owned();
        let damaged = |why: &str| {
            Fault::error(
                Code::PartDamaged,
                format!("{file} is not the whole report of a part: {why}. Run that part again."),
            )
        };
        // A damaged report says nothing about the model, so the verdict must not be `broken`.
        let report = formats::json::read(&*blob).map_err(|fault| match fault.code {
            Code::BadJson | Code::Encoding if blob.is_empty() => {
                damaged("it is empty, as when a job is killed or still running")
            }
            Code::BadJson | Code::Encoding => {
                damaged("it is cut short, or holds more than what --json prints on standard output")
            }
            _ => fault,
        })?;
        check_version(&file, &report)?;
        let Envelope { verdict, findings, part: record } =
            serde_json::from_value(report).map_err(|error| damaged(&error.to_string()))?;
        let part = Part::new(record.number, record.count).ok();
        let part = part.filter(|_| digest(&(record.number, record.count, &record.results)) == record.checksum);
        let part = part.ok_or_else(|| damaged("it was changed after it was written"))?;
        match record.results {
            Some(results) if verdict == Verdict::Sound => Ok(Self { file, part, results }),
            _ => {
                let why = findings.first().map_or("", |finding| &finding.message);
                let fault = if verdict == Verdict::Broken { Fault::broken } else { Fault::error };
                Err(fault(Code::PartFailed, format!("Part {part} failed, so {file} holds no result: {why}")))
            }
        }
    }
}

/// Runs before any other field is read, since another version may have a different layout.
fn check_version(file: &str, report: &Value) -> Result<()> {
    let (Some(format), Some(tool)) = (report["part"]["format"].as_u64(), report["part"]["samemodel"].as_str()) else {
        let error = report["findings"][0]["message"].as_str().filter(|_| report["verdict"] == "error");
        let advice = error
            .map_or("Write each with `samemodel compare --part I/N --json`.".to_owned(), |it| format!("It says: {it}"));
        return Err(Fault::error(Code::NotAPart, format!("{file} is not the report of a part. {advice}")));
    };
    if (format, tool) != (FORMAT.into(), TOOL) {
        let message = format!(
            "{file} was written by samemodel {tool} in part format {format}, and this is {TOOL} with format {FORMAT}. \
             Run all parts and the merge with one version."
        );
        return Err(Fault::error(Code::PartVersion, message));
    }
    Ok(())
}
