//! What `reload` and `resume` share: the user's command, and ending it on a signal.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use clap::Args;
use samemodel_core::Progress;
use signal_hook::consts::TERM_SIGNALS;

#[derive(Args)]
#[command(next_help_heading = "Running")]
pub struct UserCommand {
    /// End the command, with all that it started, when one run takes longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Make the work folder in here [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    pub work_dir: Option<PathBuf>,
    /// The program and its arguments, with placeholders. It runs without a shell
    #[arg(last = true, required = true, value_name = "COMMAND", help_heading = "Arguments")]
    pub words: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number of seconds above 0")
}

/// The command has a process group of its own, which the terminal's Ctrl-C does not reach. So a signal cancels the job,
/// and the job ends the group.
pub fn cancel_on_signal(progress: &Progress) {
    #[cfg(unix)]
    let signals = TERM_SIGNALS.iter().chain(&[signal_hook::consts::SIGHUP]);
    #[cfg(not(unix))]
    let signals = TERM_SIGNALS;
    let (is_signalled, progress) = (Arc::new(AtomicBool::new(false)), progress.clone());
    for &signal in signals {
        signal_hook::flag::register(signal, is_signalled.clone()).expect("these signals may be handled");
    }
    thread::spawn(move || {
        while !is_signalled.load(Relaxed) {
            thread::sleep(Duration::from_millis(20));
        }
        progress.cancel();
    });
}
