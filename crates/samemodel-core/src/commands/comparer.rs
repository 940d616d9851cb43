//! The stages from pairing on, for two packages that are already open.

use super::CompareOptions;
use crate::bytes::Locator;
use crate::fault::Result;
use crate::judge::{self, tie_flags};
use crate::measure::{Meter, Tolerance};
use crate::package::{Layout, Package};
use crate::pairing::rules::Rules;
use crate::pairing::{self, Policy, discovery};
use crate::report::{Finding, Report, Status};
use crate::{settings, training};

pub(super) struct Comparer<'a> {
    pub options: &'a CompareOptions,
    pub rules: Rules,
    tolerance: Tolerance,
    pub ignored_settings: Vec<String>,
    pub meter: Meter,
    pub locator: Locator,
    /// See [`Policy::same_loader`].
    pub same_loader: bool,
    /// The caller knows that both sides are training checkpoints, with weights in them.
    pub is_training_run: bool,
}

impl<'a> Comparer<'a> {
    pub fn new(options: &'a CompareOptions) -> Result<Self> {
        let meter = Meter::new(options.progress.clone());
        let locator = Locator::new(options.use_token, &options.progress);
        Ok(Self {
            options,
            rules: options.read_rules()?,
            tolerance: options.tolerance()?,
            ignored_settings: options.ignore_setting.clone(),
            meter,
            locator,
            same_loader: false,
            is_training_run: false,
        })
    }

    pub fn policy(&self) -> Policy<'_> {
        Policy {
            source_key: self.options.source_key.as_deref(),
            export_key: self.options.export_key.as_deref(),
            ignore: &self.options.ignore,
            allow_missing: &self.options.allow_missing,
            rules: &self.rules,
            tolerance: self.tolerance,
            same_loader: self.same_loader,
            weights_only: self.options.weights_only,
            is_whole: self.options.all_files,
        }
    }

    /// Adds the entries and findings of one pair of models, and returns the rules that it proposes.
    pub fn weights(&self, source: &Package, export: &Package, report: &mut Report) -> Result<Option<Rules>> {
        let (models, policy, meter) = ([&source.model, &export.model], self.policy(), &self.meter);
        let mut plan = pairing::plan(models, &policy, meter)?;
        self.options.progress.add_failed_on_headers(judge::failed_on_headers(&plan.pairs));
        let mut judgement = judge::judge(&plan.pairs, &source.model, self.tolerance, meter)?;
        source.confirm_unchanged().and(export.confirm_unchanged())?;
        for (role, key) in ["source", "export"].into_iter().zip(&plan.keys) {
            if let Some(input) = report.inputs.iter_mut().rfind(|input| input.role == role) {
                input.key.clone_from(key);
            }
        }

        let has = |wanted: fn(Status) -> bool| judgement.entries.iter().any(|entry| wanted(entry.status));
        let has_failed = has(|status| matches!(status, Status::Different | Status::Missing | Status::Extra));
        if !has_failed && !has(|status| status == Status::Unread) && !plan.compares_a_tensor() && !self.is_training_run
        {
            let message = "No tensor was compared, so there is no verdict. Check the paths and the --ignore patterns.";
            report.findings.push(Finding::error("nothing-compared", message));
        }
        report.findings.append(&mut judgement.findings);
        report.findings.append(&mut plan.findings);
        let mut rules = None;
        if has_failed {
            report.findings.extend(pairing::hint_at_matching_set(models, &policy, meter)?);
            rules = discovery::propose(&plan, &judgement.entries, models, &policy, meter, &mut report.findings)?;
        }
        if self.is_training_run || plan.keys == [None, None] && models.into_iter().rev().all(training::is_checkpoint) {
            training::label(&mut judgement.entries, models);
        }
        report.entries.append(&mut judgement.entries);
        report.proposed_rules = rules.as_ref().map(Rules::to_toml);
        Ok(rules)
    }

    pub fn settings(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        let CompareOptions { ignore, weights_only, .. } = self.options;
        judge::other_files::compare([source, export], ignore, !weights_only, &self.meter, &mut report.findings)?;
        let (original, exported) = match (&source.layout, &export.layout) {
            _ if self.options.weights_only => return Ok(()),
            (Some(original), Some(exported)) => (original, exported),
            (Some(original), None) => return note_unpaired_settings(original, "export", report),
            (None, Some(exported)) => {
                // The export's config has no original to be compared with, but it must at least fit the tensors.
                let contradictions = tie_flags::contradictions(&export.model, &self.meter)?;
                report.findings.extend(contradictions.into_iter().map(|it| Finding::warning(&it.code, it.message)));
                return note_unpaired_settings(exported, "source", report);
            }
            (None, None) => return Ok(()),
        };
        // The settings stage follows a manifest by itself.
        let depth = if original.has_manifest || exported.has_manifest { 1 } else { usize::MAX };
        for source in original.components.iter().take(depth) {
            if let Some(export) = exported.components.iter().find(|export| export.prefix == source.prefix)
                && (settings::is_package(&source.folder)? || settings::is_package(&export.folder)?)
            {
                report.findings.extend(settings::compare(&source.folder, &export.folder, &self.ignored_settings)?);
            }
        }
        Ok(())
    }
}

fn note_unpaired_settings(folder: &Layout, file_side: &str, report: &mut Report) -> Result<()> {
    if settings::is_package(&folder.root)? {
        let message =
            format!("The settings in {} were not compared, since the {file_side} is no folder.", folder.root.name());
        report.findings.push(Finding::note("settings-skipped", message));
    }
    Ok(())
}
