//! Runs other programs, such as a user's command for `reload` and `resume`. Knows nothing of what they write.

mod child;
mod placeholders;
mod watch;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;

pub use child::{Child, wait_for};
pub use placeholders::CommandLine;

use crate::report::{Finding, Report};
use watch::Watch;

/// A work folder, in which each run of one command gets a folder of its own.
pub struct Runs<'a> {
    command: CommandLine<'a>,
    timeout: Option<Duration>,
    progress: Progress,
    folder: PathBuf,
    watched: Vec<Watch>,
}

impl<'a> Runs<'a> {
    /// The work folder is made inside `parent`, or where the system keeps temporary files.
    pub fn new(
        command: CommandLine<'a>,
        timeout: Option<Duration>,
        parent: Option<&Path>,
        progress: &Progress,
    ) -> Result<Self> {
        let parent = parent.map_or_else(std::env::temp_dir, Path::to_owned);
        let folder = fs::create_dir_all(&parent)
            .and_then(|()| tempfile::Builder::new().prefix("samemodel-").tempdir_in(std::path::absolute(&parent)?))
            .map_err(|error| Fault::io(&parent.display().to_string(), &error))?;
        Ok(Self { command, timeout, progress: progress.clone(), folder: folder.keep(), watched: Vec::new() })
    }

    /// From now on, a run that modifies `path` is an error. `role` names it, as in "starting checkpoint".
    pub fn watch(&mut self, role: &'static str, path: &Path) -> Result<()> {
        self.watched.push(Watch::begin(role, path, &self.folder, &self.progress)?);
        Ok(())
    }

    /// The name of the folder of the run `name`. It is random, so text that holds it can only mean that folder.
    pub fn folder_name(&self, name: &str) -> String {
        let work = self.folder.file_name().unwrap_or_default().to_string_lossy();
        format!("{name}-{}", work.trim_start_matches("samemodel-"))
    }

    /// Makes the empty folder `leaf` for the run `name`.
    pub fn make_folder(&self, name: &str, leaf: &str) -> Result<PathBuf> {
        let folder = self.folder.join(self.folder_name(name)).join(leaf);
        fs::create_dir_all(&folder).map_err(|error| Fault::io(&folder.display().to_string(), &error))?;
        Ok(folder)
    }

    /// Runs the command to its end and returns its `{out}`. A command that fails gives the code `command-failed`,
    /// and one that takes too long `timeout`.
    pub fn run(&self, name: &str, values: &[(&str, &OsStr)]) -> Result<PathBuf> {
        self.run_within(None, name, values)
    }

    /// Like `run`, with a time limit in addition to the user's.
    pub fn run_within(&self, limit: Option<Duration>, name: &str, values: &[(&str, &OsStr)]) -> Result<PathBuf> {
        let out = self.make_folder(name, "out")?;
        let words: Vec<OsString> = self.command.filled(&[values, &[("out", out.as_os_str())]].concat());
        let limit = limit.into_iter().chain(self.timeout).min();
        let ended = self.run_to_end(&words, name, &out.with_file_name("log.txt"), limit);
        // Report a modified input first: it may be why the command failed, and the user must know in any case.
        self.watched.iter().try_for_each(|watch| watch.confirm_unchanged(name, &self.progress))?;
        ended.map(|()| out)
    }

    fn run_to_end(&self, words: &[OsString], name: &str, log: &Path, limit: Option<Duration>) -> Result<()> {
        let mut child = Child::start(Command::new(&words[0]).args(&words[1..]), log).map_err(|error| {
            let message = format!(
                "`{}` cannot be started: {error}. The command runs without a shell, so give the program and each of \
                 its arguments as separate words after `--`.",
                words[0].display()
            );
            Fault::error(Code::Command, message)
        })?;
        let (code, what) = match wait_for(limit, &self.progress, || child.status())? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => (Code::CommandFailed, format!("failed ({status})")),
            None => (Code::Timeout, format!("timed out after {:.1?} and was stopped", limit.unwrap_or_default())),
        };
        let end = child.last_lines()?.map(|lines| format!("The end of {}:\n{lines}", log.display()));
        let end = end.as_deref().unwrap_or("It printed nothing.");
        Err(Fault::error(code, format!("The command {what} in the {name} run. {end}")))
    }

    /// Removes the work folder after a pass, or if nothing ran. Otherwise the report says where it is.
    pub fn finish(self, report: &mut Report) {
        let is_removed = if report.passed { fs::remove_dir_all(&self.folder) } else { fs::remove_dir(&self.folder) };
        if is_removed.is_err() {
            let message = format!("The command's results and logs are kept in {}", self.folder.display());
            report.findings.push(Finding::note(Code::WorkFolder, message));
        }
    }
}
