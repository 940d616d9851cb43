//! Checks a GGUF model's metadata against itself and its tensors.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_tensor::model::{Datum, Metadata, Model};

use super::metadata::{self, ARCHITECTURE};
use super::vocabulary::{SCORES, TOKENS, TYPES};
use super::{Architecture, EMBEDDING};
use crate::report::Finding;

pub fn check(model: &Model) -> Vec<Finding> {
    let Some(metadata) = model.metadata.as_deref() else { return Vec::new() };
    let mut problems = of_lists(metadata);
    let mut unloadable = None;
    if Architecture::of(metadata, None).is_some()
        && metadata.get("general.type").and_then(Datum::text).is_none_or(|it| it == "model")
    {
        problems.extend(of_layers(model, metadata).into_iter().chain(of_shapes(model, metadata)));
        let lacks_embedding = model.tensors().all(|(name, _)| name != EMBEDDING);
        let keys = metadata::unstated_sizes(metadata);
        // Without any size keys, the file is only a container of tensors and not a whole model.
        let is_container = keys.iter().any(|key| key.ends_with(".block_count"));
        problems.extend((lacks_embedding && !is_container).then(|| format!("it lacks {EMBEDDING}")));
        unloadable = (!keys.is_empty()).then(|| format!("it has no {}, which llama.cpp needs", keys.join(", ")));
    }
    let file = &metadata.file;
    let broken = |problem| Finding::broken(Code::GgufMetadata, format!("{file}: {problem}. Convert the model again."));
    let unnamed = metadata.architecture().is_none().then(|| format!("it has no {ARCHITECTURE}, which llama.cpp needs"));
    let doubts = unnamed
        .into_iter()
        .chain(unloadable)
        .chain(stray_ids(metadata))
        .chain(super::pre_tokenizer_problem(metadata).map(|(_, problem)| problem));
    let warning = |problem| Finding::warning(Code::GgufMetadata, format!("{file}: {problem}."));
    problems.into_iter().map(broken).chain(doubts.map(warning)).collect()
}

fn length(metadata: &Metadata, key: &str) -> Option<u64> {
    Some(metadata.get(key)?.list()?.len() as u64)
}

fn of_lists(metadata: &Metadata) -> Vec<String> {
    let uneven = |key| {
        let (items, tokens) = (length(metadata, key)?, length(metadata, TOKENS)?);
        (items != tokens).then(|| format!("{key} has {items} items for {tokens} tokens"))
    };
    [SCORES, TYPES].into_iter().filter_map(uneven).collect()
}

/// Out-of-range token ids, which llama.cpp ignores with a warning.
fn stray_ids(metadata: &Metadata) -> impl Iterator<Item = String> {
    let ids = metadata.values.iter().filter(|(key, _)| key.starts_with("tokenizer.") && key.ends_with("_token_id"));
    ids.filter_map(|(key, id)| {
        let (id, tokens) = (id.count()?, length(metadata, TOKENS)?);
        // `u32::MAX` means no token.
        (id >= tokens && id != u64::from(u32::MAX))
            .then(|| format!("{key} is {id}, but there are only {tokens} tokens"))
    })
}

/// In every known architecture, all layers hold the same tensors.
fn of_layers(model: &Model, metadata: &Metadata) -> Vec<String> {
    let mut layers: BTreeMap<u64, BTreeSet<&str>> = BTreeMap::new();
    for (number, part) in model.tensors().filter_map(|(name, _)| name.strip_prefix("blk.")?.split_once('.')) {
        number.parse().into_iter().for_each(|number| _ = layers.entry(number).or_default().insert(part));
    }
    let key = format!("{}.block_count", metadata.architecture().unwrap_or_default());
    let count = metadata.get(&key).and_then(Datum::count);
    if let Some(count) = count.filter(|&count| layers.len() as u64 != count || !layers.keys().copied().eq(0..count)) {
        let held = layers.keys().map(|number| format!("blk.{number}")).collect_vec();
        let held = if held.is_empty() { "none".to_owned() } else { names::fold(held.iter().map(String::as_str)) };
        return vec![format!("{key} is {count}, but the layers that it holds are {held}")];
    }
    // The converter fuses Q, K and V layer by layer.
    let is_optional = |part: &str| ["attn_q.", "attn_k.", "attn_v.", "attn_qkv."].iter().any(|it| part.starts_with(it));
    let is_fused = layers.values().flatten().any(|part| part.starts_with("attn_qkv."));
    let holders = layers.values().flatten().filter(|part| !(is_fused && is_optional(part))).counts();
    let lost = holders.into_iter().sorted().filter(|(_, count)| *count < layers.len()).take(MOST_LISTED);
    let lost = lost.filter_map(|(part, _)| Some((layers.iter().find(|(_, parts)| !parts.contains(*part))?.0, part)));
    lost.map(|(number, part)| format!("it lacks blk.{number}.{part}, which other layers have")).collect()
}

const MOST_LISTED: usize = 10;

fn of_shapes(model: &Model, metadata: &Metadata) -> Vec<String> {
    let facts = metadata::facts(metadata);
    let size = |key: &str| facts.get(key)?.values.last()?.as_u64();
    let product = |heads, width| size(heads)?.checked_mul(size(width)?);
    // A tensor, an axis counted from the last, and what sets its length.
    let sizes = [
        (EMBEDDING, 0, "embedding_length", size("embedding_length")),
        (EMBEDDING, 1, "the number of tokens", length(metadata, TOKENS)),
        (
            "blk.0.attn_q.weight",
            1,
            "head_count times key_length",
            product("attention.head_count", "attention.key_length"),
        ),
        (
            "blk.0.attn_k.weight",
            1,
            "head_count_kv times key_length",
            product("attention.head_count_kv", "attention.key_length"),
        ),
        ("blk.0.ffn_down.weight", 0, "feed_forward_length", size("feed_forward_length")),
        ("blk.0.ffn_down_exps.weight", 2, "expert_count", size("expert_count")),
    ];
    let tensor = |wanted: &str| model.tensors().find(|(name, _)| *name == wanted).map(|(_, tensor)| tensor);
    let misfits = sizes.into_iter().filter_map(|(name, axis, what, size)| {
        let (shape, size) = (tensor(name).filter(|tensor| tensor.is_readable())?.shape(), size?);
        (*shape.iter().rev().nth(axis).unwrap_or(&1) != size)
            .then(|| format!("{name} is {shape:?}, but {what} is {size}"))
    });
    misfits.collect()
}
