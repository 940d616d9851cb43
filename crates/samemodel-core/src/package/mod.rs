//! From a location to one model: picks the files that a loader would pick, and joins them.

mod all_files;
mod distributed;
mod files;
mod index;
mod layout;
mod splits;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use rayon::prelude::*;

pub use all_files::OtherFile;
pub use files::{Family, WeightSet};
use index::Index;
pub use layout::{Component, Layout};
use splits::Split;

use crate::bytes::{Bytes, Folder, Place};
use crate::fault::{Fault, Result};
use crate::formats::{self, Parsed, Signature, gguf};
use crate::measure::{Claim, Meter, Tolerance};
use crate::model::{HeadTie, Item, Model, Value};
use crate::report::{Finding, Input};
use crate::settings::{self, TieFlag};

/// Which of a folder's weight files to take.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub variant: Option<&'a str>,
    pub all_files: bool,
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
    /// With `all_files`, those that gave no values.
    pub other_files: Vec<OtherFile>,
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
        Ok(Self { commit, home, ..package })
    }

    pub fn in_memory(model: Model) -> Self {
        Self { model, formats: vec!["in memory"], ..Self::default() }
    }

    pub fn folder(&self) -> Option<&Folder> {
        self.layout.as_ref().map(|layout| &layout.root)
    }

    /// The folder whose config speaks for the weights.
    pub fn settings_folder(&self) -> Option<&Folder> {
        self.layout.as_ref()?.components.iter().find(|it| !it.chosen.is_empty()).map(|component| &component.folder)
    }

    /// If only `other` is GGUF, adds what this package's config says of that form.
    pub fn prepare_for(&mut self, other: &Self) -> Result<()> {
        match self.settings_folder().cloned() {
            Some(folder) if self.model.metadata.is_none() && other.model.metadata.is_some() => {
                settings::gguf::prepare(&mut self.model, &folder, &other.model)
            }
            _ => Ok(()),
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

    fn of_layout(layout: Layout, meter: &Meter) -> Result<Self> {
        let mut whole = Self { findings: layout.findings(), ..Self::default() };
        for component in &layout.components {
            let part = Self::of_component(&component.folder, &component.chosen, meter)?;
            // These are whole models, even in a subfolder such as `onnx` or `Q8_0`.
            let is_whole = part.model.graph.is_some() || part.model.metadata.is_some();
            whole.absorb(if is_whole { "" } else { &component.prefix }, part);
        }
        // Each component has checked its own files.
        if layout.components.len() > 1 {
            whole.refuse_repeats(&[], meter)?;
        }
        Ok(Self { layout: Some(layout), ..whole })
    }

    /// As `of_sets`, with what the folder's config says of ties.
    pub fn of_component(folder: &Folder, sets: &[WeightSet], meter: &Meter) -> Result<Self> {
        let mut part = Self::of_sets(folder, sets, meter)?;
        if let Some(TieFlag { tied, explicit, expects_head }) = settings::ties_word_embeddings(folder)?
            && part.model.metadata.is_none()
        {
            part.model.head_ties.push(HeadTie { scope: String::new(), tied, explicit, expects_head });
        }
        Ok(Self { commit: folder.commit().map(str::to_owned), home: Some(folder.clone()), ..part })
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
        sets.iter().try_for_each(|set| set.check_complete(folder))?;
        let names: Vec<_> = sets.iter().flat_map(|set| &set.files).collect();
        Self::of_files(in_order(&names, |name| folder.open(name))?, folder, meter)
    }

    fn of_index(file: Bytes, folder: &Folder, meter: &Meter) -> Result<Self> {
        let index = Index::read(&file)?;
        let shards = index.open_shards(folder)?;
        let parsed = in_order(&shards, formats::read)?;
        let findings = index.check(&parsed)?;
        let mut package = Self::join(shards, parsed, meter)?;
        package.files.insert(0, file);
        package.findings.extend(findings);
        Ok(package)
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
        for (file, Parsed { format, mut model, records, side_files }) in files.into_iter().zip(parsed) {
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
        if package.model.metadata.is_some() && package.model.items.iter().any(|item| item.name == gguf::EMBEDDING) {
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
        self.formats.append(&mut part.formats);
    }

    /// A name may stand in two files only with one value. `starts` gives each file's first item.
    fn refuse_repeats(&mut self, starts: &[(usize, String)], meter: &Meter) -> Result<()> {
        if self.formats.len() < 2 {
            return Ok(());
        }
        if self.model.graph.is_some() {
            let message = "An ONNX model cannot be read as one part of several. Give the path of one file.";
            return Err(Fault::error("several-graphs", message));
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
                return Err(Fault::broken("duplicate-name", message));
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

/// In parallel, but failing with the first fault in order, so that reports do not vary.
fn in_order<T: Sync, U: Send>(inputs: &[T], work: impl Fn(&T) -> Result<U> + Sync + Send) -> Result<Vec<U>> {
    inputs.par_iter().map(work).collect::<Vec<_>>().into_iter().collect()
}
