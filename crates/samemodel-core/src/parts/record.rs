//! The `part` field of a part's JSON report, which users store and `merge` reads.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Identity, Part, Worksheet, digest};
use crate::fault::{Fault, Result};
use crate::report::{Finding, Gate, Input, Verdict, stored_findings};
use crate::{bytes, formats};

/// Raise it with any change to [`Results`] or to what its fields mean.
const FORMAT: u32 = 1;
const TOOL: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    samemodel: String,
    number: u32,
    count: u32,
    /// Absent when the part did not run to the end.
    results: Option<Results>,
    /// Of the three fields before it. It shows damage, not forgery.
    checksum: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// By flag, each option that can change the report.
    pub options: BTreeMap<String, String>,
    pub gate: Gate,
    /// In force, as TOML.
    pub rules: String,
    pub inputs: Vec<Input>,
    /// Of the source and of the export.
    pub files: [Vec<Identity>; 2],
    #[serde(with = "stored_findings")]
    pub on_opening: Vec<Finding>,
    pub weights: Worksheet,
    /// Only the first part compares them.
    #[serde(with = "stored_findings")]
    pub on_settings: Vec<Finding>,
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
                "part-damaged",
                format!("{file} is not the whole report of a part: {why}. Run that part again."),
            )
        };
        // Damage here says nothing of the model, so it must not be `broken`.
        let report = formats::json::read(&*blob).map_err(|fault| match fault.code {
            "bad-json" | "encoding" if blob.len() == 0 => {
                damaged("it is empty, as when a job is killed or still running")
            }
            "bad-json" | "encoding" => {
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
                Err(fault("part-failed", format!("Part {part} failed, so {file} holds no result: {why}")))
            }
        }
    }
}

/// Comes before any other field is read, since another version may lay them out otherwise.
fn check_version(file: &str, report: &Value) -> Result<()> {
    let (Some(format), Some(tool)) = (report["part"]["format"].as_u64(), report["part"]["samemodel"].as_str()) else {
        let error = report["findings"][0]["message"].as_str().filter(|_| report["verdict"] == "error");
        let advice = error
            .map_or("Write each with `samemodel compare --part I/N --json`.".to_owned(), |it| format!("It says: {it}"));
        return Err(Fault::error("not-a-part", format!("{file} is not the report of a part. {advice}")));
    };
    if (format, tool) != (FORMAT.into(), TOOL) {
        let message = format!(
            "{file} was written by samemodel {tool} in part format {format}, and this is {TOOL} with format {FORMAT}. \
             Run all parts and the merge with one version."
        );
        return Err(Fault::error("part-version", message));
    }
    Ok(())
}
