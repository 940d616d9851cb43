//! The kind of each value, by the words of its name. A kind shapes the report; only bookkeeping affects a verdict.

use foldhash::HashSet;

use crate::model::{Item, Number, Plain, Value};
use crate::pairing::training_state::{WEIGHT_NAMES, is_among, is_optimizer_state, is_training_state, words};
use crate::report::StateKind;
use crate::{glob, names};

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

/// Stands at the top of every Lightning checkpoint.
pub const LIGHTNING_KEY: &str = "pytorch-lightning_version";

/// Where a trainer without tensors keeps its weights, one number at a time.
const WEIGHT_WORDS: &str = "weight weights bias biases param params parameters model coef theta w b";

pub fn kind_of(item: &Item) -> StateKind {
    if is_bookkeeping(&item.name) {
        return StateKind::Bookkeeping;
    }
    // A config.json that is read as state is no library's, and may hold anything.
    let marked = |path: &str| path.trim_start_matches("config.json").split('.').find_map(kind_of_segment);
    let Some(tensor) = item.tensor() else {
        let is_weight = is_real(item) && words(&item.name).any(|word| is_among(WEIGHT_WORDS, &word));
        return marked(&item.name).unwrap_or(if is_weight { StateKind::Parameters } else { StateKind::Other });
    };
    // A model's own layers may be called anything, such as `generator` or `pos_embed`.
    let is_layer = is_among(WEIGHT_NAMES, names::last_segment(&item.name));
    let is_array = is_layer || is_real(item) && tensor.elements() > 1;
    let kind = marked(if is_layer || !is_array && item.key().contains('.') { item.container() } else { &item.name });
    match kind {
        Some(StateKind::Optimizer) => StateKind::Optimizer,
        _ if is_optimizer_state(item) => StateKind::Optimizer,
        Some(kind) if !is_array => kind,
        _ if is_training_state(item) => kind.unwrap_or(StateKind::Other),
        _ => StateKind::Parameters,
    }
}

/// The names of the items that are bookkeeping. Lightning's `epoch` is one of its progress counters, which a restart
/// may advance; any other trainer's is state.
pub fn bookkeeping(items: &[Item]) -> HashSet<String> {
    let epochs = items.iter().filter_map(|item| Some(format!("{}epoch", item.name.strip_suffix(LIGHTNING_KEY)?)));
    items.iter().filter(|item| is_bookkeeping(&item.name)).map(|item| item.name.clone()).chain(epochs).collect()
}

/// A weight that only the optimizer changes. A BatchNorm's statistics move even when nothing is learnt.
pub fn is_trained(item: &Item) -> bool {
    is_real(item) && kind_of(item) == StateKind::Parameters && !names::last_segment(&item.name).starts_with("running_")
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
    let is_marked = |texts: &str, whole: &str| {
        texts.split_whitespace().any(|text| lower.contains(text)) || words(segment).any(|word| is_among(whole, &word))
    };
    MARKS.iter().find(|(_, texts, whole)| is_marked(texts, whole)).map(|(kind, ..)| *kind)
}
