//! Links slots by the user's rules.

use std::borrow::Cow;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::Tensor;
use smallvec::SmallVec;

use super::{Rule, Rules};
use crate::mapping::Op;
use crate::pairing::matcher::{Link, Matcher};
use crate::pairing::slot::{Expected, Side, Slot};
use crate::report::{Finding, Step};

pub type Places = SmallVec<[usize; 1]>;

pub fn apply(rules: &Rules, matcher: &mut Matcher) -> Result<()> {
    if rules.rules.is_empty() {
        return Ok(());
    }
    let places = Side::BOTH.map(|side| {
        // In reverse, so that a slot's own name wins over another's other spellings.
        let spellings = matcher.free(side).flat_map(|(at, slot)| slot.spellings().skip(1).map(move |name| (name, at)));
        spellings.chain(matcher.free(side).map(|(at, slot)| (slot.name.into(), at))).collect::<HashMap<Cow<str>, _>>()
    });
    let mut by_literal: HashMap<&str, Places> = HashMap::default();
    let mut general = Places::new();
    for (number, rule) in rules.rules.iter().enumerate() {
        rule.sources[0].as_literal().map_or(&mut general, |name| by_literal.entry(name).or_default()).push(number);
    }
    let mut is_used = vec![false; rules.rules.len()];
    // The source slot of each export name, to reject a second source for it.
    let mut makers: HashMap<String, usize> = HashMap::default();
    for (at, slot) in matcher.free(Side::Source).map(|(at, slot)| (at, *slot)).collect_vec() {
        let spellings: SmallVec<[_; 2]> = slot.spellings().collect();
        let literal = spellings.iter().filter_map(|name| by_literal.get(&**name)).flatten();
        for &number in literal.merge(&general) {
            let rule = &rules.rules[number];
            let Some(bindings) = spellings.iter().find_map(|name| rule.sources[0].bind(name)) else { continue };
            is_used[number] = true;
            let others =
                rule.sources[1..].iter().map(|pattern| places[Side::Source].get(&*pattern.fill(&bindings)).copied());
            let sources: Option<Places> = [Some(at)].into_iter().chain(others).collect();
            let Some(sources) =
                sources.filter(|sources| sources.iter().all(|&at| !matcher.is_linked(Side::Source, at)))
            else {
                continue;
            };
            let mut targets: SmallVec<[String; 1]> =
                rule.exports.iter().map(|pattern| pattern.fill(&bindings)).collect();
            match targets.iter().map(|name| places[Side::Export].get(&**name).copied()).collect::<Option<Places>>() {
                Some(exports) => {
                    for &export in &exports {
                        claim(&mut makers, matcher.slots[Side::Export][export].name.to_owned(), at, matcher)?;
                    }
                    matcher.aliases.remove(&at);
                    link(rule, &sources, &exports, matcher);
                    break;
                }
                None if rule.is_rename() => drop(matcher.aliases.entry(at).or_insert(targets.remove(0))),
                None => {}
            }
        }
    }
    for (at, slot) in matcher.free(Side::Source).filter(|(_, slot)| !slot.ignored) {
        claim(&mut makers, matcher.aliases.get(&at).map_or(slot.name, String::as_str).to_owned(), at, matcher)?;
    }
    let unused: Vec<_> = rules
        .rules
        .iter()
        .zip(is_used)
        .filter(|(_, used)| !used)
        .map(|(rule, _)| rule.sources[0].to_string())
        .collect();
    if !unused.is_empty() {
        let message = format!(
            "No tensor of the source matches the rule for {}. A pattern must match a whole name.",
            names::first_few(&unused)
        );
        matcher.findings.push(Finding::warning(Code::UnusedRule, message));
    }
    Ok(())
}

fn claim(makers: &mut HashMap<String, usize>, target: String, source: usize, matcher: &Matcher) -> Result<()> {
    if let Some(&earlier) = makers.get(&target) {
        let [one, other] = [earlier, source].map(|at| matcher.slots[Side::Source][at].name);
        let message = format!(
            "The rules map two tensors, {one} and {other}, to the one name {target}. Give each its own, or list \
             both as sources to join them."
        );
        return Err(Fault::error(Code::BadRule, message));
    }
    makers.insert(target, source);
    Ok(())
}

pub fn link<'m>(rule: &Rule, sources: &Places, exports: &Places, matcher: &mut Matcher<'m>) {
    let slots = |side: Side, places: &Places| -> SmallVec<[Slot<'m>; 1]> {
        places.iter().map(|&at| matcher.slots[side][at]).collect()
    };
    let (from, to) = (slots(Side::Source, sources), slots(Side::Export, exports));
    let arranged: SmallVec<[_; 1]> = match rule.is_rename() {
        true => [Ok(Expected::AsStored(from[0].item))].into(),
        false => match arrange(rule, &from, &to) {
            Ok(all) => all.into_iter().map(Ok).collect(),
            Err(reason) => to.iter().map(|_| Err(format!("its rule does not fit: {reason}"))).collect(),
        },
    };
    for ((&export, slot), expected) in exports.iter().zip(&to).zip(arranged) {
        let steps = [
            (Step::Rename, !rule.has_axis() && from[0].name != slot.name),
            (Step::Transpose, rule.arrangement.transpose),
            (Step::Concat, from.len() > 1),
            (Step::Split, to.len() > 1),
        ];
        let via = steps.into_iter().filter_map(|(step, is_taken)| is_taken.then_some(step));
        let via = via.chain(rule.arrangement.steps.iter().map(|op| op.step(false))).unique().collect();
        matcher.add(Link { sources: sources.clone(), export, via, expected });
    }
}

fn arrange<'m>(rule: &Rule, from: &[Slot<'m>], to: &[Slot<'m>]) -> std::result::Result<Vec<Expected<'m>>, String> {
    let tensor = |slot: &Slot<'m>| slot.item.tensor().ok_or_else(|| format!("{} is not a tensor", slot.name));
    let shapes: Vec<_> = to.iter().map(|slot| tensor(slot).map(Tensor::shape)).try_collect()?;
    if !rule.arrangement.steps.iter().any(Op::changes_values) {
        return Expected::arranged(from, |sources| rule.arrangement.apply(sources, &shapes));
    }
    if from.iter().any(|slot| slot.item.adjustment.is_some()) {
        return Err("scale and offset cannot follow an adapter".to_owned());
    }
    // Arithmetic widens, and a port that keeps the dtype rounds the result back.
    let kept = tensor(&from[0])?.dtype;
    let narrowed = |(made, slot): (Tensor, &Slot)| {
        slot.item.tensor().filter(|export| export.dtype == kept).and_then(|_| made.cast(kept)).unwrap_or(made)
    };
    Expected::arranged(from, |sources| {
        Ok(rule.arrangement.apply(sources, &shapes)?.into_iter().zip(to).map(narrowed).collect())
    })
}
