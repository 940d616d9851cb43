//! CSV with any usual delimiter, and plain text with one answer on each line.

use csv::{ReaderBuilder, StringRecord};

use super::table::{Column, IdField, Strings, Syntax, Table};
use super::value;
use crate::fault::{Fault, Result};

const DELIMITERS: [u8; 4] = *b"|,;\t";

pub fn lines(file: &str, text: &str) -> Table {
    let (mut answers, mut blank_lines) = (Strings::default(), Vec::new());
    for line in text.lines() {
        if line.trim().is_empty() { blank_lines.push(answers.len()) } else { answers.push(line) }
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

/// `None` for text that is no table. Sentences hold commas too, so a file that is not called one needs a clear header.
pub fn read(file: &str, text: &str, is_called_table: bool, id_field: IdField) -> Result<Option<Table>> {
    // Excel's note of the delimiter.
    let text =
        text.split_once('\n').filter(|(line, _)| line.len() == 5 && line.starts_with("sep=")).map_or(text, |it| it.1);
    let names_id = |record: &StringRecord| record.iter().any(|cell| id_field.is(cell.trim()));
    let first_record = |delimiter| Some((delimiter, records(text, delimiter).flatten().find(|it| !is_blank(it))?));
    let candidates = DELIMITERS.into_iter().filter_map(first_record);
    // A comma is the likeliest to be part of a cell, as in 0,5;0,25.
    let best = candidates.max_by_key(|(delimiter, first)| {
        (names_id(first), first.len() > 1 && b";\t".contains(delimiter), first.len(), *delimiter == b',')
    });
    let Some((delimiter, first)) = best else { return Ok(None) };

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
    let body = records(text, delimiter).skip_while(|record| record.as_ref().is_ok_and(is_blank));
    for record in body.skip(has_header.into()) {
        let record = record.map_err(|error| Fault::error("bad-csv", format!("{file} is not valid CSV: {error}.")))?;
        // Without ids, a row of empty cells holds the place of an answer.
        if has_ids && is_blank(&record) {
            continue;
        }
        if record.len() < columns.len() || record.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
            return if has_ids { Err(ragged(file, &record, columns.len())) } else { Ok(None) };
        }
        for (column, cell) in columns.iter_mut().zip(&record) {
            column.cells.push(if is_padded { cell.trim() } else { cell });
        }
    }
    // The index of a pandas frame, where it says no more than the position does.
    let counts_rows = |cells: &Strings| cells.iter().enumerate().all(|(row, cell)| cell.parse() == Ok(row));
    if has_header && first[0].is_empty() && counts_rows(&columns[0].cells) {
        columns.remove(0);
    }
    Ok(Some(Table::new(file, columns)).filter(|table| table.len() > 0 || is_called_table || has_ids))
}

fn ragged(file: &str, record: &StringRecord, width: usize) -> Fault {
    let (line, cells) = (record.position().map_or(0, csv::Position::line), record.len());
    let advice = "Write every cell of a row, and quote those that hold the delimiter";
    Fault::error(
        "bad-csv",
        format!("{file}, line {line}: the header has {width} cells and this row {cells}. {advice}."),
    )
}
