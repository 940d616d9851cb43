//! Detects cases in which matching rows prove nothing.

use itertools::Itertools;
use samemodel_base::fault::{Code, Result};

use super::answer::Figures;
use super::terms::{Terms, UNNAMED};
use crate::predictions::{Leaf, Table};
use crate::report::Finding;

pub fn units([expected, actual]: [&Table; 2], terms: &Terms) -> Option<Finding> {
    let pairs = expected.units.iter().cartesian_product(&actual.units);
    let mut changed = pairs.filter(|(ours, theirs)| ours.0 == theirs.0 && ours.1 != theirs.1);
    let ((name, was), (_, is)) = changed.find(|((name, _), _)| terms.takes(name, &[]))?;
    Some(Finding::different(Code::Units, format!("The unit of {name:.80} was {was:.80}, and is now {is:.80}.")))
}

pub fn of_agreement(tables: [&Table; 2], figures: &Figures, terms: &Terms) -> Result<Option<Finding>> {
    Ok(match figures {
        Figures { values: 0, .. } => Some(super::nothing_compared()),
        Figures { values, void, .. } if void >= values => {
            let message = "Every answer is NaN, null or empty on both sides, which proves nothing. Check the model.";
            Some(Finding::error(Code::NoAnswers, message))
        }
        _ => field_of_nans(tables[0], terms)?
            .map(|field| only_nans(&field))
            .or_else(|| head(tables))
            .or_else(|| blank_lines(tables)),
    })
}

pub fn only_nans(field: &str) -> Finding {
    let advice = "Check the model, or leave it out with --ignore";
    Finding::error(
        Code::NoAnswers,
        format!("{field:.80} is NaN throughout on both sides, which proves nothing. {advice}."),
    )
}

fn field_of_nans(table: &Table, terms: &Terms) -> Result<Option<String>> {
    let field = |leaf: &Leaf| leaf.path.split('.').next().unwrap_or_default().to_owned();
    let first = table.leaves(0)?.into_iter().filter(|leaf| leaf.value.is_nan() && terms.takes(&leaf.path, &[]));
    let mut fields: std::collections::BTreeSet<_> = first.map(|leaf| field(&leaf)).collect();
    for row in 0..table.len() {
        if fields.is_empty() {
            break;
        }
        table.leaves(row)?.iter().filter(|leaf| !leaf.value.is_nan()).for_each(|leaf| _ = fields.remove(&field(leaf)));
    }
    Ok(fields.pop_first().filter(|_| table.len() > 1).map(|it| if it.is_empty() { UNNAMED.to_owned() } else { it }))
}

fn head(tables: [&Table; 2]) -> Option<Finding> {
    let words = match tables.map(|table| table.guessed_head.as_deref()) {
        [Some(ours), Some(theirs)] if ours != theirs => format!("The files start with `{ours:.80}` and `{theirs:.80}`"),
        [Some(_), Some(_)] => return None,
        _ => {
            let table = tables.into_iter().find(|table| table.has_title && table.guessed_head.is_some())?;
            format!("{} starts with `{:.80}`", table.file, table.guessed_head.as_ref()?)
        }
    };
    let message = format!("{words}, which may be a title and header, or answers. Give the rows an id column.");
    Some(Finding::error(Code::Header, message))
}

fn blank_lines(tables: [&Table; 2]) -> Option<Finding> {
    let [ours, theirs] = tables.map(|table| &table.blank_lines);
    let inner = tables.map(|table| table.blank_lines.iter().filter(|&&at| at > 0 && at < table.len()).collect_vec());
    let message = "The files have blank lines in other places, which may be empty answers. Remove the blank lines or, \
                   if they are answers, save JSON Lines.";
    (inner[0] != inner[1] || ours.len() == theirs.len() && ours != theirs)
        .then(|| Finding::error(Code::BlankLines, message))
}
