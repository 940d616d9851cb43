//! Runs a child process, and terminates its whole process group afterwards.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use samemodel_base::{bytes, limits};

const POLL: Duration = Duration::from_millis(5);
const SHOWN_LINES: usize = 15;
const SHOWN_BYTES: u64 = 4096;

pub fn run(words: &[OsString], name: &str, log: &Path, limit: Option<Duration>, progress: &Progress) -> Result<()> {
    let mut group = Group::start(words, log).map_err(|error| {
        let message = format!(
            "`{}` cannot be started: {error}. The command runs without a shell, so give the program and each of its \
             arguments as separate words after `--`.",
            words[0].display()
        );
        Fault::error(Code::Command, message)
    })?;
    let started = Instant::now();
    let (code, what) = loop {
        progress.check_not_cancelled()?;
        match (group.0.try_wait().map_err(|error| Fault::io("The command", &error))?, limit) {
            (Some(status), _) if status.success() => return Ok(()),
            (Some(status), _) => break (Code::CommandFailed, format!("failed ({status})")),
            (None, Some(limit)) if started.elapsed() > limit => {
                break (Code::Timeout, format!("timed out after {limit:.1?} and was stopped"));
            }
            (None, _) => thread::sleep(POLL),
        }
    };
    drop(group);
    Err(Fault::error(code, format!("The command {what} in the {name} run. {}", last_lines(log)?)))
}

fn last_lines(log: &Path) -> Result<String> {
    let file = bytes::open_local(log)?;
    let length = file.len().min(SHOWN_BYTES);
    let tail = file.read_vec(file.len() - length, length, limits::DOCUMENT_BYTES)?;
    let tail = String::from_utf8_lossy(&tail);
    // A progress bar redraws its line; keep the last version, as a terminal would.
    let lines = tail.lines().filter_map(|line| line.rsplit('\r').find(|drawing| !drawing.trim().is_empty()));
    let shown = lines.tail(SHOWN_LINES).join("\n");
    Ok(if shown.is_empty() { "It printed nothing.".into() } else { format!("The end of {}:\n{shown}", log.display()) })
}

/// Ends every process of the group when dropped, so that none outlives the run or writes while its result is read.
struct Group(Child);

impl Group {
    fn start(words: &[OsString], log: &Path) -> io::Result<Self> {
        let log = File::create(log)?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().map(Self)
    }

    #[cfg(unix)]
    fn end(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // A launcher such as torchrun needs time to pass the signal on to workers in other groups.
        const GRACE: Duration = Duration::from_secs(3);

        let (group, asked) = (Pid::from_child(&self.0), Instant::now());
        kill_process_group(group, Signal::TERM).ok();
        while matches!(self.0.try_wait(), Ok(None)) && asked.elapsed() < GRACE {
            thread::sleep(POLL);
        }
        kill_process_group(group, Signal::KILL).ok();
    }

    #[cfg(not(unix))]
    fn end(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            Command::new("taskkill").args(["/T", "/F", "/PID", &self.0.id().to_string()]).output().ok();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end();
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
