//! Megatron: a folder for each tensor- and pipeline-parallel rank, or one `torch.distributed.checkpoint`.

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::{limits, names};
use samemodel_tensor::model::{DeclaredTie, Item, Model, Plain, Settings, Tensor, Value};

use super::{Split, State, join, join_parts};
use crate::shards::{self, contradiction, count_at};
use crate::{FolderFormat, MayVary, Parsed, Role, distributed, in_order, open_ranks};

pub(crate) const FORMAT: FolderFormat = FolderFormat {
    name: "megatron",
    role: |name| match name {
        TRACKER | COMMON => Some(Role::Entry),
        _ => (name.starts_with("mp_rank_") && name.ends_with('/')).then_some(Role::Share),
    },
    // Megatron-DeepSpeed and others keep the tracker beside folders of their own.
    is_entry: |file, folder| {
        let iteration = if file.name().ends_with(COMMON) { Ok(folder.clone()) } else { tracked(file, folder) };
        let listing = iteration.and_then(|iteration| iteration.list()).unwrap_or_default();
        Ok(listing.iter().any(|it| it.name.starts_with("mp_rank_") && it.is_folder || it.name.ends_with(".distcp")))
    },
    read: |folder, names, may_vary| {
        let tracker = (names[0] == TRACKER).then(|| folder.open(TRACKER)).transpose()?;
        let iteration = tracker.as_ref().map(|tracker| tracked(tracker, folder)).transpose()?;
        let mut parsed = read_iteration(iteration.as_ref().unwrap_or(folder), may_vary)?;
        parsed.side_files.splice(..0, tracker);
        Ok(parsed)
    },
    owns_subfolders: true,
    holds_all_state: false,
};

/// The label of [`settings`] among a model's.
pub const ARGS: &str = "Megatron args";
pub const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub const HEAD: &str = "output_layer.weight";
const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// Holds the arguments, beside the files of a distributed checkpoint.
const COMMON: &str = "common.pt";
/// The arguments that decide what the weights compute.
const OF_THE_MODEL: &str = "num_layers vocab_size hidden_size num_attention_heads group_query_attention num_query_groups \
    kv_channels normalization norm_epsilon layernorm_epsilon apply_layernorm_1p layernorm_zero_centered_gamma swiglu \
    squared_relu position_embedding_type rotary_base rotary_percent rotary_interleaved use_rope_scaling \
    rope_scaling_factor apply_residual_connection_post_layernorm moe_router_topk";

/// From a model that holds the trainer's `args`.
pub fn settings(model: &Model) -> Settings {
    let setting = |item: &Item| match &item.value {
        Value::Plain(Plain::None) | Value::Tensor(_) => None,
        Value::Plain(plain) => Some((item.key().to_owned(), plain.to_string())),
    };
    let is_wanted = |item: &&Item| item.container() == "args" && OF_THE_MODEL.split_whitespace().contains(item.key());
    model.items.iter().filter(is_wanted).filter_map(setting).collect()
}

fn tracked(tracker: &Bytes, folder: &Folder) -> Result<Folder> {
    let text = tracker.read_text()?;
    folder.subfolder(&text.trim().parse::<u64>().map_or_else(|_| text.trim().to_owned(), |it| format!("iter_{it:07}")))
}

fn read_iteration(folder: &Folder, may_vary: MayVary) -> Result<Parsed> {
    let (name, listing) = (folder.name(), folder.list()?);
    let (mut parsed, common) = match listing.iter().find(|it| it.is_folder && it.name.starts_with("mp_rank_")) {
        Some(first) => read_ranks(folder, &first.name)?,
        None => {
            let names = listing.into_iter().map(|it| it.name).filter(|it| (distributed::FORMAT.role)(it).is_some());
            let mut parsed = (distributed::FORMAT.read)(folder, &names.collect_vec(), may_vary)?;
            let is_state =
                |name: &str| ["optimizer.", "chained_", "rng_state", "rerun_"].iter().any(|it| name.starts_with(it));
            parsed.model.items.retain(|item| item.tensor().is_some() && is_weight(&item.name) && !is_state(&item.name));
            let common = folder.open_if_present(COMMON)?;
            parsed.side_files.extend(common.clone());
            (parsed, common.as_ref().map(crate::read).transpose()?.map(|it| it.model).unwrap_or_default())
        }
    };
    let model = &mut parsed.model;
    model.framework_settings.insert(ARGS.to_owned(), settings(&common));
    if count_at(&common, "args.untie_embeddings_and_output_weights") == Some(0) {
        // The last stage of a pipeline keeps a copy of the embedding.
        if let Some(head) = model.items.iter().position(|item| item.name == HEAD)
            && let Some(embedding) = model.items.iter().position(|item| item.name == EMBEDDING)
        {
            let copies = [embedding, head].iter().filter_map(|&at| model.items[at].tensor()).cloned().collect_vec();
            model.items[embedding].value = Value::Tensor(join_parts(&name, EMBEDDING, &copies, Split::Replicated)?);
            model.items.remove(head);
        }
        model.declared_ties.push(DeclaredTie { dropped: HEAD.to_owned(), kept: EMBEDDING.to_owned() });
    }
    parsed.notes.push(shards::training_state_unread(folder));
    Ok(Parsed { format: FORMAT.name, ..parsed })
}

/// Transformer Engine keeps the statistics of FP8 training there.
pub fn is_weight(name: &str) -> bool {
    !name.contains("._extra_state")
}

/// The weights, and all that the first rank saved.
fn read_ranks(folder: &Folder, first: &str) -> Result<(Parsed, Model)> {
    let name = folder.name();
    let unsupported = |what: &str| Fault::unsupported(&name, format_args!("{what}. Give merged weights."));
    // NeMo calls it otherwise, and saves no arguments.
    let common = folder.open_if_present(&format!("{first}/model_optim_rng.pt"))?;
    let common = common.ok_or_else(|| unsupported("ranks without a model_optim_rng.pt are not read"))?;
    let common = crate::read(&common)?.model;
    let size = |kind: &str| count_at(&common, &format!("args.{kind}_model_parallel_size"));
    let (Some(width @ 1..), depth @ 1.., 1) =
        (size("tensor"), size("pipeline").unwrap_or(1), size("expert").unwrap_or(1))
    else {
        return Err(unsupported("ranks are read only with their args, and without expert parallelism"));
    };
    limits::RANKS.check(&name, width.saturating_mul(depth))?;
    let path = |(stage, rank)| match depth {
        1 => format!("mp_rank_{rank:02}/model_optim_rng.pt"),
        _ => format!("mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt"),
    };
    let files = open_ranks(folder, &(0..depth).cartesian_product(0..width).map(path).collect_vec())?;
    let ranks = in_order(&files, |file| {
        let mut model = crate::read(file)?.model;
        if count_at(&model, "iteration") != count_at(&common, "iteration") {
            return Err(contradiction(&name, "its ranks are at different steps"));
        }
        model.items.retain(|item| item.name.starts_with("model") && is_weight(&item.name));
        Ok(model)
    })?;

    // With virtual stages, the layers go through all stages once for each of `model0`, `model1` and so on.
    let chunks = ranks[0].tensors().filter_map(|(name, _)| name.split('.').next()).unique();
    let (mut items, mut layers) = (Vec::new(), 0u64);
    for (chunk, stage) in chunks.collect_vec().into_iter().cartesian_product(ranks.chunks(width as usize)) {
        let states = stage.iter().map(|rank| state_of(rank, chunk)).collect_vec();
        let before = layers;
        for (name, tensor) in join(&name, &states, |name| split_of(name, &states[0]))? {
            let renumbered = layer_of(name).map(|(start, number, end)| {
                let number = before.saturating_add(number);
                layers = layers.max(number.saturating_add(1));
                format!("{start}layers.{number}.{end}")
            });
            items.push(Item::new(renumbered.unwrap_or_else(|| name.to_owned()), Value::Tensor(tensor)));
        }
    }
    let stacks = items.iter().filter_map(|item| Some(layer_of(&item.name)?.0)).unique().count();
    if depth > 1 && stacks > 1 {
        return Err(unsupported("a pipeline with several stacks of layers is not read"));
    }
    if let Some(stated) = count_at(&common, "args.num_layers").filter(|&stated| stacks == 1 && stated != layers) {
        let message = format!("The ranks in {name} hold {layers} layers, but num_layers is {stated}. Copy it again.");
        return Err(Fault::broken(Code::LostShard, message));
    }
    let records = ranks.iter().flat_map(Model::tensors).filter_map(|(_, tensor)| shards::record(tensor)).collect();
    let parsed = Parsed::new(FORMAT.name, Model { hides_ties: true, ..Model::of(items) });
    Ok((Parsed { records, side_files: files, ..parsed }.finished(&name, 0)?, common))
}

fn state_of<'m>(rank: &'m Model, chunk: &str) -> State<'m> {
    rank.tensors().filter_map(|(name, tensor)| Some((names::below(name, chunk)?, tensor))).collect()
}

/// What comes before `layers.`, the layer's number, and what follows it.
pub fn layer_of(name: &str) -> Option<(&str, u64, &str)> {
    let (start, rest) = name.split_once("layers.")?;
    let (number, end) = rest.split_once('.')?;
    Some((start, number.parse().ok()?, end))
}

fn split_of(name: &str, rank: &State) -> Split {
    let shape = |wanted: &str| rank.iter().find(|(it, _)| *it == wanted).map(|(_, tensor)| Tensor::shape(tensor));
    let Some((module, kind)) = name.rsplit_once('.') else { return Split::Unknown };
    let last = names::last_segment(module);
    match (last, kind) {
        // Experts may have a tensor parallelism of their own.
        _ if module.contains("experts") => Split::Unknown,
        (_, "layer_norm_weight" | "layer_norm_bias") | ("position_embeddings" | "router", _) => Split::Replicated,
        _ if last.ends_with("norm") => Split::Replicated,
        ("linear_proj" | "linear_fc2" | "dense" | "dense_4h_to_h", "bias") if module.contains("layers.") => {
            Split::Replicated
        }
        ("linear_proj" | "linear_fc2" | "dense" | "dense_4h_to_h", "weight") if module.contains("layers.") => {
            Split::Along(1)
        }
        ("word_embeddings" | "word_embeddings_for_head" | "output_layer", _) => Split::Along(0),
        ("linear_qkv" | "query_key_value", "weight" | "bias") => Split::Along(0),
        ("linear_fc1" | "dense_h_to_4h", "weight" | "bias") => {
            let second = module.replace("linear_fc1", "linear_fc2").replace("dense_h_to_4h", "dense_4h_to_h");
            match (shape(name), shape(&format!("{second}.weight"))) {
                (Some([rows, ..]), Some([_, columns])) if rows == columns => Split::Along(0),
                (Some([rows, ..]), Some([_, columns])) if *rows == 2 * columns => Split::Gated,
                _ => Split::Unknown,
            }
        }
        _ => Split::Unknown,
    }
}
