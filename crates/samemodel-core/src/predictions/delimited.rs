//! Parses CSV with any common delimiter, and plain text with one answer per line.

use csv::{ReaderBuilder, StringRecord};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};

use super::table::{Column, IdField, Strings, Syntax, Table};
use super::value;

const DELIMITERS: [u8; 4] = *b"|,;\t";
const MOST_TITLE_ROWS: usize = 8;

pub fn lines(file: &str, text: &str) -> Table {
    let (mut answers, mut blank_lines) = (Strings::default(), Vec::new());
    for line in text.lines() {
        if line.trim().is_empty() { blank_lines.push(answers.len()) } else { answers.push(line) }
    }
    // Python's csv module on Windows follows every line with an empty one.
    if answers.len() > 2 && blank_lines.iter().copied().eq(1..=blank_lines.len().max(answers.len() - 1)) {
        blank_lines.clear();
    }
    Table { blank_lines, ..Table::new(file, vec![Column::new("", Syntax::Cell { decimal_comma: false }, answers)]) }
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let reader =
        ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let is_blank_line = |record: &StringRecord| record.len() == 1 && !record[0].is_empty() && is_blank(record);
    reader.into_records().filter(move |record| !record.as_ref().is_ok_and(is_blank_line))
}

fn is_blank(record: &StringRecord) -> bool {
    record.iter().all(|cell| cell.trim().is_empty())
}

/// The rows of a title, and the first row of the table below it.
fn head(text: &str, delimiter: u8, id_field: IdField) -> Option<(Vec<StringRecord>, StringRecord)> {
    let mut rows =
        records(text, delimiter).flatten().filter(|it| !is_blank(it)).take(MOST_TITLE_ROWS + 2).collect_vec();
    let width = rows.last()?.len();
    let filled = |row: &StringRecord| row.iter().filter(|cell| !cell.trim().is_empty()).count();
    // A spreadsheet pads a title with empty cells.
    let is_title = |row: &StringRecord| row.len() != width || filled(row) == 1 && !row[0].is_empty();
    let is_header = |row: &StringRecord| filled(row) > 1 && row.iter().all(|cell| value::number(cell, true).is_none());
    // Headings over groups of columns leave some cells empty.
    let is_above_ids = |at: usize| {
        filled(&rows[at]) < width
            && is_header(&rows[at])
            && rows.get(at + 1).is_some_and(|next| next.get(0).is_some_and(|cell| id_field.is(cell.trim())))
    };
    let count = (0..rows.len())
        .find(|&at| !is_title(&rows[at]) && !is_above_ids(at))
        .filter(|&at| at + 1 < rows.len() && is_header(&rows[at]));
    rows.truncate(count.unwrap_or(0) + 1);
    rows.pop().map(|first| (rows, first))
}

/// `None` for text that is not a table. Sentences contain commas too, so a file without a table extension needs a clear
/// header.
pub fn read(file: &str, text: &str, is_called_table: bool, id_field: IdField) -> Result<Option<Table>> {
    // Excel's `sep=` line.
    let text =
        text.split_once('\n').filter(|(line, _)| line.len() == 5 && line.starts_with("sep=")).map_or(text, |it| it.1);
    let names_id = |record: &StringRecord| record.iter().any(|cell| id_field.is(cell.trim()));
    let candidates = DELIMITERS.into_iter().filter_map(|delimiter| Some((delimiter, head(text, delimiter, id_field)?)));
    // A comma is the likeliest to be part of a cell, as in 0,5;0,25.
    let best = candidates.max_by_key(|(delimiter, (_, first))| {
        (names_id(first), first.len() > 1 && b";\t".contains(delimiter), first.len(), *delimiter == b',')
    });
    let Some((delimiter, (title, first))) = best else { return Ok(None) };
    // A header above rows of another width is no title.
    if let Some(header) = title.iter().find(|row| row.len() > 1 && names_id(row)) {
        return Err(ragged(file, &first, header.len()));
    }

    let (has_ids, decimal_comma) = (names_id(&first), delimiter == b';');
    let is_number = |cell: &str| value::number(cell, decimal_comma).is_some();
    let is_name = |cell: &str| !cell.is_empty() && cell.chars().all(|it| it.is_alphanumeric() || "_.-".contains(it));
    let has_header = has_ids || !first.iter().any(is_number);
    let is_clear = has_ids || first.iter().all(|cell| if has_header { is_name(cell) } else { is_number(cell) });
    if !(is_called_table || is_clear && first.len() > 1) {
        return Ok(None);
    }

    // Spaces may be part of an answer, unless the header shows that the writer pads its cells.
    let is_padded = has_header && first.iter().any(|name| name.trim() != name);
    let column = |(at, name): (usize, &str)| {
        let name = match name.trim() {
            _ if !has_header && first.len() == 1 => String::new(),
            name if name.is_empty() || !has_header => at.to_string(),
            name => name.to_owned(),
        };
        Column::new(&name, Syntax::Cell { decimal_comma }, Strings::default())
    };
    let mut columns: Vec<_> = first.iter().enumerate().map(column).collect();
    let start = |record: &StringRecord| record.position().map(csv::Position::byte);
    let is_above = |record: &StringRecord| has_header && start(record) <= start(&first);
    for record in records(text, delimiter).skip_while(|record| record.as_ref().is_ok_and(is_above)) {
        let record =
            record.map_err(|error| Fault::error(Code::BadCsv, format!("{file} is not valid CSV: {error}.")))?;
        // Without ids, a row of empty cells is an empty answer.
        if is_blank(&record) && (has_ids || start(&record) < start(&first) && record.len() == 1) {
            continue;
        }
        if record.len() < columns.len() || record.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
            return if has_ids { Err(ragged(file, &record, columns.len())) } else { Ok(None) };
        }
        for (column, cell) in columns.iter_mut().zip(&record) {
            column.cells.push(if is_padded { cell.trim() } else { cell });
        }
    }
    let holds_numbers = |column: &Column, from: usize| {
        let mut cells = column.cells.iter().skip(from).filter(|cell| !cell.is_empty()).peekable();
        cells.peek().is_some() && cells.all(is_number)
    };
    // A dash stands for no unit.
    let unit = |column: &Column| {
        let is_blank = |cell: &&str| cell.trim().is_empty() || cell.trim() == "-" && !holds_numbers(column, 1);
        column.cells.iter().next().filter(|cell| !is_blank(cell)).map(str::to_owned)
    };
    let units = columns.iter().filter_map(|column| Some((column, unit(column)?))).collect_vec();
    let is_unit =
        |(column, unit): &(&Column, String)| !id_field.is(&column.name) && !is_number(unit) && holds_numbers(column, 1);
    let has_units = has_header && columns.len() > 1 && units.iter().all(is_unit);
    let units = units.into_iter().filter(|_| has_units).map(|(column, unit)| (column.name.clone(), unit)).collect_vec();
    if !units.is_empty() {
        columns.iter_mut().for_each(|column| column.cells = column.cells.iter().skip(1).collect());
    }
    let is_sure = has_ids || columns.iter().any(|column| holds_numbers(column, 0));
    let guessed_head =
        (has_header && !is_sure).then(|| title.iter().chain([&first]).flatten().map(str::trim).join(", "));
    // Detects a pandas index column that only repeats the row number.
    let counts_rows = |cells: &Strings| cells.iter().enumerate().all(|(row, cell)| cell.parse() == Ok(row));
    if has_header && first[0].is_empty() && counts_rows(&columns[0].cells) {
        columns.remove(0);
    }
    // An empty answer gives an empty line only in a single-column file.
    let blank_lines = if first.len() == 1 && !has_ids { lines(file, text).blank_lines } else { Vec::new() };
    let blank_lines = blank_lines.into_iter().filter_map(|before| before.checked_sub(has_header.into())).collect();
    let table = Table { blank_lines, guessed_head, units, has_title: !title.is_empty(), ..Table::new(file, columns) };
    Ok(Some(table).filter(|table| table.len() > 0 || is_called_table || has_ids))
}

fn ragged(file: &str, record: &StringRecord, width: usize) -> Fault {
    let (line, cells) = (record.position().map_or(0, csv::Position::line), record.len());
    let advice = "Write every cell of a row, and quote those that hold the delimiter";
    Fault::error(
        Code::BadCsv,
        format!("{file}, line {line}: the header has {width} cells and this row {cells}. {advice}."),
    )
}
