//! A child process in a group of its own, which is ended as a whole.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{self, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use samemodel_base::fault::{Fault, Result};
use samemodel_base::progress::Progress;
use samemodel_base::{bytes, limits};

const POLL: Duration = Duration::from_millis(5);
const SHOWN_LINES: usize = 15;
const SHOWN_BYTES: u64 = 4096;

/// Ends every process of the group when dropped, so that none outlives the run or writes while its result is read.
pub struct Child {
    process: process::Child,
    log: PathBuf,
}

impl Child {
    /// Both of its outputs go to `log`, and it reads nothing.
    pub fn start(command: &mut Command, log: &Path) -> io::Result<Self> {
        let file = File::create(log)?;
        Self::spawn(command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file), log)
    }

    /// Only its errors go to `log`.
    pub fn start_piped(command: &mut Command, log: &Path) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let mut child =
            Self::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(log)?), log)?;
        let (input, output) = child.process.stdin.take().zip(child.process.stdout.take()).expect("both are pipes");
        Ok((child, input, output))
    }

    fn spawn(command: &mut Command, log: &Path) -> io::Result<Self> {
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(command, 0);
        Ok(Self { process: command.spawn()?, log: log.to_owned() })
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        self.process.try_wait().map_err(|error| Fault::io("The command", &error))
    }

    /// Ends it, and gives the end of its log. `None` if it printed nothing.
    pub fn last_lines(&mut self) -> Result<Option<String>> {
        self.end();
        let file = bytes::open_local(&self.log)?;
        let length = file.len().min(SHOWN_BYTES);
        let tail = file.read_vec(file.len() - length, length, limits::DOCUMENT_BYTES)?;
        let tail = String::from_utf8_lossy(&tail);
        // A progress bar redraws its line; keep the last version, as a terminal would.
        let lines = tail.lines().filter_map(|line| line.rsplit('\r').find(|drawing| !drawing.trim().is_empty()));
        Ok(Some(lines.tail(SHOWN_LINES).join("\n")).filter(|shown| !shown.is_empty()))
    }

    #[cfg(unix)]
    fn end(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // A launcher such as torchrun needs time to pass the signal on to workers in other groups.
        const GRACE: Duration = Duration::from_secs(3);

        let (group, asked) = (Pid::from_child(&self.process), Instant::now());
        kill_process_group(group, Signal::TERM).ok();
        while matches!(self.process.try_wait(), Ok(None)) && asked.elapsed() < GRACE {
            thread::sleep(POLL);
        }
        kill_process_group(group, Signal::KILL).ok();
    }

    #[cfg(not(unix))]
    fn end(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            Command::new("taskkill").args(["/T", "/F", "/PID", &self.process.id().to_string()]).output().ok();
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end();
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

/// Asks `ready` until it gives a value. `None` once `limit` has passed.
pub fn wait_for<T>(
    limit: Option<Duration>,
    progress: &Progress,
    mut ready: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let started = Instant::now();
    loop {
        progress.check_not_cancelled()?;
        match ready()? {
            None if limit.is_none_or(|limit| started.elapsed() <= limit) => thread::sleep(POLL),
            answer => return Ok(answer),
        }
    }
}
