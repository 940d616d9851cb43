//! Which files of a folder are its weights.

mod gguf;
mod graphs;

use foldhash::HashSet;

use super::files::WeightSet;
use super::{Selection, distributed};
use crate::bytes::{Folder, Listed};
use crate::fault::{Fault, Result};
use crate::formats::{self, Signature};
use crate::report::Finding;
use crate::{limits, names, settings};

/// Files that declare the subfolders to be parts of one model.
const MANIFESTS: [&str; 2] = ["model_index.json", "modules.json"];
const MOST_SNIFFED: usize = 64;
const CONFIGS: [&str; 2] = ["config.json", "adapter_config.json"];

const MAY_BE_A_PART: &str = "it may be part of this release. Compare it by its own path";

#[derive(Clone)]
pub struct Layout {
    pub root: Folder,
    pub components: Vec<Component>,
    pub has_manifest: bool,
    /// Weight files in subfolders that are no part of the model.
    elsewhere: Vec<String>,
}

/// The weights of one folder.
#[derive(Clone)]
pub struct Component {
    pub folder: Folder,
    /// Put before each name: empty, or the subfolder and a dot.
    pub prefix: String,
    pub chosen: Vec<WeightSet>,
    pub skipped: Vec<WeightSet>,
    path: String,
    /// With a config there is a loader to imitate. Without one, any weight file may be part of a release.
    has_config: bool,
    /// Model files by their content, under names that no loader looks for.
    strays: Vec<String>,
    ggufs: Vec<String>,
}

impl Layout {
    pub fn survey(root: Folder, selection: &Selection) -> Result<Self> {
        let mut layout =
            Self { root: root.clone(), components: Vec::new(), elsewhere: Vec::new(), has_manifest: false };
        layout.add_component(&root, "", selection)?;
        if !layout.has_weights() {
            layout.choose_graph(selection.variant)?;
        }
        layout.choose_gguf(selection.variant)?;
        if !layout.has_weights() {
            let message =
                format!("{} holds no weight files to read. Give the folder that does, or a file.", root.name());
            return Err(Fault::error("no-weights", message));
        }
        Ok(layout)
    }

    /// Folders, each with its path, whose settings count and whose weights are read elsewhere.
    pub fn of_packages(root: Folder, packages: Vec<(Folder, String)>) -> Result<Self> {
        let component = |(folder, path): (Folder, String)| Component::survey(folder, &path, &[], &Selection::default());
        let components = packages.into_iter().map(component).collect::<Result<_>>()?;
        Ok(Self { root, components, has_manifest: false, elsewhere: Vec::new() })
    }

    /// Subfolders are parts of the model where a manifest says so, where their folder has no weights itself, or
    /// where they hold a distributed checkpoint and it has none that a loader seeks.
    fn add_component(&mut self, folder: &Folder, path: &str, selection: &Selection) -> Result<()> {
        limits::FOLDER_DEPTH.check(&self.root.name(), path.matches('/').count() as u64)?;
        let listing = folder.list()?;
        let component = Component::survey(folder.clone(), path, &listing, selection)?;
        let has_loader = component.chosen.iter().any(WeightSet::is_what_loaders_seek);
        if !has_loader {
            distributed::refuse_zero(folder, file_names(&listing))?;
        }
        let has_manifest = has_any(&listing, &MANIFESTS);
        let has_parts = has_manifest || component.chosen.is_empty();
        self.has_manifest |= has_manifest && path.is_empty();
        self.components.push(component);
        for Listed { name, .. } in listing.iter().filter(|it| it.is_folder && !it.name.starts_with('.')) {
            let (subfolder, path) = (folder.subfolder(name)?, format!("{path}{name}/"));
            if has_parts || !has_loader && distributed::holds_ranks(&subfolder, 1)? {
                self.add_component(&subfolder, &path, selection)?;
            } else if let Ok(listing) = subfolder.list() {
                let sets = WeightSet::among(file_names(&listing), None);
                self.elsewhere.extend(sets.iter().flat_map(|set| &set.files).map(|file| format!("{path}{file}")));
            }
        }
        Ok(())
    }

    fn has_weights(&self) -> bool {
        self.components.iter().any(|component| !component.chosen.is_empty())
    }

    pub fn has_variant(&self, variant: &str) -> bool {
        self.components
            .iter()
            .flat_map(|component| &component.chosen)
            .any(|set| set.variant.as_deref() == Some(variant))
    }

    /// The weight files that were passed over, by their paths from the root.
    pub(super) fn unread(&self) -> impl Iterator<Item = String> {
        let skipped = self.components.iter().flat_map(|component| {
            component.skipped.iter().flat_map(|set| &set.files).map(|file| format!("{}{file}", component.path))
        });
        skipped.chain(self.elsewhere.iter().cloned())
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut skipped = self.elsewhere.clone();
        for component in &self.components {
            let unread = |file: &str, reason: &str| {
                Finding::warning(
                    "skipped-file",
                    format!("{file} in {} was not read, but {reason}.", component.folder.name()),
                )
            };
            findings.extend(component.strays.iter().map(|file| unread(file, MAY_BE_A_PART)));
            for set in &component.skipped {
                let path = |file: &String| format!("{}{file}", component.path);
                match component.why_it_matters(set) {
                    Some(reason) => findings.push(unread(&set.files[0], reason)),
                    None => skipped.extend(set.files.iter().map(path)),
                }
            }
        }
        if self.root.may_be_partial() {
            let message = format!(
                "Offline, only the cached files of {} were read, and it may have others. Run online to be sure.",
                self.root.name()
            );
            findings.push(Finding::warning("partial-cache", message));
        }
        if !skipped.is_empty() {
            let message = format!(
                "Not read in {}, as a loader would not: {}. `compare --all-files` reads them.",
                self.root.name(),
                names::first_few(&skipped)
            );
            findings.push(Finding::note("skipped-file", message));
        }
        findings
    }
}

pub(super) fn file_names(listing: &[Listed]) -> impl Iterator<Item = &str> {
    listing.iter().filter(|it| !it.is_folder).map(|it| it.name.as_str())
}

fn is_gguf(name: &str) -> bool {
    !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".gguf")
}

fn has_any(listing: &[Listed], names: &[&str]) -> bool {
    file_names(listing).any(|name| names.contains(&name))
}

impl Component {
    fn survey(folder: Folder, path: &str, listing: &[Listed], selection: &Selection) -> Result<Self> {
        let sets = WeightSet::among(file_names(listing), selection.variant);
        let eligible: Vec<_> = sets.iter().filter(|set| !set.is_training_state()).collect();
        let has = |variant: &Option<&str>| eligible.iter().any(|set| set.variant.as_deref() == *variant);
        let variant =
            [selection.variant, None].into_iter().find(has).unwrap_or_else(|| eligible.first()?.variant.as_deref());
        let mut candidates = eligible.iter().copied().filter(|set| set.variant.as_deref() == variant);

        // A pipeline's root may hold single-file copies of the whole, which its loader does not read.
        let is_pipeline_root = has_any(listing, &MANIFESTS[..1]);
        let has_config = is_pipeline_root || has_any(listing, &CONFIGS);
        let mut chosen: Vec<WeightSet> = Vec::new();
        while let Some(set) = candidates.next().filter(|_| !is_pipeline_root) {
            let is_wanted = match chosen.first() {
                None => set.is_what_loaders_seek() || is_model(&folder, set)?,
                Some(first) if first.is_index() || first.family != set.family || set.is_what_loaders_seek() => false,
                Some(first) if !first.is_what_loaders_seek() => is_model(&folder, set)?,
                Some(first) => {
                    !has_config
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
        let claimed: HashSet<&str> = sets.iter().flat_map(|set| &set.files).map(String::as_str).collect();
        let is_unclaimed = |name: &&str| {
            !has_config && !chosen.is_empty() && !name.starts_with('.') && !is_gguf(name) && !claimed.contains(name)
        };
        let holds_model = |name: &&str| {
            !settings::is_settings_file(name)
                && folder.open(name).and_then(|file| formats::sniff(&file)).is_ok_and(Signature::is_model)
        };
        let strays = file_names(listing)
            .filter(is_unclaimed)
            .take(MOST_SNIFFED)
            .filter(holds_model)
            .map(str::to_owned)
            .collect();
        let ggufs = file_names(listing).filter(|name| is_gguf(name)).map(str::to_owned).collect();
        let (prefix, path) = (path.replace('/', "."), path.to_owned());
        Ok(Self { folder, prefix, chosen, skipped, path, has_config, strays, ggufs })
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
        } else if (!self.has_config || !first.is_what_loaders_seek())
            && !skipped.is_what_loaders_seek()
            && !skipped.is_training_state()
            && self.chosen.iter().all(|set| set.stem != skipped.stem)
        {
            Some(MAY_BE_A_PART)
        } else {
            None
        }
    }
}

/// Other programs use `.bin` and `.metadata` too. A failed download still counts, so that it is reported.
pub(super) fn is_model(folder: &Folder, set: &WeightSet) -> Result<bool> {
    let signature = formats::sniff(&folder.open(&set.files[0])?)?;
    Ok(!set.files[0].ends_with(".bin") && set.files != [".metadata"]
        || !matches!(signature, Signature::Unknown | Signature::Foreign(_) | Signature::Json))
}

fn tensor_names(folder: &Folder, set: &WeightSet) -> Result<HashSet<String>> {
    let models = super::in_order(&set.files, |file| Ok(formats::read(&folder.open(file)?)?.model))?;
    Ok(models.into_iter().flat_map(|model| model.items).map(|item| item.name).collect())
}
