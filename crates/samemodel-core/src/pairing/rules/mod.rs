//! Defines the user's rules: which source tensors become which export tensors, and how.

mod apply;
mod file;
mod make;

use std::fmt;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};

pub(super) use apply::{Places, apply, link};

use crate::mapping::{Arrangement, Pattern};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub sources: Vec<Pattern>,
    pub exports: Vec<Pattern>,
    pub arrangement: Arrangement,
}

/// For each tensor, the first rule whose names all exist applies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    ignore: Vec<String>,
    pub rules: Vec<Rule>,
}

impl Rules {
    pub fn ignore(&self) -> &[String] {
        &self.ignore
    }

    /// Puts `OLD=NEW` renames before the other rules.
    pub fn with_renames(mut self, renames: &[String]) -> Result<Self> {
        let parse = |rename: &String| {
            let rule = rename.split_once('=').ok_or_else(|| "write it as OLD=NEW".to_owned());
            let rule = rule.and_then(|(old, new)| Rule::parse(&[old], &[new], Arrangement::default()));
            rule.map_err(|cause| Fault::error(Code::BadRule, format!("--rename '{rename}' cannot be used: {cause}.")))
        };
        self.rules.splice(..0, renames.iter().map(parse).collect::<Result<Vec<_>>>()?);
        Ok(self)
    }
}

impl Rule {
    pub fn parse(
        sources: &[impl AsRef<str>],
        exports: &[impl AsRef<str>],
        arrangement: Arrangement,
    ) -> std::result::Result<Self, String> {
        let sources: Vec<_> = sources.iter().map(|text| Pattern::parse(text.as_ref())).try_collect()?;
        let exports: Vec<_> = exports.iter().map(|text| Pattern::parse(text.as_ref())).try_collect()?;
        let first = sources.first().filter(|_| !exports.is_empty()).ok_or("a rule needs a source and an export")?;
        if let Some(pattern) = sources.iter().chain(&exports).find(|pattern| !pattern.can_be_filled_from(first)) {
            return Err(format!("`{pattern}` has a placeholder that `{first}` lacks"));
        }
        if let Some(pattern) = sources.iter().duplicates().chain(exports.iter().duplicates()).next() {
            return Err(format!("`{pattern}` is listed twice"));
        }
        let rule = Self { sources, exports, arrangement };
        match (rule.arrangement.stack, rule.arrangement.groups) {
            (true, Some(_)) => Err("a stack has no groups".to_owned()),
            (_, Some(0)) => Err("groups must be at least 1".to_owned()),
            (true, _) | (_, Some(_)) if !rule.has_axis() => {
                Err("stack and groups need several sources or exports".to_owned())
            }
            _ => Ok(rule),
        }
    }

    pub fn is_rename(&self) -> bool {
        !self.arrangement.transpose && self.arrangement.steps.is_empty() && !self.has_axis()
    }

    /// What the user must confirm in a proposed rule, since the values alone cannot prove it.
    pub fn assumption(&self) -> String {
        let (parts, how) = match self.exports.len() {
            1 => (&self.sources, "the export's tensor"),
            _ => (&self.exports, "the source's tensor"),
        };
        match self.arrangement.groups {
            _ if !self.has_axis() && self.arrangement.transpose => {
                "the two programs multiply from opposite sides".into()
            }
            _ if !self.has_axis() => "both names have the same role".into(),
            Some(groups) => {
                format!("{how} is {groups} groups, each with a share of its {} parts in this order", parts.len())
            }
            None => format!("{how} holds its {} parts whole and in this order, not interleaved by head", parts.len()),
        }
    }

    fn has_axis(&self) -> bool {
        self.sources.len() > 1 || self.exports.len() > 1
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} -> {}", self.sources.iter().format(" + "), self.exports.iter().format(", "))?;
        if self.arrangement.transpose {
            formatter.write_str(", transposed")?;
        }
        if !self.arrangement.steps.is_empty() {
            write!(formatter, ", then {}", file::steps_as_toml(&self.arrangement.steps))?;
        }
        if self.has_axis() {
            write!(
                formatter,
                ", {} along axis {}",
                if self.exports.len() > 1 { "split" } else { "joined" },
                self.arrangement.axis
            )?;
        }
        self.arrangement.groups.map_or(Ok(()), |groups| write!(formatter, " in {groups} groups"))
    }
}
