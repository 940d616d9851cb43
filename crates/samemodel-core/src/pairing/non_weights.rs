//! Classifies what a checkpoint holds besides the chosen weights: training state, copies, and other weights.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Comparison, Meter, Tolerance};
use samemodel_tensor::model::Tensor;

use super::slot::{Role, Side, Slot};
use super::training_state::{has_any, is_among, is_optimizer_state, is_training_state, words};
use crate::report::Finding;

const COPY_WORDS: &str =
    "ema swa avg average averaged shadow teacher student target online best last master backup live";
const AVERAGE_WORDS: &str = "ema swa avg average averaged shadow";
const GENERIC_WORDS: &str = "model module net network state dict params parameters weights sd";
/// Two weight sets with this cosine similarity count as states of one training run.
const COPY_COSINE: f64 = 0.9;

/// Reports what is left out, and returns the other weights, which must be accounted for.
pub fn account<'m>(
    side: Side,
    all: &[Slot<'m>],
    path: &str,
    inside: &[Slot<'m>],
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Slot<'m>>> {
    let top_key = |slot: &Slot<'m>| slot.name.split('.').next().unwrap_or_default();
    let mut left_out: Vec<_> =
        inside.iter().filter(|slot| slot.role == Role::Optional && !slot.item.incidental).map(top_key).collect();
    let chosen = inside.iter().filter(|slot| slot.role == Role::Required);
    let chosen =
        chosen.filter_map(|slot| Some((names::unwrapped(slot.name).into_owned(), slot.item.tensor()?))).collect();
    let outside = all.iter().filter(|slot| names::below(slot.name, path).is_none() && slot.role == Role::Required);
    let mut beside = Vec::new();
    for mut group in names::group_by(outside, |slot| branch(slot, path)) {
        let branch = branch(group[0], path);
        let is_named = is_named_as_copy(branch, path) && !is_optimizer_state(group[0].item);
        if let Some(rest) = (PossibleCopy { branch, is_named, chosen: &chosen }).without_the_copy(&group, meter)? {
            let message = format!(
                "The {side} holds another copy of these weights, `{branch}`. The one compared is `{path}`, which \
                 matches best; --{side}-key chooses."
            );
            findings.push(match side {
                Side::Source if is_averaged(branch) && !is_averaged(path) => Finding::error(
                    Code::WeightSet,
                    format!(
                        "The source holds averaged weights, `{branch}`, but the export is most like `{path}`. Export the \
                         average, or pass --source-key {path} if that is meant."
                    ),
                ),
                _ => Finding::warning(Code::WeightSet, message),
            });
            group = rest;
        }
        let (state, weights): (Vec<&Slot>, Vec<_>) = group.into_iter().partition(|slot| is_training_state(slot.item));
        left_out.extend(state.into_iter().map(top_key));
        beside.extend(weights.into_iter().map(|slot| Slot { role: Role::OtherWeights, ..*slot }));
    }
    let place = if path.is_empty() { "at its top level".to_owned() } else { format!("under `{path}`") };
    let mut message = format!("The {side}'s weights are {place}.");
    if !left_out.is_empty() {
        let left_out = names::first_few(&left_out.into_iter().unique().collect_vec());
        message += &format!(" Not counted, as training state: {left_out}.");
    }
    findings.push(Finding::note(Code::WeightSet, message));
    Ok(beside)
}

pub fn is_averaged(path: &str) -> bool {
    has_any(AVERAGE_WORDS, path)
}

/// The slot's container, truncated where it diverges from `path`.
fn branch<'m>(slot: &Slot<'m>, path: &str) -> &'m str {
    let shared = slot.container.split('.').zip(path.split('.')).take_while(|(ours, theirs)| ours == theirs).count();
    slot.container.match_indices('.').nth(shared).map_or(slot.container, |(dot, _)| &slot.container[..dot])
}

/// Whether one of the two paths contains "ema" or similar, and they do not otherwise name different networks.
fn is_named_as_copy(branch: &str, path: &str) -> bool {
    let [(ours, our_rest), (theirs, their_rest)] = [branch, path].map(|path| {
        words(path)
            .filter(|word| !is_among(GENERIC_WORDS, word))
            .partition::<HashSet<_>, _>(|word| is_among(COPY_WORDS, word))
    });
    !branch.is_empty() && ours != theirs && (our_rest.is_subset(&their_rest) || their_rest.is_subset(&our_rest))
}

/// A container that may be another copy of the chosen weights.
struct PossibleCopy<'a> {
    branch: &'a str,
    is_named: bool,
    chosen: &'a HashMap<String, &'a Tensor>,
}

impl PossibleCopy<'_> {
    /// If `group` holds a copy, the slots that are no part of it.
    fn without_the_copy<'s, 'm>(&self, group: &[&'s Slot<'m>], meter: &Meter) -> Result<Option<Vec<&'s Slot<'m>>>> {
        let twin = |slot: &Slot<'m>| {
            let twin = *self.chosen.get(&*names::unwrapped(names::below(slot.name, self.branch)?))?;
            slot.item.tensor().filter(|tensor| tensor.shape() == twin.shape()).map(|tensor| (twin, tensor))
        };
        let twins: Vec<_> = group.iter().filter_map(|slot| twin(slot)).collect();
        let is_most = |elements: u64| {
            elements > 0 && elements >= self.chosen.values().map(|it| it.elements()).fold(0, u64::saturating_add) / 2
        };
        // Averaging tools keep a few scalars of their own, such as a decay.
        let is_own = |slot: &Slot| {
            self.is_named
                && slot.item.tensor().is_none_or(|tensor| tensor.shape().is_empty() && !slot.item.key().contains('.'))
        };
        let rest: Vec<_> = group.iter().copied().filter(|slot| twin(slot).is_none() && !is_own(slot)).collect();
        if !self.is_named {
            let is_copy = is_most(twins.iter().map(|(twin, _)| twin.elements()).sum())
                && !group.iter().all(|slot| is_training_state(slot.item))
                && are_alike(&twins, meter)?;
            return Ok(is_copy.then_some(rest));
        }
        if !twins.is_empty() {
            return Ok(Some(rest));
        }
        // Some tools keep the copy as a list, or under names without dots.
        let mut shapes = self.chosen.values().map(|tensor| tensor.shape()).counts();
        let mut take =
            |tensor: &Tensor| shapes.get_mut(tensor.shape()).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
        let tensors = || rest.iter().filter_map(|slot| slot.item.tensor());
        Ok((tensors().all(&mut take) && is_most(tensors().map(Tensor::elements).sum())).then(Vec::new))
    }
}

/// Every matrix must be similar, since two networks may share an embedding. Vectors near zero are poor evidence.
fn are_alike(twins: &[(&Tensor, &Tensor)], meter: &Meter) -> Result<bool> {
    if !twins.iter().all(|(a, b)| a.lines_up_with(b)) {
        return Ok(false);
    }
    let rank = twins.iter().map(|(twin, _)| twin.shape().len().min(2)).max().unwrap_or_default();
    let telling = twins.iter().filter(|(twin, _)| twin.shape().len() >= rank);
    let found = meter.differences(&telling.map(|(a, b)| Comparison::new(a, b, Tolerance::default())).collect_vec())?;
    Ok(found.iter().all(|found| !found.values_differ || found.sums.cosine() >= COPY_COSINE))
}
