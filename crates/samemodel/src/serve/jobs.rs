//! The queue, the thread that works through it, and the reports that it leaves. All of it is bounded.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use axum::http::StatusCode;
use samemodel_core::{Code, Progress, Report, Verdict};
use serde::Serialize;

use super::refusal::Refusal;
use super::request::{JobRequest, Task};

const MOST_WAITING: usize = 16;
const MOST_REPORTS: usize = 200;
const MOST_REPORT_BYTES: usize = 128 << 20;

/// What the API says of a job.
#[derive(Serialize)]
pub struct JobStatus {
    #[serde(flatten)]
    job: Job,
    #[serde(flatten)]
    stage: Stage,
}

#[derive(Clone, Serialize)]
struct Job {
    id: String,
    title: String,
    request: JobRequest,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum Stage {
    Queued { ahead: usize },
    Running { done: u64, total: u64, step: Option<String> },
    Finished(Outcome),
}

#[derive(Clone, Serialize)]
struct Outcome {
    verdict: Verdict,
    /// The field of a request that would pass every tensor that failed.
    passes_with: Option<String>,
}

/// A report in each form that is served. Its size is known, and sending it copies nothing.
#[derive(Clone)]
pub struct Rendered {
    pub json: Bytes,
    pub html: Bytes,
    pub markdown: Bytes,
    outcome: Outcome,
}

impl Rendered {
    fn new(report: &Report) -> Self {
        let passes_with = report.passes_with().map(|flag| flag.trim_start_matches('-').replace('-', "_"));
        let [json, html, markdown] = [report.to_json(), report.to_html(), report.to_markdown()].map(Bytes::from);
        Self { json, html, markdown, outcome: Outcome { verdict: report.verdict, passes_with } }
    }

    fn size(&self) -> usize {
        self.json.len() + self.html.len() + self.markdown.len()
    }
}

/// Each job is in exactly one of these.
#[derive(Default)]
struct Board {
    waiting: VecDeque<(Job, Task)>,
    running: Option<(Job, Progress)>,
    finished: VecDeque<(Job, Rendered)>,
}

impl Board {
    fn place_in_queue(&self, id: &str) -> Option<usize> {
        self.waiting.iter().position(|(job, _)| job.id == id)
    }

    fn running(&self, id: &str) -> Option<&(Job, Progress)> {
        self.running.as_ref().filter(|(job, _)| job.id == id)
    }

    fn finished(&self, id: &str) -> Option<&(Job, Rendered)> {
        self.finished.iter().find(|(job, _)| job.id == id)
    }

    fn status(&self, id: &str) -> Result<JobStatus, Refusal> {
        let (job, stage) = if let Some(place) = self.place_in_queue(id) {
            (&self.waiting[place].0, Stage::Queued { ahead: place + usize::from(self.running.is_some()) })
        } else if let Some((job, progress)) = self.running(id) {
            (job, Stage::Running { done: progress.done(), total: progress.total(), step: progress.step() })
        } else if let Some((job, report)) = self.finished(id) {
            (job, Stage::Finished(report.outcome.clone()))
        } else {
            let reason = "There is no such job. The server keeps only its latest reports, and only until it stops.";
            return Err(Refusal::new(StatusCode::NOT_FOUND, reason));
        };
        Ok(JobStatus { job: job.clone(), stage })
    }

    /// Drops the oldest reports to make room. The new one stays, whatever its size.
    fn keep(&mut self, job: Job, report: Rendered) {
        let mut bytes = report.size() + self.finished.iter().map(|(_, report)| report.size()).sum::<usize>();
        while (self.finished.len() >= MOST_REPORTS || bytes > MOST_REPORT_BYTES)
            && let Some((_, oldest)) = self.finished.pop_front()
        {
            bytes -= oldest.size();
        }
        self.finished.push_back((job, report));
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

    pub fn submit(&self, request: JobRequest) -> Result<JobStatus, Refusal> {
        let (task, id) = (request.to_task()?, new_id()?);
        let mut board = self.board();
        if board.waiting.len() >= MOST_WAITING {
            let reason =
                format!("The queue is full: {MOST_WAITING} jobs are waiting. Try again when one has finished.");
            return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        board.waiting.push_back((Job { id: id.clone(), title: task.title(), request }, task));
        self.arrival.notify_one();
        board.status(&id)
    }

    pub fn status(&self, id: &str) -> Result<JobStatus, Refusal> {
        self.board().status(id)
    }

    /// A waiting job ends at once and a running one soon, each with an `error` report. A finished one stays as it is.
    pub fn cancel(&self, id: &str) -> Result<JobStatus, Refusal> {
        let mut board = self.board();
        if let Some((job, task)) = board.place_in_queue(id).and_then(|place| board.waiting.remove(place)) {
            board.keep(
                job,
                Rendered::new(&Report::failure(task.command(), Code::Cancelled, "Cancelled before it started.")),
            );
        } else if let Some((_, progress)) = board.running(id) {
            progress.cancel();
        }
        board.status(id)
    }

    pub fn report(&self, id: &str) -> Result<Rendered, Refusal> {
        let board = self.board();
        board.status(id)?;
        let report = board.finished(id).map(|(_, report)| report.clone());
        report.ok_or_else(|| Refusal::new(StatusCode::CONFLICT, "This job has not finished yet."))
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, use_token: bool) -> ! {
        loop {
            let (job, task) = self.take_next();
            let command = task.command();
            // A panic must cost one job, not every job after it. The task is consumed, so no broken state is seen again.
            let report = catch_unwind(AssertUnwindSafe(|| Rendered::new(&task.run(use_token)))).unwrap_or_else(|_| {
                Rendered::new(&Report::failure(command, Code::Bug, "samemodel failed on this input. Please report it."))
            });
            let mut board = self.board();
            board.running = None;
            board.keep(job, report);
        }
    }

    fn take_next(&self) -> (Job, Task) {
        let mut board = self.board();
        loop {
            if let Some((job, task)) = board.waiting.pop_front() {
                board.running = Some((job.clone(), task.progress()));
                return (job, task);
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
            let request = serde_json::from_str(r#"{"command": "pr"}"#).unwrap();
            let empty = Rendered::new(&Report::failure("pr", Code::Cancelled, ""));
            let report = Rendered { json: vec![0; size].into(), html: Bytes::new(), markdown: Bytes::new(), ..empty };
            board.keep(Job { id: id.to_string(), title: String::new(), request }, report);
        }
        board.finished.into_iter().map(|(job, _)| job.id).collect()
    }

    #[test]
    fn the_oldest_reports_give_way() {
        let kept = kept_after(&[1; MOST_REPORTS + 2]);
        assert_eq!((kept.len(), kept[0].as_str()), (MOST_REPORTS, "2"));
        assert_eq!(kept_after(&[1, MOST_REPORT_BYTES / 2, MOST_REPORT_BYTES / 2]), ["1", "2"]);
        assert_eq!(kept_after(&[1, MOST_REPORT_BYTES + 1]), ["1"]);
    }
}
