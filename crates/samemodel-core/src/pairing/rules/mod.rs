//! The user's rules: renames, transposes, splits and concatenations.

mod apply;
mod file;
mod pattern;

use std::fmt;

use itertools::Itertools;

pub(super) use apply::apply;
pub use pattern::Pattern;

use crate::fault::{Fault, Result};
use crate::model::Tensor;

/// What is done to the source tensors, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arrangement {
    pub transpose: bool,
    /// Of the concatenation and the split. A negative one counts from the last.
    pub axis: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub sources: Vec<Pattern>,
    pub exports: Vec<Pattern>,
    pub arrangement: Arrangement,
}

/// For each tensor, the first rule applies whose names all exist.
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
            rule.map_err(|cause| Fault::error("bad-rule", format!("--rename '{rename}' cannot be used: {cause}.")))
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
        Ok(Self { sources, exports, arrangement })
    }

    pub fn is_rename(&self) -> bool {
        !self.arrangement.transpose && !self.has_axis()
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
        if self.has_axis() {
            write!(
                formatter,
                ", {} along axis {}",
                if self.exports.len() > 1 { "split" } else { "joined" },
                self.arrangement.axis
            )?;
        }
        Ok(())
    }
}

impl Arrangement {
    /// One tensor for each export, or why there cannot be. A split uses up all of the source.
    pub fn apply(self, sources: &[&Tensor], export_shapes: &[&[u64]]) -> std::result::Result<Vec<Tensor>, String> {
        if let Some(unread) = sources.iter().find(|tensor| !tensor.is_readable()) {
            return Ok(vec![(*unread).clone(); export_shapes.len()]);
        }
        let mut turned: Vec<_> =
            sources.iter().map(|&tensor| if self.transpose { tensor.transposed() } else { tensor.clone() }).collect();
        if turned.len() == 1 && export_shapes.len() == 1 {
            return Ok(turned);
        }
        let rank = turned[0].shape().len();
        let axis = usize::try_from(if self.axis < 0 { self.axis + rank as i64 } else { self.axis })
            .ok()
            .filter(|&axis| axis < rank);
        let axis = axis.ok_or_else(|| format!("its source has no axis {}", self.axis))?;
        let whole = match turned.len() {
            1 => turned.remove(0),
            _ => Tensor::concatenated(&turned, axis).ok_or_else(|| {
                let parts = turned.iter().map(|part| format!("{} {:?}", part.dtype, part.shape())).join(", ");
                format!("{parts} cannot be joined along axis {axis}")
            })?,
        };
        if export_shapes.len() == 1 {
            return Ok(vec![whole]);
        }
        let lengths: Vec<_> = export_shapes.iter().map(|shape| shape.get(axis).copied().unwrap_or_default()).collect();
        if lengths.iter().try_fold(0u64, |sum, &length| sum.checked_add(length)) != Some(whole.shape()[axis]) {
            return Err(format!(
                "parts of {lengths:?} along axis {axis} do not make up the source's {:?}",
                whole.shape()
            ));
        }
        let starts = lengths.iter().scan(0, |next, &length| Some(std::mem::replace(next, *next + length)));
        Ok(starts.zip(&lengths).map(|(start, &length)| whole.slice(axis, start, length)).collect())
    }
}
