//! Rules files: TOML, or a JSON table of names.

use std::fmt::Write;

use itertools::Itertools;
use serde::Deserialize;
use toml::Spanned;

use super::{Arrangement, Pattern, Rule, Rules};
use crate::bytes::Blob;
use crate::fault::{Fault, Result};
use crate::formats::json;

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
    axis: i64,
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
    /// A wrong rules file is a wrong call, not a broken model.
    pub fn read(file: &dyn Blob) -> Result<Self> {
        let parse = |text: String| match text.trim_start().starts_with('{') {
            true => Self::from_table(file.name(), &text),
            false => Self::from_toml(file.name(), &text),
        };
        file.read_text().and_then(parse).map_err(|fault| Fault::error("bad-rules", fault.message))
    }

    fn from_table(file: &str, text: &str) -> Result<Self> {
        let table = json::parse(file, text)?;
        let rule = |(source, export): (&String, &serde_json::Value)| {
            let refusal = || {
                Fault::error(
                    "bad-rules",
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
                "bad-rules",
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
            let Written { source, export, transpose, axis } = written.get_ref();
            let arrangement = Arrangement { transpose: *transpose, axis: *axis };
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
            if rule.has_axis() {
                writeln!(text, "axis = {}", rule.arrangement.axis).ok();
            }
        }
        text
    }
}
