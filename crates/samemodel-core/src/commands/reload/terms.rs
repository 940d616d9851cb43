//! Converts the options of `reload` into the values that its stages use.

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use samemodel_tensor::measure::Tolerance;

use super::ReloadOptions;
use crate::predictions::{IdField, Predictions, Selection, Table};

/// The name of an answer that is unnamed on both sides.
pub const UNNAMED: &str = "prediction";

pub struct Terms<'a> {
    pub id_field: IdField<'a>,
    /// False when the user has left the ids out.
    pub pairs_by_id: bool,
    pub selection: Selection<'a>,
    pub tolerance: Tolerance,
    pub progress: &'a Progress,
}

impl<'a> Terms<'a> {
    pub fn new(options: &'a ReloadOptions, tolerance: Tolerance) -> Self {
        let id_field = options.id_field.as_deref().map_or(IdField::Usual, IdField::Named);
        let pairs_by_id = !options.ignore.iter().any(|pattern| id_field.is(pattern));
        let selection = Selection::new(&options.field, &options.ignore);
        Self { id_field, pairs_by_id, selection, tolerance, progress: &options.progress }
    }

    pub fn read(&self, file: Bytes) -> Result<Predictions> {
        let mut predictions = Predictions::read(file, self.id_field)?;
        if self.pairs_by_id {
            predictions.find_ids(self.id_field)?;
        }
        Ok(predictions)
    }

    pub fn rows(&self, predictions: Predictions) -> Result<Table> {
        let was_packed = predictions.tensors().is_some();
        let mut table = predictions.into_rows(self.id_field)?;
        if was_packed && self.pairs_by_id {
            table.find_ids(self.id_field)?;
        }
        Ok(table)
    }

    /// Ids are selected regardless of `--field`.
    pub fn takes(&self, path: &str, scopes: &[&str]) -> bool {
        self.selection.takes(path, scopes) || self.pairs_by_id && self.id_field.is(path)
    }
}
