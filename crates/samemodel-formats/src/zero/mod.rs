//! DeepSpeed ZeRO: the weights are flat f32 partitions in the ranks' optimizer files, as `zero_to_fp32.py` reads them.

mod weights;

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::{limits, names};
use samemodel_tensor::model::{Item, Model, Region, Tensor, Value};
use weights::{Weights, shapes_by_group};

use crate::shards::{self, contradiction, count_at, count_of};
use crate::{FolderFormat, Parsed, Role, in_order, open_ranks};

pub(crate) const FORMAT: FolderFormat = FolderFormat {
    name: "deepspeed-zero",
    role: |name| match name {
        LATEST => Some(Role::Entry),
        _ => (is_of_zero(name) || name.starts_with("mp_rank_") && name.ends_with(MODEL)).then_some(Role::Share),
    },
    // Other trainers keep a `latest` too.
    is_entry: |file, folder| {
        let listing = tagged(file, folder).and_then(|step| step.list());
        Ok(listing.is_ok_and(|listing| listing.iter().any(|it| is_of_zero(&it.name))))
    },
    read: |folder, names, _| {
        let latest = (names[0] == LATEST).then(|| folder.open(LATEST)).transpose()?;
        let step = latest.as_ref().filter(|_| names.len() == 1).map(|latest| tagged(latest, folder)).transpose()?;
        let mut parsed = read_step(step.as_ref().unwrap_or(folder))?;
        parsed.side_files.splice(..0, latest);
        Ok(parsed)
    },
    owns_subfolders: true,
    holds_all_state: false,
};

const LATEST: &str = "latest";
const MODEL: &str = "_model_states.pt";
const OPTIMIZER: &str = "_mp_rank_00_optim_states.pt";

fn is_of_zero(name: &str) -> bool {
    name.contains("zero_pp_rank_") && name.ends_with("_states.pt")
}

fn tagged(latest: &Bytes, folder: &Folder) -> Result<Folder> {
    folder.subfolder(latest.read_text()?.trim())
}

fn read_step(folder: &Folder) -> Result<Parsed> {
    let (name, listing) = (folder.name(), folder.list()?);
    let unsupported = |what: &str| Fault::unsupported(&name, format_args!("{what}. Give consolidated weights."));
    let is_split = |file: &str| {
        let is_of_a_slice = file.contains("mp_rank_") && !file.contains("mp_rank_00_");
        file.ends_with("_states.pt") && (is_of_a_slice || file.contains("expert_") || file.starts_with("layer_"))
    };
    if listing.iter().any(|it| is_split(&it.name)) {
        return Err(unsupported("DeepSpeed's tensor, pipeline and expert parallelism are not read"));
    }
    let saved = listing.iter().filter(|it| it.name.ends_with(OPTIMIZER) && is_of_zero(&it.name)).collect_vec();
    let Some(first) = saved.first().map(|it| &it.name) else { return read_unpartitioned(folder) };
    let first_file = crate::read(&folder.open(first)?)?.model;
    let about = |key: &str| first_file.items.iter().filter(starts_with(format!("optimizer_state_dict.{key}")));
    let (stage, ranks) = (about("zero_stage").find_map(count_of), about("partition_count").filter_map(count_of).max());
    let (Some(stage @ 1..=3), Some(ranks @ 1..)) = (stage, ranks) else {
        return Err(unsupported("this kind of DeepSpeed ZeRO checkpoint is not read"));
    };
    limits::RANKS.check(&name, ranks)?;
    if saved.len() as u64 > ranks {
        return Err(contradiction(&name, format_args!("it has {} optimizer files for {ranks} ranks", saved.len())));
    }
    let precision = first.split_once("zero_pp_rank_").map_or("", |(precision, _)| precision);
    let optimizers = (0..ranks).map(|rank| format!("{precision}zero_pp_rank_{rank}{OPTIMIZER}"));
    let modules = match stage {
        3 => (0..ranks).map(|rank| format!("zero_pp_rank_{rank}_mp_rank_00{MODEL}")).collect(),
        _ => vec![format!("mp_rank_00{MODEL}")],
    };
    let files = open_ranks(folder, &optimizers.chain(modules).collect_vec())?;
    let (optimizers, modules) = files.split_at(ranks as usize);
    let module = crate::read(&modules[0])?.model;
    if count_at(&module, "mp_world_size").is_some_and(|size| size > 1) {
        return Err(unsupported("DeepSpeed's tensor, pipeline and expert parallelism are not read"));
    }
    let partitions = in_order(optimizers, |file| Partitions::read(file, stage))?;
    if !partitions.iter().filter_map(|rank| rank.step.as_ref()).all_equal() {
        return Err(contradiction(&name, "its ranks are at different steps"));
    }

    let mut weights = Weights { folder: &name, items: Vec::new(), records: Vec::new() };
    weights.records.extend(partitions.iter().flat_map(|rank| &rank.groups).filter_map(shards::record));
    let groups = shapes_by_group(&module, &name)?;
    if stage == 3 {
        weights.add_slices(groups.into_iter().flatten(), &partitions)?;
    } else {
        weights.add_partitions(groups, &partitions, &first_file)?;
    }
    weights.add_frozen(&module, modules, stage)?;
    weights.add_the_rest(&module, stage);
    let Weights { items, records, .. } = weights;
    let notes = vec![shards::training_state_unread(folder)];
    Parsed { records, side_files: files, notes, ..Parsed::new(FORMAT.name, Model::of(items)) }.finished(&name, 0)
}

/// Without ZeRO, the one model file is a checkpoint like any other.
fn read_unpartitioned(folder: &Folder) -> Result<Parsed> {
    let lost = || shards::lost_rank(folder, &[format!("*zero_pp_rank_0{OPTIMIZER}")]);
    let file = folder.open_if_present(&format!("mp_rank_00{MODEL}"))?.ok_or_else(lost)?;
    let parsed = crate::read(&file)?;
    if count_at(&parsed.model, "ds_config.zero_optimization.stage").is_some_and(|stage| stage > 0) {
        return Err(lost());
    }
    Ok(Parsed { side_files: vec![file], ..parsed })
}

fn starts_with(prefix: String) -> impl Fn(&&Item) -> bool {
    move |item| names::below(&item.name, &prefix).is_some() || item.name == prefix
}

/// What is kept of one rank's optimizer file.
struct Partitions {
    groups: Vec<Tensor>,
    /// The bytes of the optimizer's first step counter.
    step: Option<Vec<u8>>,
}

impl Partitions {
    fn read(file: &Bytes, stage: u64) -> Result<Self> {
        let model = crate::read(file)?.model;
        let key = if stage == 3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
        let groups = model.items.iter().filter(starts_with(format!("optimizer_state_dict.{key}")));
        // DeepSpeed sets attributes on these tensors.
        let groups = groups.filter(|item| !item.incidental);
        let groups = groups.map(|item| item.tensor().filter(|it| it.is_readable() && it.shape().len() == 1).cloned());
        let groups = groups.collect::<Option<Vec<_>>>().filter(|groups| !groups.is_empty());
        let groups =
            groups.ok_or_else(|| Fault::unsupported(file.name(), "it holds no flat partitions of weights."))?;
        let step = match model.items.iter().find(|item| item.name.ends_with(".state.0.step")).map(|item| &item.value) {
            Some(Value::Tensor(step)) if step.is_readable() && step.elements() == 1 => {
                Some(step.read_buffer(&Region::whole(step.shape()))?.to_vec())
            }
            Some(Value::Plain(step)) => Some(step.to_string().into()),
            _ => None,
        };
        Ok(Self { groups, step })
    }
}
