//! Parses and writes rules files: TOML, or a JSON table of names.

use std::fmt::Write;

use itertools::Itertools;
use samemodel_base::bytes::Blob;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats::json;
use serde::Deserialize;
use toml::Spanned;

use super::{Rule, Rules};
use crate::mapping::{Arrangement, Op, Pattern};

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default, rename = "version")]
    _version: u32,
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    rule: Vec<Spanned<Written>>,
}

/// Read first, since a later version may have any other fields.
#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    source: Names,
    export: Names,
    #[serde(default)]
    transpose: bool,
    #[serde(default)]
    steps: Vec<Op>,
    #[serde(default)]
    axis: i64,
    #[serde(default)]
    stack: bool,
    groups: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name or a list of names")]
enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    fn as_slice(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }
}

impl Rules {
    /// An invalid rules file is a usage error, not a broken model.
    pub fn read(file: &dyn Blob) -> Result<Self> {
        let parse = |text: String| match text.trim_start().starts_with('{') {
            true => Self::from_table(file.name(), &text),
            false => Self::from_toml(file.name(), &text),
        };
        file.read_text().and_then(parse).map_err(|fault| Fault::error(Code::BadRules, fault.message))
    }

    fn from_table(file: &str, text: &str) -> Result<Self> {
        let table = json::parse(file, text)?;
        let rule = |(source, export): (&String, &serde_json::Value)| {
            let refusal = || {
                Fault::error(
                    Code::BadRules,
                    format!("{file}: the value of {source} must be its name in the export, as a string."),
                )
            };
            let exports = vec![Pattern::literal(export.as_str().ok_or_else(refusal)?)];
            Ok(Rule { sources: vec![Pattern::literal(source)], exports, arrangement: Arrangement::default() })
        };
        Ok(Self {
            ignore: Vec::new(),
            rules: table.as_object().into_iter().flatten().map(rule).collect::<Result<_>>()?,
        })
    }

    fn from_toml(file: &str, text: &str) -> Result<Self> {
        let mistake = |offset: usize, cause: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            Fault::error(
                Code::BadRules,
                format!("{file}, line {line}: {}. Correct the rules and run again.", cause.trim_end()),
            )
        };
        let syntax = |error: toml::de::Error| mistake(error.span().map_or(0, |span| span.start), error.message());
        if let Some(version) =
            toml::from_str::<Versioned>(text).map_err(syntax)?.version.filter(|it| *it.get_ref() != VERSION)
        {
            return Err(mistake(
                version.span().start,
                &format!("version {} is not known to this samemodel, which reads version {VERSION}", version.get_ref()),
            ));
        }
        let document: Document = toml::from_str(text).map_err(syntax)?;
        let rule = |written: &Spanned<Written>| {
            let Written { source, export, transpose, steps, axis, stack, groups } = written.get_ref();
            let arrangement = Arrangement {
                transpose: *transpose,
                steps: steps.clone(),
                axis: *axis,
                stack: *stack,
                groups: *groups,
            };
            Rule::parse(source.as_slice(), export.as_slice(), arrangement)
                .map_err(|cause| mistake(written.span().start, &cause))
        };
        Ok(Self { rules: document.rule.iter().map(rule).collect::<Result<_>>()?, ignore: document.ignore })
    }

    pub fn to_toml(&self) -> String {
        let quoted = |text: String| toml::Value::String(text).to_string();
        let names = |patterns: &[Pattern]| match patterns {
            [one] => quoted(one.to_string()),
            many => format!("[{}]", many.iter().map(|pattern| quoted(pattern.to_string())).join(", ")),
        };
        let mut text = format!("version = {VERSION}\n");
        if !self.ignore.is_empty() {
            writeln!(text, "ignore = [{}]", self.ignore.iter().cloned().map(quoted).join(", ")).ok();
        }
        for rule in &self.rules {
            writeln!(text, "\n[[rule]]\nsource = {}\nexport = {}", names(&rule.sources), names(&rule.exports)).ok();
            if rule.arrangement.transpose {
                text += "transpose = true\n";
            }
            if !rule.arrangement.steps.is_empty() {
                writeln!(text, "steps = {}", steps_as_toml(&rule.arrangement.steps)).ok();
            }
            if rule.has_axis() {
                writeln!(text, "axis = {}", rule.arrangement.axis).ok();
            }
            if rule.arrangement.stack {
                text += "stack = true\n";
            }
            if let Some(groups) = rule.arrangement.groups {
                writeln!(text, "groups = {groups}").ok();
            }
        }
        text
    }
}

pub(super) fn steps_as_toml(steps: &[Op]) -> String {
    toml::Value::try_from(steps).map(|steps| steps.to_string()).unwrap_or_default()
}
