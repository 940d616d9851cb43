//! Accounts for tied weights that one side stores only once.

use foldhash::HashMap;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names::{self, is_embedding, is_head, is_weight_of};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{HeadTie, Model};

use super::Policy;
use super::matcher::Matcher;
use super::slot::{Role, Side, Slot};
use crate::report::Finding;

/// The ties that transformers makes besides the head's: the encoder's and decoder's embeddings, and the two names of a
/// head's bias.
fn is_tied_by_design(dropped: &str, kept: &str, flag: &HeadTie) -> bool {
    let is_one_bias = |long: &str, short: &str| {
        long.strip_suffix(".decoder.bias").is_some_and(|head| short.strip_suffix(".bias") == Some(head))
    };
    is_embedding(dropped) && is_weight_of(&["shared"], kept)
        || flag.tied && (is_one_bias(dropped, kept) || is_one_bias(kept, dropped))
}

/// For each unlinked slot that a tie explains, the name that the other side kept.
pub type Ties<'m> = HashMap<(Side, usize), &'m str>;

/// A slot that is compared, and its name on the other side.
#[derive(Clone, Copy)]
struct Kept<'a, 'm> {
    slot: &'a Slot<'m>,
    other: &'a Slot<'m>,
}

pub fn account<'m>(
    models: [&Model; 2],
    matcher: &Matcher<'m>,
    policy: &Policy,
    meter: &Meter,
    findings: &mut Vec<Finding>,
) -> Result<Ties<'m>> {
    let mut ties = Ties::default();
    for side in Side::BOTH {
        let is_open = |slot: &Slot| slot.role != Role::Optional && !slot.ignored && slot.item.tensor().is_some();
        let dropped: Vec<_> = matcher.unlinked(side).filter(|(_, slot)| is_open(slot)).collect();
        if dropped.is_empty() || matcher.links.is_empty() {
            continue;
        }
        let evidence = Evidence::gather(side, models, matcher, policy);
        for (at, slot) in dropped {
            if let Some(kept) = evidence.kept_for(slot, meter, findings)? {
                ties.insert((side, at), kept.other.name);
            }
        }
    }
    Ok(ties)
}

/// Evidence of ties among the names of `side` that the other model lacks.
struct Evidence<'a, 'm> {
    side: Side,
    other: &'a Model,
    matcher: &'a Matcher<'m>,
    by_view: HashMap<samemodel_tensor::model::Dims, Vec<Kept<'a, 'm>>>,
    declared: HashMap<&'a str, Kept<'a, 'm>>,
    ends: Vec<Kept<'a, 'm>>,
    /// Possible tie targets, if this side's format cannot record ties.
    unnumbered: Vec<Kept<'a, 'm>>,
}

impl<'a, 'm> Evidence<'a, 'm> {
    fn gather(side: Side, models: [&'a Model; 2], matcher: &'a Matcher<'m>, policy: &Policy) -> Self {
        let other = models[side.other()];
        let all = matcher.links.iter().flat_map(|link| link.sources.iter().map(|&source| [source, link.export]));
        let all = all.map(|at| Kept {
            slot: &matcher.slots[side][at[side]],
            other: &matcher.slots[side.other()][at[side.other()]],
        });
        let kept: Vec<_> = all.filter(|kept| !kept.slot.ignored && !kept.other.ignored).collect();
        let mut by_view: HashMap<_, Vec<_>> = HashMap::default();
        // One loader reads both sides of a pull request, and it cannot see that a storage was shared.
        for &kept in kept.iter().filter(|_| !policy.same_loader || policy.is_whole) {
            if let Some(identity) = kept.slot.item.tensor().and_then(|tensor| tensor.identity()) {
                by_view.entry(identity).or_default().push(kept);
            }
        }
        let by_other_name: HashMap<_, _> = kept
            .iter()
            .filter(|_| !other.declared_ties.is_empty())
            .map(|kept| (&kept.other.item.name, *kept))
            .collect();
        let mut declared: HashMap<_, _> = other
            .declared_ties
            .iter()
            .filter_map(|tie| Some((tie.dropped.as_str(), *by_other_name.get(&tie.kept)?)))
            .collect();
        for (tied, to) in matcher.views.iter().flat_map(|views| views.restored(side, policy)) {
            let slots = &matcher.slots[side];
            declared.extend(
                kept.iter().find(|kept| kept.slot.name == slots[to].name).map(|kept| (slots[tied].name, *kept)),
            );
        }
        let may_hide = |kept: &Kept| models[side].hides_ties && !names::is_in_a_layer(kept.slot.name);
        let unnumbered = kept.iter().copied().filter(may_hide).collect();
        let ends = kept.into_iter().filter(|kept| is_head(kept.slot.name) || is_embedding(kept.slot.name)).collect();
        Self { side, other, matcher, by_view, declared, ends, unnumbered }
    }

    /// The other model's flag, if it has one for the component that holds `kept`.
    fn flag(&self, kept: &Kept) -> Option<&'a HeadTie> {
        self.other
            .head_ties
            .iter()
            .filter(|tie| kept.other.item.name.starts_with(&tie.scope))
            .max_by_key(|tie| tie.scope.len())
    }

    fn kept_for(&self, slot: &Slot, meter: &Meter, findings: &mut Vec<Finding>) -> Result<Option<Kept<'a, 'm>>> {
        let (name, holder) = (names::unwrapped(slot.name), self.side.other());
        let joins_the_ends = |kept: &Kept| {
            is_head(&name) && is_embedding(kept.slot.name) || is_embedding(&name) && is_head(kept.slot.name)
        };
        let is_defeated = |kept: &Kept| {
            joins_the_ends(kept)
                && self.flag(kept).is_some_and(|flag| !flag.tied && (flag.explicit || self.matcher.same_loader))
        };
        let same_view =
            slot.item.tensor().and_then(|tensor| self.by_view.get(&tensor.identity()?)).map_or(&[][..], Vec::as_slice);
        // Where the encoder and the decoder each store their embedding, nothing reads `shared`.
        let stores = |end: &str| self.matcher.slots[self.side].iter().any(|slot| slot.name.ends_with(end));
        if is_weight_of(&["shared"], &name)
            && stores("encoder.embed_tokens.weight")
            && stores("decoder.embed_tokens.weight")
            && let Some(kept) = same_view.first()
        {
            return Ok(Some(*kept));
        }
        let translations = self.matcher.prefix_changes.iter().filter_map(|change| change.translate(self.side, &name));
        let declared = [slot.name.to_owned(), name.to_string()]
            .into_iter()
            .chain(translations)
            .find_map(|name| self.declared.get(&*name));
        let by_flag =
            self.ends.iter().filter(|kept| joins_the_ends(kept) && self.flag(kept).is_some_and(|flag| flag.tied));
        let by_design = self.unnumbered.iter().filter(|kept| {
            self.flag(kept).is_some_and(|flag| is_tied_by_design(&name, &names::unwrapped(kept.slot.name), flag))
        });

        // A loader follows a declared tie, so no other tie can replace it.
        let candidates: Vec<&Kept> =
            declared.map_or_else(|| same_view.iter().chain(by_flag).chain(by_design).collect(), |kept| vec![kept]);
        for kept in candidates.iter().filter(|kept| !is_defeated(kept)) {
            let Some((ours, theirs)) = slot.item.tensor().zip(kept.slot.item.tensor()) else { continue };
            let is_same_view = ours.identity().is_some() && ours.identity() == theirs.identity();
            if is_same_view
                || meter.prove(&[Claim::agrees(ours.clone(), theirs.clone(), Tolerance::default())])? == [true]
            {
                return Ok(Some(**kept));
            }
        }
        if let Some(kept) = candidates.first().filter(|_| !slot.may_be_missing) {
            let (side, name, kept_name) = (self.side, slot.name, kept.slot.name);
            findings.push(Finding::note(
                Code::Tie,
                match is_defeated(kept) {
                    true => format!(
                        "{name} is tied to {kept_name} in the {side}, but the {holder}'s tie_word_embeddings is \
                     false, so its loader would make up new values. Set it to true."
                    ),
                    false => format!(
                        "The {holder} ties {name} to {kept_name}, but in the {side} their values differ. Save both, \
                     untied."
                    ),
                },
            ));
        }
        Ok(None)
    }
}
