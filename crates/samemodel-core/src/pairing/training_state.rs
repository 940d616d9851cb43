//! Distinguishes training state from weights by container names.
//!
//! When in doubt a tensor counts as a weight: that is a false alarm with a clear cure, not a false pass.

use samemodel_base::names;
use samemodel_tensor::model::Item;

const OPTIMIZER_WORDS: &str = "optimizer optimizers optimiser optim optims";
/// Any of these words marks a container as training state.
const STATE_WORDS: &str = "scheduler schedulers sched rng callbacks loops dataloader hparams hyperparameters";
/// These mark one only when the rest of its name is bookkeeping: `hyper_parameters`, but not `hyper_net`.
const WEAK_STATE_WORDS: &str =
    "adam adamw sgd opt scaler amp random sampler loader hyper args metrics meters history logs trainer";
/// A scalar whose key consists of these words alone is bookkeeping.
const BOOKKEEPING_WORDS: &str = "acc accuracy ap auc avg batch batches best bleu cer count cpu cuda cur current curve \
    cursor d data dice dict epoch epochs err error eval f fid g generator global gpu grad idx iou iter iteration \
    iterations iters last learning loss losses lr map max mean metric min miou mse n np num numpy parameters \
    perplexity ppl prec psnr python rate reward samples score scores seed seen ssim start state states step steps \
    test time tokens top torch total train training updates val valid validation version wer";
/// A vector is bookkeeping too, if one of its words is among these.
const SERIES_WORDS: &str = "acc accuracy curve generator iou loss losses lr metric reward score scores seed";

/// PyTorch's AveragedModel keeps it in its state dict.
pub const AVERAGING_COUNTER: &str = "n_averaged";
pub const WEIGHT_NAMES: &str = "weight bias running_mean running_var";
const OPTIMIZER_SLOTS: &str = "exp_avg exp_avg_sq max_exp_avg_sq momentum_buffer square_avg exp_inf acc_delta step";

/// The lower-case words of a key, without its numbers.
pub fn words(key: &str) -> impl Iterator<Item = String> {
    key.split(|it: char| !it.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

pub fn has_any(list: &str, key: &str) -> bool {
    words(key).any(|word| is_among(list, &word))
}

fn is_all_bookkeeping(key: &str) -> bool {
    words(key).all(|word| is_among(BOOKKEEPING_WORDS, &word) || is_among(WEAK_STATE_WORDS, &word))
}

/// PyTorch's optimizers keep their tensors under `state.NUMBER`, whatever the checkpoint calls them.
pub fn is_optimizer_state(item: &Item) -> bool {
    let (container, last) = (item.container(), names::last_segment(&item.name));
    let is_numbered = container
        .rsplit_once('.')
        .is_some_and(|(parent, number)| names::last_segment(parent) == "state" && number.parse::<u64>().is_ok());
    let is_slot = container.split('.').any(|segment| segment == "state") && is_among(OPTIMIZER_SLOTS, last);
    // Optax keeps whole trees of parameters under `opt_state`.
    let is_slot_tree = |segment| segment == "opt_state" || segment != "step" && is_among(OPTIMIZER_SLOTS, segment);
    let is_under_slot = container.split('.').any(is_slot_tree);
    is_under_slot || !is_among(WEIGHT_NAMES, last) && (is_numbered || is_slot || has_any(OPTIMIZER_WORDS, container))
}

pub fn is_training_state(item: &Item) -> bool {
    let Some(tensor) = item.tensor() else { return true };
    if is_among(WEIGHT_NAMES, names::last_segment(&item.name)) {
        return is_optimizer_state(item);
    }
    if item.key() == AVERAGING_COUNTER && tensor.shape().is_empty() {
        return true;
    }
    let is_state = |key: &str| has_any(STATE_WORDS, key) || has_any(WEAK_STATE_WORDS, key) && is_all_bookkeeping(key);
    // A list's items are classified by the name of the list.
    let own_key = [item.key()].into_iter().chain(item.container().rsplit('.')).find(|key| words(key).next().is_some());
    let is_bookkeeping = own_key.filter(|key| !key.contains('.')).is_some_and(|key| match tensor.shape() {
        [] | [1] => is_all_bookkeeping(key),
        [_] => is_state(key) || is_all_bookkeeping(key) && has_any(SERIES_WORDS, key),
        _ => false,
    });
    is_bookkeeping || is_optimizer_state(item) || item.container().split('.').any(is_state)
}

/// Whether a trainer has only recorded how long a run took, or where it was.
pub fn is_timing_or_path(name: &str) -> bool {
    const FILES: [&str; 3] = ["trainer_state.json.", "_results.json.", "training_args.bin."];
    const PATHS: &str = "output_dir logging_dir run_name resume_from_checkpoint best_model_checkpoint";
    let key = names::last_segment(name);
    let is_timing = ["_runtime", "_per_second", "_time"].iter().any(|ending| key.ends_with(ending));
    (is_timing || is_among(PATHS, key)) && FILES.iter().any(|file| name.contains(file))
}
