//! A progress bar on standard error, for work that takes long enough to need one.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use samemodel_core::Progress;

const DELAY: Duration = Duration::from_millis(400);
const REFRESH: Duration = Duration::from_millis(100);

pub fn show_during<T>(job: impl FnOnce(Progress) -> T) -> T {
    let progress = Progress::default();
    if !io::stderr().is_terminal() {
        return job(progress);
    }
    thread::scope(|scope| {
        // Dropping the sender, however the job ends, wakes the drawing thread at once.
        let (_running, finished) = mpsc::channel();
        let watched = progress.clone();
        scope.spawn(move || draw(&watched, &finished));
        job(progress)
    })
}

fn draw(progress: &Progress, finished: &Receiver<()>) {
    let is_running_after = |wait| finished.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    if !is_running_after(DELAY) {
        return;
    }
    let [of_bytes, of_steps] =
        ["{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left{msg}", "{spinner} {elapsed} {wide_msg}"]
            .map(|template| ProgressStyle::with_template(template).expect("the template is valid"));
    let bar = ProgressBar::new(0);
    while is_running_after(REFRESH) {
        let (style, message) = match (progress.step(), progress.failed_on_headers()) {
            (Some(step), _) => (&of_steps, step),
            (None, 0) => (&of_bytes, String::new()),
            (None, failed) => (&of_bytes, format!("; already different: {failed} by name or shape")),
        };
        bar.set_style(style.clone());
        bar.set_length(progress.total());
        bar.set_position(progress.done());
        bar.set_message(message);
    }
    bar.finish_and_clear();
}
