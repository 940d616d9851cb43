//! Decides which source tensor corresponds to each export tensor.

pub mod adapter;
pub mod discovery;
mod gguf;
mod in_memory;
mod matcher;
mod non_weights;
pub mod onnx;
mod prefixes;
pub mod quantized;
pub mod rules;
mod scope;
mod single_file;
mod slot;
mod spellings;
pub mod ties;
pub mod training_state;

use samemodel_base::fault::{Code, Result};
use samemodel_base::{glob, names};
use samemodel_tensor::measure::{Meter, Tolerance};
use samemodel_tensor::model::{Model, Value};

pub use in_memory::Loaders;
pub use non_weights::is_averaged;
pub use scope::hint_at_matching_set;
pub use training_state::{is_optimizer_state, is_training_state};

use crate::report::{Finding, Step};
use matcher::Matcher;
use rules::Rules;
use slot::{Role, Side, Slot};

/// What the user allows.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub source_key: Option<&'a str>,
    pub export_key: Option<&'a str>,
    pub ignore: &'a [String],
    pub allow_missing: &'a [String],
    pub rules: &'a Rules,
    pub tolerance: Tolerance,
    /// One loader must read both models, so no wrapper or prefix may change.
    pub same_loader: bool,
    /// A changed graph is no reason to fail.
    pub weights_only: bool,
    /// Two graphs were run, and gave the same outputs.
    pub outputs_agree: bool,
    /// Every value counts, even where one side is flat and the other nested.
    pub is_whole: bool,
    pub loaders: [Loaders<'a>; 2],
}

/// Becomes one entry of the report.
pub struct Pair<'m> {
    pub sources: Vec<&'m str>,
    pub export: Option<&'m str>,
    pub via: Vec<Step>,
    pub work: Work<'m>,
}

pub enum Work<'m> {
    Compare {
        expected: Expected<'m>,
        actual: &'m Value,
        incidental: bool,
    },
    /// The tensors are linked but cannot be equal, for this reason.
    Misfit(String),
    Tie,
    Missing(&'m Value),
    Extra(&'m Value),
    Ignored,
}

pub use slot::Expected;

#[derive(Default)]
pub struct Plan<'m> {
    pub pairs: Vec<Pair<'m>>,
    pub findings: Vec<Finding>,
    /// The part of each model that was used, when not all of it.
    pub keys: [Option<String>; 2],
}

impl Plan<'_> {
    pub fn compares_a_tensor(&self) -> bool {
        let holds_values = |value: &Value| value.tensor().is_some_and(|tensor| tensor.elements() > 0);
        self.pairs.iter().any(|pair| matches!(pair.work, Work::Compare { actual, .. } if holds_values(actual)))
    }
}

pub fn plan<'m>([source, export]: [&'m Model; 2], policy: &Policy, meter: &Meter) -> Result<Plan<'m>> {
    let mut plan = Plan::default();
    let slots = scope::select([source, export], policy, meter, &mut plan)?;
    let mut matcher = Matcher::run(slots, policy)?;
    if source.is_unnamed || export.is_unnamed {
        matcher.link_lone_tensors(source.is_unnamed != export.is_unnamed);
    }
    gguf::link([source, export], &mut matcher, policy, meter)?;
    onnx::link([source, export], &mut matcher, policy, meter)?;
    let ties = ties::account([source, export], &matcher, policy, meter, &mut plan.findings)?;
    plan.findings.append(&mut matcher.findings);
    plan.findings.extend(unused_patterns([source, export], &matcher, policy));
    plan.findings.extend(in_memory::findings(&matcher, policy));
    let has_no_loader = export.graph.is_none() && policy.loaders[Side::Export].loaded.is_empty();
    plan.findings.extend(kept_wrappers(&matcher).filter(|_| has_no_loader));
    plan.findings.extend(left_aside(&matcher));
    plan.pairs = into_pairs(matcher, ties, policy);
    Ok(plan)
}

/// Emits links in the source's order, so that it is read sequentially, and then the unpaired slots.
fn into_pairs<'m>(mut matcher: Matcher<'m>, mut ties: ties::Ties<'m>, policy: &Policy) -> Vec<Pair<'m>> {
    let mut links = std::mem::take(&mut matcher.links);
    links.sort_by_key(|link| link.sources[0]);
    let [sources, exports] = &matcher.slots;
    let pair = |link: matcher::Link<'m>| {
        let (export, parts) = (&exports[link.export], || link.sources.iter().map(|&at| &sources[at]));
        let incidental = export.item.incidental && parts().all(|part| part.item.incidental);
        let work = match link.expected {
            _ if export.ignored || parts().all(|part| part.ignored) => Work::Ignored,
            Ok(expected @ Expected::Reversed(_)) => {
                Work::Compare { expected, actual: &sources[link.sources[0]].item.value, incidental }
            }
            Ok(expected) => Work::Compare { expected, actual: &export.item.value, incidental },
            Err(reason) => Work::Misfit(reason),
        };
        Pair { sources: parts().map(|part| part.name).collect(), export: Some(export.name), via: link.via, work }
    };
    let mut pairs: Vec<_> = links.into_iter().map(pair).collect();
    for side in Side::BOTH {
        for (at, slot) in matcher.unlinked(side).filter(|(_, slot)| slot.role != Role::Optional) {
            let is_ignored = slot.ignored || matcher.matches_across(side, slot, policy.ignore);
            let kept = ties.remove(&(side, at)).filter(|_| !is_ignored);
            let work = match (side, kept) {
                _ if is_ignored => Work::Ignored,
                (_, Some(_)) => Work::Tie,
                _ if slot.is_dropped_on_loading => Work::Ignored,
                (Side::Source, _)
                    if slot.may_be_missing || matcher.matches_across(side, slot, policy.allow_missing) =>
                {
                    Work::Ignored
                }
                (Side::Source, _) => Work::Missing(&slot.item.value),
                (Side::Export, _) => Work::Extra(&slot.item.value),
            };
            let [source, export] = side.first_then_other(Some(slot.name), kept);
            pairs.push(Pair {
                sources: source.into_iter().collect(),
                export,
                via: kept.map(|_| Step::Tie).into_iter().collect(),
                work,
            });
        }
    }
    pairs
}

fn unused_patterns(models: [&Model; 2], matcher: &Matcher, policy: &Policy) -> Vec<Finding> {
    let is_used = |pattern: &String| {
        let pattern = std::slice::from_ref(pattern);
        let in_scope = |side: Side| {
            matcher.slots[side].iter().any(|slot| slot.matches(pattern) || matcher.matches_across(side, slot, pattern))
        };
        Side::BOTH.into_iter().any(in_scope)
            || models.iter().flat_map(|model| &model.items).any(|item| glob::matches(&pattern[0], &item.name))
    };
    let flagged =
        [("--ignore", policy.ignore), ("--ignore", policy.rules.ignore()), ("--allow-missing", policy.allow_missing)];
    let patterns = flagged.into_iter().flat_map(|(flag, patterns)| patterns.iter().map(move |pattern| (flag, pattern)));
    patterns.filter(|(_, pattern)| !is_used(pattern)).map(|(flag, pattern)| unused_pattern(flag, pattern)).collect()
}

pub fn unused_pattern(flag: &str, pattern: &str) -> Finding {
    let message = format!("{flag} '{pattern}' matches nothing. A pattern must match a whole name.");
    Finding::warning(Code::UnusedPattern, message)
}

fn kept_wrappers(matcher: &Matcher) -> Option<Finding> {
    let [sources, exports] = &matcher.slots;
    let (name, wrapper) = matcher.links.iter().filter(|link| !exports[link.export].ignored).find_map(|link| {
        let (source, export) = (sources[link.sources[0]].name, exports[link.export].name);
        // A model may have a submodule of its own that is called `module`.
        let is_own = |wrapper: &str| wrapper == "module" && source == export && !export.starts_with("module.");
        names::wrappers(export)
            .find(|wrapper| !is_own(wrapper) && exports[link.export].container.is_empty())
            .map(|wrapper| (export, wrapper))
    })?;
    let message = format!(
        "The export's names keep the wrapper `{wrapper}`, as in {name}. Only a loader that removes it will find them."
    );
    Some(Finding::warning(Code::Wrapper, message))
}

fn left_aside(matcher: &Matcher) -> impl Iterator<Item = Finding> {
    Side::BOTH.into_iter().filter_map(|side| {
        let is_aside =
            |slot: &&Slot| slot.role == Role::Optional && slot.item.incidental && slot.item.tensor().is_some();
        let aside: Vec<_> =
            matcher.unlinked(side).map(|(_, slot)| slot).filter(is_aside).map(|slot| slot.name).collect();
        let message =
            || format!("Not counted, since no state dict holds them: the {side}'s {}.", names::summary(&aside));
        (!aside.is_empty()).then(|| Finding::note(Code::NotState, message()))
    })
}
