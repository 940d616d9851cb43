//! Renders a report as text, JSON, HTML or Markdown.

mod html;
mod markdown;
mod quantized;
mod text;
mod tree;

use std::borrow::Cow;

pub use text::TextOptions;

use itertools::Itertools;

use crate::report::{Proof, Report, Scope};

impl Report {
    /// The report as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report holds only strings, numbers and lists")
    }
}

/// What a pass proves, what it does not, and on which terms. It may hold the user's patterns.
fn scope(Scope { proved, options }: &Scope) -> Option<String> {
    let name = |proof: &Proof| match proof {
        Proof::Weights => "weights",
        Proof::Settings => "settings",
        Proof::TrainingState => "training state",
        Proof::Outputs => "outputs",
        Proof::Files => "files",
    };
    let others = [Proof::Weights, Proof::Settings, Proof::Outputs].into_iter().filter(|it| !proved.contains(it));
    let others = others.filter(|_| !proved.contains(&Proof::Files)).map(|it| name(&it)).join(", ");
    let parts =
        [("Proved", proved.iter().map(name).join(", ")), ("Not checked", others), ("In force", options.join(", "))];
    let mut parts =
        parts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| format!("{label}: {text}"));
    (!proved.is_empty()).then(|| parts.join(" · "))
}

/// Makes visible whatever could move a cursor, change a colour or reverse the direction of text.
fn escaped(text: &str) -> Cow<'_, str> {
    let is_hidden = |it: char| {
        it.is_control()
            || matches!(it, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
    };
    if !text.contains(is_hidden) {
        return text.into();
    }
    text.chars().map(|it| if is_hidden(it) { it.escape_default().to_string() } else { it.to_string() }).collect()
}

fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog10() / 3).min(4);
    match power {
        0 => format!("{bytes} B"),
        _ => format!("{:.1} {}B", bytes as f64 / 1000f64.powi(power as i32), ["k", "M", "G", "T"][power as usize - 1]),
    }
}
