//! Opens a location as one model: picks the files that a loader would pick, and joins them.

mod all_files;
mod distributed;
mod files;
mod graphs;
mod index;
mod layout;
mod same;
mod side_files;
mod splits;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder, Place};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats as formats;
use samemodel_formats::{Parsed, Signature, in_order};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{HeadTie, Item, Model, Value};

pub use all_files::OtherFile;
pub use files::{Family, WeightSet};
use index::Index;
pub use layout::{Component, Layout};
use splits::Split;

use crate::loaders::{Clues, Loaded, Loader, llama_cpp};
use crate::report::{Finding, Input};
use crate::settings::{self, Config};

/// Selects which of a folder's weight files to read.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub variant: Option<&'a str>,
    pub all_files: bool,
    /// The weight files of a receipt, and whether its check read each. An earlier release may have chosen otherwise.
    pub recorded: &'a [(&'a str, bool)],
}

impl Selection<'_> {
    /// Whether the receipt's check read a file, or any file in a folder whose path ends with a slash.
    fn was_read(&self, path: &str) -> Option<bool> {
        let is_meant = |file: &str| file == path || path.ends_with('/') && file.starts_with(path);
        self.recorded.iter().filter(|(file, _)| is_meant(file)).map(|(_, was_read)| *was_read).max()
    }
}

#[derive(Clone, Default)]
pub struct Package {
    pub model: Model,
    /// Set when the location is a folder.
    pub layout: Option<Layout>,
    /// The folder in or below which its files lie.
    pub home: Option<Folder>,
    /// The files that were read, indexes included.
    pub files: Vec<Bytes>,
    /// Parts of those files that carry a checksum.
    pub records: Vec<Bytes>,
    pub findings: Vec<Finding>,
    /// How each folder with a known loader would be loaded.
    pub loaded: Vec<Loaded>,
    /// Why a loader would not find the files. This is not an error for a source.
    pub unloadable: Vec<Finding>,
    /// Names that an index lists and no shard holds, each with the error to report unless the loader restores it.
    lacking: Vec<(String, Fault)>,
    /// With `all_files`, the files from which no values could be read.
    pub other_files: Vec<OtherFile>,
    /// Set when the first file is a shard index.
    pub index_metadata: Option<serde_json::Value>,
    live_config: Option<Config>,
    formats: Vec<&'static str>,
    commit: Option<String>,
}

impl Package {
    pub fn open(place: Place, selection: &Selection, meter: &Meter) -> Result<Self> {
        let commit = place.folder().commit().map(str::to_owned);
        let home = Some(place.folder().clone());
        let package = match place {
            Place::Folder(folder) if selection.all_files => Self::of_all_files(folder, meter),
            Place::Folder(folder) => Self::of_layout(Layout::survey(folder, selection)?, meter),
            Place::File(file, folder) if let Some(package) = Self::of_checkpoint_file(&file, &folder)? => Ok(package),
            Place::File(file, folder) if selection.all_files => Self::of_lone_file(file, &folder, meter),
            Place::File(file, folder) if formats::sniff(&file)? == Signature::Json => {
                Self::of_index(file, &folder, meter)
            }
            Place::File(file, folder) => Self::of_files(vec![file], &folder, meter),
        }?;
        package.require_listed()?;
        Ok(Self { commit, home, ..package })
    }

    pub fn in_memory(model: Model, config: Option<Config>) -> Self {
        Self { model, live_config: config, formats: vec!["in memory"], ..Self::default() }
    }

    pub fn folder(&self) -> Option<&Folder> {
        self.layout.as_ref().map(|layout| &layout.root)
    }

    /// The folder whose config applies to the weights.
    pub fn settings_folder(&self) -> Option<&Folder> {
        self.layout.as_ref()?.components.iter().find(|it| !it.chosen.is_empty()).map(|component| &component.folder)
    }

    /// The config of the whole model, or of its first stage.
    pub fn config(&self) -> Option<&Config> {
        self.live_config.as_ref().or_else(|| self.loaded.iter().find(|it| it.scope.is_empty())?.config.as_ref())
    }

    /// The folders whose settings are read, each with whether a known loader reads them.
    pub fn folders(&self) -> Vec<(&Folder, bool)> {
        let Some(layout) = &self.layout else { return self.loaded.iter().map(|it| (&it.folder, true)).collect() };
        // A manifest's parts, such as a tokenizer, are read by its library even where they have no config.
        layout.components.iter().map(|it| (&it.folder, layout.has_manifest || it.loader.is_known())).collect()
    }

    /// Loaders expect an index to have `metadata`.
    pub fn index_fault(&self) -> Option<Finding> {
        self.index_metadata.as_ref().filter(|metadata| !metadata.is_object())?;
        let message =
            format!("{} lacks the object `metadata`, without which its loader fails. Add it.", self.files[0].name());
        Some(Finding::broken(Code::IndexMetadata, message))
    }

    pub fn is_sharded(&self) -> bool {
        self.formats.len() > 1
    }

    /// Whether the tensors may be laid out as a model holds them in memory, and not as it is saved.
    pub fn may_be_state_dict(&self) -> bool {
        !self.formats.contains(&"safetensors")
    }

    /// Prepares for comparison with `other`: derives the GGUF layout from the config if only `other` is GGUF, and
    /// checks marker tensors against a pipeline's scheduler.
    pub fn prepare_for(&mut self, other: &Self) -> Result<Vec<Finding>> {
        match (self.settings_folder().cloned(), other.folder()) {
            (Some(folder), _) if self.model.metadata.is_none() && other.model.metadata.is_some() => {
                llama_cpp::prepare(&mut self.model, &folder, &other.model).map(|()| Vec::new())
            }
            _ if self.model.metadata.is_some() && other.model.metadata.is_none() => {
                llama_cpp::add_weights_in_metadata(&mut self.model).map(|()| Vec::new())
            }
            (None, Some(pipeline)) => settings::compare_markers(&mut self.model, pipeline),
            _ => Ok(Vec::new()),
        }
    }

    pub fn describe(&self, role: &str, location: String) -> Input {
        Input {
            role: role.to_owned(),
            location,
            commit: self.commit.clone(),
            format: self.formats.iter().unique().join(", "),
            files: self.files.iter().map(|file| file.name().to_owned()).collect(),
            tensors: self.model.tensors().count() as u64,
            bytes: match &self.files[..] {
                [] => self.model.tensors().map(|(_, tensor)| tensor.byte_len()).fold(0, u64::saturating_add),
                files => files.iter().map(|file| file.len()).sum(),
            },
            ..Input::default()
        }
    }

    pub fn confirm_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.confirm_unchanged())
    }

    fn of_layout(mut layout: Layout, meter: &Meter) -> Result<Self> {
        let mut whole = Self { unloadable: layout.unloadable.clone(), ..Self::default() };
        for component in &mut layout.components {
            let mut part =
                Self::read_by(component.loader, component.config.clone(), &component.folder, &component.chosen, meter)?;
            if !part.loaded.is_empty() {
                let misnamed = part.files.iter().filter_map(misnamed);
                part.unloadable = part.index_fault().into_iter().chain(misnamed).collect();
            }
            let leftovers = part.absorb_side_files(component, meter)?;
            component.skipped.extend(leftovers);
            component
                .skipped
                .retain(|set| !part.has_read(&set.files[0]) && !part.is_all_that_index_lists(set, &component.folder));
            part.unloadable.extend(component.unloadable.clone());
            // These are whole models, even in a subfolder such as `onnx` or `Q8_0`.
            let is_whole = part.model.graph.is_some() || part.model.metadata.is_some();
            whole.absorb(if is_whole { "" } else { &component.prefix }, part);
        }
        // Each component has checked its own files.
        if layout.components.len() > 1 {
            whole.refuse_repeats(&[], meter)?;
        }
        whole.findings.splice(..0, layout.findings());
        Ok(Self { layout: Some(layout), ..whole })
    }

    /// mlx-lm writes an index even for one file.
    fn is_all_that_index_lists(&self, set: &WeightSet, folder: &Folder) -> bool {
        let index = set.is_index().then(|| Index::read(&folder.open(&set.files[0])?));
        matches!(index, Some(Ok(index)) if index.shards.iter().all(|shard| self.has_read(shard)))
    }

    /// Like `of_sets`, and also records how the folder's loader would load them.
    pub fn of_component(folder: &Folder, sets: &[WeightSet], meter: &Meter) -> Result<Self> {
        let (listing, config) = (folder.list()?, Config::read(folder)?);
        let files = layout::file_names(&listing).collect_vec();
        let loader = Clues { files: &files, config: config.as_ref(), is_stage: false }.loader();
        Self::read_by(loader, config, folder, sets, meter)
    }

    fn read_by(
        loader: &'static dyn Loader,
        config: Option<Config>,
        folder: &Folder,
        sets: &[WeightSet],
        meter: &Meter,
    ) -> Result<Self> {
        let mut part = Self::of_sets(folder, sets, meter)?;
        if part.model.metadata.is_none() {
            part.model.head_ties.extend(config.as_ref().and_then(|config| config.head_tie.clone()));
        }
        let is_named = |set: &WeightSet| config.as_ref().and_then(|it| loader.named_file(it)) == Some(&set.files[0]);
        if matches!(sets, [set] if set.rank_for(loader).is_some() || is_named(set)) {
            let mut loaded = Loaded::new(loader, folder, config, &part.model)?;
            let of_index = part.index_metadata.as_ref().and_then(|it| Config::dtype_named(it["dtype"].as_str()?));
            loaded.first_float = of_index.or(loaded.first_float);
            part.loaded.push(loaded);
        }
        // The Hub's conversion drops a tied name from its shard, and leaves it in the index.
        let restored =
            part.loaded.iter().flat_map(|it| &it.loading).flat_map(|loading| &loading.restored).collect_vec();
        part.lacking.retain(|(name, _)| restored.iter().all(|(tied, _)| tied != name));
        part.require_listed()?;
        Ok(Self { commit: folder.commit().map(str::to_owned), home: Some(folder.clone()), ..part })
    }

    fn require_listed(&self) -> Result<()> {
        self.lacking.first().map_or(Ok(()), |(_, fault)| Err(fault.clone()))
    }

    /// One index, or any number of sets of plain files.
    pub fn of_sets(folder: &Folder, sets: &[WeightSet], meter: &Meter) -> Result<Self> {
        if let [set] = sets
            && set.is_index()
        {
            return Self::of_index(folder.open(&set.files[0])?, folder, meter);
        }
        if let [set] = sets
            && set.family == Family::Distributed
        {
            return Self::of_ranks(folder, &set.files);
        }
        if sets.len() > 1 && sets.iter().all(|set| set.family == Family::Onnx) {
            return Self::of_graphs(folder, sets, meter);
        }
        sets.iter().try_for_each(|set| set.check_complete(folder))?;
        let names: Vec<_> = sets.iter().flat_map(|set| &set.files).collect();
        Self::of_files(in_order(&names, |name| folder.open(name))?, folder, meter)
    }

    fn of_index(file: Bytes, folder: &Folder, meter: &Meter) -> Result<Self> {
        let index = Index::read(&file)?;
        let shards = index.open_shards(folder)?;
        let parsed = in_order(&shards, formats::read)?;
        let (lacking, unlisted) = (index.lacking(&parsed), index.unlisted(&parsed));
        let mut package = Self::join(shards, parsed, meter)?;
        package.files.insert(0, file);
        package.findings.extend(unlisted);
        Ok(Self { lacking, index_metadata: Some(index.metadata), ..package })
    }

    fn of_files(mut files: Vec<Bytes>, folder: &Folder, meter: &Meter) -> Result<Self> {
        let mut parsed = in_order(&files, |file| formats::read_in(file, Some(folder)))?;
        if let [only] = &parsed[..]
            && let Some(split) = Split::of(only)
        {
            return Self::of_split(files.remove(0), parsed.remove(0), split, folder, meter);
        }
        Self::join(files, parsed, meter)
    }

    fn join(files: Vec<Bytes>, parsed: Vec<Parsed>, meter: &Meter) -> Result<Self> {
        let (mut package, mut starts) = (Self::default(), Vec::new());
        let is_alone = files.len() == 1;
        for (file, Parsed { format, mut model, records, side_files, .. }) in files.into_iter().zip(parsed) {
            if let [item] = &mut model.items[..]
                && item.name.is_empty()
            {
                item.name = files::stem_of_path(file.name()).to_owned();
                package.model.is_unnamed = is_alone;
            }
            starts.push((package.model.items.len(), file.name().to_owned()));
            let files = [vec![file], side_files].concat();
            package.absorb("", Self { model, files, records, formats: vec![format], ..Self::default() });
        }
        package.refuse_repeats(&starts, meter)?;
        // llama.cpp reads no config, and takes the embedding wherever there is no head.
        if package.model.metadata.is_some() && package.model.items.iter().any(|item| item.name == llama_cpp::EMBEDDING)
        {
            let tie = HeadTie { scope: String::new(), tied: true, explicit: false, expects_head: false };
            package.model.head_ties.push(tie);
        }
        Ok(package)
    }

    fn absorb(&mut self, prefix: &str, mut part: Self) {
        self.model.absorb(prefix, part.model);
        self.files.append(&mut part.files);
        self.records.append(&mut part.records);
        self.findings.append(&mut part.findings);
        self.unloadable.append(&mut part.unloadable);
        self.lacking.append(&mut part.lacking);
        part.loaded.iter_mut().for_each(|loaded| loaded.scope.insert_str(0, prefix));
        self.loaded.append(&mut part.loaded);
        self.formats.append(&mut part.formats);
    }

    /// A name may occur in two files only with the same value. `starts` gives each file's first item.
    fn refuse_repeats(&mut self, starts: &[(usize, String)], meter: &Meter) -> Result<()> {
        if self.formats.len() < 2 {
            return Ok(());
        }
        if self.model.graph.is_some() {
            let message = "An ONNX model cannot be read as one part of several. Give the path of one file.";
            return Err(Fault::error(Code::SeveralGraphs, message));
        }
        let items = &self.model.items;
        let mut first_seen = HashMap::default();
        let firsts = items.iter().enumerate().map(|(at, item)| (*first_seen.entry(&item.name).or_insert(at), at));
        let repeats: Vec<_> = firsts.filter(|(first, again)| first != again).collect();
        let file_of =
            |at: usize| starts.iter().rfind(|(start, _)| *start <= at).map_or("a component", |(_, file)| file);
        for &(first, again) in &repeats {
            if !hold_one_value(&items[first], &items[again], meter)? {
                let (name, one, other) = (&items[first].name, file_of(first), file_of(again));
                let message = format!(
                    "{name} has one value in {one} and another in {other}. Remove the stale file, or name the one \
                     to use."
                );
                return Err(Fault::broken(Code::DuplicateName, message));
            }
        }
        let mut keep = (0..).map({
            let repeated: HashSet<usize> = repeats.iter().map(|&(_, again)| again).collect();
            move |at| !repeated.contains(&at)
        });
        self.model.items.retain(|_| keep.next() == Some(true));
        Ok(())
    }
}

fn hold_one_value(one: &Item, other: &Item, meter: &Meter) -> Result<bool> {
    Ok(match (&one.value, &other.value) {
        (Value::Tensor(one), Value::Tensor(other)) if one.dtype == other.dtype => {
            meter.prove(&[Claim::agrees(one.clone(), other.clone(), Tolerance::default())])? == [true]
        }
        (Value::Plain(one), Value::Plain(other)) => one == other,
        _ => false,
    })
}

/// Loaders tell a file's format by its name.
fn misnamed(file: &Bytes) -> Option<Finding> {
    let is_safetensors = formats::sniff(file).ok().filter(|it| it.is_model())? == Signature::Safetensors;
    let (name, format) = (file.name(), if is_safetensors { "safetensors" } else { "another format" });
    let message = format!("{name} holds {format}, so a loader that goes by its extension fails. Save it again.");
    (is_safetensors != name.ends_with(".safetensors")).then(|| Finding::broken(Code::NotLoaded, message))
}
