//! Reads a file of predictions as rows, whatever its format and layout.

mod delimited;
mod json;
mod selection;
mod table;
mod unpacked;
mod value;

use std::path::Path;

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_formats as formats;
use samemodel_formats::Signature;
use samemodel_tensor::model::Model;

pub use selection::Selection;
pub use table::{IdField, Strings, Table};
pub use value::{Leaf, Scalar};

use crate::report::Input;

/// One file of predictions.
pub struct Predictions {
    pub file: Bytes,
    format: &'static str,
    content: Content,
}

enum Content {
    Rows(Table),
    Tensors(Model),
}

impl Predictions {
    /// Errors here never mark the model as broken, since these files are not part of it.
    pub fn read(file: Bytes, id_field: IdField) -> Result<Self> {
        let (format, content) = read_content(&file, id_field).map_err(|it| Fault::error(it.code, it.message))?;
        Ok(Self { file, format, content })
    }

    /// The content of a safetensors, PyTorch or NumPy file, unless it holds plain values alone.
    pub fn tensors(&self) -> Option<&Model> {
        match &self.content {
            Content::Tensors(model) => Some(model),
            Content::Rows(_) => None,
        }
    }

    /// Gives the rows their ids, if they have any, and refuses duplicates.
    pub fn find_ids(&mut self, id_field: IdField) -> Result<()> {
        match &mut self.content {
            Content::Rows(table) => table.find_ids(id_field),
            Content::Tensors(model) => unpacked::check_ids(self.file.name(), model, id_field),
        }
    }

    /// Tensors are unpacked along their first axis.
    pub fn into_rows(self, id_field: IdField) -> Result<Table> {
        match self.content {
            Content::Rows(table) => Ok(table),
            Content::Tensors(model) => unpacked::read(self.file.name(), &model, id_field),
        }
    }

    pub fn describe(&self, role: &str) -> Input {
        let (rows, tensors) = match &self.content {
            Content::Rows(table) => (Some(table.len() as u64), 0),
            Content::Tensors(model) => (None, model.tensors().count() as u64),
        };
        Input {
            role: role.to_owned(),
            location: self.file.name().to_owned(),
            format: self.format.to_owned(),
            files: vec![self.file.name().to_owned()],
            rows,
            tensors,
            bytes: self.file.len(),
            ..Input::default()
        }
    }
}

fn read_content(file: &Bytes, id_field: IdField) -> Result<(&'static str, Content)> {
    let name = file.name();
    let holds_tensors = match formats::sniff(file)? {
        // Format detection treats any file with `{"` at its ninth byte as damaged safetensors, and a JSON list can
        // match that.
        Signature::Safetensors => file.read_array(4)? == [0; 4],
        Signature::Zip | Signature::Pickle | Signature::Npy => true,
        signature @ (Signature::LfsPointer | Signature::Foreign(_)) => return Err(signature.refusal(name)),
        _ => false,
    };
    let (format, content) = if holds_tensors {
        let parsed = formats::read(file)?;
        let is_plain = parsed.model.tensors().next().is_none();
        let rows = is_plain.then(|| unpacked::read(name, &parsed.model, id_field).ok()).flatten();
        (parsed.format, rows.map_or(Content::Tensors(parsed.model), Content::Rows))
    } else {
        let (format, table) = read_text(file, id_field)?;
        (format, Content::Rows(table))
    };
    if matches!(&content, Content::Rows(table) if table.len() == 0) {
        return Err(Fault::error(
            Code::Empty,
            format!("{name} is empty: it holds no prediction. Write at least one row."),
        ));
    }
    Ok((format, content))
}

/// Any text is valid plain text, so the extension decides whether a parse failure is an error.
fn read_text(file: &Bytes, id_field: IdField) -> Result<(&'static str, Table)> {
    let name = file.name();
    if file.read_array(0).is_ok_and(|magic| magic == *b"PAR1") {
        return Err(Fault::unsupported(name, "Parquet is not read. Save the predictions as JSON Lines or CSV."));
    }
    let text = file.read_text_within(limits::PREDICTION_BYTES)?;
    if text.contains('\0') {
        return Err(Fault::unsupported(name, "this is neither UTF-8 text nor tensors. Save it as UTF-8."));
    }
    let extension = Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_called_lines = matches!(&*extension, "jsonl" | "ndjson");
    let is_called_json = is_called_lines || extension == "json";
    if is_called_json || text.trim_start().starts_with(['[', '{']) {
        match json::read(name, &text, is_called_lines, id_field) {
            Err(_) if !is_called_json => {}
            read => return read,
        }
    }
    let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text };
    Ok(match delimited::read(name, &text, matches!(&*extension, "csv" | "tsv"), id_field)? {
        Some(table) => ("CSV", table),
        None => ("text", delimited::lines(name, &text)),
    })
}
