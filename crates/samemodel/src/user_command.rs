//! Ending the user's command on a signal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use samemodel_core::Progress;
use signal_hook::consts::TERM_SIGNALS;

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
        // A graph that runs in this process cannot be cancelled. By now any child has been ended.
        thread::sleep(Duration::from_secs(6));
        std::process::exit(2);
    });
}
