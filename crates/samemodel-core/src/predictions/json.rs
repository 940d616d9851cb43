//! Finds the rows in JSON and JSON Lines. Whichever layout is recognised, every value ends in a row or in the metadata.

use itertools::Itertools;
use jiter::{Jiter, JiterError};
use samemodel_base::fault::{Code, Fault, Result};

use super::table::{Column, IdField, Strings, Syntax, Table};
use super::value::below;

/// Keys under which a file may keep its rows beside other data, the most specific first.
const WRAPPERS: [&str; 11] = [
    "predictions",
    "preds",
    "answers",
    "outputs",
    "results",
    "rows",
    "records",
    "samples",
    "examples",
    "items",
    "data",
];
/// An object with more lists than this is read as a map from ids to vectors.
const MOST_COLUMNS: usize = 32;

type Parsed<T> = std::result::Result<T, JiterError>;

pub fn read(file: &str, text: &str, is_called_lines: bool, id_field: IdField) -> Result<(&'static str, Table)> {
    let read = || {
        let (mut parser, mut values) = (parser(text), Vec::new());
        while !text[parser.current_index()..].trim_start().is_empty() {
            values.push(next(&mut parser, text)?);
        }
        let reader = Reader { file, id_field };
        Ok(match values[..] {
            [document] if !is_called_lines || is_list_of_objects(document) => ("JSON", reader.document(document)?),
            _ => ("JSON Lines", reader.rows(values.into_iter().collect())),
        })
    };
    read().map_err(|error: JiterError| {
        let cause = error.description(&parser(text));
        Fault::error(Code::BadJson, format!("{file} is not valid JSON: {cause}. Correct it or save it again."))
    })
}

fn parser(text: &str) -> Jiter<'_> {
    Jiter::new(text.as_bytes()).with_allow_inf_nan()
}

/// The text of the next value.
fn next<'a>(parser: &mut Jiter, text: &'a str) -> Parsed<&'a str> {
    let peek = parser.peek()?;
    let start = parser.current_index();
    parser.known_skip(peek)?;
    Ok(&text[start..parser.current_index()])
}

fn items(list: &str) -> Parsed<Strings> {
    let (mut parser, mut items) = (parser(list), Strings::default());
    let mut more = parser.next_array()?;
    while more.is_some() {
        items.push(next(&mut parser, list)?);
        more = parser.array_step()?;
    }
    Ok(items)
}

/// The keys and the values.
fn members(object: &str) -> Parsed<(Strings, Strings)> {
    let (mut parser, mut keys, mut values) = (parser(object), Strings::default(), Strings::default());
    let mut more = parser.next_object()?.map(|key| keys.push(key));
    while more.is_some() {
        values.push(next(&mut parser, object)?);
        more = parser.next_key()?.map(|key| keys.push(key));
    }
    Ok((keys, values))
}

fn is_list(value: &str) -> bool {
    value.starts_with('[')
}

fn is_object(value: &str) -> bool {
    value.starts_with('{')
}

fn is_list_of_objects(value: &str) -> bool {
    value.strip_prefix('[').is_some_and(|rest| is_object(rest.trim_start()))
}

struct Reader<'a> {
    file: &'a str,
    id_field: IdField<'a>,
}

impl Reader<'_> {
    fn rows(&self, rows: Strings) -> Table {
        Table::new(self.file, vec![Column::new("", Syntax::Json, rows)])
    }

    fn document(&self, text: &str) -> Parsed<Table> {
        if is_list(text) {
            return Ok(self.rows(items(text)?));
        }
        if !is_object(text) {
            return Ok(self.rows([text].into_iter().collect()));
        }
        let (keys, values) = members(text)?;
        let id = keys.iter().position(|key| self.id_field.is(key));
        let lists = (0..keys.len()).filter(|&at| is_list(values.get(at))).collect_vec();
        let named =
            |name: &&str| (0..keys.len()).find(|&at| keys.get(at) == *name && values.get(at).starts_with(['[', '{']));
        let only_list = lists.iter().exactly_one().ok().copied().filter(|&at| is_list_of_objects(values.get(at)));
        let is_word = |key: &str| key.chars().all(|it| it.is_alphabetic() || it == '_');
        let has_columns = lists.len() == keys.len() && keys.len() <= MOST_COLUMNS && keys.iter().any(is_word);

        let table = match (id, WRAPPERS.iter().find_map(named).or(only_list)) {
            (Some(id), _) if is_list(values.get(id)) => Some(self.columns(&keys, &values, id)?),
            (Some(id), _) if is_object(values.get(id)) => self.indexed_columns(&keys, &values)?,
            (_, Some(rows)) if is_object(values.get(rows)) || is_list_of_objects(values.get(rows)) => {
                Some(self.wrapped(&keys, &values, rows)?)
            }
            (_, Some(rows)) => Some(self.columns(&keys, &values, rows)?),
            (Some(_), None) => Some(self.rows([text].into_iter().collect())),
            (None, None) if has_columns && !lists.is_empty() => {
                Some(self.columns(&keys, &values, 0)?).filter(|table| table.columns.len() == keys.len())
            }
            (None, None) => None,
        };
        Ok(table.unwrap_or_else(|| {
            let ids = Column::new(self.id_field.name(), Syntax::Key, keys);
            Table::new(self.file, vec![ids, Column::new("", Syntax::Json, values)])
        }))
    }

    /// The member at `rows` holds the rows, and the others describe them.
    fn wrapped(&self, keys: &Strings, values: &Strings, rows: usize) -> Parsed<Table> {
        let mut table = self.document(values.get(rows))?;
        let key = keys.get(rows);
        table.wrapper = Some(table.wrapper.map_or_else(|| key.to_owned(), |inner| below(key, &inner)));
        let metadata = table.metadata.get_or_insert_with(|| Box::new(Table::new(self.file, Vec::new())));
        metadata.columns.iter_mut().for_each(|column| column.name = below(key, &column.name));
        metadata.columns.extend((0..keys.len()).filter(|&at| at != rows).map(|at| fact(keys.get(at), values.get(at))));
        Ok(table)
    }

    /// Each list as long as the one at `lead` is a column.
    fn columns(&self, keys: &Strings, values: &Strings, lead: usize) -> Parsed<Table> {
        let (mut columns, mut facts, rows) = (Vec::new(), Vec::new(), items(values.get(lead))?.len());
        for (key, value) in keys.iter().zip(values.iter()) {
            match is_list(value).then(|| items(value)).transpose()?.filter(|cells| cells.len() == rows) {
                Some(cells) => columns.push(Column::new(key, Syntax::Json, cells)),
                None => facts.push(fact(key, value)),
            }
        }
        Ok(Table { metadata: Some(Box::new(Table::new(self.file, facts))), ..Table::new(self.file, columns) })
    }

    /// As pandas writes a frame: each column maps the same index to its cells.
    fn indexed_columns(&self, keys: &Strings, values: &Strings) -> Parsed<Option<Table>> {
        if !values.iter().all(is_object) {
            return Ok(None);
        }
        let (indexes, cells): (Vec<_>, Vec<_>) = values.iter().map(members).collect::<Parsed<_>>()?;
        let columns = keys.iter().zip(cells).map(|(key, cells)| Column::new(key, Syntax::Json, cells));
        Ok(indexes.iter().all_equal().then(|| Table::new(self.file, columns.collect())))
    }
}

/// One member beside the rows.
fn fact(key: &str, value: &str) -> Column {
    Column::new(key, Syntax::Json, [value].into_iter().collect())
}
