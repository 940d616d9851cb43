//! The checkpoint that one run saved, and making two of them comparable.

use std::fs;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use itertools::Itertools;

use crate::bytes::Locator;
use crate::fault::{Fault, Result};
use crate::measure::{Meter, Survey};
use crate::model::{Item, Number, Plain, Value};
use crate::package::{Package, Selection};
use crate::progress::Progress;
use crate::report::{Entry, StateKind, Status};
use crate::{glob, limits, names, training};

pub struct Checkpoint {
    pub path: PathBuf,
    pub package: Package,
    pub meter: Meter,
    /// The ways in which the run may have written down the path that it started from.
    origins: Vec<String>,
}

/// The checkpoint among what a run wrote to `out`.
pub fn find(out: &Path, pattern: Option<&str>, run: &str) -> Result<PathBuf> {
    let nothing = |what: String| Fault::error("nothing-saved", format!("The {run} run saved {what}."));
    match (pattern, &children(out)?[..]) {
        (_, []) => Err(nothing("nothing in {out}. Make the command save there when it stops".to_owned())),
        (None, [only]) => Ok(only.clone()),
        (None, _) => Ok(out.to_owned()),
        (Some(pattern), _) => {
            let relative = |path: &Path| path.strip_prefix(out).unwrap_or(path).to_string_lossy().replace('\\', "/");
            let (mut found, mut pending) = (Vec::new(), children(out)?);
            while let Some(path) = pending.pop() {
                let name = relative(&path);
                if [pattern.trim_end_matches('/'), &format!("*/{pattern}")].iter().any(|it| glob::matches(it, &name)) {
                    // Digits compare as numbers once the longer run counts as the greater.
                    let digits = names::number_spans(&name).map(|span| name[span].trim_start_matches('0').to_owned());
                    found.push((digits.map(|digits| (digits.len(), digits)).collect_vec(), path));
                } else if path.is_dir() {
                    limits::FOLDER_DEPTH.check(&name, name.matches('/').count() as u64)?;
                    pending.extend(children(&path)?);
                }
            }
            let held = names::first_few(&children(out)?.iter().map(|path| relative(path)).sorted().collect_vec());
            let highest = found.into_iter().max().map(|(_, path)| path);
            highest.ok_or_else(|| nothing(format!("nothing that matches --saved '{pattern}'. {{out}} holds {held}")))
        }
    }
}

fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    listed.map_err(|error| Fault::io(&folder.display().to_string(), &error))
}

impl Checkpoint {
    pub fn open(path: PathBuf, origin: &Path, progress: &Progress) -> Result<Self> {
        let (meter, selection) = (Meter::new(progress.clone()), Selection { all_files: true, variant: None });
        let package = crate::commands::open_with(&Locator::new(false, progress), &path, &selection, &meter)?;
        let origins = origin.canonicalize().into_iter().chain([origin.to_owned()]);
        Ok(Self { path, package, meter, origins: origins.map(|path| path.display().to_string()).collect() })
    }

    fn trained(&self) -> impl Iterator<Item = &Item> {
        self.package.model.items.iter().filter(|item| training::is_trained(item))
    }

    pub fn trained_names(&self) -> HashSet<&str> {
        self.trained().map(|item| item.name.as_str()).collect()
    }

    /// NaN agrees with NaN, whatever was restored.
    pub fn require_sound_weights(&self, ignore: &[String]) -> Result<()> {
        if self.trained().next().is_none() {
            let message = format!(
                "{} holds no weights in a format that can be read. Pick the checkpoint out with --saved.",
                self.path.display()
            );
            return Err(Fault::error("no-weights", message));
        }
        let mut unsound = Vec::new();
        for item in self.trained().filter(|item| !ignore.iter().any(|pattern| item.is_called(pattern))) {
            let is_sound = match &item.value {
                Value::Plain(plain) => !matches!(plain, Plain::Number(Number::Real(real)) if !real.is_finite()),
                Value::Tensor(tensor) if !tensor.is_readable() => true,
                Value::Tensor(tensor) => {
                    let profile = &self.meter.profiles(&[Survey { tensor, moments: false, checksum: false }])?[0];
                    // A mask may hold some infinities from the start.
                    profile.nans == 0 && (profile.infinities == 0 || profile.infinities < tensor.elements())
                }
            };
            unsound.extend((!is_sound).then_some(item.name.as_str()));
        }
        if unsound.is_empty() {
            return Ok(());
        }
        let message = format!(
            "The weights became NaN or infinite in the uninterrupted run ({}), so it proves nothing about resuming. \
             Make the run stable first.",
            names::summary(&unsound)
        );
        Err(Fault::error("non-finite", message))
    }
}

/// The two packages without what differs only because they come from two runs, and an entry for each piece of
/// bookkeeping that was taken out. `folders` are the names of the runs' folders.
pub fn level(checkpoints: [&Checkpoint; 2], folders: &[String]) -> ([Package; 2], Vec<Entry>) {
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
        if let (Plain::Text(one), Plain::Text(other)) = (ours, &*theirs) {
            // A path into the interrupted run's folder may mean "where I started" or "what I saved earlier".
            let from_origin = |side: usize, text: &str| {
                let origins = checkpoints[side].origins.iter();
                anywhere(&origins.fold(text.to_owned(), |text, origin| text.replace(origin, "{checkpoint}")))
            };
            if anywhere(one) == anywhere(other) || from_origin(0, one) == from_origin(1, other) {
                theirs.clone_from(ours);
            }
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
