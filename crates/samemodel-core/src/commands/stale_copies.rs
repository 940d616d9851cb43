//! Checks that copies of the same weights in one folder agree.

use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_base::progress::Progress;

use super::CompareOptions;
use super::comparer::Comparer;
use crate::package::{Component, Package, WeightSet};
use crate::report::{Finding, Report, Status, Verdict};

/// Compares the chosen weights with every other copy or, without `in_any_format`, with those in the same format.
pub fn stale(package: &Package, in_any_format: bool, progress: &Progress) -> Result<Vec<Finding>> {
    let options = CompareOptions { allow_cast: true, progress: progress.clone(), ..CompareOptions::default() };
    let (comparer, mut findings) = (Comparer::new(&options)?, Vec::new());
    for component in package.layout.iter().flat_map(|layout| &layout.components) {
        let mut copies =
            component.copies().filter(|copy| in_any_format || copy.family == component.chosen[0].family).peekable();
        if copies.peek().is_some() {
            let preferred = Package::of_component(&component.folder, &component.chosen, &comparer.meter)?;
            for copy in copies {
                findings.extend(compare(component, &preferred, copy, &comparer)?);
            }
        }
    }
    Ok(findings)
}

fn compare(component: &Component, preferred: &Package, copy: &WeightSet, comparer: &Comparer) -> Result<Vec<Finding>> {
    let other = match Package::of_component(&component.folder, std::slice::from_ref(copy), &comparer.meter) {
        Ok(other) => other,
        // Downloads often fetch one format, and only the index or pointer file of the other.
        Err(fault) if [Code::LostShard, Code::NotAModel].contains(&fault.code) => {
            return Ok(vec![Finding::warning(
                fault.code,
                format!("Beside the weights that were read: {}", fault.message),
            )]);
        }
        Err(fault) => return Err(fault),
    };
    let mut comparison = Report::open("compare");
    // Either copy may be the one with lower precision.
    let [wider, narrower] = if widest(preferred) > widest(&other) { [preferred, &other] } else { [&other, preferred] };
    comparer.weights(wider, narrower, &mut comparison)?;
    let named = |wanted: &[Status]| {
        let entries = comparison.entries.iter().filter(|entry| wanted.contains(&entry.status));
        entries.map(|entry| entry.name()).collect::<Vec<_>>()
    };
    let (differing, unpaired) = (named(&[Status::Different]), named(&[Status::Missing, Status::Extra]));
    let unread = named(&[Status::Unread]);
    let both = format!("{} and {} in {}", component.chosen[0].files[0], copy.files[0], component.folder.name());
    let is_damage = |it: &&Finding| it.verdict == Some(Verdict::Broken) && it.code == Code::Checksum;
    let mut findings: Vec<_> = comparison.findings.iter().filter(is_damage).cloned().collect();
    if !unread.is_empty() {
        findings.push(Finding::error(
            Code::Unread,
            format!("{both} could not be compared in {}.", names::summary(&unread)),
        ));
    }
    if !differing.is_empty() || unpaired.len() == comparison.entries.len() {
        let names = names::summary(if differing.is_empty() { &unpaired } else { &differing });
        let advice = "and a loader takes one without a word. Remove the stale one";
        findings
            .push(Finding::broken(Code::StaleWeights, format!("{both} hold different weights ({names}), {advice}.")));
    } else if !unpaired.is_empty() {
        let message = format!("{both} agree, but only one holds {}.", names::summary(&unpaired));
        findings.push(Finding::note(Code::StaleWeights, message));
    }
    Ok(findings)
}

fn widest(package: &Package) -> Option<usize> {
    package.model.tensors().max_by_key(|(_, tensor)| tensor.elements()).map(|(_, tensor)| tensor.dtype.width())
}
