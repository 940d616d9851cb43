//! Records what a pass proves, and under which options.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One thing that a command can prove.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Proof {
    /// The tensors are the same or, for a single model, sound.
    Weights,
    /// The config, the tokenizer and whatever else a loader reads are the same or sound.
    Settings,
    /// The optimizer, the scheduler and the rest of a checkpoint are the same or sound.
    TrainingState,
    /// The answers are the same, on the inputs that were run.
    Outputs,
    /// The files have the hashes of a receipt.
    Files,
}

/// What was proved, and under which options. It is empty unless the report passed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scope {
    /// Everything that was proved.
    pub proved: BTreeSet<Proof>,
    /// Each tolerance, pattern or choice in force, as its flag and value.
    pub options: Vec<String>,
}

impl Scope {
    pub(crate) fn is_empty(&self) -> bool {
        self.proved.is_empty()
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        self.proved.extend(&other.proved);
        other.options.iter().for_each(|option| self.add_option(option.clone()));
    }

    /// From the options as a receipt holds them. Those that are off are left out.
    pub(crate) fn add_options(&mut self, in_force: &Value) {
        for (name, value) in in_force.as_object().into_iter().flatten() {
            let flag = format!("--{}", name.replace('_', "-"));
            for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                match (name.as_str(), value) {
                    ("strict" | "require", _) | (_, Value::Null | Value::Bool(false)) => {}
                    (_, Value::Number(number)) if number.as_f64() == Some(0.0) => {}
                    (_, Value::Bool(true)) => self.add_option(flag.clone()),
                    ("rules", Value::String(toml)) => self.add_rules(toml),
                    (_, Value::String(text)) => self.add_option(format!("{flag} {text}")),
                    (_, Value::Array(pair)) if let [Value::String(old), Value::String(new)] = &pair[..] => {
                        self.add_option(format!("{flag} {old}={new}"));
                    }
                    (_, value) => self.add_option(format!("{flag} {value}")),
                }
            }
        }
    }

    fn add_rules(&mut self, toml: &str) {
        let rules: toml::Table = toml.parse().unwrap_or_default();
        let list = |key| rules.get(key).and_then(toml::Value::as_array).map_or(&[][..], Vec::as_slice);
        self.add_option(format!("--rules ({})", samemodel_base::names::counted(list("rule").len(), "rule")));
        list("ignore").iter().filter_map(toml::Value::as_str).for_each(|it| self.add_option(format!("--ignore {it}")));
    }

    pub(crate) fn add_option(&mut self, option: String) {
        if !self.options.contains(&option) {
            self.options.push(option);
        }
    }
}
