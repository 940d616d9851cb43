//! The queue, the thread that works through it, and the reports that it leaves. All of it is bounded.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use axum::http::StatusCode;
use samemodel_core::{Code, Progress, Report};
use serde::Serialize;

use super::refusal::Refusal;
use super::request::Task;

const MOST_WAITING: usize = 16;
const MOST_REPORTS: usize = 200;
const MOST_REPORT_BYTES: usize = 128 << 20;

/// What the API says of a job.
#[derive(Serialize)]
pub struct JobStatus {
    id: String,
    #[serde(flatten)]
    stage: Stage,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum Stage {
    Queued { ahead: usize },
    Running { done: u64, total: u64 },
    Finished,
}

/// A report in each form that is served. Its size is known, and sending it copies nothing.
#[derive(Clone)]
pub struct Rendered {
    pub json: Bytes,
    pub html: Bytes,
    pub markdown: Bytes,
}

impl Rendered {
    fn new(report: &Report) -> Self {
        Self { json: report.to_json().into(), html: report.to_html().into(), markdown: report.to_markdown().into() }
    }

    fn size(&self) -> usize {
        self.json.len() + self.html.len() + self.markdown.len()
    }
}

/// Each job is in exactly one of these, under its id.
#[derive(Default)]
struct Board {
    waiting: VecDeque<(String, Task)>,
    running: Option<(String, Progress)>,
    finished: VecDeque<(String, Rendered)>,
}

impl Board {
    fn place_in_queue(&self, id: &str) -> Option<usize> {
        self.waiting.iter().position(|(other, _)| other == id)
    }

    fn progress(&self, id: &str) -> Option<&Progress> {
        self.running.as_ref().filter(|(other, _)| other == id).map(|(_, progress)| progress)
    }

    fn report(&self, id: &str) -> Option<&Rendered> {
        self.finished.iter().find(|(other, _)| other == id).map(|(_, report)| report)
    }

    fn status(&self, id: &str) -> Result<JobStatus, Refusal> {
        let stage = if let Some(place) = self.place_in_queue(id) {
            Stage::Queued { ahead: place + usize::from(self.running.is_some()) }
        } else if let Some(progress) = self.progress(id) {
            Stage::Running { done: progress.done(), total: progress.total() }
        } else if self.report(id).is_some() {
            Stage::Finished
        } else {
            let reason = "There is no such job. The server keeps only its latest reports, and only until it stops.";
            return Err(Refusal::new(StatusCode::NOT_FOUND, reason));
        };
        Ok(JobStatus { id: id.to_owned(), stage })
    }

    /// Drops the oldest reports to make room. The new one stays, whatever its size.
    fn keep(&mut self, id: String, report: Rendered) {
        let mut bytes = report.size() + self.finished.iter().map(|(_, report)| report.size()).sum::<usize>();
        while (self.finished.len() >= MOST_REPORTS || bytes > MOST_REPORT_BYTES)
            && let Some((_, oldest)) = self.finished.pop_front()
        {
            bytes -= oldest.size();
        }
        self.finished.push_back((id, report));
    }
}

/// Runs one job at a time, since one comparison can fill the network and every core.
#[derive(Default)]
pub struct Jobs {
    board: Mutex<Board>,
    arrival: Condvar,
}

impl Jobs {
    pub fn start(use_token: bool) -> io::Result<Arc<Self>> {
        let jobs = Arc::new(Self::default());
        let worker = Arc::clone(&jobs);
        std::thread::Builder::new().name("jobs".to_owned()).spawn(move || worker.work(use_token))?;
        Ok(jobs)
    }

    pub fn submit(&self, task: Task) -> Result<JobStatus, Refusal> {
        let id = new_id()?;
        let mut board = self.board();
        if board.waiting.len() >= MOST_WAITING {
            let reason =
                format!("The queue is full: {MOST_WAITING} jobs are waiting. Try again when one has finished.");
            return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        board.waiting.push_back((id.clone(), task));
        self.arrival.notify_one();
        board.status(&id)
    }

    pub fn status(&self, id: &str) -> Result<JobStatus, Refusal> {
        self.board().status(id)
    }

    /// A waiting job ends at once and a running one soon, each with an `error` report. A finished one stays as it is.
    pub fn cancel(&self, id: &str) -> Result<JobStatus, Refusal> {
        let mut board = self.board();
        if let Some((id, task)) = board.place_in_queue(id).and_then(|place| board.waiting.remove(place)) {
            board.keep(
                id,
                Rendered::new(&Report::failure(task.command(), Code::Cancelled, "Cancelled before it started.")),
            );
        } else if let Some(progress) = board.progress(id) {
            progress.cancel();
        }
        board.status(id)
    }

    pub fn report(&self, id: &str) -> Result<Rendered, Refusal> {
        let board = self.board();
        board.status(id)?;
        board.report(id).cloned().ok_or_else(|| Refusal::new(StatusCode::CONFLICT, "This job has not finished yet."))
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, use_token: bool) -> ! {
        loop {
            let (id, task) = self.take_next();
            let command = task.command();
            // A panic must cost one job, not every job after it. The task is consumed, so no broken state is seen again.
            let report = catch_unwind(AssertUnwindSafe(|| Rendered::new(&task.run(use_token)))).unwrap_or_else(|_| {
                Rendered::new(&Report::failure(command, Code::Bug, "samemodel failed on this input. Please report it."))
            });
            let mut board = self.board();
            board.running = None;
            board.keep(id, report);
        }
    }

    fn take_next(&self) -> (String, Task) {
        let mut board = self.board();
        loop {
            if let Some((id, task)) = board.waiting.pop_front() {
                board.running = Some((id.clone(), task.progress()));
                return (id, task);
            }
            board = self.arrival.wait(board).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// Whoever knows an id may read the report and cancel the job, so it cannot be guessed.
fn new_id() -> Result<String, Refusal> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, format!("Cannot make a job id: {error}.")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ids that remain after reports of these sizes, numbered from 0.
    fn kept_after(sizes: &[usize]) -> Vec<String> {
        let mut board = Board::default();
        for (id, &size) in sizes.iter().enumerate() {
            let report = Rendered { json: vec![0; size].into(), html: Bytes::new(), markdown: Bytes::new() };
            board.keep(id.to_string(), report);
        }
        board.finished.into_iter().map(|(id, _)| id).collect()
    }

    #[test]
    fn the_oldest_reports_give_way() {
        let kept = kept_after(&[1; MOST_REPORTS + 2]);
        assert_eq!((kept.len(), kept[0].as_str()), (MOST_REPORTS, "2"));
        assert_eq!(kept_after(&[1, MOST_REPORT_BYTES / 2, MOST_REPORT_BYTES / 2]), ["1", "2"]);
        assert_eq!(kept_after(&[1, MOST_REPORT_BYTES + 1]), ["1"]);
    }
}
