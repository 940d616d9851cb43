//! Does the export hold the same weights and settings as the source?

use std::path::{Path, PathBuf};

use smart_default::SmartDefault;

use super::output;
use crate::bytes::Locator;
use crate::fault::{Fault, Result};
use crate::judge::soundness;
use crate::measure::{Meter, Tolerance};
use crate::package::{Package, Selection};
use crate::pairing::rules::Rules;
use crate::pairing::{self, Policy, adapter, discovery};
use crate::progress::Progress;
use crate::report::{Finding, Gate, Report, Status, Verdict};
use crate::{bytes, judge, settings};

/// The weakest verdict that may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requirement {
    /// Only `identical`.
    Identical,
    /// `identical` or `equivalent`.
    Equivalent,
}

/// The options of [`compare`], named after the command's flags. The default is an exact comparison.
#[derive(Clone, Debug, SmartDefault)]
#[non_exhaustive]
pub struct CompareOptions {
    /// Floats pass when |export − source| ≤ `atol` + `rtol` · |source|.
    pub rtol: f64,
    /// See `rtol`.
    pub atol: f64,
    /// Pass a float of another dtype that is the source rounded to nearest even.
    pub allow_cast: bool,
    /// Patterns of names to leave out on both sides; `*` spans dots.
    pub ignore: Vec<String>,
    /// Patterns of names that the export may lack.
    pub allow_missing: Vec<String>,
    /// `OLD=NEW` pairs of a source name and an export name; each `*` carries over.
    pub rename: Vec<String>,
    /// A file of TOML rules, or a JSON table of source name to export name.
    pub rules: Option<PathBuf>,
    /// Where to save the rules in force, with those that would explain the unpaired tensors.
    pub write_rules: Option<PathBuf>,
    /// Use only this part of a nested source.
    pub source_key: Option<String>,
    /// Use only this part of a nested export.
    pub export_key: Option<String>,
    /// A LoRA adapter to merge into the source first.
    pub adapter: Option<PathBuf>,
    /// Leave out all settings.
    pub weights_only: bool,
    /// Keys of settings to leave out.
    pub ignore_setting: Vec<String>,
    /// Read `model.NAME.safetensors` and its kin.
    pub variant: Option<String>,
    /// Do not pass with a warning.
    pub strict: bool,
    /// Do not pass with a weaker verdict.
    pub require: Option<Requirement>,
    /// Send the user's Hugging Face token, if there is one, to the Hub. On by default.
    #[default(true)]
    pub use_token: bool,
    /// Watches or cancels the job.
    pub progress: Progress,
}

impl CompareOptions {
    pub(super) fn gate(&self) -> Gate {
        let verdict =
            |requirement| if requirement == Requirement::Identical { Verdict::Identical } else { Verdict::Equivalent };
        Gate { strict: self.strict, require: self.require.map(verdict) }
    }

    fn tolerance(&self) -> Result<Tolerance> {
        if ![self.rtol, self.atol].iter().all(|value| value.is_finite() && *value >= 0.0) {
            return Err(Fault::error("usage", "--rtol and --atol must be finite and not negative."));
        }
        Ok(Tolerance { absolute: self.atol, relative: self.rtol, allow_rounding: self.allow_cast })
    }

    fn read_rules(&self) -> Result<Rules> {
        let from_file = self.rules.as_deref().map(|path| Rules::read(&*bytes::open_local(path)?)).transpose()?;
        from_file.unwrap_or_default().with_renames(&self.rename)
    }
}

/// Compares two models, each a file, a shard index or a folder. Every failure is in the report.
pub fn compare(source: impl AsRef<Path>, export: impl AsRef<Path>, options: &CompareOptions) -> Report {
    let locations = [source.as_ref(), export.as_ref()];
    super::run("compare", Verdict::Identical, options.gate(), |report| {
        let mut comparer = Comparer::new(options)?;
        let selection = Selection { variant: options.variant.as_deref(), family: None };
        let open = |location| super::open_with(&comparer.locator, location, &selection, &comparer.meter);
        let (mut source, export) = match rayon::join(|| open(locations[0]), || open(locations[1])) {
            (Ok(source), Ok(export)) => (source, export),
            (Err(first), Err(second)) if first.message != second.message => {
                report.findings.push(first.into());
                return Err(second);
            }
            (Err(fault), _) | (_, Err(fault)) => return Err(fault),
        };
        super::introduce(&source, "source", locations[0], report);
        super::introduce(&export, "export", locations[1], report);
        super::require_variant(selection.variant, &[&source, &export])?;
        if let Some(location) = &options.adapter {
            let adapter = super::open_with(&comparer.locator, location, &Selection::default(), &comparer.meter)?;
            super::introduce(&adapter, "adapter", location, report);
            let folder = adapter
                .folder()
                .ok_or_else(|| Fault::error("usage", "--adapter takes the adapter's folder, not a file."))?;
            if adapter::untie(&mut source.model, &adapter.model, &export.model) {
                comparer.ignored_settings.push("tie_word_embeddings".to_owned());
            }
            adapter::merge(&mut source.model, &adapter.model, folder, options.allow_cast.then_some(&export.model))?;
            source.files.extend(adapter.files);
        }
        comparer.weights(&source, &export, report)?;
        comparer.settings(&source, &export, report)
    })
}

/// The stages from pairing on, for two packages that are already open.
pub(super) struct Comparer<'a> {
    options: &'a CompareOptions,
    rules: Rules,
    tolerance: Tolerance,
    ignored_settings: Vec<String>,
    pub meter: Meter,
    pub locator: Locator,
    /// See [`Policy::same_loader`].
    pub same_loader: bool,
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
        })
    }

    fn policy(&self) -> Policy<'_> {
        Policy {
            source_key: self.options.source_key.as_deref(),
            export_key: self.options.export_key.as_deref(),
            ignore: &self.options.ignore,
            allow_missing: &self.options.allow_missing,
            rules: &self.rules,
            tolerance: self.tolerance,
            same_loader: self.same_loader,
        }
    }

    /// Adds the entries and findings of one pair of models.
    pub fn weights(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        let (models, policy, meter) = ([&source.model, &export.model], self.policy(), &self.meter);
        let mut plan = pairing::plan(models, &policy, meter)?;
        let mut judgement = judge::judge(&plan.pairs, &source.model, self.tolerance, meter)?;
        source.confirm_unchanged().and(export.confirm_unchanged())?;
        for (role, key) in ["source", "export"].into_iter().zip(&plan.keys) {
            report
                .inputs
                .iter_mut()
                .rev()
                .filter(|input| input.role == role)
                .take(1)
                .for_each(|input| input.key.clone_from(key));
        }

        let has = |wanted: fn(Status) -> bool| judgement.entries.iter().any(|entry| wanted(entry.status));
        let has_failed = has(|status| matches!(status, Status::Different | Status::Missing | Status::Extra));
        if !has_failed && !has(|status| status == Status::Unread) && !plan.compares_a_tensor() {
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
        report.entries.append(&mut judgement.entries);
        report.proposed_rules = rules.as_ref().map(Rules::to_toml);
        if let Some(path) = &self.options.write_rules {
            output::write(path, &rules.as_ref().unwrap_or(&self.rules).to_toml())?;
            report.findings.push(Finding::note(
                "rules",
                format!("Rules saved in {}. Read them, then prove the model with --rules.", path.display()),
            ));
        }
        Ok(())
    }

    pub fn settings(&self, source: &Package, export: &Package, report: &mut Report) -> Result<()> {
        let Some(exported) = export.layout.as_ref().filter(|_| !self.options.weights_only) else { return Ok(()) };
        let Some(original) = &source.layout else {
            // The export's config has no original to be compared with, but it must at least fit the tensors.
            let contradictions = soundness::tie_flags(&export.model, &self.meter)?;
            report.findings.extend(contradictions.into_iter().map(|it| Finding::warning(&it.code, it.message)));
            return Ok(());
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
