//! Groups a folder's files into weight sets by their names.

use itertools::{Either, Itertools};
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_formats as formats;
pub use samemodel_formats::{Family, without_shard_number};
use samemodel_formats::{FolderFormat, Role, Signature};

use crate::loaders::Loader;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    Index,
    Single,
    /// Numbered files, and how many there should be.
    Shards(u32),
}

const LOADER_STEMS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", "adapter_model"];
const OTHER_PROGRAMS_STEMS: [&str; 4] = ["openvino_model", "tf_model", "flax_model", "diffusion_flax_model"];
const COMMON_VARIANTS: [&str; 6] = ["fp16", "bf16", "fp32", "fp8", "ema", "non_ema"];
const TRAINING_STEMS: [&str; 12] = [
    "optimizer",
    "optim",
    "scheduler",
    "lr_scheduler",
    "scaler",
    "training_args",
    "trainer_state",
    "rng_state",
    "random_states",
    "sampler",
    "custom_checkpoint",
    "dl_state_dict",
];

/// Files that together hold one set of weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSet {
    pub stem: String,
    pub variant: Option<String>,
    pub family: Family,
    form: Form,
    /// For an index, only the index.
    pub files: Vec<String>,
}

impl WeightSet {
    /// The weight sets among `names`, in a loader's order of preference.
    pub fn among<'a>(names: impl Iterator<Item = &'a str>, wanted_variant: Option<&str>) -> Vec<Self> {
        let mut sets: Vec<Self> = Vec::new();
        let (of_ranks, names): (Vec<_>, Vec<_>) = names.partition_map(|name| match FolderFormat::of(name) {
            Some((format, role)) => Either::Left((format.name, role, name)),
            None => Either::Right(name),
        });
        for mut found in names.into_iter().filter_map(|name| Self::of_file(name, wanted_variant)) {
            let is_same = |set: &&mut Self| {
                matches!(found.form, Form::Shards(_)) && set.form == found.form && set.is_kin_of(&found)
            };
            match sets.iter_mut().rev().find(is_same) {
                Some(set) => set.files.append(&mut found.files),
                None => sets.push(found),
            }
        }
        let has_weights = !sets.iter().all(Self::is_training_state);
        for mut files in names::group_by(of_ranks, |&(format, ..)| format) {
            // Other programs write a `.metadata` too.
            if !(has_weights && matches!(files[..], [(_, Role::Entry, _)])) {
                files.sort_by_key(|&(_, role, _)| role);
                let files = files.into_iter().map(|(.., name)| name.to_owned()).collect();
                let (stem, family) = (String::new(), Family::Distributed);
                sets.push(Self { stem, variant: None, family, form: Form::Single, files });
            }
        }
        sets.sort_by_key(|set| {
            (!set.is_what_loaders_seek(), set.is_adapter(), set.family, set.form, set.is_more_than_an_entry())
        });
        sets
    }

    fn of_file(name: &str, wanted_variant: Option<&str>) -> Option<Self> {
        let mut parts: Vec<&str> = name.strip_suffix(".tar").unwrap_or(name).split('.').collect();
        let is_index = parts.last() == Some(&"json") && parts.contains(&"index");
        if is_index {
            parts.retain(|part| !["json", "index"].contains(part));
        }
        let position = parts
            .iter()
            .rposition(|part| family_of(part).is_some())
            .filter(|&at| at > 0 && (is_index || at + 1 == parts.len()))?;
        let family = family_of(parts.remove(position))?;
        if family == Family::Other {
            // As in `model.weights.h5`.
            parts.pop_if(|last| *last == "weights" && position > 1);
        }
        let mut form = if is_index { Form::Index } else { Form::Single };
        for part in &mut parts {
            if let Some((rest, count)) = without_shard_number(part) {
                (*part, form) = (rest, Form::Shards(count));
            }
        }
        let is_variant = |last: &str| {
            LOADER_STEMS.contains(&parts[0]) && parts.len() == 2
                || COMMON_VARIANTS.contains(&last)
                || Some(last) == wanted_variant
        };
        let variant = parts[1..].last().copied().filter(|last| is_variant(last));
        let stem = parts[..parts.len() - usize::from(variant.is_some())].join(".");
        (!name.starts_with('.')).then(|| Self {
            stem,
            variant: variant.map(str::to_owned),
            family,
            form,
            files: vec![name.to_owned()],
        })
    }

    /// A file that a config names, or that holds a model under a name of no known format.
    pub fn of_any_name(file: &str) -> Self {
        let (stem, files) = (stem_of_path(file).to_owned(), vec![file.to_owned()]);
        let other = Self { stem, variant: None, family: Family::Torch, form: Form::Single, files };
        Self::of_file(file, None).filter(|set| !matches!(set.form, Form::Shards(_))).unwrap_or(other)
    }

    /// Its rank in the loader's order of preference.
    pub fn rank_for(&self, loader: &dyn Loader) -> Option<usize> {
        let name = self
            .variant
            .as_ref()
            .map_or(self.files[0].clone(), |it| self.files[0].replacen(&format!(".{it}."), ".", 1));
        loader.files().iter().position(|sought| *sought == name)
    }

    /// The format of a checkpoint of many files.
    pub fn folder_format(&self) -> Option<&'static FolderFormat> {
        FolderFormat::of(&self.files[0]).filter(|_| self.family == Family::Distributed).map(|(format, _)| format)
    }

    /// An entry that stands alone comes first, since it may say how to read the other files of its folder.
    fn is_more_than_an_entry(&self) -> bool {
        self.family == Family::Distributed && self.files.len() > 1
    }

    pub fn is_adapter(&self) -> bool {
        self.stem == "adapter_model"
    }

    /// Whether its name marks it as a complete model for some program.
    pub fn is_a_whole_model(&self) -> bool {
        self.is_what_loaders_seek()
            || self.stem.starts_with("consolidated")
            || OTHER_PROGRAMS_STEMS.contains(&self.stem.as_str())
    }

    /// Other programs use `.bin` and `.metadata` too. A failed download still counts, so that it is reported.
    pub fn is_model(&self, folder: &Folder) -> Result<bool> {
        let first = &self.files[0];
        match FolderFormat::of(first) {
            Some((format, Role::Entry)) if self.files.len() == 1 => (format.is_entry)(&folder.open(first)?, folder),
            None if first.ends_with(".bin") => {
                let signature = formats::sniff(&folder.open(first)?)?;
                Ok(!matches!(signature, Signature::Unknown | Signature::Foreign(_) | Signature::Json))
            }
            _ => Ok(true),
        }
    }

    /// Optimum writes a variant as `model_fp16.onnx`.
    pub fn graph(file: &str) -> Self {
        let variant = stem_of_path(file).strip_prefix("model").and_then(|rest| rest.strip_prefix(['_', '.']));
        let stem = if variant.is_some() { "model" } else { stem_of_path(file) }.to_owned();
        let variant = variant.map(str::to_owned);
        Self { stem, variant, family: Family::Onnx, form: Form::Single, files: vec![file.to_owned()] }
    }

    /// A GGUF file. If it is a split, reading it brings in the others.
    pub fn gguf(file: &str) -> Self {
        let (stem, form) = match without_shard_number(stem_of_path(file)) {
            Some((stem, count)) => (stem, Form::Shards(count)),
            None => (stem_of_path(file), Form::Single),
        };
        Self { stem: stem.to_owned(), variant: None, family: Family::Gguf, form, files: vec![file.to_owned()] }
    }

    pub fn is_same_split_model(&self, other: &Self) -> bool {
        self.is_sharded() && self.form == other.form && self.is_kin_of(other)
    }

    pub fn is_index(&self) -> bool {
        self.form == Form::Index
    }

    pub fn is_sharded(&self) -> bool {
        self.form != Form::Single
    }

    pub fn is_kin_of(&self, other: &Self) -> bool {
        (&self.stem, &self.variant, self.family) == (&other.stem, &other.variant, other.family)
    }

    pub fn is_what_loaders_seek(&self) -> bool {
        self.family != Family::Other && (self.is_index() || LOADER_STEMS.contains(&self.stem.as_str()))
    }

    pub fn is_training_state(&self) -> bool {
        let stem = self.stem.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_' || it == '-');
        TRAINING_STEMS.contains(&stem) || stem.ends_with("optim_states")
    }

    pub fn check_complete(&self, folder: &Folder) -> Result<()> {
        match self.form {
            Form::Shards(count) if self.family != Family::Gguf && self.files.len() < count as usize => {
                let (folder, present) = (folder.name(), self.files.iter().take(4).join(", "));
                let message = format!(
                    "{folder} has lost a shard: it holds {} of {count} ({present}). Download or copy the rest.",
                    self.files.len()
                );
                Err(Fault::broken(Code::LostShard, message))
            }
            _ => Ok(()),
        }
    }
}

/// ONNX and GGUF files are sought only where a folder has no other weights.
fn family_of(extension: &str) -> Option<Family> {
    Family::of_extension(extension).filter(|family| !matches!(family, Family::Onnx | Family::Gguf))
}

pub fn stem_of_path(path: &str) -> &str {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path);
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_variant_is_known() {
        for (name, form) in [
            ("model.fp16.safetensors", Form::Single),
            ("model.fp16-00001-of-00002.safetensors", Form::Shards(2)),
            ("model-00001-of-00002.fp16.safetensors", Form::Shards(2)),
            ("model.safetensors.index.fp16.json", Form::Index),
            ("model.safetensors.fp16.index.json", Form::Index),
        ] {
            let set = WeightSet::of_file(name, None).unwrap();
            assert_eq!((&*set.stem, set.variant.as_deref(), set.form), ("model", Some("fp16"), form), "{name}");
        }
        assert_eq!(WeightSet::of_file("sd-v1.5.ckpt", None).unwrap().variant, None);
        assert_eq!(WeightSet::of_file("model.safetensors.bak", None), None);
    }
}
