//! Compares the non-row content of prediction files. It may hold scores or answers, so it counts unless ignored.

use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;

use super::answer::Judge;
use super::terms::Terms;
use crate::predictions::Table;
use crate::report::{Finding, Status};

pub fn compare(tables: [&Table; 2], terms: &Terms) -> Result<Option<Finding>> {
    if let [Some(was), Some(is)] = tables.map(|table| table.wrapper.as_ref())
        && was != is
    {
        return Ok(Some(Finding::different(
            Code::Metadata,
            format!("The rows were under `{was}`, and are now under `{is}`."),
        )));
    }
    match tables.map(|table| table.metadata.as_deref()) {
        [Some(expected), Some(actual)] => {
            let judge = Judge::new([expected, actual], terms)?;
            let outcome = judge.rows([0, 0], None, true)?;
            let message = format!("Beside the rows, {}.", outcome.remark);
            Ok(match outcome.status {
                Status::Different => {
                    Some(Finding::different(Code::Metadata, message + " If that may change, name it with --ignore."))
                }
                Status::Close => Some(Finding::close(Code::Metadata, message)),
                _ => None,
            })
        }
        [Some(lone), None] | [None, Some(lone)] => {
            let paths = lone.leaves(0)?.into_iter().map(|leaf| leaf.path);
            let paths = paths.filter(|path| terms.selection.takes(path, &[])).collect_vec();
            let paths = names::summary(&paths.iter().map(String::as_str).collect_vec());
            let message = format!("Not compared, since only {} has them beside its rows: {paths}.", lone.file);
            Ok((!paths.is_empty()).then(|| Finding::warning(Code::Metadata, message)))
        }
        [None, None] => Ok(None),
    }
}
