//! The `reload` command: checks that a fresh process reproduces saved predictions.

mod answer;
mod doubts;
mod metadata;
mod rows;
mod saved;
mod tensors;
mod terms;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use serde_json::json;

use super::CompareOptions;
use super::receipt::{self, Request};
use crate::options::ReloadOptions;
use crate::predictions::Predictions;
use crate::process::{CommandLine, Runs};
use crate::report::{Finding, Proof, Report, Verdict};

use terms::Terms;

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
    let mut runs = None;
    let request = Request::new(&options.receipt, &options.progress, Ok(json!(options)));
    let mut report = receipt::run("reload", Verdict::Identical, shared.gate(), request, |report, evidence| {
        report.proves([Proof::Outputs]);
        let command = CommandLine::new(&words)?;
        command.require("model", "the model to load")?;
        command.require("out", "the folder in which to save the predictions")?;
        let terms = Terms::new(options, shared.tolerance()?);
        // Read first, so that an invalid file fails before the command runs.
        let expected = terms.read(bytes::open_local(expect)?)?;
        report.inputs.push(expected.describe("source"));
        refuse_given_answers(&words, expect)?;

        let runs = runs.insert(Runs::new(command, options.timeout, options.work_dir.as_deref(), &options.progress)?);
        runs.watch("expected file", expect)?;
        runs.watch("model", model)?;
        if options.receipt.is_some() {
            receipt::cover_loaded(model, &options.progress, evidence, report)?;
            evidence.add_files("expected", bytes::locate_local(expect)?);
        }
        let out = runs.run("reload", &[("model", model.as_os_str())])?;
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
    if let Some(runs) = runs {
        runs.finish(&mut report);
    }
    report
}

fn compare(expected: Predictions, actual: Predictions, terms: &Terms, report: &mut Report) -> Result<()> {
    let by_rows = |expected, actual, report: &mut Report| {
        let expected = terms.rows(expected)?;
        rows::compare([&expected, &terms.rows(actual)?.spell_columns_as(&expected)], terms, report)
    };
    let (Some(ours), Some(theirs)) = (expected.tensors(), actual.tensors()) else {
        return by_rows(expected, actual, report);
    };
    tensors::compare([ours, theirs], terms, report)?;
    // The verdict is already decided. Reading the tensors as rows only shows which answers differ.
    let is_difference = |finding: &Finding| finding.verdict == Some(Verdict::Different);
    let mut explanation = Report::open("reload");
    if report.findings.iter().any(is_difference) && by_rows(expected, actual, &mut explanation).is_ok() {
        report.findings.extend(explanation.findings.into_iter().filter(is_difference));
    }
    Ok(())
}

fn refuse_given_answers(words: &[OsString], expect: &Path) -> Result<()> {
    let file = expect.canonicalize().ok();
    let paths = words.iter().filter_map(|word| word.to_str()?.rsplit('=').next());
    if paths.filter_map(|path| Path::new(path).canonicalize().ok()).all(|path| Some(path) != file) {
        return Ok(());
    }
    let message = format!(
        "The command is given the expected file, {}, and could copy its answers. Give it the inputs in another file.",
        expect.display()
    );
    Err(Fault::error(Code::ReadsExpected, message))
}

/// An error even if the bytes are unchanged: an earlier run of this command may have overwritten the saved answers.
fn rewritten(expect: &Path) -> Fault {
    let advice = "Restore it, and make the command write only to {out}";
    Fault::error(
        Code::InputAltered,
        format!("The command wrote over the expected file, {}. {advice}.", expect.display()),
    )
}

fn nothing_compared() -> Finding {
    let message = "No answer was compared, so there is no verdict. Check the files, --field and --ignore.";
    Finding::error(Code::NothingCompared, message)
}
