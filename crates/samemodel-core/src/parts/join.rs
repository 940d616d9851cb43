//! Checks that the parts belong to one comparison, and joins their results.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Share;

use super::{Measurements, Results, Stored};
use crate::judge::PairResult;

pub fn join(mut parts: Vec<Stored>) -> Result<Results> {
    parts.sort_by_key(|stored| stored.part.number);
    let first = parts.first().ok_or_else(|| Fault::error(Code::Usage, "Give the JSON report of every part."))?;
    parts.iter().try_for_each(|other| check_alike(first, other))?;
    check_not_replaced(&parts)?;
    check_complete(&parts)?;
    let weights = join_measurements(&mut parts)?;
    Ok(Results { weights, ..parts.swap_remove(0).results })
}

fn mismatch(one: &Stored, other: &Stored, how: &str) -> Fault {
    Fault::error(Code::PartMismatch, format!("{} and {} are not parts of one comparison: {how}.", one.file, other.file))
}

fn check_alike(first: &Stored, other: &Stored) -> Result<()> {
    let refuse = |how: String| Err(mismatch(first, other, &how));
    let (ours, theirs) = (&first.results, &other.results);
    if first.part.count != other.part.count {
        return refuse(format!("they are {} and {}. Remove what an earlier run left", first.part, other.part));
    }
    let flags = ours.options.keys().chain(theirs.options.keys()).unique();
    let flags = flags.filter(|&flag| ours.options.get(flag) != theirs.options.get(flag)).map(String::as_str);
    let flags = flags.chain((ours.gate != theirs.gate).then_some("--strict or --require")).join(", ");
    if !flags.is_empty() {
        return refuse(format!("their options differ in {flags}. Run every part with the same options"));
    }
    for (role, (ours, theirs)) in ["source", "export"].into_iter().zip(ours.files.iter().zip(&theirs.files)) {
        if ours.len() != theirs.len() {
            return refuse(format!(
                "they read other inputs, whose {role}s have {} and {} files",
                ours.len(),
                theirs.len()
            ));
        }
        if let Some((ours, theirs)) = ours.iter().zip(theirs).find(|(ours, theirs)| !ours.is(theirs)) {
            let (name, other_name) = (&ours.name, &theirs.name);
            let how = if name == other_name && ours.content != theirs.content {
                "changed between them".to_owned()
            } else {
                format!("is another file than {other_name}")
            };
            let dates = ours.seat.as_ref().map_or(
                "",
                |_| ". A large copy must have the same path and modification time, as with cp -p or rsync -a",
            );
            return refuse(format!("they read other inputs, since the {role}'s {name} {how}{dates}"));
        }
    }
    Ok(())
}

/// A modification time can be reset, but a replaced or rewritten file is still detected.
fn check_not_replaced(parts: &[Stored]) -> Result<()> {
    let mut seen = HashMap::default();
    for stored in parts {
        for file in stored.results.files.iter().flatten() {
            let Some((path, inode)) = &file.seat else { continue };
            let (earlier, earlier_inode) = *seen.entry(path).or_insert((stored, inode));
            if inode != earlier_inode {
                let how = format!("they read other inputs, since {} was replaced or changed between them", file.name);
                return Err(mismatch(earlier, stored, &how));
            }
        }
    }
    Ok(())
}

/// `parts` are sorted, and agree on the count.
fn check_complete(parts: &[Stored]) -> Result<()> {
    if let Some([one, other]) = parts.array_windows().find(|[one, other]| one.part == other.part) {
        let message =
            format!("Part {} is repeated, in {} and {}. Give each part once.", one.part, one.file, other.file);
        return Err(Fault::error(Code::PartRepeated, message));
    }
    let count = parts[0].part.count;
    let is_missing = |number: &u32| parts.binary_search_by_key(number, |stored| stored.part.number).is_err();
    let missing = (1..=count).filter(is_missing).map(|number| format!("{number}/{count}")).collect_vec();
    if !missing.is_empty() {
        let (how_many, which) = (names::counted(missing.len(), "part"), names::first_few(&missing));
        let message = format!(
            "There is no verdict with {how_many} missing: {which}. Run what is missing, then merge all {count}."
        );
        return Err(Fault::error(Code::PartMissing, message));
    }
    Ok(())
}

fn join_measurements(parts: &mut [Stored]) -> Result<Measurements> {
    if let Some(alone) = parts.iter().position(|stored| stored.results.weights.stands_alone) {
        return join_one_plan(&mut parts[alone..=alone]);
    }
    let digest = |stored: &Stored| stored.results.weights.plan.digest.clone();
    if let Some(other) = parts.iter().find(|other| digest(other) != digest(&parts[0])) {
        return Err(mismatch(&parts[0], other, "they paired the tensors in other ways, so their inputs differ"));
    }
    join_one_plan(parts)
}

fn join_one_plan(parts: &mut [Stored]) -> Result<Measurements> {
    let plan = parts[0].results.weights.plan.clone();
    let diagnosis = parts.iter_mut().find_map(|stored| stored.results.weights.diagnosis.take());
    let all = parts.iter_mut().flat_map(|stored| stored.results.weights.results.drain(..));
    let by_pair = all.sorted_by_key(|result| result.task.pair).chunk_by(|result| result.task.pair);
    let results = by_pair.into_iter().filter_map(|(_, results)| of_whole_pair(results.collect())).collect_vec();
    // Check independently that the partition covered every pair.
    if !results.iter().map(|result| result.task.pair).eq(0..plan.pairs) {
        let message = "The parts do not account for every tensor. Run them all again, from the same locations.";
        return Err(Fault::error(Code::PartMismatch, message));
    }
    Ok(Measurements { plan, stands_alone: false, results, diagnosis })
}

/// The result for the whole pair or, if passing shares cover it, the weakest of their passes.
fn of_whole_pair(mut results: Vec<PairResult>) -> Option<PairResult> {
    if let Some(whole) = results.iter().position(|result| result.task.share.is_none()) {
        return Some(results.swap_remove(whole));
    }
    let is_covered = Share::cover(&results.iter().filter_map(|result| result.task.share.as_deref()).collect_vec());
    results.into_iter().max_by_key(|result| result.entry.status).filter(|_| is_covered)
}
