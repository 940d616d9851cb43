//! Decides which files of a folder hold its weights.

mod component;
mod gguf;
mod graphs;

use samemodel_base::bytes::{Folder, Listed};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::{limits, names};
use samemodel_formats::{Signature, foreign};

pub use component::Component;

use super::files::{Family, WeightSet};
use super::{Selection, distributed};
use crate::report::Finding;
use crate::settings;

/// Name prefixes of subfolders that hold earlier or other copies of a model.
const FOLDERS_OF_COPIES: &str = "checkpoint ckpt global_step step epoch iter original backup old runs logs wandb onnx";

#[derive(Clone)]
pub struct Layout {
    pub root: Folder,
    pub components: Vec<Component>,
    /// The root has a file that names the subfolders of the model.
    pub has_manifest: bool,
    /// Weight files that are no part of the model, by their paths from the root.
    pub(super) elsewhere: Vec<String>,
    /// Why a loader would not find the weights.
    pub(super) unloadable: Vec<Finding>,
}

impl Layout {
    fn new(root: Folder, components: Vec<Component>) -> Self {
        Self { root, components, has_manifest: false, elsewhere: Vec::new(), unloadable: Vec::new() }
    }

    pub fn survey(root: Folder, selection: &Selection) -> Result<Self> {
        let mut layout = Self::new(root.clone(), Vec::new());
        layout.add_component(&root, "", None, selection)?;
        // A loader looks in no subfolder, but a trainer keeps its ranks' files in one.
        let below = layout.components.iter().flat_map(|it| &it.chosen).find(|set| set.family != Family::Distributed);
        let top = &layout.components[0];
        if below.is_some() && top.chosen.is_empty() && !top.loader.files().is_empty() {
            layout.unloadable.push(top.nothing_to_load());
        }
        if !layout.has_weights() {
            layout.choose_graph(selection.variant)?;
        }
        layout.choose_gguf(selection.variant)?;
        if !layout.has_weights() {
            for Component { folder, .. } in &layout.components {
                if let Some(advice) = file_names(&folder.list()?).find_map(foreign::by_name) {
                    return Err(Signature::Foreign(advice).refusal(&root.name()));
                }
            }
            let message =
                format!("{} holds no weight files to read. Give the folder that does, or a file.", root.name());
            return Err(Fault::error(Code::NoWeights, message));
        }
        Ok(layout)
    }

    /// Folders, each with its path, whose settings count and whose weights are read elsewhere.
    pub fn of_packages(root: Folder, packages: Vec<(Folder, String)>) -> Result<Self> {
        let component =
            |(folder, path): (Folder, String)| Component::survey(folder, &path, &[], false, &Selection::default());
        Ok(Self::new(root, packages.into_iter().map(component).collect::<Result<_>>()?))
    }

    /// `listed` are the paths that an outer folder's manifest names, if it has one.
    fn add_component(
        &mut self,
        folder: &Folder,
        path: &str,
        listed: Option<&[String]>,
        selection: &Selection,
    ) -> Result<()> {
        limits::FOLDER_DEPTH.check(&self.root.name(), path.matches('/').count() as u64)?;
        let listing = folder.list()?;
        let is_stage = listed.is_some() && self.components.iter().all(|it| !it.loader.is_pipeline());
        let component = Component::survey(folder.clone(), path, &listing, is_stage, selection)?;
        let is_sought = component.chosen.iter().any(WeightSet::is_what_loaders_seek);
        let format = component.chosen.first().and_then(WeightSet::folder_format).filter(|it| it.owns_subfolders);
        let subfolders = || listing.iter().filter(|it| it.is_folder && !it.name.starts_with('.'));
        let manifest = if listed.is_none() { settings::components(folder)? } else { None };
        if component.loader.is_pipeline() {
            let lost = manifest.iter().flatten().filter(|name| subfolders().all(|it| it.name != **name));
            self.unloadable.extend(lost.map(|name| {
                let message = format!("model_index.json names {name}, but {} has no such folder.", folder.name());
                Finding::broken(Code::LostComponent, message)
            }));
        }
        if listed.is_some() && component.chosen.is_empty() && !component.loader.files().is_empty() {
            self.unloadable.push(component.nothing_to_load());
        }
        self.has_manifest |= manifest.is_some() && path.is_empty();
        let manifest = manifest.map(|names| names.iter().map(|name| format!("{path}{name}/")).collect::<Vec<_>>());
        let (listed, has_weights, loader) =
            (manifest.as_deref().or(listed), !component.chosen.is_empty(), component.loader);
        self.components.push(component);
        for Listed { name, .. } in subfolders() {
            let (subfolder, path) = (folder.subfolder(name)?, format!("{path}{name}/"));
            let is_part = match (selection.was_read(&path), listed) {
                _ if format.is_some() => false,
                (Some(was_read), _) => was_read,
                (None, Some(listed)) => listed.iter().any(|it| it.starts_with(&path)),
                (None, None) => {
                    let holds_copies = FOLDERS_OF_COPIES.split(' ').any(|start| name.to_lowercase().starts_with(start));
                    !has_weights
                        || !loader.is_known() && !holds_copies && holds_weights(&subfolder)
                        || !is_sought && distributed::holds_ranks(&subfolder, 1)?
                }
            };
            if is_part {
                self.add_component(&subfolder, &path, listed, selection)?;
            } else if let Ok(listing) = subfolder.list() {
                let mut sets = WeightSet::among(file_names(&listing), None);
                // The checkpoint's own files, and those of its other steps.
                sets.retain(|set| {
                    format.is_none() || set.family != Family::Distributed && !name.starts_with("mp_rank_")
                });
                let files = sets.iter().filter(|set| !set.is_training_state()).flat_map(|set| &set.files);
                self.elsewhere.extend(files.map(|file| format!("{path}{file}")));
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

    /// The skipped weight files, by their paths from the root: training state if `of_training`, otherwise all the
    /// others.
    pub(super) fn unread(&self, of_training: bool) -> impl Iterator<Item = String> {
        let skipped = self.components.iter().flat_map(move |component| {
            let sets = component.skipped.iter().filter(move |set| set.is_training_state() == of_training);
            sets.flat_map(|set| &set.files).map(|file| format!("{}{file}", component.path))
        });
        skipped.chain(self.elsewhere.iter().filter(move |_| !of_training).cloned())
    }

    pub fn findings(&self) -> Vec<Finding> {
        let (mut findings, root) = (Vec::new(), self.root.name());
        if self.root.may_be_partial() {
            let message = format!(
                "Offline, only the cached files of {root} were read, and it may have others. Run online to be sure."
            );
            findings.push(Finding::warning(Code::PartialCache, message));
        }
        for (of_training, why) in [(false, "as its loader would not"), (true, "as training state")] {
            let files: Vec<_> = self.unread(of_training).collect();
            let message =
                format!("Not read in {root}, {why}: {}. `compare --all-files` reads them.", names::first_few(&files));
            let finding = if of_training { Finding::note } else { Finding::warning };
            findings.extend((!files.is_empty()).then(|| finding(Code::SkippedFile, message)));
        }
        findings
    }
}

pub(super) fn file_names(listing: &[Listed]) -> impl Iterator<Item = &str> {
    listing.iter().filter(|it| !it.is_folder).map(|it| it.name.as_str())
}

fn holds_weights(folder: &Folder) -> bool {
    let sets = WeightSet::among(file_names(&folder.list().unwrap_or_default()), None);
    sets.iter().any(|set| !set.is_training_state())
}
