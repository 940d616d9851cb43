//! Which files of a folder are its weights.

use foldhash::HashSet;

use super::Selection;
use super::files::WeightSet;
use crate::bytes::{Folder, Listed};
use crate::fault::{Fault, Result};
use crate::formats::{self, Signature};
use crate::names;
use crate::report::Finding;

/// Files that declare the subfolders to be parts of one model.
const MANIFESTS: [&str; 2] = ["model_index.json", "modules.json"];
const CONFIGS: [&str; 2] = ["config.json", "adapter_config.json"];

pub struct Layout {
    pub root: Folder,
    pub components: Vec<Component>,
    /// Weight files in subfolders that are no part of the model.
    elsewhere: Vec<String>,
}

/// The weights of one folder.
pub struct Component {
    pub folder: Folder,
    /// Put before each name: empty, or the subfolder and a dot.
    pub prefix: String,
    pub chosen: Vec<WeightSet>,
    pub skipped: Vec<WeightSet>,
}

impl Layout {
    pub fn survey(root: Folder, selection: &Selection) -> Result<Self> {
        let listing = root.list()?;
        let top = Component::survey(root.clone(), String::new(), &listing, selection)?;
        let has_parts = top.chosen.is_empty() || has_any(&listing, &MANIFESTS);
        let (mut components, mut elsewhere) = (vec![top], Vec::new());
        for Listed { name, .. } in listing.iter().filter(|it| it.is_folder && !it.name.starts_with('.')) {
            let folder = root.subfolder(name)?;
            if has_parts {
                components.push(Component::survey(folder.clone(), format!("{name}."), &folder.list()?, selection)?);
            } else if let Ok(listing) = folder.list() {
                let sets = WeightSet::among(file_names(&listing), None);
                elsewhere.extend(sets.iter().flat_map(|set| &set.files).map(|file| format!("{name}/{file}")));
            }
        }
        if components.iter().all(|component| component.chosen.is_empty()) {
            let message =
                format!("{} holds no weight files to read. Give the folder that does, or a file.", root.name());
            return Err(Fault::error("no-weights", message));
        }
        Ok(Self { root, components, elsewhere })
    }

    pub fn has_variant(&self, variant: &str) -> bool {
        self.components
            .iter()
            .flat_map(|component| &component.chosen)
            .any(|set| set.variant.as_deref() == Some(variant))
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut skipped = self.elsewhere.clone();
        for component in &self.components {
            for set in &component.skipped {
                let path = |file: &String| {
                    format!("{}{file}", component.prefix.strip_suffix('.').map_or(String::new(), |it| format!("{it}/")))
                };
                match component.why_it_matters(set) {
                    Some(reason) => {
                        let message =
                            format!("{} in {} was not read, but {reason}.", set.files[0], component.folder.name());
                        findings.push(Finding::warning("skipped-file", message));
                    }
                    None => skipped.extend(set.files.iter().map(path)),
                }
            }
        }
        if !skipped.is_empty() {
            let message =
                format!("Not read in {}, as a loader would not: {}.", self.root.name(), names::first_few(&skipped));
            findings.push(Finding::note("skipped-file", message));
        }
        findings
    }
}

fn file_names(listing: &[Listed]) -> impl Iterator<Item = &str> {
    listing.iter().filter(|it| !it.is_folder).map(|it| it.name.as_str())
}

fn has_any(listing: &[Listed], names: &[&str]) -> bool {
    file_names(listing).any(|name| names.contains(&name))
}

impl Component {
    fn survey(folder: Folder, prefix: String, listing: &[Listed], selection: &Selection) -> Result<Self> {
        let sets = WeightSet::among(file_names(listing), selection.variant);
        let is_eligible =
            |set: &&WeightSet| !set.is_training_state() && selection.family.is_none_or(|family| family == set.family);
        let eligible: Vec<_> = sets.iter().filter(is_eligible).collect();
        let has = |variant: &Option<&str>| eligible.iter().any(|set| set.variant.as_deref() == *variant);
        let variant =
            [selection.variant, None].into_iter().find(has).unwrap_or_else(|| eligible.first()?.variant.as_deref());
        let mut candidates = eligible.iter().copied().filter(|set| set.variant.as_deref() == variant);

        // A pipeline's root may hold single-file copies of the whole, which its loader does not read.
        let is_pipeline_root = has_any(listing, &MANIFESTS[..1]);
        let mut chosen: Vec<WeightSet> = Vec::new();
        while let Some(set) = candidates.next().filter(|_| !is_pipeline_root) {
            let is_wanted = match chosen.first() {
                None => set.is_what_loaders_seek() || is_model(&folder, set)?,
                Some(first) if first.is_index() || first.family != set.family || set.is_what_loaders_seek() => false,
                Some(first) if !first.is_what_loaders_seek() => is_model(&folder, set)?,
                // Without a config there is no loader to imitate: this may be a release in several files.
                Some(first) => {
                    !has_any(listing, &CONFIGS)
                        && is_model(&folder, set)?
                        && tensor_names(&folder, first)? != tensor_names(&folder, set)?
                }
            };
            chosen.extend(is_wanted.then(|| set.clone()));
        }
        let is_read = |set: &WeightSet| {
            chosen.iter().any(|it| it == set || it.is_index() && it.is_kin_of(set) && set.is_sharded())
        };
        let skipped = sets.iter().filter(|set| !is_read(set)).cloned().collect();
        Ok(Self { folder, prefix, chosen, skipped })
    }

    /// Other sets that a loader could take for the same weights.
    pub fn rivals(&self) -> impl Iterator<Item = &WeightSet> {
        let is_rival = |set: &&WeightSet| {
            let is_covered = self
                .skipped
                .iter()
                .any(|index| index.is_index() && index != *set && index.is_kin_of(set) && set.is_sharded());
            self.chosen.first().is_some_and(|first| {
                let is_adapter = |set: &WeightSet| set.stem == "adapter_model";
                let same_role = first.stem == set.stem
                    || [first, set]
                        .iter()
                        .all(|it| it.is_what_loaders_seek() && !is_adapter(it) && it.stem != "consolidated");
                same_role && first.variant == set.variant && !is_covered
            })
        };
        self.skipped.iter().filter(is_rival)
    }

    fn why_it_matters(&self, skipped: &WeightSet) -> Option<&'static str> {
        let first = self.chosen.first()?;
        if first.is_index() && first.is_kin_of(skipped) {
            Some("transformers would load it instead of the shards. Remove whichever is stale")
        } else if skipped.stem == "adapter_model" && first.stem != skipped.stem && !skipped.is_sharded() {
            Some("a loader may apply it to these weights. Move it to a folder of its own")
        } else if !first.is_what_loaders_seek()
            && !skipped.is_training_state()
            && self.chosen.iter().all(|set| set.stem != skipped.stem)
        {
            Some("it may be part of this release. Compare it by its own path")
        } else {
            None
        }
    }
}

/// Other programs use `.bin` too. A failed download still counts, so that it is reported.
fn is_model(folder: &Folder, set: &WeightSet) -> Result<bool> {
    let signature = formats::sniff(&folder.open(&set.files[0])?)?;
    Ok(!set.files[0].ends_with(".bin")
        || !matches!(signature, Signature::Unknown | Signature::Foreign(_) | Signature::Json))
}

fn tensor_names(folder: &Folder, set: &WeightSet) -> Result<HashSet<String>> {
    let models = super::in_order(&set.files, |file| Ok(formats::read(&folder.open(file)?)?.model))?;
    Ok(models.into_iter().flat_map(|model| model.items).map(|item| item.name).collect())
}
