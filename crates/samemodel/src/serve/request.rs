//! What a visitor may ask for, and the call of the library that it becomes.

use samemodel_core::{CompareOptions, Progress, Report, compare, pr};
use serde::{Deserialize, Serialize};

use super::hub_name;
use super::refusal::Refusal;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Command {
    Pr,
    Compare,
}

/// The body of `POST /api/jobs`. It has no option that names a file.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    command: Command,
    repository: Option<String>,
    number: Option<u64>,
    source: Option<String>,
    export: Option<String>,
    rtol: Option<f64>,
    atol: Option<f64>,
    #[serde(default)]
    allow_cast: bool,
    #[serde(default)]
    allow_quantized: bool,
    #[serde(default)]
    weights_only: bool,
    #[serde(default)]
    ignore: Vec<String>,
}

impl JobRequest {
    pub fn to_task(&self) -> Result<Task, Refusal> {
        let subject = match (self.command, &self.repository, self.number, &self.source, &self.export) {
            (Command::Pr, Some(repository), number, None, None) if !self.weights_only && !self.allow_quantized => {
                pull_request(repository, number)?
            }
            (Command::Pr, ..) => {
                return Err(Refusal::invalid("pr takes a repository and a number, and no field of compare."));
            }
            (Command::Compare, None, None, Some(source), Some(export)) => {
                Subject::Models { source: hub_name::model(source)?, export: hub_name::model(export)? }
            }
            (Command::Compare, ..) => {
                return Err(Refusal::invalid("compare takes a source and an export, and no field of pr."));
            }
        };
        let mut options = CompareOptions::default();
        (options.rtol, options.atol) = (self.rtol.unwrap_or_default(), self.atol.unwrap_or_default());
        (options.allow_cast, options.weights_only, options.ignore) =
            (self.allow_cast, self.weights_only, self.ignore.clone());
        options.allow_quantized = self.allow_quantized;
        if options.rtol < 0.0 || options.atol < 0.0 {
            return Err(Refusal::invalid("A tolerance cannot be negative."));
        }
        Ok(Task { subject, options })
    }
}

fn pull_request(text: &str, number: Option<u64>) -> Result<Subject, Refusal> {
    let (repository, in_address) = hub_name::pull_request(text)?;
    match (in_address, number) {
        (Some(one), Some(other)) if one != other => {
            Err(Refusal::invalid(format!("The address is that of pull request {one}, but the number is {other}.")))
        }
        (Some(number), _) | (_, Some(number)) => Ok(Subject::PullRequest { repository, number }),
        (None, None) => Err(Refusal::invalid("Give the pull request's number, or paste its whole address.")),
    }
}

enum Subject {
    PullRequest { repository: String, number: u64 },
    Models { source: String, export: String },
}

/// A request that was accepted, so it names nothing but repositories on the Hub.
pub struct Task {
    subject: Subject,
    options: CompareOptions,
}

impl Task {
    pub fn command(&self) -> &'static str {
        match self.subject {
            Subject::PullRequest { .. } => "pr",
            Subject::Models { .. } => "compare",
        }
    }

    /// What it checks, in a few words.
    pub fn title(&self) -> String {
        match &self.subject {
            Subject::PullRequest { repository, number } => format!("Pull request {number} of {repository}"),
            Subject::Models { source, export } => format!("{export} against {source}"),
        }
    }

    pub fn progress(&self) -> Progress {
        self.options.progress.clone()
    }

    pub fn run(mut self, use_token: bool) -> Report {
        self.options.use_token = use_token;
        match &self.subject {
            Subject::PullRequest { repository, number } => pr(repository, Some(*number), &self.options),
            Subject::Models { source, export } => compare(source, export, &self.options),
        }
    }
}
