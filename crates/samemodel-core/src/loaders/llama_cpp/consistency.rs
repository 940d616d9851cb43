//! Finds what makes llama.cpp refuse or misload a GGUF model.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_tensor::model::{Datum, Metadata, Model};
use serde_json::Value;

use super::architecture::Architecture;
use super::loading::{LOADING, Loading};
use super::metadata::{self, ARCHITECTURE, KIND, PRE_TOKENIZER};
use super::vocabulary::{MERGES, SCORES, TOKENS, TYPES};
use super::{Kind, adapter, pre_tokenizer};
use crate::report::Finding;

/// llama.cpp's own limit.
const MOST_LAYERS: u64 = 512;
const MOST_LISTED: usize = 10;
/// The endings of the scales that llama.cpp looks for beside any weight.
const SCALES: [&str; 4] = [".scale", ".input_scale", ".k_scale", ".v_scale"];

/// The faults, and what leaves a doubt.
pub fn check(model: &Model) -> Vec<Finding> {
    let Some(metadata) = model.metadata.as_deref() else { return Vec::new() };
    let (file, name) = (&metadata.file, metadata.architecture().unwrap_or_default());
    let mut findings = faults(model);
    let mut doubts = stray_ids(metadata).chain(pre_tokenizer::doubt(metadata)).collect_vec();
    match Kind::of(metadata) {
        Kind::Container if name.is_empty() => doubts.push(format!("it has no {ARCHITECTURE}, which llama.cpp needs")),
        Kind::Container => doubts.push(format!("it has no {name}.block_count, so llama.cpp cannot run it")),
        Kind::Model | Kind::Projector if LOADING.row(name).is_none() => {
            let message = format!(
                "{file}: the architecture `{name}` is not known, so it was not checked whether llama.cpp finds all \
                 that it needs. Run it with `samemodel parity`."
            );
            findings.push(Finding::error(Code::UnknownArchitecture, message));
        }
        Kind::Model | Kind::Adapter | Kind::Projector => {}
    }
    findings.extend(doubts.into_iter().map(|doubt| Finding::warning(Code::GgufMetadata, format!("{file}: {doubt}."))));
    findings
}

pub fn faults(model: &Model) -> Vec<Finding> {
    let Some(metadata) = model.metadata.as_deref() else { return Vec::new() };
    let mut problems = of_lists(metadata);
    match (Kind::of(metadata), metadata.architecture()) {
        (Kind::Adapter, _) => problems.extend(adapter::faults(model, metadata)),
        (Kind::Model, None) => problems.push(format!("it has no {ARCHITECTURE}, which llama.cpp needs")),
        (Kind::Model, Some(name)) if let Some(loading) = LOADING.row(name) => {
            problems.extend(of_model(model, metadata, name, loading));
        }
        _ => {}
    }
    let broken = |problem| format!("{}: {problem}. Convert the model again.", metadata.file);
    problems.into_iter().map(|problem| Finding::broken(Code::GgufMetadata, broken(problem))).collect()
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

fn of_model(model: &Model, metadata: &Metadata, name: &str, loading: &Loading) -> Vec<String> {
    let text = |key| metadata.get(key).and_then(Datum::text);
    let of_tokenizer = match text(KIND) {
        Some("no_vocab" | "none") => &[][..],
        Some("gpt2") if text(PRE_TOKENIZER) != Some("kimi-k2") => &[TOKENS, MERGES],
        _ => &[KIND, TOKENS],
    };
    let keys = loading
        .needs
        .iter()
        .map(|key| key.strip_prefix('/').map_or_else(|| format!("{name}.{key}"), str::to_owned))
        .chain(of_tokenizer.iter().map(|&it| it.into()));
    let absent = keys.filter(|key| metadata.get(key).is_none()).join(", ");
    let mut problems =
        Vec::from_iter((!absent.is_empty()).then(|| format!("it has no {absent}, which llama.cpp needs")));

    let facts = metadata::facts(metadata);
    let value = |key: &str| match key {
        "tokens" => {
            length(metadata, TOKENS).or_else(|| metadata.get(&format!("{name}.vocab_size"))?.count()).map(Value::from)
        }
        _ => Some(facts.get(key)?.value().clone()),
    };
    let count = |key: &str| value(key)?.as_u64();
    problems.extend(of_experts(name, &count));
    let stated = |key: &str| metadata.get(&format!("{name}.{key}")).map(metadata::json_of);
    let refusals = Architecture::of(metadata, None).map(|it| it.refuses).unwrap_or_default().into_iter();
    let met = refusals.filter(|(_, condition)| condition.evaluate(&stated, &[]) == Some(true.into()));
    problems.extend(met.map(|(what, _)| format!("llama.cpp cannot run a {name} model {what}")));
    let is_texts = |key: &&str| metadata.get(key).is_none_or(|stated| stated.texts().is_some());
    problems
        .extend([TOKENS, MERGES].iter().filter(|key| !is_texts(key)).map(|key| format!("{key} is no list of texts")));
    match count("block_count") {
        Some(layers @ 1..=MOST_LAYERS) => {
            let layers = layers.max(count("decoder_block_count").unwrap_or(0).min(MOST_LAYERS));
            problems.extend(of_tensors(model, metadata, loading, layers, &value));
        }
        _ if let Some(stated) = metadata.get(&format!("{name}.block_count")) => {
            problems.push(format!("{name}.block_count is {stated}, but llama.cpp takes 1 to {MOST_LAYERS} layers"));
        }
        _ => {}
    }
    problems
}

fn of_experts(name: &str, count: &dyn Fn(&str) -> Option<u64>) -> Option<String> {
    let (experts, used) = (count("expert_count")?, count("expert_used_count")?);
    (used > experts || used == 0 && experts > 0)
        .then(|| format!("{name}.expert_used_count is {used}, but expert_count is {experts}"))
}

fn of_tensors(
    model: &Model,
    metadata: &Metadata,
    loading: &Loading,
    layers: u64,
    value: &dyn Fn(&str) -> Option<Value>,
) -> Vec<String> {
    let is_drafting = metadata::drafting_layers(metadata);
    // An adjustment marks a weight that was taken from the metadata.
    let stored = model.items.iter().filter(|item| item.adjustment.is_none() && !is_drafting(&item.name));
    let tensors = stored.filter_map(|item| Some((item.name.as_str(), item.tensor()?)));
    let shapes: HashMap<_, _> = tensors.map(|(name, it)| (name, it.is_readable().then(|| it.shape()))).collect();
    let outcome = loading.load(&shapes, layers, value);
    let is_unused = |name: &&str| !outcome.wanted.contains(*name) && !SCALES.iter().any(|it| name.ends_with(it));
    let unused = shapes.keys().copied().filter(is_unused).sorted().collect_vec();
    let missing = outcome.missing.iter().map(String::as_str).collect_vec();
    let settings = format!("with these settings (block_count is {layers})");
    let lists = [
        (!missing.is_empty())
            .then(|| format!("it lacks {}, which llama.cpp needs {settings}", names::summary(&missing))),
        (!unused.is_empty())
            .then(|| format!("it holds {}, which llama.cpp has no place for {settings}", names::summary(&unused))),
    ];
    lists.into_iter().flatten().chain(outcome.misfits.iter().take(MOST_LISTED).cloned()).collect()
}
