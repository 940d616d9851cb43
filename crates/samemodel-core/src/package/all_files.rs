//! Every checkpoint and JSON file of a folder as one model, for `--all-files`.
//!
//! The weights that a loader seeks keep their names, so they pair in any format or sharding. The values of every other
//! file are named after it, as in `optimizer.pt.state.0.step`.

use super::{Layout, Package, WeightSet, in_order};
use crate::bytes::{Bytes, Folder, Listed};
use crate::fault::{Fault, Result};
use crate::formats::{self, Parsed, Signature, json, json_state};
use crate::measure::Meter;
use crate::model::{Item, Model, Tensor, Value};
use crate::{limits, receipt, settings};

/// Checkpoints of other frameworks, which can at least be compared byte for byte.
const FOREIGN_EXTENSIONS: [&str; 8] = ["bin", "msgpack", "onnx", "onnx_data", "data", "gguf", "pb", "tflite"];

/// A file that gave no values.
#[derive(Clone)]
pub struct OtherFile {
    /// From the root of the folder.
    pub path: String,
    pub file: Bytes,
    /// The settings stage reads it, if both sides have such a package there.
    pub is_setting: bool,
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

    pub(super) fn of_document(file: &Bytes, document: &serde_json::Value) -> Result<Self> {
        Ok(Self::of_model(file, "json", json_state::read(file.name(), document)?))
    }

    fn of_model(file: &Bytes, format: &'static str, model: Model) -> Self {
        Self { model, files: vec![file.clone()], formats: vec![format], ..Self::default() }
    }

    /// `None` for a file that is neither a checkpoint nor JSON.
    fn of_any_file(name: &str, file: &Bytes) -> Result<Option<Self>> {
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_foreign = FOREIGN_EXTENSIONS.contains(&extension);
        let is_named_as_weights = !is_foreign && !WeightSet::among([name].into_iter(), None).is_empty();
        let as_bytes = || {
            let item = Item::new(String::new(), Value::Tensor(Tensor::of_bytes(file)?));
            Ok(Some(Self::of_model(file, "bytes", Model::of(vec![item]))))
        };
        let read = || {
            let Parsed { format, model, records, .. } = formats::read(file)?;
            Ok::<_, Fault>(Some(Self { records, ..Self::of_model(file, format, model) }))
        };
        match formats::sniff(file)? {
            Signature::Json if receipt::is_receipt(&**file) => Ok(None),
            // A log may be named .json and hold a document on each line.
            signature if signature == Signature::Json || extension == "json" => match json::read(&**file) {
                Err(fault) if matches!(fault.code, "bad-json" | "encoding") => Ok(None),
                document => Self::of_document(file, &document?).map(Some),
            },
            Signature::Safetensors | Signature::Pickle | Signature::Npy => read(),
            Signature::Zip => read().or_else(|fault| if fault.code == "unsupported" { as_bytes() } else { Err(fault) }),
            Signature::Foreign(_) => as_bytes(),
            signature if signature.is_model() || is_foreign => as_bytes(),
            _ if is_named_as_weights => read(),
            _ => Ok(None),
        }
    }
}

impl Walk {
    fn add_folder(&mut self, folder: &Folder, path: &str, meter: &Meter) -> Result<()> {
        limits::FOLDER_DEPTH.check(&folder.name(), path.matches('/').count() as u64)?;
        let prefix = path.replace('/', ".");
        let mut listing = folder.list()?;
        listing.retain(|it| !it.name.starts_with('.') && it.name != "__pycache__");
        let (subfolders, files): (Vec<Listed>, _) = listing.into_iter().partition(|it| it.is_folder);
        let mut names: Vec<&str> = files.iter().map(|it| it.name.as_str()).collect();

        let is_package = is_package(folder, &names)?;
        self.packages.extend(is_package.then(|| (folder.clone(), path.to_owned())));
        let sets = WeightSet::among(names.iter().copied(), None);
        if let Some(set) = sets.iter().find(|set| set.is_what_loaders_seek() && set.variant.is_none()) {
            let weights = Package::of_component(folder, std::slice::from_ref(set), meter)?;
            names.retain(|name| weights.files.iter().all(|file| file.name().rsplit(['/', '\\']).next() != Some(name)));
            self.whole.absorb(&prefix, weights);
        }

        let opened = in_order(&names, |name| {
            let (file, is_setting) = (folder.open(name)?, is_package && is_setting(name));
            let part = if is_setting { None } else { Package::of_any_file(name, &file)? };
            Ok(part.ok_or_else(|| OtherFile { path: format!("{path}{name}"), file, is_setting }))
        })?;
        for (name, part) in names.into_iter().zip(opened) {
            match part {
                Ok(part) => self.add_file(&format!("{prefix}{name}"), part),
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
