//! The stages from pairing on, for two packages that are already open.

use super::CompareOptions;
use crate::bytes::Locator;
use crate::fault::Result;
use crate::judge::{self, Ruling, Task, glance, other_files, tie_flags};
use crate::measure::{Meter, Tolerance};
use crate::model::Model;
use crate::package::{Layout, Package};
use crate::pairing::rules::Rules;
use crate::pairing::{self, Plan, Policy, discovery};
use crate::parts::{Diagnosis, Part, Worksheet};
use crate::report::{Finding, Report};
use crate::{settings, training};

/// Enough to span a layer or two.
const PAIRS_GLANCED_AT: usize = 32;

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

    /// Makes quantised weights read as floats. The other tensors of a quantised export are often cast, so under
    /// `--allow-quantized` they may be.
    pub fn decode_quantized(&mut self, source: &mut Package, export: &mut Package, report: &mut Report) -> Result<()> {
        let (models, is_allowed) = ([&mut source.model, &mut export.model], self.tolerance.allow_quantized);
        report.findings.extend(pairing::quantized::decode(models, is_allowed, &self.meter)?);
        self.tolerance.allow_rounding |= is_allowed && export.model.tensors().any(|(_, it)| it.quantization.is_some());
        Ok(())
    }

    /// Adds the entries, findings and proposed rules of one pair of models.
    pub fn weights(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        self.worksheet(source, export, Part::ONLY)?.enter_in(report);
        Ok(())
    }

    /// Does all the reading of weights that falls to `part`.
    pub fn worksheet(&self, source: &Package, export: &Package, part: Part) -> Result<Worksheet> {
        let models = [&source.model, &export.model];
        let (mut plan, stands_alone) = self.plan(models, part)?;
        other_files::excuse_patterns([source, export], &self.options.ignore, &mut plan.findings);
        let share = if stands_alone { Part::ONLY } else { part };
        let failed_on_headers = plan.pairs.iter().filter(|pair| judge::fails_on_headers(pair)).count();
        self.options.progress.add_failed_on_headers(failed_on_headers);
        let mut rulings = self.rule(&plan, share.tasks(&plan.pairs, self.tolerance), models)?;
        if self.is_training_run || plan.keys == [None, None] && models.into_iter().rev().all(training::is_checkpoint) {
            training::label(rulings.iter_mut().map(|ruling| &mut ruling.entry), models);
        }
        let is_first_to_fail = match rulings.iter().any(Ruling::has_failed) {
            true if failed_on_headers > 0 => share.is_first(),
            true => !self.sees_failure_before(&plan, rulings[0].task.pair)?,
            false => false,
        };
        let diagnosis = is_first_to_fail.then(|| self.diagnose(&plan, &rulings, models)).transpose()?;
        source.confirm_unchanged().and(export.confirm_unchanged())?;
        let mut plan = part.outline(&plan);
        plan.compares_a_tensor |= self.is_training_run;
        Ok(Worksheet { plan, stands_alone, rulings, diagnosis })
    }

    /// Pairing may read much, to prove a tie or choose a weight set. So parts plan on samples, which gives them all
    /// one plan, and share the proof. The flag tells that this part's share of the proof led it to another plan.
    fn plan<'m>(&self, models: [&'m Model; 2], part: Part) -> Result<(Plan<'m>, bool)> {
        let plan_with = |meter: &Meter| pairing::plan(models, &self.policy(), meter);
        if part == Part::ONLY {
            return Ok((plan_with(&self.meter)?, false));
        }
        let (presumed, presumptions) = self.meter.presuming(plan_with)?;
        let (index, count) = part.index_of_count();
        if !self.meter.prove(&presumptions.share(index, count))?.contains(&false) {
            return Ok((presumed, false));
        }
        let proved = plan_with(&self.meter)?;
        let stands_alone = part.outline(&proved) != part.outline(&presumed);
        Ok((proved, stands_alone))
    }

    fn rule(&self, plan: &Plan, tasks: Vec<Task>, [source, _]: [&Model; 2]) -> Result<Vec<Ruling>> {
        judge::rule(&plan.pairs, tasks, source, self.tolerance, &self.meter)
    }

    /// A failure that this misses costs only time: two parts then make the same diagnosis.
    fn sees_failure_before(&self, plan: &Plan, pair: usize) -> Result<bool> {
        glance::any_plainly_fails(&plan.pairs[pair.saturating_sub(PAIRS_GLANCED_AT)..pair], self.tolerance, &self.meter)
    }

    fn diagnose(&self, plan: &Plan, rulings: &[Ruling], models: [&Model; 2]) -> Result<Diagnosis> {
        let (policy, meter) = (self.policy(), &self.meter);
        // A rule is proposed for all transposed tensors at once, whichever part they fell to.
        let is_judged = |at: &usize| {
            rulings
                .binary_search_by_key(at, |ruling| ruling.task.pair)
                .is_ok_and(|it| rulings[it].task.stretch.is_none())
        };
        let elsewhere = (0..plan.pairs.len()).filter(|at| !is_judged(at));
        let transposed = glance::possibly_transposed(&plan.pairs, elsewhere, self.tolerance, meter)?;
        let transposed = self.rule(plan, transposed.into_iter().map(Task::whole).collect(), models)?;
        let entries: Vec<_> = rulings.iter().chain(&transposed).map(|ruling| &ruling.entry).collect();

        let mut findings = Vec::from_iter(pairing::hint_at_matching_set(models, &policy, meter)?);
        let rules = discovery::propose(plan, &entries, models, &policy, meter, &mut findings)?;
        Ok(Diagnosis { findings, proposed_rules: rules.as_ref().map(Rules::to_toml) })
    }

    pub fn settings(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        let CompareOptions { ignore, weights_only, .. } = self.options;
        report.findings.extend(other_files::compare([source, export], ignore, !weights_only, &self.meter)?);
        let (original, exported) = match (&source.layout, &export.layout) {
            _ if self.options.weights_only => return Ok(()),
            _ if source.model.metadata.is_some() || export.model.metadata.is_some() => {
                return self.gguf_settings(source, export).map(|findings| report.findings.extend(findings));
            }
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

    fn gguf_settings(&self, source: &Package, export: &Package) -> Result<Vec<Finding>> {
        let (metadata, other, is_source) = match [source, export].map(|package| package.model.metadata.as_deref()) {
            [Some(ours), Some(theirs)] => {
                return Ok(settings::gguf::compare_files([ours, theirs], &self.ignored_settings));
            }
            [Some(metadata), None] => (metadata, export, true),
            [None, Some(metadata)] => (metadata, source, false),
            [None, None] => return Ok(Vec::new()),
        };
        let Some(folder) = other.settings_folder() else {
            let message =
                format!("The metadata in {} was not compared. Give the other model as its folder.", metadata.file);
            return Ok(vec![Finding::note("settings-skipped", message)]);
        };
        settings::gguf::compare(folder, metadata, is_source, &self.ignored_settings)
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
