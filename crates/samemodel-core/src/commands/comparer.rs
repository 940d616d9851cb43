//! Runs pairing, measurement and diagnosis on two open packages.

use samemodel_base::fault::{Code, Result};
use samemodel_store::Locator;
use samemodel_tensor::measure::{Meter, Tolerance, in_order};
use samemodel_tensor::model::Model;

use super::{CompareOptions, stale_copies};
use crate::judge::{self, PairResult, Task, loadable, noise_schedule, other_files, sample};
use crate::loaders::{Megatron, llama_cpp};
use crate::package::{Layout, Package};
use crate::pairing::rules::Rules;
use crate::pairing::{self, Loaders, Plan, Policy, Work, discovery, quantized};
use crate::parts::{Diagnosis, Measurements, Part};
use crate::report::{Finding, Proof, Report};
use crate::settings::{self, Allowances};
use crate::training;

/// Enough to span a layer or two.
const PAIRS_SAMPLED: usize = 32;

pub(super) struct Comparer<'a> {
    pub options: &'a CompareOptions,
    pub rules: Rules,
    tolerance: Tolerance,
    /// A folder was decoded as its `quantization_config` says.
    has_decoded: bool,
    /// Megatron's args were compared with a config, and stand in for that side's settings files.
    has_translated: bool,
    pub ignored_settings: Vec<String>,
    pub meter: Meter,
    pub locator: Locator,
    /// See [`Policy::same_loader`].
    pub same_loader: bool,
    /// The caller knows that both sides are training checkpoints that contain weights.
    pub is_training_run: bool,
    /// See [`Policy::outputs_agree`].
    pub outputs_agree: bool,
}

impl<'a> Comparer<'a> {
    pub fn new(options: &'a CompareOptions) -> Result<Self> {
        let meter = Meter::new(options.progress.clone());
        let locator = Locator::new(options.use_token, &options.progress);
        Ok(Self {
            options,
            rules: options.read_rules()?,
            tolerance: options.tolerance()?,
            has_decoded: false,
            has_translated: false,
            ignored_settings: options.ignore_setting.clone(),
            meter,
            locator,
            same_loader: false,
            is_training_run: false,
            outputs_agree: false,
        })
    }

    pub fn policy<'p>(&'p self, packages: [&'p Package; 2]) -> Policy<'p> {
        Policy {
            loaders: packages.map(|package| Loaders {
                loaded: &package.loaded,
                may_be_state_dict: package.may_be_state_dict(),
                is_foreign: package.model.graph.is_some() || package.model.metadata.is_some(),
            }),
            source_key: self.options.source_key.as_deref(),
            export_key: self.options.export_key.as_deref(),
            ignore: &self.options.ignore,
            allow_missing: &self.options.allow_missing,
            rules: &self.rules,
            tolerance: self.tolerance,
            same_loader: self.same_loader,
            weights_only: self.options.weights_only,
            outputs_agree: self.outputs_agree,
            is_whole: self.options.all_files,
        }
    }

    /// Makes quantised weights read as floats. A quantised export often casts its other tensors, so `--allow-quantized`
    /// allows that too.
    pub fn decode_quantized(&mut self, source: &mut Package, export: &mut Package, report: &mut Report) -> Result<()> {
        let (is_allowed, has_adapter) = (self.tolerance.allow_quantized, self.options.adapter.is_some());
        let (models, loaded) = ([&mut source.model, &mut export.model], [&source.loaded[..], &export.loaded]);
        let request = quantized::Request { allows_quantized: is_allowed, has_adapter };
        self.has_decoded = quantized::decode(models, loaded, request, &self.meter, &mut report.findings)?;
        self.tolerance.allow_rounding |= is_allowed && export.model.tensors().any(|(_, it)| it.quantization.is_some());
        Ok(())
    }

    /// Whether the user's rules name any of the model's tensors.
    pub fn has_rules_for(&self, model: &Model) -> bool {
        model.items.iter().any(|item| self.rules.applies_to(item.key()) || self.rules.applies_to(&item.name))
    }

    /// Gives `model` transformers' names, if it has Megatron's and `other` has not.
    pub fn translate_megatron(&mut self, model: &mut Model, other: &Package, report: &mut Report) -> Result<()> {
        let shape = |ending| other.model.tensors().find(|(name, _)| name.ends_with(ending)).map(|(_, it)| it.shape());
        let Some(megatron) = Megatron::of(model, other.config()) else { return Ok(()) };
        if shape("self_attn.q_proj.weight").is_some() && !self.has_rules_for(model) {
            let rows = shape("embed_tokens.weight").and_then(|shape| shape.first().copied());
            report.findings.extend(megatron.translate(model, rows)?);
            if !self.options.weights_only {
                report.findings.extend(megatron.compare_settings(&self.ignored_settings));
                self.has_translated = true;
            }
        }
        Ok(())
    }

    /// Adds the entries, findings and proposed rules of one pair of models.
    pub fn weights(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        self.measure(source, export, Part::ONLY)?.enter_in(report);
        Ok(())
    }

    /// Reads and measures the weights assigned to `part`.
    pub fn measure(&self, source: &Package, export: &Package, part: Part) -> Result<Measurements> {
        let models = [&source.model, &export.model];
        let policy = self.policy([source, export]);
        let (mut plan, stands_alone) = self.plan(models, &policy, part)?;
        other_files::excuse_patterns([source, export], &self.options.ignore, &mut plan.findings);
        let own_part = if stands_alone { Part::ONLY } else { part };
        let failed_on_headers =
            in_order(&plan.pairs, judge::fails_on_headers).into_iter().filter(|fails| *fails).count();
        self.options.progress.add_failed_on_headers(failed_on_headers);
        let mut results = self.judge(&plan, own_part.tasks(&plan.pairs, self.tolerance), models)?;
        if self.is_training_run || plan.keys == [None, None] && models.into_iter().rev().all(training::is_checkpoint) {
            training::label(results.iter_mut().map(|result| &mut result.entry), models);
        }
        for result in results.iter_mut().filter(|result| result.has_failed()) {
            result.entry.shard = shard_of(&plan.pairs[result.task.pair].work, [source, export]);
        }
        let is_first_to_fail = match results.iter().any(PairResult::has_failed) {
            true if failed_on_headers > 0 => own_part.is_first(),
            true => !self.sees_failure_before(&plan, results[0].task.pair)?,
            false => false,
        };
        let diagnosis = is_first_to_fail.then(|| self.diagnose(&plan, &results, models, &policy)).transpose()?;
        source.confirm_unchanged().and(export.confirm_unchanged())?;
        let mut plan = part.outline(&plan);
        plan.compares_a_tensor |= self.is_training_run;
        Ok(Measurements { plan, stands_alone, results, diagnosis })
    }

    /// Pairing can read a lot of data to prove a tie or choose a weight set. So all parts build the same plan from
    /// samples, and each proves a share of the sampled claims. The flag is set if this part's share led to a different
    /// plan.
    fn plan<'m>(&self, models: [&'m Model; 2], policy: &Policy, part: Part) -> Result<(Plan<'m>, bool)> {
        let plan_with = |meter: &Meter| pairing::plan(models, policy, meter);
        if part == Part::ONLY {
            return Ok((plan_with(&self.meter)?, false));
        }
        let (sampled, sampled_claims) = self.meter.on_samples(plan_with)?;
        let (index, count) = part.index_of_count();
        if !self.meter.prove(&sampled_claims.share(index, count))?.contains(&false) {
            return Ok((sampled, false));
        }
        let proved = plan_with(&self.meter)?;
        let stands_alone = part.outline(&proved) != part.outline(&sampled);
        Ok((proved, stands_alone))
    }

    fn judge(&self, plan: &Plan, tasks: Vec<Task>, [source, _]: [&Model; 2]) -> Result<Vec<PairResult>> {
        judge::judge_tasks(&plan.pairs, tasks, source, self.tolerance, &self.meter)
    }

    /// Missing a failure here only costs time: two parts then compute the same diagnosis.
    fn sees_failure_before(&self, plan: &Plan, pair: usize) -> Result<bool> {
        sample::any_plainly_fails(&plan.pairs[pair.saturating_sub(PAIRS_SAMPLED)..pair], self.tolerance, &self.meter)
    }

    fn diagnose(&self, plan: &Plan, results: &[PairResult], models: [&Model; 2], policy: &Policy) -> Result<Diagnosis> {
        let meter = &self.meter;
        // One rule is proposed for all transposed tensors, including those assigned to other parts.
        let is_judged = |at: &usize| {
            results.binary_search_by_key(at, |result| result.task.pair).is_ok_and(|it| results[it].task.share.is_none())
        };
        let elsewhere = (0..plan.pairs.len()).filter(|at| !is_judged(at));
        let transposed = sample::possibly_transposed(&plan.pairs, elsewhere, self.tolerance, meter)?;
        let transposed = self.judge(plan, transposed.into_iter().map(Task::whole).collect(), models)?;
        let entries: Vec<_> = results.iter().chain(&transposed).map(|result| &result.entry).collect();

        let mut findings = Vec::from_iter(pairing::hint_at_matching_set(models, policy, meter)?);
        let rules = discovery::propose(plan, &entries, models, policy, meter, &mut findings)?;
        Ok(Diagnosis { findings, proposed_rules: rules.as_ref().map(Rules::to_toml) })
    }

    pub fn settings(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        let CompareOptions { ignore, weights_only, .. } = self.options;
        report.findings.extend(other_files::compare([source, export], ignore, !weights_only, &self.meter)?);
        report.findings.extend(loadable::examine(export, !weights_only, &self.meter)?);
        report.findings.extend(llama_cpp::faults(&export.model));
        report.findings.extend(stale_copies::stale(export, false, &self.options.progress)?);
        for (ours, theirs) in [(source, export), (export, source)] {
            if theirs.config().is_some() && !theirs.model.is_live {
                report.findings.extend(loadable::rebuilt(&ours.model, ignore, &self.meter)?);
            }
        }
        if *weights_only {
            return Ok(());
        }
        for (ours, theirs) in [(source, export), (export, source)] {
            if let Some((graph, config)) = ours.model.graph.as_deref().zip(theirs.config()) {
                report.findings.extend(judge::graph::against_config(graph, config, &self.ignored_settings)?);
            }
        }
        if source.model.metadata.is_some() || export.model.metadata.is_some() {
            return self.gguf_settings(source, export).map(|findings| enter_settings(findings, report));
        }
        let allowances = Allowances {
            ignored: &self.ignored_settings,
            allows_cast: self.tolerance.allow_rounding,
            allows_quantization: self.has_decoded,
            is_self_contained: export.model.graph.is_some(),
        };
        if !allowances.ignores("dtype") {
            report.findings.extend(loadable::casts(source, export, allowances.allows_cast, &self.meter)?);
        }
        if !allowances.ignores("betas") {
            for (file, pipeline) in [(source, export), (export, source)] {
                report.findings.extend(noise_schedule::compare(file, pipeline, &self.meter)?);
            }
        }
        report.findings.extend(settings::compare_stored([&source.model.settings, &export.model.settings], &allowances));
        if self.has_translated && (source.config().is_none() || export.config().is_none()) {
            return Ok(());
        }
        if let Some(findings) = settings::frameworks::compare([&source.model, &export.model], &self.ignored_settings) {
            enter_settings(findings, report);
        }
        let (original, exported) = match (&source.layout, &export.layout) {
            (Some(original), Some(exported)) => (original, exported),
            _ if let [Some(ours), Some(theirs)] = [source, export].map(Package::config)
                && (source.model.is_live || export.model.is_live) =>
            {
                let sides = [(ours, source.settings_folder()), (theirs, export.settings_folder())];
                enter_settings(settings::compare_configs(sides, &allowances)?, report);
                return Ok(());
            }
            (Some(original), None) => return note_unpaired_settings(original, "export", report),
            (None, Some(exported)) => return note_unpaired_settings(exported, "source", report),
            (None, None) => return Ok(()),
        };
        // The settings stage follows a manifest by itself.
        let depth = if original.has_manifest || exported.has_manifest { 1 } else { usize::MAX };
        for source in original.components.iter().take(depth) {
            if let Some(export) = exported.components.iter().find(|export| export.prefix == source.prefix)
                && (settings::is_package(&source.folder)? || settings::is_package(&export.folder)?)
            {
                enter_settings(settings::compare(&source.folder, &export.folder, &allowances)?, report);
            }
        }
        Ok(())
    }

    fn gguf_settings(&self, source: &Package, export: &Package) -> Result<Vec<Finding>> {
        let (metadata, other, is_source) = match [source, export].map(|package| package.model.metadata.as_deref()) {
            [Some(ours), Some(theirs)] => {
                return Ok(llama_cpp::compare_files([ours, theirs], &self.ignored_settings));
            }
            [Some(metadata), None] => (metadata, export, true),
            [None, Some(metadata)] => (metadata, source, false),
            [None, None] => return Ok(Vec::new()),
        };
        let Some(folder) = other.settings_folder() else {
            let message =
                format!("The metadata in {} was not compared. Give the other model as its folder.", metadata.file);
            return Ok(vec![Finding::note(Code::SettingsSkipped, message)]);
        };
        llama_cpp::compare(folder, metadata, is_source, &self.ignored_settings)
    }
}

fn shard_of(work: &Work, [source, export]: [&Package; 2]) -> Option<Box<str>> {
    let (package, value) = match work {
        Work::Compare { actual, .. } | Work::Extra(actual) => (export, actual),
        Work::Missing(value) => (source, value),
        _ => return None,
    };
    let file = value.tensor()?.storage().filter(|_| package.is_sharded())?.name();
    file.rsplit(['/', '\\']).next().map(Into::into)
}

fn enter_settings(findings: Vec<Finding>, report: &mut Report) {
    report.proves(findings.iter().all(|finding| finding.code != Code::SettingsSkipped).then_some(Proof::Settings));
    report.findings.extend(findings);
}

fn note_unpaired_settings(folder: &Layout, file_side: &str, report: &mut Report) -> Result<()> {
    if settings::is_package(&folder.root)? {
        let message =
            format!("The settings in {} were not compared, since the {file_side} is no folder.", folder.root.name());
        report.findings.push(Finding::note(Code::SettingsSkipped, message));
    }
    Ok(())
}
