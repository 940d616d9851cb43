//! Stores rows as their original text, which takes far less memory than parsed values.

use foldhash::{HashSet, HashSetExt};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;

use super::value::{self, Leaf, Scalar};

/// Which field names a row.
#[derive(Clone, Copy)]
pub enum IdField<'a> {
    /// `id` in any case, if it is there.
    Usual,
    Named(&'a str),
}

impl<'a> IdField<'a> {
    pub fn name(self) -> &'a str {
        if let Self::Named(name) = self { name } else { "id" }
    }

    pub fn is(self, field: &str) -> bool {
        match self {
            Self::Usual => field.eq_ignore_ascii_case("id"),
            Self::Named(name) => field == name,
        }
    }
}

/// Many short strings in one allocation.
#[derive(Default, PartialEq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, at: usize) -> &str {
        &self.text[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|at| self.get(at))
    }
}

impl<'a> FromIterator<&'a str> for Strings {
    fn from_iter<I: IntoIterator<Item = &'a str>>(texts: I) -> Self {
        let mut strings = Self::default();
        texts.into_iter().for_each(|text| strings.push(text));
        strings
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Json,
    /// The keys of an object, which are always text.
    Key,
    /// Text that may parse as a value of any type.
    Cell {
        decimal_comma: bool,
    },
}

pub struct Column {
    /// Empty when each cell is a whole row, or an answer without a name.
    pub name: String,
    pub syntax: Syntax,
    pub cells: Strings,
}

impl Column {
    pub fn new(name: &str, syntax: Syntax, cells: Strings) -> Self {
        Self { name: name.to_owned(), syntax, cells }
    }
}

#[derive(Default)]
pub struct Table {
    pub file: String,
    /// All of one length.
    pub columns: Vec<Column>,
    /// Unique, and as text: 7 and "7" are one id, and "007" is another.
    pub ids: Option<Strings>,
    /// The path of the member that holds the rows, in a file that wraps them.
    pub wrapper: Option<String>,
    /// The other members of that file, as one row.
    pub metadata: Option<Box<Table>>,
    /// The numbers were f32, so their text has either every digit or the shortest form that round-trips.
    pub is_single_precision: bool,
    /// With one answer on each line, the number of answers before each blank line.
    pub blank_lines: Vec<usize>,
    /// The text of a title and header that could also be the first answers.
    pub guessed_head: Option<String>,
    pub has_title: bool,
    /// The unit of each column, from a row below the header.
    pub units: Vec<(String, String)>,
}

impl Table {
    pub fn new(file: &str, columns: Vec<Column>) -> Self {
        Self { file: file.to_owned(), columns, ..Self::default() }
    }

    /// Renames each column that differs from just one of `other` by letter case alone.
    pub fn spell_columns_as(mut self, other: &Self) -> Self {
        let own = self.columns.iter().map(|column| column.name.clone()).collect_vec();
        for column in &mut self.columns {
            let alike = other.columns.iter().filter(|it| it.name.eq_ignore_ascii_case(&column.name));
            if let Some(alike) = alike.exactly_one().ok().filter(|it| !own.contains(&it.name)) {
                column.name.clone_from(&alike.name);
            }
        }
        self
    }

    pub fn len(&self) -> usize {
        self.columns.first().map_or(0, |column| column.cells.len())
    }

    /// Whether the ids are the keys of an object.
    pub fn is_keyed(&self) -> bool {
        self.columns.first().is_some_and(|column| column.syntax == Syntax::Key)
    }

    /// Every value of one row, under its dotted path.
    pub fn leaves(&self, row: usize) -> Result<Vec<Leaf<'_>>> {
        let mut leaves = Vec::new();
        for Column { name, syntax, cells } in &self.columns {
            let (path, text) = (name.clone(), cells.get(row));
            match *syntax {
                Syntax::Json => value::flatten(path, text, &mut leaves).map_err(|error| {
                    Fault::error(Code::BadJson, format!("{}, row {}: {}.", self.file, row + 1, error.error_type))
                })?,
                Syntax::Key => leaves.push(Leaf { path, value: Scalar::Text(text.into()) }),
                Syntax::Cell { decimal_comma } => {
                    leaves.push(Leaf { path, value: Scalar::Cell { text, decimal_comma } });
                }
            }
        }
        Ok(leaves)
    }

    /// Sets `ids`, unless the rows have no id field and the user named none.
    pub fn find_ids(&mut self, field: IdField) -> Result<()> {
        let (file, name) = (&self.file, field.name());
        let mut ids = Strings::default();
        for row in 0..self.len() {
            let leaves = self.leaves(row)?;
            match (leaves.iter().find(|leaf| field.is(&leaf.path)).and_then(|leaf| leaf.value.as_id()), field) {
                (Some(id), _) => ids.push(&id),
                (None, IdField::Usual) if row == 0 => return Ok(()),
                (None, _) => {
                    let fields: Vec<_> = leaves.iter().map(|leaf| &leaf.path).filter(|path| !path.is_empty()).collect();
                    let fields = if fields.is_empty() { "none".to_owned() } else { names::first_few(&fields) };
                    let message = format!(
                        "Row {} of {file} has no value for the id field `{name}` (its fields: {fields}). Give every \
                         row an id, or name another field with --id-field.",
                        row + 1
                    );
                    return Err(Fault::error(Code::NoId, message));
                }
            }
        }
        self.refuse_duplicates(&ids, name)?;
        self.ids = Some(ids);
        Ok(())
    }

    fn refuse_duplicates(&self, ids: &Strings, field: &str) -> Result<()> {
        let mut seen = HashSet::with_capacity(ids.len());
        let Some((again, id)) = ids.iter().find_position(|&id| !seen.insert(id)) else { return Ok(()) };
        let message = format!(
            "{} has the duplicate id {id:.80}, in rows {} and {}. Name a unique field with --id-field, or pair the \
             rows by position with --ignore {field}.",
            self.file,
            ids.iter().take_while(|&other| other != id).count() + 1,
            again + 1
        );
        Err(Fault::error(Code::DuplicateId, message))
    }
}
