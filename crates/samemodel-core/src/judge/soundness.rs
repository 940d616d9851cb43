//! Checks the tensors of a single model for damage.

use std::sync::Arc;

use foldhash::HashSet;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Meter, Profile, Survey};
use samemodel_tensor::model::{Item, Model, Tensor};

use super::checksums::corrupt_records;
use crate::pairing::{is_optimizer_state, is_training_state, onnx};
use crate::report::Finding;

type Held<'m> = (&'m Item, &'m Tensor);

/// `records` are all the parts of the model's files that carry a checksum.
pub fn examine(model: &Model, records: &[Bytes], meter: &Meter) -> Result<Vec<Finding>> {
    let tensors: Vec<Held> = model.items.iter().filter_map(|item| Some((item, item.tensor()?))).collect();
    let readable: Vec<Held> = tensors.iter().copied().filter(|(_, tensor)| tensor.is_readable()).collect();
    let pieces: Vec<Held> =
        readable.iter().flat_map(|&(item, tensor)| tensor.pieces().map(move |piece| (item, piece))).collect();
    // Most tensors span a whole record, whose checksum then needs no second read.
    let surveys: Vec<_> =
        pieces.iter().map(|&(_, tensor)| Survey { tensor, moments: false, checksum: may_be_record(tensor) }).collect();
    let of_pieces = meter.profiles(&surveys)?;

    let mut findings = checksums(&pieces, &of_pieces, records, meter)?;
    let mut of_pieces = of_pieces.into_iter();
    let profiles = readable
        .iter()
        .map(|(_, tensor)| of_pieces.by_ref().take(tensor.pieces().count()).fold(Profile::default(), add_counts));
    let profiles: Vec<_> = profiles.collect();
    findings.extend(placeholders(model).chain(unread(&tensors)));
    findings.extend(model.graph.iter().flat_map(|graph| super::graph::examine(graph)));
    // A graph's masks and fill values may hold anything.
    let own = onnx::graphs_own(model, meter)?;
    let weights = readable.into_iter().zip(profiles).filter(|((item, _), _)| !own.contains(&*item.name));
    let (weights, profiles): (Vec<_>, Vec<_>) = weights.unzip();
    findings.extend(of_values(&weights, &profiles));
    Ok(findings)
}

/// Reports a wrapper prefix on a model without a known loader, which may or may not remove it.
pub fn wrapper(model: &Model) -> Option<Finding> {
    let mut flat = model.items.iter().filter(|item| model.graph.is_none() && item.container().is_empty());
    let name = &flat.find(|item| item.tensor().is_some() && names::sure_wrapper(&item.name).is_some())?.name;
    let message =
        format!("Names such as {name} keep a training wrapper. Only a loader that removes it will find them.");
    Some(Finding::warning(Code::Wrapper, message))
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

/// Gives the same answer before and after a lazily read header is resolved.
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

/// Tensors that were saved without their values.
pub fn placeholders(model: &Model) -> impl Iterator<Item = Finding> {
    let state = model.items.iter().filter(|item| !item.incidental);
    let state: Vec<Held> = state.filter_map(|item| Some((item, item.tensor()?))).collect();
    let is_empty = |(item, tensor): &&Held| tensor.shape() == [0] && names::last_segment(&item.name) == "weight";
    let absent = about(state.iter().filter(|(_, tensor)| tensor.is_absent()), |names| {
        let message = format!("{names}: saved from the meta device, without values. Load the weights before saving.");
        Finding::broken(Code::MetaTensor, message)
    });
    let empty = about(state.iter().filter(is_empty), |names| {
        let advice = "Gather the weights before saving";
        let message =
            format!("{names}: empty, as DeepSpeed ZeRO-3 leaves a parameter that was not gathered. {advice}.");
        Finding::broken(Code::Placeholder, message)
    });
    absent.into_iter().chain(empty)
}

fn unread(tensors: &[Held]) -> Option<Finding> {
    let unread = tensors.iter().filter(|(_, tensor)| !tensor.is_readable() && !tensor.is_absent());
    let reason = unread.clone().find_map(|(_, tensor)| tensor.why_unread()).unwrap_or_default();
    about(unread, |names| Finding::error(Code::Unread, format!("{names}: not checked, because {reason}.")))
}

fn of_values(readable: &[Held], profiles: &[Profile]) -> impl Iterator<Item = Finding> {
    let with = |test: fn(&Held, &Profile) -> bool| {
        readable.iter().zip(profiles).filter(move |(held, profile)| test(held, profile)).map(|(held, _)| held)
    };
    // A metric that was never measured is often NaN, and the best loss starts at infinity.
    fn is_bookkeeping((item, _): &Held) -> bool {
        item.incidental || is_training_state(item) && !is_optimizer_state(item)
    }
    // Older releases stored their masks under the name `bias`.
    fn is_learned((item, tensor): &Held) -> bool {
        let last = names::last_segment(&item.name);
        last.contains("weight") || last.ends_with("_proj") || last == "bias" && tensor.shape().len() == 1
    }
    let is_zero_matrix = |(item, tensor): &Held, profile: &Profile| {
        let is_matrix =
            tensor.shape().iter().filter(|&&length| length > 1).count() >= 2 && tensor.dtype.float().is_some();
        is_matrix && profile.zeros > 0 && profile.zeros == tensor.elements() && !is_training_state(item)
    };
    [
        about(with(|held, profile| profile.nans > 0 && !is_bookkeeping(held)), |names| {
            Finding::broken(
                Code::Nan,
                format!(
                    "{names}: holds NaN. Training diverged or a cast overflowed; go back to an earlier checkpoint."
                ),
            )
        }),
        about(with(|held, profile| profile.infinities > 0 && is_learned(held) && !is_bookkeeping(held)), |names| {
            Finding::broken(
                Code::Infinity,
                format!("{names}: holds infinity. A cast overflowed; keep it in a wider dtype."),
            )
        }),
        about(with(|held, profile| profile.infinities > 0 && !is_learned(held) && !is_bookkeeping(held)), |names| {
            Finding::warning(Code::Infinity, format!("{names}: holds infinity, as a mask or a bound may."))
        }),
        about(with(is_zero_matrix), |names| {
            Finding::warning(Code::Zeros, format!("{names}: all zeros, as if never trained or never filled in."))
        }),
    ]
    .into_iter()
    .flatten()
}
