//! What can be wrong with the tensors of one model by itself.

use std::sync::Arc;

use foldhash::HashSet;

use super::checksums::corrupt_records;
use super::tie_flags;
use crate::bytes::Bytes;
use crate::fault::Result;
use crate::measure::{Meter, Profile, Survey};
use crate::model::{Item, Model, Tensor};
use crate::names;
use crate::pairing::{is_optimizer_state, is_training_state, onnx};
use crate::report::Finding;

type Held<'m> = (&'m Item, &'m Tensor);

/// `records` are all the parts of the model's files that carry a checksum.
pub fn examine(model: &Model, records: &[Bytes], meter: &Meter) -> Result<Vec<Finding>> {
    let tensors: Vec<Held> = model.items.iter().filter_map(|item| Some((item, item.tensor()?))).collect();
    let readable: Vec<Held> = tensors.iter().copied().filter(|(_, tensor)| tensor.is_readable()).collect();
    let pieces: Vec<Held> =
        readable.iter().flat_map(|&(item, tensor)| tensor.pieces().map(move |piece| (item, piece))).collect();
    // Most are a whole record, whose checksum then costs no second read.
    let surveys: Vec<_> =
        pieces.iter().map(|&(_, tensor)| Survey { tensor, moments: false, checksum: may_be_record(tensor) }).collect();
    let of_pieces = meter.profiles(&surveys)?;

    let mut findings = checksums(&pieces, &of_pieces, records, meter)?;
    let mut of_pieces = of_pieces.into_iter();
    let profiles = readable
        .iter()
        .map(|(_, tensor)| of_pieces.by_ref().take(tensor.pieces().count()).fold(Profile::default(), add_counts));
    let profiles: Vec<_> = profiles.collect();
    findings.extend(without_values(&tensors));
    findings.extend(model.graph.iter().flat_map(|graph| super::graph::examine(graph)));
    // A graph's masks and fill values may hold anything.
    let own = onnx::graphs_own(model, meter)?;
    let weights = readable.into_iter().zip(profiles).filter(|((item, _), _)| !own.contains(&*item.name));
    let (weights, profiles): (Vec<_>, Vec<_>) = weights.unzip();
    findings.extend(of_values(&weights, &profiles));
    findings.extend(tie_flags::contradictions(model, meter)?);
    let is_wrapped = |(item, _): &&Held| {
        model.graph.is_none()
            && item.container().is_empty()
            && names::wrappers(&item.name).any(|it| it != "module" || item.name.starts_with("module."))
    };
    findings.extend(about(tensors.iter().filter(is_wrapped).take(1), |name| {
        Finding::warning(
            "wrapper",
            format!(
                "Names such as {name} keep a training wrapper, so a loader will not find them. Unwrap the model \
             before saving."
            ),
        )
    }));
    Ok(findings)
}

fn add_counts(mut total: Profile, piece: Profile) -> Profile {
    total.zeros += piece.zeros;
    total.nans += piece.nans;
    total.infinities += piece.infinities;
    total
}

/// One finding about all of `tensors`, if there are any.
fn about<'a>(tensors: impl Iterator<Item = &'a Held<'a>>, finding: impl FnOnce(String) -> Finding) -> Option<Finding> {
    let names: Vec<_> = tensors.map(|(item, _)| item.name.as_str()).collect();
    (!names.is_empty()).then(|| finding(names::summary(&names)))
}

/// The same before and after a stand-in is read.
fn may_be_record(tensor: &Tensor) -> bool {
    tensor.stand_in().map_or_else(|| whole_record(tensor).is_some(), |it| it.likely_axes.iter().rev().is_sorted())
}

fn whole_record(tensor: &Tensor) -> Option<&Bytes> {
    let tensor = tensor.resolved();
    tensor.storage().filter(|record| record.checksum().is_some() && tensor.is_all_of_its_storage())
}

fn checksums(readable: &[Held], profiles: &[Profile], records: &[Bytes], meter: &Meter) -> Result<Vec<Finding>> {
    let address = |record: &Bytes| Arc::as_ptr(record).cast::<()>();
    let surveyed =
        readable.iter().zip(profiles).filter(|((_, tensor), _)| may_be_record(tensor)).filter_map(
            |((item, tensor), profile)| Some((whole_record(tensor)?, item.name.as_str(), profile.checksum())),
        );
    let surveyed: Vec<_> = surveyed.collect();
    let mut done: HashSet<_> = surveyed.iter().map(|(record, ..)| address(record)).collect();
    let found_late = readable.iter().filter_map(|(_, tensor)| tensor.stand_in()?.stored?.storage());
    let rest: Vec<_> =
        records.iter().chain(found_late).filter(|record| done.insert(address(record))).cloned().collect();
    let holders: foldhash::HashMap<_, _> = readable
        .iter()
        .rev()
        .filter_map(|(item, tensor)| Some((address(tensor.resolved().storage()?), item.name.as_str())))
        .collect();
    let name = |record| holders.get(&address(record)).copied().unwrap_or("a record that is no plain tensor");
    let measured = rest.iter().zip(meter.checksums(&rest)?).map(|(record, found)| (record, name(record), found));
    Ok(corrupt_records(surveyed.into_iter().chain(measured)))
}

fn without_values(tensors: &[Held]) -> impl Iterator<Item = Finding> {
    let state = || tensors.iter().filter(|(item, _)| !item.incidental);
    let is_placeholder = |(item, tensor): &&Held| tensor.shape() == [0] && names::last_segment(&item.name) == "weight";
    let unread = tensors.iter().filter(|(_, tensor)| !tensor.is_readable() && !tensor.is_absent());
    let reason = unread.clone().find_map(|(_, tensor)| tensor.why_unread()).unwrap_or_default();
    [
        about(state().filter(|(_, tensor)| tensor.is_absent()), |names| {
            Finding::broken(
                "meta-tensor",
                format!("{names}: saved from the meta device, without values. Load the weights before saving."),
            )
        }),
        about(state().filter(is_placeholder), |names| {
            Finding::broken(
                "placeholder",
                format!(
                    "{names}: empty, as DeepSpeed ZeRO-3 leaves a parameter that was not gathered. Gather the weights \
                 before saving."
                ),
            )
        }),
        about(unread, |names| Finding::error("unread", format!("{names}: not checked, because {reason}."))),
    ]
    .into_iter()
    .flatten()
}

fn of_values(readable: &[Held], profiles: &[Profile]) -> impl Iterator<Item = Finding> {
    let with = |test: fn(&Held, &Profile) -> bool| {
        readable.iter().zip(profiles).filter(move |(held, profile)| test(held, profile)).map(|(held, _)| held)
    };
    // A metric that was never measured is often NaN, and the best loss starts at infinity.
    fn is_bookkeeping((item, _): &Held) -> bool {
        item.incidental || is_training_state(item) && !is_optimizer_state(item)
    }
    let is_zero_matrix = |(item, tensor): &Held, profile: &Profile| {
        let is_matrix =
            tensor.shape().iter().filter(|&&length| length > 1).count() >= 2 && tensor.dtype.float().is_some();
        is_matrix && profile.zeros > 0 && profile.zeros == tensor.elements() && !is_training_state(item)
    };
    [
        about(with(|held, profile| profile.nans > 0 && !is_bookkeeping(held)), |names| {
            Finding::broken(
                "nan",
                format!(
                    "{names}: holds NaN. Training diverged or a cast overflowed; go back to an earlier checkpoint."
                ),
            )
        }),
        about(with(|held, profile| profile.infinities > 0 && !is_bookkeeping(held)), |names| {
            Finding::warning(
                "infinity",
                format!("{names}: holds infinity, which is ordinary in a mask and an overflow in a weight."),
            )
        }),
        about(with(is_zero_matrix), |names| {
            Finding::warning("zeros", format!("{names}: all zeros, as if never trained or never filled in."))
        }),
    ]
    .into_iter()
    .flatten()
}
