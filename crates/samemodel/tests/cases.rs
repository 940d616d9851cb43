//! Runs each `tests/cases/<area>/<case>/case.json` against the binary, as a test named `<area>/<case>`.
//!
//! `tests/README.md` describes the cases and how to write them.

#[path = "cases/in_parts.rs"]
mod in_parts;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use libtest_mimic::{Arguments, Failed, Trial};
use regex_lite::RegexBuilder;
use serde::Deserialize;
use serde_json::{Value, json};
use wait_timeout::ChildExt;

/// Catches a hang. It is no measure of speed.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const FIGURE_TOLERANCE: f64 = 1e-4;
/// Each case of `parity` runs on both, and fails where ONNX Runtime is not installed.
const ENGINES: [&str; 2] = ["onnxruntime", "embedded"];
const COMPARED: [&str; 4] = ["identical", "equivalent", "close", "different"];
const NOT_COMPARED: [&str; 4] = ["missing", "extra", "ignored", "unread"];

#[derive(Deserialize)]
struct Case {
    about: String,
    steps: Vec<Value>,
}

/// A step that replaces one of the case's files with another.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Overwrite {
    overwrite: PathBuf,
    with: PathBuf,
}

/// A step that calls the binary. Unknown fields are refused, so that a misspelt expectation cannot pass.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Call {
    args: Vec<String>,
    exit: Value,
    verdict: Option<Value>,
    passed: Option<Value>,
    counts: BTreeMap<String, Value>,
    entries: BTreeMap<String, ExpectedEntry>,
    codes: Vec<String>,
    says: Vec<String>,
    never_says: Vec<String>,
    prints: Vec<String>,
    never_prints: Vec<String>,
    never_creates: Vec<PathBuf>,
    keeps: Vec<PathBuf>,
    writes: BTreeMap<PathBuf, BTreeMap<String, Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ExpectedEntry {
    status: Option<Value>,
    cause: Option<Value>,
    never_cause: Option<Value>,
    export: Option<Value>,
    sources: Option<Value>,
    via: Vec<Value>,
    stats: BTreeMap<String, Value>,
}

struct Output {
    exit: Value,
    stdout: String,
    stderr: String,
}

/// Every way in which one call fell short.
#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn require(&mut self, holds: bool, fault: String) {
        if !holds {
            self.0.push(fault);
        }
    }

    fn equal(&mut self, what: &str, found: &Value, expected: &Value) {
        let agrees = match (found.as_f64(), expected.as_f64()) {
            (Some(a), Some(b)) if expected.is_f64() => (a - b).abs() <= FIGURE_TOLERANCE * a.abs().max(b.abs()),
            _ => found == expected,
        };
        self.require(agrees, format!("{what} is {found}, expected {expected}"));
    }

    /// A list allows any of its items.
    fn one_of(&mut self, what: &str, found: &Value, expected: Option<&Value>) {
        if let Some(expected) = expected {
            let agrees = found == expected || items(expected).contains(found);
            self.require(agrees, format!("{what} is {found}, expected {expected}"));
        }
    }

    fn text(&mut self, what: &str, text: &str, wanted: &[String], unwanted: &[String]) -> Result<(), Failed> {
        let matches = |pattern| RegexBuilder::new(pattern).case_insensitive(true).build().map(|r| r.is_match(text));
        for pattern in wanted {
            self.require(matches(pattern)?, format!("/{pattern}/ is not in {what}"));
        }
        for pattern in unwanted {
            self.require(!matches(pattern)?, format!("/{pattern}/ is in {what}"));
        }
        Ok(())
    }

    fn entry(&mut self, report: &Value, name: &str, expected: &ExpectedEntry) {
        let Some(entry) = items(&report["entries"]).iter().find(|e| e["source"] == name || e["export"] == name) else {
            return self.0.push(format!("no entry is named {name}"));
        };
        for (field, value) in [
            ("status", &expected.status),
            ("cause", &expected.cause),
            ("export", &expected.export),
            ("sources", &expected.sources),
        ] {
            self.one_of(&format!("{name}: {field}"), &entry[field], value.as_ref());
        }
        let (cause, via) = (&entry["cause"], &entry["via"]);
        self.require(expected.never_cause.as_ref() != Some(cause), format!("{name}: {cause} is not the cause"));
        for step in &expected.via {
            self.require(items(via).contains(step), format!("{name}: via is {via}, without {step}"));
        }
        for (figure, value) in &expected.stats {
            self.equal(&format!("{name}: {figure}"), &entry["stats"][figure], value);
        }
    }

    /// What holds for every report, whatever the case.
    fn invariants(&mut self, report: &Value, exit: &Value) {
        self.equal("schema", &report["schema"], &json!(1));
        self.equal("passed", &report["passed"], &json!(exit == 0));
        if report["command"] == "compare" && report["verdict"] != "sound" {
            let tally = |status| items(&report["entries"]).iter().filter(|entry| entry["status"] == status).count();
            let compared = COMPARED.into_iter().map(tally).sum();
            let by_status = COMPARED.into_iter().chain(NOT_COMPARED).map(|status| (status, tally(status)));
            for (key, count) in by_status.chain([("compared", compared)]) {
                self.equal(&format!("counts.{key}, against the entries,"), &report["counts"][key], &json!(count));
            }
        }
    }
}

impl Call {
    fn run(&self, folder: &Path, flags: &[&str]) -> Result<Output, Failed> {
        let (command, rest) = self.args.split_first().ok_or("a step has no arguments")?;
        let streams = tempfile::tempdir()?;
        let (stdout, stderr) = (streams.path().join("stdout"), streams.path().join("stderr"));
        let mut child = Command::new(env!("CARGO_BIN_EXE_samemodel"))
            .arg(command)
            .args(flags)
            .args(rest)
            .current_dir(folder)
            .env_remove("CLICOLOR_FORCE")
            .stdin(Stdio::null())
            .stdout(File::create(&stdout)?)
            .stderr(File::create(&stderr)?)
            .spawn()?;
        let Some(status) = child.wait_timeout(TIME_LIMIT)? else {
            child.kill()?;
            child.wait()?;
            return Err(format!("no answer in {TIME_LIMIT:?}").into());
        };
        let (stdout, stderr) = (fs::read_to_string(stdout)?, fs::read_to_string(stderr)?);
        Ok(Output { exit: json!(status.code()), stdout, stderr })
    }

    fn check(&self, folder: &Path) -> Result<(), Failed> {
        let kept = || self.keeps.iter().map(|path| fs::read(folder.join(path))).collect::<io::Result<Vec<_>>>();
        let before = kept()?;
        let Output { exit, stdout, stderr } = self.run(folder, &["--json"])?;
        let report: Value = serde_json::from_str(&stdout)
            .map_err(|error| format!("exit {exit}, and standard output is not JSON ({error}): {stderr}"))?;
        let messages: Vec<_> = items(&report["findings"]).iter().filter_map(|f| f["message"].as_str()).collect();
        let mut shown = messages.join("\n");

        let mut faults = Faults::default();
        faults.invariants(&report, &exit);
        faults.one_of("exit", &exit, Some(&self.exit));
        faults.one_of("verdict", &report["verdict"], self.verdict.as_ref());
        faults.one_of("passed", &report["passed"], self.passed.as_ref());
        for (key, count) in &self.counts {
            faults.equal(&format!("counts.{key}"), &report["counts"][key], count);
        }
        for (name, expected) in &self.entries {
            faults.entry(&report, name, expected);
        }
        faults.text("the findings", &shown, &self.says, &self.never_says)?;
        if !self.prints.is_empty() || !self.never_prints.is_empty() {
            let plain = self.run(folder, &[])?;
            faults.equal("exit without --json", &plain.exit, &exit);
            shown = plain.stdout + &plain.stderr;
            faults.text("the text report", &shown, &self.prints, &self.never_prints)?;
        }
        for (path, fields) in &self.writes {
            let written: Value = serde_json::from_slice(&fs::read(folder.join(path))?)?;
            for (pointer, expected) in fields {
                faults.equal(pointer, written.pointer(pointer).unwrap_or(&json!("absent")), expected);
            }
        }
        faults.require(kept().is_ok_and(|after| after == before), format!("one of {:?} was changed", self.keeps));
        for code in &self.codes {
            let has_code = items(&report["findings"]).iter().any(|finding| finding["code"] == *code);
            faults.require(has_code, format!("no finding has the code {code}"));
        }
        for path in &self.never_creates {
            faults.require(!folder.join(path).exists(), format!("{} was created", path.display()));
        }
        if faults.0.is_empty() { Ok(()) } else { Err(format!("{}\nIt said:\n{shown}", faults.0.join("\n")).into()) }
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (path, copy) = (entry.path(), to.join(entry.file_name()));
        match entry.file_type()? {
            #[cfg(unix)]
            kind if kind.is_symlink() => std::os::unix::fs::symlink(fs::read_link(path)?, copy)?,
            kind if kind.is_dir() => {
                fs::create_dir(&copy)?;
                copy_folder(&path, &copy)?;
            }
            _ => fs::write(copy, fs::read(path)?)?,
        }
    }
    Ok(())
}

/// Runs the steps in a scratch copy, since some of them write files.
fn run_case(case: &Path, engine: Option<&str>) -> Result<(), Failed> {
    let Case { about, steps } = serde_json::from_slice(&fs::read(case.join("case.json"))?)?;
    if steps.is_empty() {
        return Err("the case has no steps".into());
    }
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    copy_folder(case, folder)?;
    let mut failures = Vec::new();
    for step in steps {
        if step.get("overwrite").is_some() {
            let Overwrite { overwrite, with } = serde_json::from_value(step)?;
            fs::copy(folder.join(with), folder.join(overwrite))?;
        } else {
            let mut call: Call = serde_json::from_value(step)?;
            if let Some(engine) = engine.filter(|_| !call.args.iter().any(|word| word == "--engine")) {
                call.args.extend(["--engine", engine].map(String::from));
            }
            if let Err(failure) = call.check(folder).and_then(|()| in_parts::check(&call, folder)) {
                failures.push(format!(
                    "$ samemodel {}\n{}",
                    call.args.join(" "),
                    failure.message().unwrap_or_default()
                ));
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(format!("{about}\n\n{}", failures.join("\n\n")).into()) }
}

fn subfolders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.is_dir());
    paths.sort();
    Ok(paths)
}

fn main() -> io::Result<ExitCode> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases");
    let mut trials = Vec::new();
    for area in subfolders(&root)? {
        for case in subfolders(&area)? {
            let name = case.strip_prefix(&root).unwrap_or(&case).display().to_string();
            if area.ends_with("parity") {
                let on = |engine, case: PathBuf| {
                    Trial::test(format!("{name}/{engine}"), move || run_case(&case, Some(engine)))
                };
                trials.extend(ENGINES.map(|engine| on(engine, case.clone())));
            } else {
                trials.push(Trial::test(name, move || run_case(&case, None)));
            }
        }
    }
    assert!(!trials.is_empty(), "{} holds no case", root.display());
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}
