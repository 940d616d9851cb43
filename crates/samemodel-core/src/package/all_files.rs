//! Reads every checkpoint and JSON file of a folder as one model, for `--all-files`.
//!
//! The weights that a loader seeks keep their names, so they pair in any format or sharding. The values of every other
//! file are named after it, as in `optimizer.pt.state.0.step`.

use std::collections::BTreeSet;

use samemodel_base::bytes::{Bytes, Folder, Listed, Slice};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::{glob, limits};
use samemodel_formats as formats;
use samemodel_formats::{Parsed, Signature, json, json_state, safetensors};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Item, Model, Plain, Tensor, Value};

use super::{Layout, Package, WeightSet, in_order, layout};
use crate::{settings, training};

/// Log files, which differ between any two runs.
const LOGS: &str = "*.log *.log.* *log.txt logs/* */logs/* *tfevents* *.wandb *.csv *.tsv *.jsonl *.md *.html *.png *.jpg \
    *.svg *.pdf *.out *.err";
/// In these, Orbax records when and where it saved.
const TIME_STAMPS: [&str; 2] = ["_CHECKPOINT_METADATA", "commit_success.txt"];
/// Longer text is compared as bytes, without normalising.
const LONGEST_TEXT: u64 = 1 << 20;
/// The header of a gzip file up to the end of its time stamp.
const GZIP_STAMP_END: u64 = 8;

/// A file from which no values could be read.
#[derive(Clone)]
pub struct OtherFile {
    /// Relative to the root of the folder.
    pub path: String,
    pub file: Bytes,
    /// The settings stage compares it, if both sides have a package in that folder.
    pub is_setting: bool,
}

impl OtherFile {
    pub fn is_log(&self) -> bool {
        is_log(&self.path)
    }
}

fn is_log(path: &str) -> bool {
    LOGS.split_whitespace().any(|pattern| glob::matches(pattern, path))
}

#[derive(Default)]
struct Walk {
    whole: Package,
    packages: Vec<(Folder, String)>,
}

impl Package {
    pub(super) fn of_all_files(root: Folder, meter: &Meter) -> Result<Self> {
        let mut walk = Walk::default();
        walk.add_folder(&root, "", meter)?;
        formats::make_names_unique(&mut walk.whole.model);
        Ok(Self { layout: Some(Layout::of_packages(root, walk.packages)?), ..walk.whole })
    }

    /// A lone file, which need not be in any known format.
    pub(super) fn of_lone_file(file: Bytes, folder: &Folder, meter: &Meter) -> Result<Self> {
        let mut package = match formats::sniff(&file)? {
            Signature::Json => match json::read(&*file)? {
                document if document.get("weight_map").is_some() => Self::of_index(file, folder, meter)?,
                document => Self::of_document(&file, &document)?,
            },
            Signature::Unknown | Signature::Foreign(_) => Self::of_content(&file)?,
            _ => Self::of_files(vec![file], folder, meter)?.with_metadata()?,
        };
        package
            .model
            .items
            .iter_mut()
            .filter(|item| item.name.is_empty())
            .for_each(|item| item.name = "content".into());
        Ok(package)
    }

    /// Adds the state that a trainer keeps in safetensors metadata, such as its step. Shards repeat it.
    fn with_metadata(mut self) -> Result<Self> {
        let mut state = BTreeSet::new();
        for file in &self.files {
            if formats::sniff(file)? == Signature::Safetensors {
                let (model, metadata) = safetensors::read_with_metadata(file)?;
                let is_known = |key: &String| {
                    model.settings.contains_key(key) || model.declared_ties.iter().any(|it| it.dropped == *key)
                };
                state.extend(
                    metadata.into_iter().filter(|(key, _)| !is_known(key) && !training::is_about_the_file(key)),
                );
            }
        }
        for (key, text) in state {
            let value = json::parse("", &text).unwrap_or_else(|_| text.into());
            let document = serde_json::json!({"__metadata__": {key: value}});
            self.model.absorb("", json_state::read("safetensors metadata", &document)?);
        }
        formats::make_names_unique(&mut self.model);
        Ok(self)
    }

    fn of_document(file: &Bytes, document: &serde_json::Value) -> Result<Self> {
        Ok(Self::of_model(file, "json", json_state::read(file.name(), document)?))
    }

    fn of_model(file: &Bytes, format: &'static str, model: Model) -> Self {
        Self { model, files: vec![file.clone()], formats: vec![format], ..Self::default() }
    }

    /// A file in no known format as one value: its text, or its bytes.
    fn of_content(file: &Bytes) -> Result<Self> {
        let value = match short_text(file) {
            Some(text) => Value::Plain(Plain::Text(text.replace("\r\n", "\n").into())),
            None => {
                let is_gzip = file.len() > GZIP_STAMP_END && file.read_array(0)? == [0x1f, 0x8b];
                let start = if is_gzip { GZIP_STAMP_END } else { 0 };
                Value::Tensor(Tensor::of_bytes(&Slice::of(file, start, file.len() - start)?)?)
            }
        };
        Ok(Self::of_model(file, "bytes", Model::of(vec![Item::new(String::new(), value)])))
    }

    /// `None` for a file that is unlikely to hold state.
    fn of_any_file(path: &str, file: &Bytes) -> Result<Option<Self>> {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_named_as_weights = !name.ends_with(".bin") && !WeightSet::among([name].into_iter(), None).is_empty();
        let read = || {
            let Parsed { format, model, records, .. } = formats::read(file)?;
            Ok::<_, Fault>(Self { records, ..Self::of_model(file, format, model) })
        };
        Ok(Some(match formats::sniff(file)? {
            Signature::Safetensors | Signature::Pickle | Signature::Npy => read()?.with_metadata()?,
            _ if name.starts_with('.') => return Ok(None),
            Signature::Json if formats::receipt::is_receipt(&**file) => return Ok(None),
            signature if signature == Signature::Json || name.ends_with(".json") => match json::read(&**file) {
                Ok(document) => Self::of_document(file, &document)?,
                Err(fault) if name.ends_with(".json") && !has_a_document_a_line(file) => return Err(fault),
                Err(_) => return Ok(None),
            },
            Signature::Zip | Signature::Other(_) => {
                read().or_else(|it| if it.code == Code::Unsupported { Self::of_content(file) } else { Err(it) })?
            }
            signature if signature.is_model() => Self::of_content(file)?,
            Signature::Empty | Signature::LfsPointer | Signature::Html if is_named_as_weights => read()?,
            _ if training::is_named_as_state(name) => Self::of_content(file)?,
            _ if is_log(path) => return Ok(None),
            _ if short_text(file).is_some_and(|text| !training::is_text_of_state(name, &text)) => return Ok(None),
            _ => Self::of_content(file)?,
        }))
    }
}

fn short_text(file: &Bytes) -> Option<String> {
    (file.len() <= LONGEST_TEXT).then(|| file.read_text().ok()).flatten().filter(|text| !text.contains('\0'))
}

/// Some trainers write JSON Lines logs with the extension .json.
fn has_a_document_a_line(file: &Bytes) -> bool {
    let is_document = |line: &str| line.trim().is_empty() || json::parse("", line).is_ok();
    file.read_text().is_ok_and(|text| text.lines().count() > 1 && text.lines().all(is_document))
}

impl Walk {
    fn add_folder(&mut self, folder: &Folder, path: &str, meter: &Meter) -> Result<()> {
        limits::FOLDER_DEPTH.check(&folder.name(), path.matches('/').count() as u64)?;
        let prefix = path.replace('/', ".");
        let mut listing = folder.list()?;
        let sets = WeightSet::among(layout::file_names(&listing), None);
        listing.retain(|it| !(it.is_folder && (it.name.starts_with('.') || it.name == "__pycache__")));
        let (mut subfolders, files): (Vec<Listed>, _) = listing.into_iter().partition(|it| it.is_folder);
        let mut names: Vec<&str> = files.iter().map(|it| it.name.as_str()).collect();

        let is_package = is_package(folder, &names)?;
        self.packages.extend(is_package.then(|| (folder.clone(), path.to_owned())));
        if let Some(set) = sets.iter().find(|set| set.is_what_loaders_seek() && set.variant.is_none()) {
            let weights = Package::of_component(folder, std::slice::from_ref(set), meter)?.with_metadata()?;
            names.retain(|name| weights.files.iter().all(|file| file.name().rsplit(['/', '\\']).next() != Some(name)));
            self.whole.absorb(&prefix, weights);
        }
        if let Some((set, format)) =
            sets.iter().find_map(|set| Some((set, set.folder_format().filter(|it| it.holds_all_state)?)))
            && set.is_model(folder)?
        {
            names.retain(|name| set.files.iter().all(|it| it != name));
            subfolders.retain(|_| !format.owns_subfolders);
            self.whole.absorb(&prefix, Package::of_component(folder, std::slice::from_ref(set), meter)?);
        }
        names.retain(|name| !TIME_STAMPS.contains(name));

        let opened = in_order(&names, |name| {
            let (file, is_setting) = (folder.open(name)?, is_package && is_setting(name));
            let part = if is_setting { None } else { Package::of_any_file(&format!("{path}{name}"), &file)? };
            Ok(part.ok_or_else(|| OtherFile { path: format!("{path}{name}"), file, is_setting }))
        })?;
        for (name, part) in names.into_iter().zip(opened) {
            match part {
                Ok(part) => self.add_file(&format!("{prefix}{name}"), part),
                Err(_) if name.starts_with('.') => {}
                Err(other) => self.whole.other_files.push(other),
            }
        }
        let mut subfolders = subfolders.iter().map(|it| &it.name);
        subfolders.try_for_each(|name| self.add_folder(&folder.subfolder(name)?, &format!("{path}{name}/"), meter))
    }

    /// The file becomes the container of its values. One bare value takes the file's own name.
    fn add_file(&mut self, name: &str, mut part: Package) {
        if let [item] = &mut part.model.items[..]
            && item.name.is_empty()
        {
            (item.name, item.key_start) = (name.to_owned(), name.rfind('.').map_or(0, |dot| dot + 1));
            return self.whole.absorb("", part);
        }
        let start = self.whole.model.items.len();
        self.whole.absorb(&format!("{name}."), part);
        for item in &mut self.whole.model.items[start..] {
            item.key_start = item.key_start.max(name.len() + 1);
            item.file_end = name.len() as u32 + 1;
        }
    }
}

/// Code is compared by the settings stage only where the export has it too, so it is treated as any other file.
fn is_setting(name: &str) -> bool {
    settings::is_settings_file(name) && !name.ends_with(".py")
}

/// A trainer may keep anything in a file called config.json. Only a library's config is compared by meaning.
fn is_package(folder: &Folder, names: &[&str]) -> Result<bool> {
    const CONFIG: &str = "config.json";
    if names.iter().any(|name| *name != CONFIG && is_setting(name)) {
        return Ok(true);
    }
    let config = names.contains(&CONFIG).then(|| json::read(&*folder.open(CONFIG)?)).transpose()?;
    Ok(config.is_some_and(|config| ["model_type", "_class_name"].iter().any(|key| config.get(key).is_some())))
}
