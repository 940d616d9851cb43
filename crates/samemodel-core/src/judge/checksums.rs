//! Uses stored checksums to distinguish a corrupted file from one saved with different values.

use std::sync::Arc;

use itertools::{Itertools, izip};
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::Tensor;
use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use super::pair_result::PairResult;
use crate::report::{Cause, Finding, Status};

/// A zip record whose bytes do not give the checksum that was stored with them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct CorruptRecord {
    file: String,
    stored: u32,
    found: u32,
}

impl CorruptRecord {
    fn of(record: &Bytes, found: u32) -> Option<Self> {
        let stored = record.checksum().filter(|&stored| stored != found)?;
        Some(Self { file: record.name().to_owned(), stored, found })
    }
}

/// The corrupt records of each outcome. Checks only tensors whose difference could be damage, since it costs another
/// read.
pub(super) fn corrupt_records_of(outcomes: &[Outcome], meter: &Meter) -> Result<Vec<Vec<CorruptRecord>>> {
    let could_be_damage = |(_, outcome): &(usize, &Outcome)| {
        let cause = outcome.entry.cause;
        outcome.entry.status == Status::Different
            && matches!(cause, None | Some(Cause::FewElements | Cause::Zeroed | Cause::NonFinite | Cause::Unrelated))
    };
    let mut hypotheses = Vec::new();
    for (at, outcome) in outcomes.iter().enumerate().filter(could_be_damage) {
        for piece in outcome.tensors().into_iter().flat_map(<[_; 2]>::from).flat_map(Tensor::pieces) {
            hypotheses.extend(piece.resolve()?.storage().map(|record| (record.clone(), at)));
        }
    }
    let hypotheses = hypotheses
        .into_iter()
        .filter(|(record, _)| record.checksum().is_some())
        .unique_by(|(record, _)| Arc::as_ptr(record).cast::<()>());
    let (records, places): (Vec<_>, Vec<_>) = hypotheses.unzip();
    let mut corrupt = vec![Vec::new(); outcomes.len()];
    for (record, at, found) in izip!(&records, places, meter.checksums(&records)?) {
        corrupt[at].extend(CorruptRecord::of(record, found));
    }
    Ok(corrupt)
}

/// A record that several tensors share is reported under the first tensor's name.
pub(super) fn describe(results: &[PairResult]) -> Vec<Finding> {
    let named =
        results.iter().flat_map(|result| result.corrupt.iter().map(|record| (record.clone(), result.entry.name())));
    by_file(named.unique_by(|(record, _)| record.clone()))
}

/// From each record, the name of what it holds, and the checksum of its bytes as they are now.
pub fn corrupt_records<'a>(measured: impl Iterator<Item = (&'a Bytes, &'a str, u32)>) -> Vec<Finding> {
    by_file(measured.filter_map(|(record, name, found)| Some((CorruptRecord::of(record, found)?, name))))
}

fn by_file<'a>(corrupt: impl Iterator<Item = (CorruptRecord, &'a str)>) -> Vec<Finding> {
    let finding = |group: Vec<(CorruptRecord, &str)>| {
        let (file, held) = (&group[0].0.file, names::summary(&group.iter().map(|(_, name)| *name).collect_vec()));
        Finding::broken(
            Code::Checksum,
            format!(
                "{file}: the zip checksum fails for {held}, so the file changed after it was saved. Download or \
                 copy it again."
            ),
        )
    };
    names::group_by(corrupt, |(record, _)| record.file.clone()).into_iter().map(finding).collect()
}
