//! Printing a report, and the exit status.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anstream::{AutoStream, ColorChoice};
use clap::Args;
use samemodel_core::{Code, Report, TextOptions};

pub const NO_VERDICT: u8 = 2;

#[derive(Args, Default)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print the report as Markdown, to paste into a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also save the report as one self-contained web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Do not cut long lists
    #[arg(long)]
    all: bool,
}

impl Output {
    /// Writes the files that were asked for.
    pub fn save(&self, mut report: Report) -> Report {
        if let Some(path) = &self.html {
            report = report.save_html(path);
        }
        report
    }

    pub fn emit(&self, report: Report) -> u8 {
        let report = self.save(report);
        let mut options = TextOptions::default();
        (options.all, options.color) = (self.all, AutoStream::choice(&io::stdout()) != ColorChoice::Never);
        let text = if self.json {
            report.to_json() + "\n"
        } else if self.markdown {
            report.to_markdown()
        } else {
            report.to_text(options)
        };
        print(text.as_bytes(), report.exit_code())
    }
}

/// A reader that stops early, such as `head`, leaves the status as it is. A pass that could not be written is none.
pub fn print(text: &[u8], status: u8) -> u8 {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            writeln!(io::stderr(), "samemodel: cannot write the report: {error}").ok();
            if status == 0 { NO_VERDICT } else { status }
        }
        _ => status,
    }
}

/// With `--json` among the words, even a call that cannot be parsed gets a JSON report.
pub fn wrong_call(error: &clap::Error, words: &[OsString]) -> u8 {
    let words: Vec<_> = words.iter().skip(1).take_while(|word| *word != "--").collect();
    if error.use_stderr() && words.iter().any(|word| *word == "--json") {
        let command =
            words.iter().filter_map(|word| word.to_str()).find(|word| !word.starts_with('-')).unwrap_or_default();
        let message = error.to_string();
        let report = Report::failure(command, Code::Usage, message.trim().trim_start_matches("error: "));
        return Output { json: true, ..Output::default() }.emit(report);
    }
    error.print().ok();
    if error.use_stderr() { NO_VERDICT } else { 0 }
}
