//! Merges a LoRA adapter into the source as PEFT does: W + scale · BA.

mod config;
mod experts;

use config::Config;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Adjustment, Dtype, Item, LowRankUpdate, Model, Tensor, Value};

use crate::loaders::Class;
use crate::mapping;
use crate::report::Step;

/// An adapter on one of two tied weights changes only that one, so the base gets a separate head. `restored` are the
/// names that its loader restores from a tie. Returns whether the export has turned the tie off.
pub fn untie<'a>(
    base: &mut Model,
    restored: impl Iterator<Item = &'a str>,
    adapter: &Model,
    export: &'a Model,
) -> bool {
    let is_end = |name: &str| names::is_head(name) || names::is_embedding(name);
    let changes_an_end = adapter.tensors().any(|(name, _)| is_end(&target_of(name)));
    let head = export.tensors().map(|(name, _)| name).chain(restored).find(|name| names::is_head(name));
    let embedding = base.tensors().find(|(name, _)| names::is_embedding(name)).map(|(_, tensor)| tensor.clone());
    let is_tied = base.head_ties.iter().any(|flag| flag.tied);
    let Some(embedding) = embedding.filter(|_| is_tied && changes_an_end) else { return false };
    if !base.tensors().any(|(name, _)| names::is_head(name)) {
        base.items.extend(head.map(|head| Item::new(head.to_owned(), Value::Tensor(embedding))));
    }
    export.head_ties.iter().any(|flag| !flag.tied)
}

/// The name in the base model of the tensor that an adapter's tensor changes or replaces.
fn target_of(name: &str) -> String {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    match name.rsplit_once(".lora_") {
        Some((module, _)) => format!("{}.weight", module.replace(".base_layer", "")),
        None => name.replace(".base_layer.", ".").replace(".modules_to_save.", "."),
    }
}

/// With `cast_to`, each merged tensor may also have been rounded to its dtype in that model.
pub fn merge(
    base: &mut Model,
    class: Option<&Class>,
    adapter: &Model,
    folder: &Folder,
    cast_to: Option<&Model>,
) -> Result<()> {
    let config = Config::read(folder)?;
    let parts: HashMap<_, _> = adapter.tensors().collect();
    if parts.is_empty() {
        return Err(Fault::error(
            Code::Adapter,
            format!("{} holds no adapter weights. Save the adapter again.", folder.name()),
        ));
    }
    class.inspect(|class| load_targets(base, class, adapter));
    let places: HashMap<_, _> = base.items.iter().enumerate().map(|(at, item)| (item.name.clone(), at)).collect();
    let formats = cast_to
        .into_iter()
        .flat_map(Model::tensors)
        .filter_map(|(name, tensor)| Some((name.to_owned(), tensor.dtype.float()?)));
    let formats: HashMap<_, _> = formats.collect();
    // With `bias="all"`, PEFT also saves the bias of a module that a trained copy has replaced.
    for (name, tensor) in adapter.tensors().filter(|(name, _)| !name.contains(".original_module.")) {
        let target = target_of(name);
        let place = find(&places, &target);
        let Some((module, factor)) = name.rsplit_once(".lora_") else {
            // A module to save, a trained bias, or a copy of a resized embedding.
            match place {
                Some(at) if base.items[at].adjustment.is_some() => {}
                Some(at) => replace(&mut base.items[at], tensor),
                None => base.items.push(Item::new(target, Value::Tensor(tensor.clone()))),
            }
            continue;
        };
        let part = |factor: String| {
            let lost = || Fault::damaged(&folder.name(), format_args!("{name} has no lora_{factor} beside it"));
            parts.get(&*format!("{module}.lora_{factor}")).copied().ok_or_else(lost)
        };
        let up = match factor {
            "A.weight" | "embedding_A" => part(factor.replace('A', "B"))?,
            "B.weight" | "embedding_B" => {
                part(factor.replace('B', "A"))?;
                continue;
            }
            "magnitude_vector" if config.json["use_dora"] == true => {
                part("A.weight".to_owned()).map_err(|_| config.refusal("it uses DoRA on an embedding"))?;
                continue;
            }
            _ => return Err(config.refusal(&format!("it holds {name}, which is no part of plain LoRA"))),
        };
        let misfit = |why: &str| {
            let advice = "Check that the source is this adapter's base model";
            Fault::error(Code::Adapter, format!("The adapter changes {target}, but {why}. {advice}."))
        };
        let cast_to = find(&formats, &target).or_else(|| formats.values().copied().all_equal_value().ok());
        let (place, (merged, slack)) = match place {
            Some(place) => {
                let weight = base.items[place].tensor().ok_or_else(|| misfit("in the source that is not a tensor"))?;
                let is_transposed = factor == "embedding_A" || config.json["fan_in_fan_out"] == true;
                let rank = tensor.shape().first().copied().unwrap_or_default();
                let scale = config.scale(target.trim_end_matches(".weight"), rank)?;
                let update = LowRankUpdate::new(weight, up, tensor, scale, is_transposed, cast_to);
                let merged = match config.json["use_dora"] == true {
                    true => {
                        let magnitude = part("magnitude_vector".to_owned())?;
                        update.and_then(|update| update.with_magnitude(magnitude))
                    }
                    false => update.map(LowRankUpdate::into_tensors),
                };
                (place, merged.ok_or_else(|| misfit("their shapes or dtypes do not fit"))?)
            }
            None => experts::merge(base, &target, [up, tensor], adapter, &config, cast_to)?
                .ok_or_else(|| misfit("the source has no such tensor"))?,
        };
        let item = &mut base.items[place];
        let weight = item.tensor().unwrap_or(&merged).clone();
        item.value = Value::Tensor(merged);
        item.adjustment = Some(Box::new(Adjustment { step: Step::Adapter, slack, original: weight }));
    }
    Ok(())
}

/// An adapter uses in-memory module names, so the targeted base tensors are converted to their in-memory names and
/// layouts.
fn load_targets(base: &mut Model, class: &Class, adapter: &Model) {
    let module = |name: &str| name.rsplit_once('.').map_or("", |(module, _)| module).to_owned();
    let modules: HashSet<_> = adapter.tensors().map(|(name, _)| module(&target_of(name))).collect();
    let (stored, tensors): (Vec<_>, Vec<_>) = base.tensors().map(|(name, it)| ((name, it.shape()), it)).unzip();
    let (mut replaced, mut loaded) = (HashSet::default(), Vec::new());
    for group in class.convert(&stored).groups {
        let is_wanted = group.is_converted && group.targets.iter().any(|target| modules.contains(&module(target)));
        let lists = group.stored.iter().map(|list| list.iter().map(|&at| tensors[at].clone()).collect());
        if let Some(Ok(made)) = group.ops.as_ref().filter(|_| is_wanted).map(|ops| mapping::apply(ops, lists.collect()))
        {
            replaced.extend(group.stored.iter().flatten().map(|&at| stored[at].0.to_owned()));
            loaded.extend(
                group.targets.into_iter().zip(made.concat()).map(|(name, it)| Item::new(name, Value::Tensor(it))),
            );
        }
    }
    base.items.retain(|item| !replaced.contains(&item.name));
    base.items.extend(loaded);
}

/// A base that was saved without its head lacks the first segment of each name.
fn find<T: Copy>(places: &HashMap<String, T>, name: &str) -> Option<T> {
    let shortened = name.split_once('.').map(|(_, rest)| rest).filter(|rest| rest.contains('.'));
    places.get(name).or_else(|| places.get(shortened?)).copied()
}

/// PEFT loads a saved module into the base's dtype.
fn replace(item: &mut Item, replacement: &Tensor) {
    let original = item.tensor().unwrap_or(replacement).clone();
    let value = replacement.cast(original.dtype).unwrap_or_else(|| replacement.clone());
    let slack = Tensor::zeros(Dtype::F64, value.shape().into());
    item.adjustment =
        (original.shape() == value.shape()).then(|| Box::new(Adjustment { step: Step::Adapter, slack, original }));
    item.value = Value::Tensor(value);
}
