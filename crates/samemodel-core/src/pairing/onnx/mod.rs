//! Traces each constant of an ONNX graph back to the other model's tensors.
//!
//! docs/onnx.md gives the order in which hints are trusted.

mod call_order;
mod constants;
mod content;
mod derivation;
mod directory;
mod folding;
mod formulas;
mod hints;
mod isomorphism;
mod layout;
mod leftovers;
mod liveness;
mod provenance;
mod quantized;
mod quantized_blocks;
mod quantized_nodes;
mod quantized_operators;
mod recurrent;
mod tracer;
mod wiring;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::{glob, names};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::graph::Graph;
use samemodel_tensor::model::{Dtype, Model};
use smallvec::smallvec;

use super::Policy;
use super::matcher::{Link, Matcher};
use super::slot::{Expected, Role, Side, Slot};
use crate::report::{Finding, Step, Verdict};
use directory::Directory;
use isomorphism::Isomorphism;
pub use provenance::is_made_up;
pub use quantized::decode as decode_quantized;
use tracer::Tracer;
use wiring::{InitializerUse, Wiring};

/// Revises and adds to the links that names have made, if either model is a graph.
pub fn link<'m>(models: [&'m Model; 2], matcher: &mut Matcher<'m>, policy: &Policy, meter: &Meter) -> Result<()> {
    let wirings = Side::BOTH.map(|side| {
        let graph = models[side].graph.as_deref()?;
        Some(Wiring::of(models[side], graph, &matcher.slots[side].iter().map(|slot| slot.item).collect_vec()))
    });
    let traced = |side: Side| Some((side, wirings[side].as_ref()?, models[side].graph.as_deref()?));
    let Some((side, wiring, graph)) = Side::BOTH.into_iter().rev().find_map(traced) else { return Ok(()) };
    let other_wiring = wirings[side.other()].as_ref();
    let mut are_twins = false;
    if let ([Some(source), Some(export)], Some(other_wiring)) = (models.map(|it| it.graph.as_deref()), other_wiring) {
        let isomorphism = isomorphism::of([source, export], meter)?;
        are_twins = !matches!(isomorphism, Isomorphism::Unlike(_)) && link_by_place([other_wiring, wiring], matcher);
        if !are_twins {
            // Two exporters may generate the same name for different tensors.
            matcher.unlink(|link| wiring.constants[link.export].is_anonymous);
        }
        matcher.findings.push(of_graphs(isomorphism, policy));
    } else {
        let message =
            "Equal weights do not prove that the graph computes the same. Run `samemodel parity` to compare outputs.";
        matcher.findings.push(Finding::note(Code::Graph, message));
        if !graph.parts.is_empty() {
            // A file's name is no prefix of a module's. Tracing pairs by the names within each file.
            matcher.unlink(|_| true);
            matcher.prefix_changes.clear();
            matcher.findings.retain(|finding| finding.code != Code::Prefix);
        }
    }
    for side in Side::BOTH {
        set_aside(side, wirings[side].as_ref(), matcher, policy, meter)?;
    }
    if !are_twins {
        let loaded = policy.loaders[side.other()].loaded;
        let directory = Directory::of(models[side.other()], side.other(), matcher, other_wiring, loaded);
        trace(Tracer::new(matcher, side, wiring, other_wiring, &directory, policy.tolerance, meter), graph, policy)?;
        matcher.findings.extend(unread_weights(side, wiring, other_wiring, matcher));
        for side in Side::BOTH {
            matcher.findings.extend(narrowed_weights(side, &wirings, matcher, policy));
        }
    }
    Ok(())
}

fn trace(mut tracer: Tracer, graph: &Graph, policy: &Policy) -> Result<()> {
    tracer.recall_names();
    tracer.follow_recurrent()?;
    // First the norms and scales that are still nodes, so that only the folded ones are left.
    let is_never_folded = |usage: &InitializerUse| !folding::may_be_folded(usage);
    tracer.follow_formulas(is_never_folded)?;
    tracer.follow_hints(is_never_folded)?;
    tracer.follow_folds()?;
    tracer.follow_formulas(folding::may_be_folded)?;
    tracer.follow_hints(folding::may_be_folded)?;
    let mut index = tracer.index();
    tracer.follow_content(&mut index)?;
    tracer.search_formulas()?;
    tracer.follow_merges(&mut index)?;
    if policy.outputs_agree {
        return tracer.defer_to_outputs();
    }
    tracer.excuse_zero_biases()?;
    tracer.excuse_unused_parts(graph);
    tracer.excuse_computed_tables()?;
    tracer.account_for_cuts(graph);
    tracer.account_for_unproved();
    tracer.account_for_tables()?;
    tracer.require_whole_decoders(graph);
    tracer.admit_guesses()
}

/// Whether only a run can show that two graphs compute the same. One that was edited is known not to.
pub fn need_a_run(graphs: [&Graph; 2], meter: &Meter) -> Result<bool> {
    Ok(matches!(isomorphism::of(graphs, meter)?, Isomorphism::Unlike(_) | Isomorphism::OtherOpsets(_)))
}

/// The names of a graph's shapes, axes, scalars and masks, as opposed to its weights.
pub fn graphs_own<'m>(model: &'m Model, meter: &Meter) -> Result<HashSet<&'m str>> {
    let mut own = HashSet::default();
    if let Some(graph) = &model.graph {
        let wiring = Wiring::of(model, graph, &model.items.iter().collect_vec());
        for (at, item) in model.items.iter().enumerate() {
            own.extend(constants::is_graphs_own(&wiring, at, item, meter)?.then_some(&*item.name));
        }
    }
    Ok(own)
}

fn is_counted(slot: &Slot) -> bool {
    slot.role == Role::Required && slot.item.tensor().is_some()
}

fn at_best_equivalent(finding: Finding) -> Finding {
    Finding { verdict: Some(Verdict::Equivalent), ..finding }
}

fn of_graphs(isomorphism: Isomorphism, policy: &Policy) -> Finding {
    let parity = "Run `samemodel parity` to compare their outputs";
    match isomorphism {
        Isomorphism::Same => Finding::note(Code::Graph, "The graphs have the same nodes, attributes and connections."),
        Isomorphism::Edited(how) if !policy.weights_only => {
            Finding::different(Code::Graph, format!("The graph was changed: {how}. {parity}, or pass --weights-only."))
        }
        Isomorphism::Redeclared(how) if !policy.weights_only => {
            at_best_equivalent(Finding::warning(Code::Graph, format!("The graphs have the same nodes, but {how}.")))
        }
        Isomorphism::Edited(how)
        | Isomorphism::Redeclared(how)
        | Isomorphism::OtherOpsets(how)
        | Isomorphism::Unlike(how) => {
            let advice = if policy.weights_only {
                format!(" Equal weights do not prove them the same. {parity}.")
            } else {
                String::new()
            };
            at_best_equivalent(Finding::note(Code::Graph, format!("The graphs differ: {how}.{advice}")))
        }
    }
}

/// In isomorphic graphs, pairs constants by position, whatever their names.
fn link_by_place(wirings: [&Wiring; 2], matcher: &mut Matcher) -> bool {
    let [ours, theirs] = wirings.map(|wiring| &wiring.uses);
    if ours.len() != theirs.len() || ours.iter().zip(theirs).any(|(a, b)| a.input != b.input) {
        return false;
    }
    let is_placed = |side: Side, at: usize| !wirings[side].constants[at].uses.is_empty();
    matcher.unlink(|link| is_placed(Side::Source, link.sources[0]) || is_placed(Side::Export, link.export));
    let by_rule: HashSet<_> = matcher.links.iter().map(|link| (link.sources[0], link.export)).collect();
    let places = ours.iter().zip(theirs).map(|(a, b)| (a.constant, b.constant)).unique();
    for (source, export) in places.filter(|pair| !by_rule.contains(pair)) {
        let slot = matcher.slots[Side::Source][source];
        let via = (slot.name != matcher.slots[Side::Export][export].name).then_some(Step::Rename).into_iter().collect();
        matcher.add(Link { sources: smallvec![source], export, via, expected: Ok(Expected::AsStored(slot.item)) });
    }
    true
}

/// Excludes a graph's own constants, and tensors that a checkpoint holds only for training.
fn set_aside(side: Side, wiring: Option<&Wiring>, matcher: &mut Matcher, policy: &Policy, meter: &Meter) -> Result<()> {
    let mut transient = Vec::new();
    for (at, slot) in matcher.unlinked(side).map(|(at, slot)| (at, *slot)).collect_vec() {
        let is_own = wiring.map_or(Ok(false), |wiring| constants::is_graphs_own(wiring, at, slot.item, meter))?;
        let classes = policy.loaders[side.other()].loaded.iter().flat_map(|it| &it.loading).map(|it| &it.class);
        let mut buffers = classes.flat_map(|class| &class.parts).flat_map(|part| &part.row.buffers);
        let is_rebuilt =
            wiring.is_some() && buffers.any(|ending| ending != "bias" && names::ends_with(slot.name, ending));
        if is_own || is_rebuilt || names::last_segment(slot.name) == "num_batches_tracked" {
            matcher.slots[side][at].role = Role::Optional;
        }
        let Some(wiring) = wiring else { continue };
        transient.extend(wiring.constants[at].is_marked_as_transient().then_some(slot.name));
        // The user knows an anonymous weight by the name of its parameter.
        let is_ignored = |usage: &InitializerUse| {
            let name = usage.module.as_ref().zip(usage.key()).map(|(module, key)| directory::join(module, key));
            name.is_some_and(|name| policy.ignore.iter().any(|pattern| glob::matches(pattern, &name)))
        };
        let constant = &wiring.constants[at];
        matcher.slots[side][at].ignored |=
            constant.is_anonymous && !constant.uses.is_empty() && wiring.uses_of(at).all(is_ignored);
    }
    if !transient.is_empty() {
        let message =
            format!("Not counted, since no state dict holds them: the {side}'s {}.", names::summary(&transient));
        matcher.findings.push(Finding::note(Code::NotState, message));
    }
    Ok(())
}

/// The weights that lose precision in a Cast node of the graph on `side`, and not in the other model.
fn narrowed_weights(side: Side, wirings: &[Option<Wiring>; 2], matcher: &Matcher, policy: &Policy) -> Option<Finding> {
    let casts = |side: Side, link: &Link| {
        let at = link.place(side);
        let uses = wirings[side].iter().flat_map(move |wiring| wiring.uses_of(at));
        // A mask or a table of indices may well be stored as floats.
        uses.filter_map(|usage| usage.narrowed.filter(|to| to.float().is_some() || usage.key().is_some())).collect_vec()
    };
    let (mut narrowed, mut is_allowed) = (Vec::new(), policy.tolerance.allow_rounding);
    for link in
        matcher.links.iter().filter(|it| Side::BOTH.iter().all(|&side| !matcher.slots[side][it.place(side)].ignored))
    {
        let (theirs, other) = (casts(side.other(), link), matcher.slots[side.other()][link.place(side.other())]);
        let is_new = |to: &Dtype| !theirs.contains(to) && other.item.tensor().is_some_and(|it| it.dtype != *to);
        for to in casts(side, link).into_iter().filter(is_new).dedup() {
            is_allowed &= to.float().is_some();
            narrowed.push(format!("{} to {to}", other.name));
        }
    }
    (!narrowed.is_empty()).then(|| {
        let message = format!("The {side}'s graph casts {} before use.", names::first_few(&narrowed));
        if is_allowed {
            Finding { verdict: Some(Verdict::Close), ..Finding::note(Code::Cast, message) }
        } else {
            Finding::different(Code::Cast, format!("{message} If a narrower float is meant, pass --allow-cast."))
        }
    })
}

fn unread_weights(side: Side, wiring: &Wiring, other_wiring: Option<&Wiring>, matcher: &Matcher) -> Option<Finding> {
    let is_unread = |link: &&Link| {
        !wiring.constants[link.place(side)].is_read
            && other_wiring.is_none_or(|other| other.constants[link.place(side.other())].is_read)
    };
    let slots = matcher.links.iter().filter(is_unread).map(|link| &matcher.slots[side][link.place(side)]);
    let unread = slots
        .filter(|slot| !slot.ignored && !slot.name.ends_with("num_batches_tracked"))
        .map(|slot| slot.name)
        .collect_vec();
    let message = || {
        format!(
            "The {side} stores {}, but no node that leads to an output reads that. If a layer was removed on \
             purpose, name it with --ignore.",
            names::summary(&unread)
        )
    };
    // A graph that reads none of its weights is only a container for them.
    let reads_some = matcher.links.iter().any(|link| !is_unread(&link));
    let finding = if reads_some { Finding::different } else { Finding::warning };
    (!unread.is_empty()).then(|| finding(Code::UnusedWeight, message()))
}
