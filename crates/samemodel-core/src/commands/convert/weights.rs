//! Decides which tensors are written, and under which names.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Item, Model};

use super::writer::Named;
use crate::commands::comparer::Comparer;
use crate::judge::soundness;
use crate::loaders::{Clues, Megatron};
use crate::package::Package;
use crate::pairing::{is_averaged, is_training_state};

/// The weights, each with its name below their container.
fn weights<'m>(model: &'m Model, key: Option<&str>) -> Vec<(&'m str, &'m Item)> {
    let key = key.unwrap_or_default().trim_end_matches('.');
    let items = model.items.iter().filter(|item| !item.incidental && names::below(&item.name, key).is_some());
    let tensors = items.clone().filter(|item| item.tensor().is_some());
    let is_flat = items
        .clone()
        .all(|it| it.tensor().is_some() && it.key_start <= key.len() + 1 || it.name.contains("_extra_state"));
    let containers =
        tensors.clone().filter(|item| !is_training_state(item)).map(Item::container).unique().collect_vec();
    let shared = |one: &'m str, other: &'m str| {
        let ends = one.match_indices('.').map(|(dot, _)| dot).chain([one.len()]);
        ends.map(|end| &one[..end]).rfind(|path| other == *path || names::below(other, path).is_some()).unwrap_or("")
    };
    let path = match containers.iter().filter(|it| it.len() > key.len() && is_averaged(&it[key.len()..])).exactly_one()
    {
        _ if is_flat => key,
        Ok(averaged) => *averaged,
        Err(_) => containers.iter().copied().reduce(shared).filter(|path| path.len() > key.len()).unwrap_or(key),
    };
    // Within a state dict, even a counter belongs to the model.
    let is_member = |item: &Item| is_flat || !path.is_empty() && item.container() == path;
    let chosen = tensors.filter(|item| is_member(item) || !is_training_state(item));
    chosen.filter_map(|item| Some((names::below(&item.name, path)?, item))).collect()
}

/// A comparison with the output cannot see damage that was copied into it.
pub fn require_intact(source: &Package, key: Option<&str>, meter: &Meter) -> Result<()> {
    if !source.may_be_state_dict() && source.records.is_empty() {
        return Ok(());
    }
    let chosen = Model::of(weights(&source.model, key).into_iter().map(|(_, item)| item.clone()).collect());
    let address = |record: &Bytes| Arc::as_ptr(record).cast::<()>();
    let storages =
        |model: &Model| model.tensors().filter_map(|(_, it)| it.storage()).map(address).collect::<HashSet<_>>();
    let left_out = &storages(&source.model) - &storages(&chosen);
    let records = source.records.iter().filter(|record| !left_out.contains(&address(record))).cloned().collect_vec();
    let damage = soundness::examine(&chosen, &records, meter)?.into_iter().find(|it| it.code == Code::Checksum);
    damage.map_or(Ok(()), |finding| Err(Fault::broken(finding.code, finding.message)))
}

pub fn choose(source: &mut Package, comparer: &Comparer, is_one_file: bool) -> Result<Vec<Named>> {
    let (root, key) = (source.layout.as_ref().map(|it| &it.components[0]), comparer.options.source_key.as_deref());
    let config = root.and_then(|root| root.config.as_ref());
    if config.is_some() && !is_one_file && !comparer.has_rules_for(&source.model) {
        let rows = config.and_then(|config| config.value("vocab_size")?.as_u64());
        Megatron::of(&source.model, config).map(|it| it.translate(&mut source.model, rows)).transpose()?;
    }
    let spelled = weights(&source.model, key).into_iter().filter_map(|(name, item)| {
        let own = if names::sure_wrapper(name).is_some() { names::unwrapped(name) } else { name.into() };
        let other = if comparer.rules.applies_to(name) { name } else { &item.name };
        // Merging an adapter widens.
        let dtype = item.adjustment.as_ref().map_or(item.tensor()?.dtype, |it| it.original.dtype);
        let dtype = if comparer.options.allow_cast { item.tensor()?.dtype } else { dtype };
        Some(([own.into_owned(), other.to_owned()], item.tensor()?.cast(dtype)?))
    });
    let loading = match root.zip(config).filter(|_| !comparer.rules.rules.is_empty()) {
        Some((root, config)) => {
            let loader = Clues { files: &[], config: Some(config), is_stage: false }.loader();
            loader.loading(config, &Model::default(), &root.folder)?
        }
        None => None,
    };
    let tensors = comparer.rules.make(&spelled.collect_vec(), |name| loading.as_ref()?.class.shape(name))?;
    if let Some((name, reason)) = tensors.iter().find_map(|(name, tensor)| Some((name, tensor.why_unread()?))) {
        return Err(Fault::error(Code::Unread, format!("{name} cannot be written, because {reason}.")));
    }
    if let Some(name) = tensors.iter().map(|(name, _)| name).duplicates().next() {
        return Err(Fault::error(
            Code::BadRule,
            format!("Two tensors would be written as {name}. Rename one with --rules."),
        ));
    }
    if tensors.is_empty() {
        let place = key.map(|key| format!(" under `{key}`")).unwrap_or_default();
        return Err(Fault::error(Code::NoWeights, format!("The source holds no weights{place}.")));
    }
    Ok(tensors)
}

/// What a loader reads from the files of the component at `prefix`, which hold `tensors`.
pub fn metadata(model: &Model, prefix: &str, tensors: &[Named]) -> BTreeMap<String, String> {
    let own = |name: &String| name.strip_prefix(prefix).map(str::to_owned);
    let settings = model.settings.iter().filter_map(|(key, value)| Some((own(key)?, value.clone())));
    let ties = model.declared_ties.iter().filter_map(|tie| own(&tie.dropped).zip(own(&tie.kept)));
    let ties = ties.filter(|(_, kept)| tensors.iter().any(|(name, _)| name == kept));
    settings.chain(ties).chain([("format".to_owned(), "pt".to_owned())]).collect()
}
