//! Does a fresh process give the saved predictions?

mod answer;
mod metadata;
mod rows;
mod saved;
mod tensors;
mod terms;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::receipt::{self, Request};
use super::{CompareOptions, Requirement};
use crate::bytes;
use crate::fault::{Fault, Result};
use crate::predictions::Predictions;
use crate::process::{CommandLine, Runner};
use crate::progress::Progress;

use crate::report::{Finding, Report, Verdict};
use terms::Terms;

/// The options of [`reload`], named after the command's flags. The default is an exact comparison of every field.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReloadOptions {
    /// The field by which rows pair. By default `id` if the rows have it, and otherwise their position.
    pub id_field: Option<String>,
    /// Patterns of the fields that count, if not all do; `*` spans dots.
    pub field: Vec<String>,
    /// Patterns of fields to leave out on both sides.
    pub ignore: Vec<String>,
    /// Numbers pass when |output − expected| ≤ `atol` + `rtol` · |expected|. Two integers must be equal.
    pub rtol: f64,
    /// See `rtol`.
    pub atol: f64,
    /// A pattern that picks the predictions among the files in `{out}`.
    pub saved: Option<String>,
    /// How long the command may run.
    pub timeout: Option<Duration>,
    /// Where to make the work folder, instead of the system's temporary folder.
    pub work_dir: Option<PathBuf>,
    /// Do not pass with a warning.
    pub strict: bool,
    /// Do not pass with a weaker verdict.
    pub require: Option<Requirement>,
    /// Where to save a receipt, which [`verify`](crate::verify) can check later.
    pub receipt: Option<PathBuf>,
    /// Cancels the job, and ends the command.
    pub progress: Progress,
}

impl ReloadOptions {
    /// For a receipt. The command is left out, since its words may hold paths and secrets.
    fn in_force(&self) -> Value {
        let Self { id_field, field, ignore, rtol, atol, saved, .. } = self;
        json!({"id_field": id_field, "field": field, "ignore": ignore, "rtol": rtol, "atol": atol, "saved": saved})
    }
}

/// Runs `command` without a shell, with `{model}` and `{out}` filled in, and compares the predictions that it writes
/// into the folder `{out}` with those in the file `expect`. Every failure is in the report.
pub fn reload(
    model: impl AsRef<Path>,
    expect: impl AsRef<Path>,
    command: &[impl AsRef<OsStr>],
    options: &ReloadOptions,
) -> Report {
    let (model, expect) = (model.as_ref(), expect.as_ref());
    let words: Vec<OsString> = command.iter().map(Into::into).collect();
    let ReloadOptions { rtol, atol, strict, require, .. } = *options;
    let shared = CompareOptions { rtol, atol, strict, require, ..CompareOptions::default() };
    let mut runner = None;
    let request = Request::new(&options.receipt, &options.progress, || Ok(options.in_force()));
    let mut report = receipt::run("reload", Verdict::Identical, shared.gate(), request, |report, evidence| {
        let command = CommandLine::new(&words)?;
        command.require("model", "the model to load")?;
        command.require("out", "the folder in which to save the predictions")?;
        let terms = Terms::new(options, shared.tolerance()?);
        // Read first, so that a mistake in it costs no run.
        let expected = terms.read(bytes::open_local(expect)?)?;
        report.inputs.push(expected.describe("source"));
        report.findings.extend(names_the_answers(&words, expect));

        let runner =
            runner.insert(Runner::new(command, options.timeout, options.work_dir.as_deref(), &options.progress)?);
        runner.watch("expected file", expect)?;
        runner.watch("model", model)?;
        if options.receipt.is_some() {
            receipt::cover_loaded(model, &options.progress, evidence, report)?;
            evidence.add_files("expected", bytes::locate_local(expect)?);
        }
        let out = runner.run("reload", &[("model", model.as_os_str())])?;
        expected.file.confirm_unchanged().map_err(|_| rewritten(expect))?;

        let saved = saved::find(&out, options.saved.as_deref(), expect, report)?;
        evidence.add_transient("output", bytes::locate_local(&saved)?);
        let actual = terms.read(bytes::open_local(&saved)?)?;
        report.inputs.push(actual.describe("export"));
        let files = [expected.file.clone(), actual.file.clone()];
        compare(expected, actual, &terms, report)?;
        report.findings.extend(terms.selection.unused(terms.id_field));
        files.iter().try_for_each(|file| file.confirm_unchanged())
    });
    if let Some(runner) = runner {
        runner.finish(&mut report);
    }
    report
}

fn compare(expected: Predictions, actual: Predictions, terms: &Terms, report: &mut Report) -> Result<()> {
    let by_rows = |expected, actual, report: &mut Report| {
        rows::compare([&terms.rows(expected)?, &terms.rows(actual)?], terms, report)
    };
    let (Some(ours), Some(theirs)) = (expected.tensors(), actual.tensors()) else {
        return by_rows(expected, actual, report);
    };
    tensors::compare([ours, theirs], terms, report)?;
    // The verdict is in. Tensors that can be read as rows also tell which answers differ.
    let is_difference = |finding: &Finding| finding.verdict == Some(Verdict::Different);
    let mut explanation = Report::open("reload");
    if report.findings.iter().any(is_difference) && by_rows(expected, actual, &mut explanation).is_ok() {
        report.findings.extend(explanation.findings.into_iter().filter(is_difference));
    }
    Ok(())
}

/// The command may need the file for its inputs, so this cannot be a fault.
fn names_the_answers(words: &[OsString], expect: &Path) -> Option<Finding> {
    let file = expect.canonicalize().ok()?;
    let paths = words.iter().filter_map(|word| word.to_str()?.rsplit('=').next());
    let message = format!(
        "The command is given the expected file, {}. If it copies its answers from there, a pass proves nothing.",
        expect.display()
    );
    let is_named = paths.filter_map(|path| Path::new(path).canonicalize().ok()).any(|path| path == file);
    is_named.then(|| Finding::warning("reads-expected", message))
}

/// Even with the same bytes: an earlier run of such a command will have replaced the saved answers with its own.
fn rewritten(expect: &Path) -> Fault {
    let advice = "Restore it, and make the command write only to {out}";
    Fault::error("input-altered", format!("The command wrote over the expected file, {}. {advice}.", expect.display()))
}

fn nothing_compared() -> Finding {
    let message = "No answer was compared, so there is no verdict. Check the files, --field and --ignore.";
    Finding::error("nothing-compared", message)
}
