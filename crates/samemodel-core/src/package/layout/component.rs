//! Lists the weight files of one folder, in its loader's order of preference.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::{Folder, Listed};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats as formats;
use samemodel_formats::Signature;

use super::file_names;
use crate::loaders::{self, ADAPTER_CONFIG, Clues, Loader};
use crate::package::{Family, Selection, WeightSet};
use crate::report::Finding;
use crate::settings::{self, Config};

const MOST_SNIFFED: usize = 64;

#[derive(Clone)]
pub struct Component {
    pub folder: Folder,
    pub loader: &'static dyn Loader,
    pub config: Option<Config>,
    /// Put before each name: empty, or the subfolder and a dot.
    pub prefix: String,
    pub has_adapter: bool,
    pub chosen: Vec<WeightSet>,
    /// Files that may hold more of the model, such as a head or an adapter.
    pub side_files: Vec<WeightSet>,
    pub skipped: Vec<WeightSet>,
    /// Why the loader would not read `chosen`.
    pub unloadable: Option<Finding>,
    /// Relative to the root, with a trailing slash.
    pub path: String,
    pub(super) ggufs: Vec<String>,
}

impl Component {
    /// `is_stage` if the modules.json of sentence-transformers names the folder.
    pub(super) fn survey(
        folder: Folder,
        path: &str,
        listing: &[Listed],
        is_stage: bool,
        selection: &Selection,
    ) -> Result<Self> {
        let files = file_names(listing).collect_vec();
        let config = files.contains(&Config::FILE).then(|| Config::read(&folder)).transpose()?.flatten();
        let subfolders = listing.iter().filter(|it| it.is_folder).map(|it| format!("{}/", it.name)).collect_vec();
        let sets =
            WeightSet::among(files.iter().copied().chain(subfolders.iter().map(String::as_str)), selection.variant);
        let mut component = Self {
            loader: Clues { files: &files, config: config.as_ref(), is_stage: is_stage && !sets.is_empty() }.loader(),
            config,
            has_adapter: files.contains(&ADAPTER_CONFIG),
            folder,
            prefix: path.replace('/', "."),
            chosen: Vec::new(),
            side_files: Vec::new(),
            skipped: Vec::new(),
            unloadable: None,
            path: path.to_owned(),
            ggufs: files.iter().filter(|name| is_gguf(name)).map(|&name| name.to_owned()).collect(),
        };
        // A pipeline's root may hold single-file copies of the whole, which its loader does not read.
        if !component.loader.is_pipeline() {
            component.choose(&sets, selection)?;
            component.find_side_files(&sets, &files, selection)?;
        }
        let is_read = |set: &WeightSet| {
            let mut read = component.chosen.iter().chain(&component.side_files);
            read.any(|it| it.files == set.files || it.is_index() && it.is_kin_of(set) && set.is_sharded())
        };
        component.skipped = sets.iter().filter(|set| !is_read(set)).cloned().collect();
        Ok(component)
    }

    fn named_file(&self) -> Option<&str> {
        self.loader.named_file(self.config.as_ref()?)
    }

    fn choose(&mut self, sets: &[WeightSet], selection: &Selection) -> Result<()> {
        if let Some(named) = self.named_file() {
            if self.folder.open_if_present(named)?.is_none() {
                let message =
                    format!("transformers_weights names {named}, but {} has no such file.", self.folder.name());
                return Err(Fault::broken(Code::LostShard, message));
            }
            self.chosen.push(WeightSet::of_any_name(named));
            return Ok(());
        }
        let eligible = sets.iter().filter(|set| !set.is_training_state()).collect_vec();
        let is_sought = |set: &WeightSet| self.loader.files().is_empty() || set.rank_for(self.loader).is_some();
        let has =
            |variant: &Option<&str>| eligible.iter().any(|set| set.variant.as_deref() == *variant && is_sought(set));
        let first = eligible.iter().find(|set| is_sought(set)).or(eligible.first());
        let variant = [selection.variant, None].into_iter().find(has).unwrap_or_else(|| first?.variant.as_deref());
        let candidates = eligible.iter().copied().filter(|set| set.variant.as_deref() == variant);

        let ranked = candidates.clone().filter_map(|set| Some((set.rank_for(self.loader)?, set)));
        if let Some((_, set)) = ranked.min_by_key(|(rank, _)| *rank) {
            self.chosen.push(set.clone());
            self.unloadable = variant.filter(|_| selection.variant.is_none()).map(|variant| {
                let (folder, library) = (self.folder.name(), self.loader.name());
                let advice = format!("If it is loaded with that variant, pass --variant {variant}");
                Finding::error(
                    Code::NoVariant,
                    format!("{folder} holds only the variant `{variant}`, which {library} reads on request. {advice}."),
                )
            });
            return Ok(());
        }
        for set in candidates {
            let is_wanted = match self.chosen.first() {
                None => set.is_what_loaders_seek() || set.is_model(&self.folder)?,
                Some(first) if first.family == Family::Distributed => false,
                Some(first) => {
                    !first.is_what_loaders_seek() && first.family == set.family && set.is_model(&self.folder)?
                }
            };
            self.chosen.extend(is_wanted.then(|| set.clone()));
        }
        // A trainer writes the config beside a checkpoint that it reads itself.
        if self.chosen.first().is_some_and(|set| set.family == Family::Distributed) {
            self.loader = loaders::UNKNOWN;
        }
        self.unloadable = (!self.chosen.is_empty() && !self.loader.files().is_empty()).then(|| self.nothing_to_load());
        Ok(())
    }

    pub(super) fn nothing_to_load(&self) -> Finding {
        let (folder, library, sought) = (self.folder.name(), self.loader.name(), self.loader.files().join(", "));
        let advice = match self.chosen.first() {
            Some(set) if set.is_sharded() => "Its shards have lost their index: save the model again".to_owned(),
            Some(set) => format!("Rename {}, or name that file to compare its tensors alone", set.files[0]),
            None => "Save the model again".to_owned(),
        };
        Finding::broken(
            Code::NotLoaded,
            format!("{library} finds no weights in {folder}: it reads only {sought}. {advice}."),
        )
    }

    /// Finds the weight files that are not another form of the chosen ones.
    fn find_side_files(&mut self, sets: &[WeightSet], files: &[&str], selection: &Selection) -> Result<()> {
        let Some(first) = self.chosen.first().filter(|set| set.folder_format().is_none_or(|it| !it.holds_all_state))
        else {
            return Ok(());
        };
        let by_variant = sets.iter().sorted_by_key(|set| set.variant != first.variant);
        for set in by_variant.filter(|set| set.variant.is_none() || set.variant == first.variant) {
            let is_another_form = self.chosen.iter().chain(&self.side_files).any(|it| it.stem == set.stem)
                || if set.is_adapter() { !self.has_adapter } else { set.is_a_whole_model() };
            let is_part = !is_another_form && !set.is_training_state() && set.family != Family::Distributed;
            if is_part
                && selection.was_read(&format!("{}{}", self.path, set.files[0])) != Some(false)
                && set.is_model(&self.folder)?
            {
                self.side_files.push(set.clone());
            }
        }
        // An unknown loader may read a file of any name.
        let claimed: HashSet<&str> = sets.iter().flat_map(|set| &set.files).map(String::as_str).collect();
        let is_unclaimed = |name: &&&str| {
            let is_known = claimed.contains(**name) || is_gguf(name) || settings::is_settings_file(name);
            !self.loader.is_known() && !is_known && !name.starts_with('.')
        };
        for name in files.iter().filter(is_unclaimed).take(MOST_SNIFFED) {
            let signature = self.folder.open(name).and_then(|file| formats::sniff(&file));
            if signature.is_ok_and(|it| it.is_model() && ![Signature::Onnx, Signature::Gguf].contains(&it))
                && selection.was_read(&format!("{}{name}", self.path)) != Some(false)
            {
                self.side_files.push(WeightSet::of_any_name(name));
            }
        }
        Ok(())
    }

    /// Other sets that some loader could take for the same weights.
    pub fn copies(&self) -> impl Iterator<Item = &WeightSet> {
        let is_copy = |set: &&WeightSet| {
            let is_covered = self
                .skipped
                .iter()
                .any(|index| index.is_index() && index != *set && index.is_kin_of(set) && set.is_sharded());
            self.chosen.first().is_some_and(|first| {
                let is_base =
                    |set: &WeightSet| set.is_what_loaders_seek() && !set.is_adapter() && set.stem != "consolidated";
                let same_role =
                    first.stem == set.stem || is_base(set) && (is_base(first) || self.named_file().is_some());
                same_role
                    && first.variant == set.variant
                    && !is_covered
                    && ![Family::Other, Family::Distributed].contains(&set.family)
            })
        };
        self.skipped.iter().filter(is_copy)
    }
}

fn is_gguf(name: &str) -> bool {
    !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".gguf")
}
