//! Finds and opens the checkpoint that a training run saved.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use samemodel_base::{glob, limits, names};
use samemodel_store::Locator;
use samemodel_tensor::measure::{Claim, Difference, Meter, Survey, Tolerance};
use samemodel_tensor::model::{Item, Number, Plain, Value};

use crate::package::{Package, Selection};
use crate::training;

pub struct Checkpoint {
    pub path: PathBuf,
    pub package: Package,
    pub meter: Meter,
    /// The spellings under which the run may have recorded the path of its starting checkpoint.
    pub origins: Vec<String>,
    /// The run's `{steps}`.
    pub steps: u64,
}

/// The checkpoint among what a run wrote to `out`.
pub fn find(out: &Path, pattern: Option<&str>, run: &str) -> Result<PathBuf> {
    let nothing = |what: String| Fault::error(Code::NothingSaved, format!("The {run} run saved {what}."));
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
                    // Comparing the digit count first makes the names sort numerically.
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
    pub fn open(path: PathBuf, origin: Option<&Path>, steps: u64, progress: &Progress) -> Result<Self> {
        let (meter, selection) = (Meter::new(progress.clone()), Selection { all_files: true, ..Selection::default() });
        let package =
            crate::commands::open_with(&Locator::new(false, progress), &Default::default(), &path, &selection, &meter)?;
        let origins =
            origin.into_iter().flat_map(|origin| origin.canonicalize().into_iter().chain([origin.to_owned()]));
        Ok(Self { path, package, meter, steps, origins: origins.map(|path| path.display().to_string()).collect() })
    }

    fn trained(&self, ignore: &[String]) -> Vec<&Item> {
        let mut trained = training::trained(&self.package.model.items);
        trained.retain(|item| !ignore.iter().any(|pattern| item.is_called(pattern)));
        trained
    }

    /// Whether `other` also holds all of these weights. File names are ignored, since they may contain the step.
    pub fn has_the_weights_of(&self, other: &Self, tolerance: Tolerance, ignore: &[String]) -> Result<bool> {
        let place = |item: &Item| match item.name_parts().last() {
            Some(inside_the_file) => inside_the_file.to_owned(),
            None => item.name.clone(),
        };
        let candidates = other.package.model.items.iter().into_group_map_by(|item| names::template(&place(item)));
        'weights: for item in self.trained(ignore) {
            let alike = candidates.get(&names::template(&place(item))).map_or(&[][..], Vec::as_slice);
            let namesakes = alike.iter().copied().filter(|it| place(it) == place(item)).collect_vec();
            // A bare array is named after its file, and that name may contain the step.
            for candidate in if namesakes.is_empty() { alike } else { &namesakes } {
                if self.agree(&item.value, &candidate.value, tolerance)? {
                    continue 'weights;
                }
            }
            return Ok(false);
        }
        Ok(true)
    }

    fn agree(&self, ours: &Value, theirs: &Value, tolerance: Tolerance) -> Result<bool> {
        Ok(match (ours, theirs) {
            (Value::Tensor(ours), Value::Tensor(theirs)) => {
                self.meter.prove(&[Claim::agrees(ours.clone(), theirs.clone(), tolerance)])? == [true]
            }
            (Value::Plain(Plain::Number(ours)), Value::Plain(Plain::Number(theirs))) => {
                Difference::of_numbers(*ours, *theirs, tolerance).beyond.count == 0
            }
            _ => false,
        })
    }

    /// Rejects non-finite weights: NaN equals NaN, so they would match whether or not the state was restored.
    pub fn require_sound_weights(&self, ignore: &[String]) -> Result<()> {
        if self.trained(&[]).is_empty() {
            let message = format!(
                "{} holds no weights in a format that can be read. Pick the checkpoint out with --saved.",
                self.path.display()
            );
            return Err(Fault::error(Code::NoWeights, message));
        }
        let mut unsound = Vec::new();
        for item in self.trained(ignore) {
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
        Err(Fault::error(Code::NonFinite, message))
    }
}
