//! Classifies checkpoint values by name. The kind shapes the report; only bookkeeping affects a verdict.

use std::borrow::Cow;

use foldhash::HashSet;
use samemodel_base::{glob, names};
use samemodel_tensor::model::{Dtype, Item, Number, Plain, Value};

use crate::pairing::training_state::{WEIGHT_NAMES, has_any, is_among, is_optimizer_state, is_training_state};
use crate::report::StateKind;

/// What Hugging Face's Trainer and Lightning record about a run, and never read back into the model or the optimizer.
/// Each pattern starts at a dot or at the start of a name.
const BOOKKEEPING: [&str; 15] = [
    "trainer_state.json.log_history*",
    "trainer_state.json.best_model_checkpoint",
    "trainer_state.json.total_flos",
    "training_args.bin.output_dir",
    "training_args.bin.logging_dir",
    "training_args.bin.run_name",
    "training_args.bin.resume_from_checkpoint",
    "train_results.json.*",
    "all_results.json.*",
    "eval_results.json.*_runtime",
    "eval_results.json.*_per_second",
    "loops.*_loop.*_progress.*",
    "loops.fit_loop.epoch_loop.state_dict._batches_that_stepped",
    "callbacks.ModelCheckpoint*",
    "callbacks.Timer.time_elapsed.*",
];

/// For each kind: text that marks it anywhere in a segment of a name, and whole words that do.
const MARKS: [(StateKind, &str, &str); 7] = [
    (StateKind::Other, "config hparams hyper num_input_tokens", "args cfg size"),
    (StateKind::Scheduler, "sched", "lr"),
    (StateKind::Optimizer, "optim adam momentum velocity exp_avg", "opt sgd"),
    (StateKind::Scaler, "scaler loss_scale mixedprecision", "amp"),
    (StateKind::Random, "random rngstate", "rng rngs prng seed generator"),
    (
        StateKind::Data,
        "loader sampler cursor dataset datamodule shuffle",
        "data offset position pos order permutation perm consumed seen batch batches",
    ),
    (StateKind::Step, "", "step steps epoch epochs iter iters iteration iterations updates"),
];

/// A top-level key of every Lightning checkpoint.
pub const LIGHTNING_KEY: &str = "pytorch-lightning_version";

/// Names under which a trainer without tensors stores its weights as plain numbers.
const WEIGHT_WORDS: &str = "weight weights bias biases param params parameters model coef theta w b";
const FIGURE_WORDS: &str = "best score loss rate decay";
const MOMENT_KEYS: &str = "m v mu nu buf";
/// A file with one of these words holds a whole checkpoint, whatever else its name says: `model_seed0.npz`,
/// `ckpt_step9.pt`.
const CHECKPOINT_WORDS: &str = "model ckpt checkpoint weights params last latest best final snapshot";
const STATE_FILE_WORDS: &str = "state weights latest";
const LOG_WORDS: &str = "log logs history metrics tfevents";

pub fn kind_of(item: &Item) -> StateKind {
    if is_bookkeeping(&item.name) {
        return StateKind::Bookkeeping;
    }

    let item = &*without_an_untelling_file(item);
    let marked = |path: &str| path.split('.').find_map(kind_of_segment);
    let Some(tensor) = item.tensor() else {
        let is_weight = is_real(item) && has_any(WEIGHT_WORDS, &item.name) && !has_any(FIGURE_WORDS, &item.name);
        return marked(&item.name).unwrap_or(if is_weight { StateKind::Parameters } else { StateKind::Other });
    };
    // A model's own layers may be called anything, such as `generator` or `pos_embed`.
    let is_layer = is_among(WEIGHT_NAMES, names::last_segment(&item.name));
    let is_array = is_layer || is_real(item) && tensor.elements() > 1;
    let kind = marked(if is_layer || !is_array && item.key().contains('.') { item.container() } else { &item.name });
    match kind {
        Some(StateKind::Optimizer) => StateKind::Optimizer,
        _ if is_optimizer_state(item) || is_among(MOMENT_KEYS, item.key()) => StateKind::Optimizer,
        Some(kind) if !is_array => kind,
        _ if is_training_state(item) => kind.unwrap_or(StateKind::Other),
        _ => StateKind::Parameters,
    }
}

/// Drops the file name unless it indicates the content, as `optimizer.pt` does and `ckpt_step9.pt` or a trainer's
/// config.json does not.
fn without_an_untelling_file(item: &Item) -> Cow<'_, Item> {
    let (file, rest) = item.name.split_at(item.file_end as usize);
    let stem = file.trim_end_matches('.').rsplit_once('.').map_or("", |(stem, _)| stem);
    let is_numbered = |kind| kind == StateKind::Step && stem.contains(|it: char| it.is_ascii_digit());
    if stem == "config" || has_any(CHECKPOINT_WORDS, stem) || kind_of_segment(stem).is_some_and(is_numbered) {
        return Cow::Owned(Item {
            key_start: item.key_start - file.len(),
            ..Item::new(rest.into(), item.value.clone())
        });
    }
    Cow::Borrowed(item)
}

/// Whether the item is among the options that a run was given, such as `args.steps`.
pub fn is_an_option(item: &Item) -> bool {
    let item = without_an_untelling_file(item);
    item.container().split('.').find_map(kind_of_segment) == Some(StateKind::Other)
}

/// Whether a file in no known format, such as `step.txt` or `state.yaml`, is part of a checkpoint.
pub fn is_named_as_state(file: &str) -> bool {
    !has_any(LOG_WORDS, file)
        && !has_any(FIGURE_WORDS, file)
        && kind_of_segment(file).map_or(has_any(STATE_FILE_WORDS, file), |kind| kind != StateKind::Other)
}

/// Whether a text file has a line such as `step: 200`, and is no list of options.
pub fn is_text_of_state(file: &str, text: &str) -> bool {
    let is_state = |line: &str| {
        let (key, value) = line.trim().rsplit_once([':', '=', ' ', '\t']).unwrap_or_default();
        value.parse::<f64>().is_ok() && kind_of_segment(key).is_some_and(|kind| kind != StateKind::Other)
    };
    !has_any(LOG_WORDS, file) && kind_of_segment(file) != Some(StateKind::Other) && text.lines().any(is_state)
}

/// Whether a key of safetensors metadata says how or when the file was written.
pub fn is_about_the_file(key: &str) -> bool {
    has_any("format time timestamp date at created hash session version", key) && kind_of_segment(key).is_none()
}

/// The names of the items that are bookkeeping. Lightning's `epoch` is one of its progress counters, which a restart
/// may advance; any other trainer's is state.
pub fn bookkeeping(items: &[Item]) -> HashSet<String> {
    let epochs = items.iter().filter_map(|item| Some(format!("{}epoch", item.name.strip_suffix(LIGHTNING_KEY)?)));
    items.iter().filter(|item| is_bookkeeping(&item.name)).map(|item| item.name.clone()).chain(epochs).collect()
}

/// The weights that only the optimizer changes: a BatchNorm's statistics move even when nothing is learnt. Where no
/// name says which they are, they are the files in unknown formats, and the numbers of no other kind.
pub fn trained(items: &[Item]) -> Vec<&Item> {
    let of_kind = |kind| items.iter().filter(move |item| kind_of(item) == kind);
    let is_weight = |item: &&Item| is_real(item) && !names::last_segment(&item.name).starts_with("running_");
    let is_opaque = |item: &&Item| item.tensor().is_some_and(|tensor| tensor.dtype == Dtype::Bits8);
    let choices = [
        of_kind(StateKind::Parameters).filter(is_weight).collect::<Vec<_>>(),
        of_kind(StateKind::Parameters).filter(is_opaque).collect(),
        of_kind(StateKind::Other).filter(is_weight).filter(|item| !has_any(FIGURE_WORDS, &item.name)).collect(),
    ];
    choices.into_iter().find(|choice| !choice.is_empty()).unwrap_or_default()
}

fn is_real(item: &Item) -> bool {
    match &item.value {
        Value::Tensor(tensor) => tensor.dtype.component_format().is_some(),
        Value::Plain(plain) => matches!(plain, Plain::Number(Number::Real(_))),
    }
}

fn is_bookkeeping(name: &str) -> bool {
    let mut tails = [name].into_iter().chain(name.match_indices('.').map(|(dot, _)| &name[dot + 1..]));
    tails.any(|tail| BOOKKEEPING.iter().any(|pattern| glob::matches(pattern, tail)))
}

fn kind_of_segment(segment: &str) -> Option<StateKind> {
    let lower = segment.to_lowercase();
    let is_marked =
        |texts: &str, whole: &str| texts.split_whitespace().any(|text| lower.contains(text)) || has_any(whole, segment);
    MARKS.iter().find(|(_, texts, whole)| is_marked(texts, whole)).map(|(kind, ..)| *kind)
}
