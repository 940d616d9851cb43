//! Compares two files of prediction tensors by name.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::measure::{Meter, Survey};
use samemodel_tensor::model::{Item, Model};

use super::terms::{Terms, UNNAMED};
use crate::judge;
use crate::pairing::{Expected, Pair, Work};
use crate::report::{Finding, Report, Status};

pub fn compare([expected, actual]: [&Model; 2], terms: &Terms, report: &mut Report) -> Result<()> {
    let pairs = links(expected, actual).into_iter().map(|link| pair(link, terms)).collect_vec();
    let meter = Meter::new(terms.progress.clone());
    let judgement = judge::judge(&pairs, expected, terms.tolerance, &meter)?;
    let is_answer = |pair: &Pair| {
        matches!(pair.work, Work::Compare { actual, .. } if actual.tensor().is_none_or(|it| it.elements() > 0))
            && pair.export.and_then(|name| name.rsplit('.').next()).is_some_and(|key| !terms.id_field.is(key))
    };
    if !pairs.iter().any(is_answer) && judgement.entries.iter().all(|entry| entry.status != Status::Missing) {
        report.findings.push(super::nothing_compared());
    }
    if judgement.entries.iter().all(|entry| entry.status != Status::Different) {
        let answers = pairs.iter().filter_map(|pair| match pair.work {
            Work::Compare { actual, .. } => Some((pair.export?, actual.tensor().filter(|it| it.is_readable())?)),
            _ => None,
        });
        let answers = answers.collect_vec();
        let surveys =
            answers.iter().map(|&(_, tensor)| Survey { tensor, moments: false, checksum: false }).collect_vec();
        let mut profiles = answers.iter().zip(meter.profiles(&surveys)?);
        let void = profiles.find(|((_, tensor), profile)| profile.nans > 0 && profile.nans >= tensor.elements());
        report.findings.extend(void.map(|((name, _), _)| super::doubts::only_nans(name)));
    }
    report.findings.extend(judgement.findings.into_iter().filter_map(of_predictions));
    report.entries.extend(judgement.entries);
    Ok(())
}

/// By equal names, except that a bare array pairs with the only one of the other side.
fn links<'m>(expected: &'m Model, actual: &'m Model) -> Vec<[Option<&'m Item>; 2]> {
    if let ([ours], [theirs]) = (&expected.items[..], &actual.items[..])
        && (ours.name.is_empty() || theirs.name.is_empty())
    {
        return vec![[Some(ours), Some(theirs)]];
    }
    let mut unpaired: HashMap<_, _> = actual.items.iter().map(|item| (&item.name, item)).collect();
    let mut links = expected.items.iter().map(|item| [Some(item), unpaired.remove(&item.name)]).collect_vec();
    links.extend(actual.items.iter().filter(|item| unpaired.contains_key(&item.name)).map(|item| [None, Some(item)]));
    links
}

fn pair<'m>(link: [Option<&'m Item>; 2], terms: &Terms) -> Pair<'m> {
    let name = link.iter().flatten().map(|item| item.name.as_str()).find(|name| !name.is_empty()).unwrap_or(UNNAMED);
    let work = match link {
        _ if !terms.takes(name, &[]) => Work::Ignored,
        [Some(expected), Some(actual)] => {
            Work::Compare { expected: Expected::AsStored(expected), actual: &actual.value, incidental: false }
        }
        [Some(expected), None] => Work::Missing(&expected.value),
        [None, actual] => actual.map_or(Work::Ignored, |actual| Work::Extra(&actual.value)),
    };
    Pair { sources: link[0].map(|_| name).into_iter().collect(), export: link[1].map(|_| name), via: Vec::new(), work }
}

/// Adapts a finding to predictions. The judge's wording assumes weights, training and `compare` flags.
fn of_predictions(mut finding: Finding) -> Option<Finding> {
    let is_for_compare =
        finding.code == Code::Advice && ["--allow-", "--rename"].iter().any(|flag| finding.message.contains(flag));
    let wording = [
        (", as by training", ""),
        (", as if initialised again", ""),
        ("the source", "the expected file"),
        ("the export", "the output"),
    ];
    for (ours, theirs) in wording {
        finding.message = finding.message.replace(ours, theirs);
    }
    (!is_for_compare).then_some(finding)
}
