//! Telling a file that rotted after it was saved from one that was saved with other values.

use std::sync::Arc;

use itertools::Itertools;

use super::outcome::Outcome;
use crate::bytes::Bytes;
use crate::fault::Result;
use crate::measure::Meter;
use crate::names;
use crate::report::{Cause, Finding, Status};

/// Checks only tensors whose difference could be damage, since it costs another read.
pub(super) fn of_suspects(outcomes: &[Outcome], meter: &Meter) -> Result<Vec<Finding>> {
    let could_be_damage = |outcome: &&Outcome| {
        let cause = outcome.entry.cause;
        outcome.entry.status == Status::Different
            && matches!(cause, None | Some(Cause::FewElements | Cause::Zeroed | Cause::NonFinite | Cause::Unrelated))
    };
    let suspects = outcomes.iter().filter(could_be_damage).flat_map(|outcome| {
        let tensors = outcome.tensors().into_iter().flat_map(<[_; 2]>::from);
        tensors.filter_map(|tensor| Some((tensor.storage()?.clone(), outcome.entry.name())))
    });
    let suspects = suspects
        .filter(|(record, _)| record.checksum().is_some())
        .unique_by(|(record, _)| Arc::as_ptr(record).cast::<()>());
    let (records, names): (Vec<_>, Vec<_>) = suspects.unzip();
    let found = meter.checksums(&records)?;
    Ok(corrupt_records(records.iter().zip(names).zip(found).map(|((record, name), found)| (record, name, found))))
}

/// From each record, the name of what it holds, and the checksum of its bytes as they are now.
pub fn corrupt_records<'a>(measured: impl Iterator<Item = (&'a Bytes, &'a str, u32)>) -> Vec<Finding> {
    let corrupt = measured.filter(|(record, _, found)| record.checksum().is_some_and(|stored| stored != *found));
    let finding = |group: Vec<(&Bytes, &str, u32)>| {
        let (file, held) = (group[0].0.name(), names::summary(&group.iter().map(|(_, name, _)| *name).collect_vec()));
        Finding::broken(
            "checksum",
            format!(
                "{file}: the zip checksum fails for {held}, so the file changed after it was saved. Download or \
                 copy it again."
            ),
        )
    };
    names::group_by(corrupt, |(record, ..)| record.name()).into_iter().map(finding).collect()
}
