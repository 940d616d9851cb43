//! Compares two prediction rows value by value.

use itertools::{EitherOrBoth, Itertools};
use samemodel_base::fault::Result;
use samemodel_base::names::counted;
use samemodel_tensor::measure::Difference;
use samemodel_tensor::model::Number;

use super::terms::{Terms, UNNAMED};
use crate::predictions::{Leaf, Scalar, Table};
use crate::report::Status;

/// Characters shown before and after the first difference between two long texts.
const CONTEXT: [usize; 2] = [20, 50];

/// Comparison statistics for one or more rows.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub values: u64,
    /// Values that are null, NaN or empty on both sides.
    pub void: u64,
    pub failed: u64,
    /// Failures that no tolerance could fix.
    pub hopeless: u64,
    pub numbers: Difference,
}

impl Figures {
    pub fn merge(&mut self, other: &Self) {
        self.values += other.values;
        self.void += other.void;
        self.failed += other.failed;
        self.hopeless += other.hopeless;
        self.numbers.merge(&other.numbers);
    }
}

pub struct Outcome {
    pub status: Status,
    pub figures: Figures,
    /// A description of the first worst value, if requested.
    pub remark: String,
}

pub struct Judge<'a> {
    tables: [&'a Table; 2],
    terms: &'a Terms<'a>,
    unnamed: String,
}

impl<'a> Judge<'a> {
    pub fn new(tables: [&'a Table; 2], terms: &'a Terms) -> Result<Self> {
        // An unnamed answer is matched with the only selected field on the other side.
        let mut paths = Vec::new();
        for table in tables {
            paths.extend(table.leaves(0)?.into_iter().map(|leaf| leaf.path));
        }
        let fields =
            paths.iter().filter(|path| !is_unnamed(path) && !terms.id_field.is(path) && terms.takes(path, &[]));
        let unnamed = fields.filter_map(|path| path.split('.').next()).all_equal_value().unwrap_or(UNNAMED).to_owned();
        Ok(Self { tables, terms, unnamed })
    }

    /// Compares the rows at `rows`, which were paired by `id` if there is one.
    pub fn rows(&self, rows: [usize; 2], id: Option<&str>, in_words: bool) -> Result<Outcome> {
        let mut sides = [self.leaves(0, rows[0], id)?, self.leaves(1, rows[1], id)?];
        split_cells(&mut sides);
        let key = id.filter(|_| self.tables.iter().any(|table| table.is_keyed()));
        let scopes = self.tables.iter().filter_map(|table| table.wrapper.as_deref()).chain(key).collect_vec();
        for leaves in &mut sides {
            leaves.retain(|leaf| self.terms.selection.takes(&leaf.path, &scopes));
        }
        if !sides[0].iter().map(|leaf| &leaf.path).eq(sides[1].iter().map(|leaf| &leaf.path)) {
            sides.iter_mut().for_each(|leaves| leaves.sort_by(|a, b| a.path.cmp(&b.path)));
        }

        let mut outcome = Outcome { status: Status::Identical, figures: Figures::default(), remark: String::new() };
        for pair in sides[0].iter().merge_join_by(&sides[1], |a, b| a.path.cmp(&b.path)) {
            let status = self.values(pair.map_any(|it| &it.value, |it| &it.value), &mut outcome.figures);
            // An id does not count as an answer, even when it is compared as a field.
            let is_id = self.terms.id_field.is(&pair.into_left().path);
            outcome.figures.values += u64::from(pair.is_both() && !is_id);
            if status > outcome.status {
                outcome.status = status;
                outcome.remark = if in_words { remark(pair) } else { String::new() };
            }
        }
        match outcome.figures {
            Figures { failed: 0, values: 0, .. } => outcome.status = Status::Ignored,
            Figures { failed: failed @ 2.., .. } if in_words => {
                outcome.remark += &format!(" (and {})", counted(failed - 1, "more value"));
            }
            _ => {}
        }
        Ok(outcome)
    }

    fn leaves(&self, side: usize, row: usize, id: Option<&str>) -> Result<Vec<Leaf<'a>>> {
        let table = self.tables[side];
        let mut leaves = table.leaves(row)?;
        let is_settled = |value: &Scalar| !self.terms.pairs_by_id || id.is_some() && value.as_id().as_deref() == id;
        leaves.retain(|leaf| !(self.terms.id_field.is(&leaf.path) && is_settled(&leaf.value)));
        if leaves.iter().all(|leaf| is_unnamed(&leaf.path) || self.terms.id_field.is(&leaf.path)) {
            for Leaf { path, .. } in leaves.iter_mut().filter(|leaf| is_unnamed(&leaf.path)) {
                *path = if path.is_empty() { self.unnamed.clone() } else { format!("{}.{path}", self.unnamed) };
            }
        }
        Ok(leaves)
    }

    fn values(&self, pair: EitherOrBoth<&Scalar>, figures: &mut Figures) -> Status {
        let status = match pair {
            EitherOrBoth::Both(expected, actual) => {
                figures.void += u64::from(expected.is_void() && actual.is_void());
                match (&*expected.read_like(actual), &*actual.read_like(expected)) {
                    (&Scalar::Number(ours), &Scalar::Number(theirs)) => {
                        return self.numbers([ours, theirs], is_respelled(expected, actual), figures);
                    }
                    (ours, theirs) if ours == theirs => Status::Identical,
                    _ => Status::Different,
                }
            }
            // CSV has no other way to leave a field out.
            lone if matches!(lone.into_left(), Scalar::Cell { text: "", .. }) => Status::Identical,
            _ => Status::Different,
        };
        figures.failed += u64::from(status == Status::Different);
        figures.hopeless += u64::from(status == Status::Different);
        status
    }

    fn numbers(&self, numbers: [Number; 2], is_respelled: bool, figures: &mut Figures) -> Status {
        let reals = numbers.map(|number| number.parts().0);
        let are_integers = numbers.map(|number| matches!(number, Number::Integer(_)));
        let is_shortened =
            |side: usize| self.tables[side].is_single_precision && is_short_for(reals[1 - side], reals[side]);
        if numbers[0].same_value(numbers[1]) {
            let has_one_sign = reals[0].is_nan() || reals[0].is_sign_negative() == reals[1].is_sign_negative();
            let is_alike = !is_respelled && has_one_sign && are_integers[0] == are_integers[1];
            return if is_alike { Status::Identical } else { Status::Equivalent };
        }
        if are_integers == [false; 2] && (is_shortened(0) || is_shortened(1)) {
            return Status::Equivalent;
        }
        // Many writers print the float 1.0 as 1, so exact equality is required only between two integers.
        let is_exact = are_integers == [true; 2] || reals[0] == reals[1];
        let [expected, actual] = if is_exact { numbers } else { reals.map(Number::Real) };
        let difference = Difference::of_numbers(expected, actual, self.terms.tolerance);
        figures.numbers.merge(&difference);
        figures.failed += difference.beyond.count;
        figures.hopeless += u64::from(is_exact || !difference.max_absolute.is_finite());
        if difference.beyond.count > 0 { Status::Different } else { Status::Close }
    }
}

/// Whether `path` starts at a bare value or list.
fn is_unnamed(path: &str) -> bool {
    path.bytes().take_while(|&byte| byte != b'.').all(|byte| byte.is_ascii_digit())
}

/// Whether `text` is how the f32 `single` prints.
fn is_short_for(text: f64, single: f64) -> bool {
    f64::from(single as f32) == single && (single as f32).to_string().parse() == Ok(text)
}

fn is_respelled(expected: &Scalar, actual: &Scalar) -> bool {
    matches!((expected, actual), (Scalar::Cell { text: ours, .. }, Scalar::Cell { text: theirs, .. })
        if ours != theirs && !expected.is_void() && ours.replace(',', ".") != theirs.replace(',', "."))
}

/// Parses cells that hold lists, unless the other side has text there.
fn split_cells(sides: &mut [Vec<Leaf>; 2]) {
    let is_cell = |leaf: &Leaf| matches!(leaf.value, Scalar::Cell { .. });
    let are_cells = sides.each_ref().map(|leaves| leaves.iter().any(is_cell));
    // Between two cells, `1 2` is not `[1, 2]`.
    let is_bracketed =
        |leaf: &Leaf| matches!(leaf.value, Scalar::Cell { text, .. } if text.trim_start().starts_with('['));
    let bracketed = sides.each_ref().map(|leaves| leaves.iter().filter(|it| is_bracketed(it)).count());
    if are_cells == [true; 2] && bracketed[0] != bracketed[1] {
        return;
    }
    for side in (0..2).filter(|&side| are_cells[side]) {
        for leaf in std::mem::take(&mut sides[side]) {
            let is_text = |other: &Leaf| other.path == leaf.path && matches!(other.value, Scalar::Text(_));
            match leaf.parts(!are_cells[1 - side]).filter(|_| !sides[1 - side].iter().any(is_text)) {
                Some(parts) => sides[side].extend(parts),
                None => sides[side].push(leaf),
            }
        }
    }
}

fn remark(pair: EitherOrBoth<&Leaf>) -> String {
    match pair {
        EitherOrBoth::Left(Leaf { path, value }) => format!("{path} was {value}, and is now missing"),
        EitherOrBoth::Right(Leaf { path, value }) => format!("{path} was not there, and is now {value}"),
        EitherOrBoth::Both(expected, actual) => {
            let [was, is] = excerpts([&expected.value, &actual.value]);
            format!("{} was {was}, and is now {is}", expected.path)
        }
    }
}

/// Long texts are cut to the part around their first difference.
fn excerpts(values: [&Scalar; 2]) -> [String; 2] {
    let [Some(ours), Some(theirs)] = values.map(Scalar::as_id) else { return values.map(Scalar::to_string) };
    let shared = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
    if shared <= CONTEXT[1] {
        return values.map(Scalar::to_string);
    }
    [ours, theirs].map(|text| {
        let mut rest = text.chars().skip(shared - CONTEXT[0]);
        let shown: String = rest.by_ref().take(CONTEXT[0] + CONTEXT[1]).collect();
        format!("\"…{shown}{}\"", if rest.next().is_some() { "…" } else { "" })
    })
}
