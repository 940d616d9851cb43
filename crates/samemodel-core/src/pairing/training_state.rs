//! Telling training state from weights, by the names of its containers.
//!
//! When in doubt a tensor counts as a weight: that is a false alarm with a clear cure, not a false pass.

use crate::model::Item;
use crate::names;

/// Any of these words marks a container as training state.
const CONTAINER_WORDS: &str = "optimizer optimizers optimiser optim optims adam adamw sgd scheduler schedulers sched scaler amp \
    rng random callbacks loops sampler dataloader loader hparams hyper args metrics meters history logs stats trainer";

/// A key that consists of these words alone is bookkeeping.
const BOOKKEEPING_WORDS: &str = "acc accuracy ap auc avg batch batches best bleu cer config count cpu cuda cur current curve cursor \
    dice dict epoch epochs err error eval f fid generator global gpu idx iou iter iteration iterations iters last learning loss losses \
    lr map max mean metric min miou mse n np num numpy perplexity ppl prec psnr python rate reward samples score scores seed seen ssim \
    start state states step steps test time tokens top torch total train training updates val valid validation version wer";

const WEIGHT_NAMES: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];
const OPTIMIZER_SLOTS: [&str; 8] =
    ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "acc_delta", "step"];

/// The lower-case words of a key, without its numbers.
pub fn words(key: &str) -> impl Iterator<Item = String> {
    key.split(|it: char| !it.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

pub fn is_training_state(item: &Item) -> bool {
    let Some(tensor) = item.tensor() else { return true };
    let (container, key, last) = (item.container(), item.key(), names::last_segment(&item.name));
    if WEIGHT_NAMES.contains(&last) {
        return false;
    }
    let is_optimizer_slot = container.split('.').any(|segment| segment == "state") && OPTIMIZER_SLOTS.contains(&last);
    let is_in_state_container = words(container).any(|word| is_among(CONTAINER_WORDS, &word));
    let is_random_state =
        tensor.dtype.float().is_none() && words(key).any(|word| ["rng", "random", "seed"].contains(&&*word));
    let is_small = tensor.shape().len() <= 1 && !key.contains('.');
    let mut named = item.name.rsplit('.').filter(|segment| words(segment).next().is_some());
    let is_bookkeeping =
        is_small && named.next().is_some_and(|key| words(key).all(|word| is_among(BOOKKEEPING_WORDS, &word)));
    is_optimizer_slot || is_in_state_container || is_random_state || is_bookkeeping
}
