//! Removes the bookkeeping that differs between any two runs from two checkpoints.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_tensor::model::{Item, Number, Plain, Value};

use super::checkpoint::Checkpoint;
use crate::package::Package;
use crate::report::{Entry, StateKind, Status};
use crate::training;

/// Returns the two normalised packages, and an entry for each bookkeeping value removed. `folders` are the names of the
/// runs' folders.
pub fn normalise(checkpoints: [&Checkpoint; 2], folders: &[String]) -> ([Package; 2], Vec<Entry>) {
    let anywhere = |text: &str| folders.iter().fold(text.to_owned(), |text, folder| text.replace(folder, "{run}"));
    let mut packages = checkpoints.map(|checkpoint| checkpoint.package.clone());
    for item in packages.iter_mut().flat_map(|package| &mut package.model.items) {
        if folders.iter().any(|folder| item.name.contains(folder)) {
            let (head, key) = item.name.split_at(item.key_start);
            item.file_end = anywhere(&item.name[..item.file_end as usize]).len() as u32;
            (item.key_start, item.name) = (anywhere(head).len(), anywhere(head) + &anywhere(key));
        }
    }

    let [source, export] = packages.each_mut().map(|package| &mut package.model.items);
    let mut counterparts: HashMap<&str, &mut Value> = export.iter_mut().map(|it| (&*it.name, &mut it.value)).collect();
    let mut agreeing = HashSet::default();
    for item in source.iter() {
        let Some((Value::Plain(ours), Value::Plain(theirs))) = Some(&item.value).zip(counterparts.remove(&*item.name))
        else {
            continue;
        };
        let is_given = |side: usize, plain: &Plain| is_an_argument(item, plain, checkpoints[side]);
        let from_origin = |side: usize, text: &str| {
            let origins = checkpoints[side].origins.iter();
            anywhere(&origins.fold(text.to_owned(), |text, origin| text.replace(origin, "{checkpoint}")))
        };
        let is_level = match (ours, &*theirs) {
            _ if ours == theirs => false,
            _ if is_given(0, ours) && is_given(1, theirs) => true,
            // A path into the interrupted run's folder may be the starting checkpoint or an earlier save.
            (Plain::Text(one), Plain::Text(other)) => {
                anywhere(one) == anywhere(other) || from_origin(0, one) == from_origin(1, other)
            }
            _ => false,
        };
        if is_level {
            theirs.clone_from(ours);
        }
        agreeing.extend((ours == theirs).then(|| item.name.clone()));
    }

    let [ours, theirs] = [source, export].map(|items| {
        let bookkeeping = training::bookkeeping(items);
        let is_aside = |item: &mut Item| bookkeeping.contains(&item.name) && !agreeing.contains(&item.name);
        items.extract_if(.., is_aside).map(|item| item.name).collect_vec()
    });
    let sides: [HashSet<_>; 2] = [&ours, &theirs].map(|names| names.iter().collect());
    let entry = |name: &String| {
        let [source, export] = sides.each_ref().map(|side| side.contains(name).then(|| name.clone()));
        Entry { kind: Some(StateKind::Bookkeeping), ..Entry::new(source, export, Status::Ignored) }
    };
    (packages, ours.iter().chain(&theirs).unique().map(entry).collect())
}

/// Whether the value only records the `{checkpoint}` or `{steps}` that the run was given. A step counter that a restart
/// reset to 0 also ends at `{steps}`, so the name must identify it as an argument.
fn is_an_argument(item: &Item, value: &Plain, checkpoint: &Checkpoint) -> bool {
    match value {
        // A run from nothing has no path to record.
        Plain::None => checkpoint.origins.is_empty(),
        Plain::Text(text) if text.is_empty() => checkpoint.origins.is_empty(),
        Plain::Text(text) => Path::new(&**text)
            .canonicalize()
            .is_ok_and(|path| checkpoint.origins.iter().any(|origin| path == Path::new(origin))),
        Plain::Number(Number::Integer(steps)) => *steps == checkpoint.steps.into() && training::is_an_option(item),
        _ => false,
    }
}
