//! Writes a folder: the settings and the weights of each component, as its loader needs them.

use itertools::Itertools;
use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_formats::json;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Dtype, Item, Model, Value};
use serde_json::{Value as Json, json};

use super::weights;
use super::writer::{Named, Writer};
use crate::commands::comparer::Comparer;
use crate::loaders::{Clues, Loader};
use crate::package::{Component, Package};
use crate::receipt::files::{self, Kind};
use crate::settings::Config;

/// DeepSpeed puts this script of its own beside each checkpoint.
const NO_PART_OF_A_MODEL: &str = "zero_to_fp32.py";
const CHAT_TEMPLATES: &str = "additional_chat_templates";

/// A head or an adapter beside the weights is copied as its file, since the loader would not read it among them.
pub fn set_side_files_aside(source: &mut Package) {
    let components = source.layout.iter().flat_map(|layout| &layout.components);
    for component in components.filter(|it| !it.side_files.is_empty()) {
        let Some(loaded) = source.loaded.iter().find(|it| it.scope == component.prefix) else { continue };
        let is_inner = |name: &str| {
            source.loaded.iter().any(|it| it.scope.len() > loaded.scope.len() && name.starts_with(&it.scope))
        };
        let is_loaded = |name: &str| name.strip_prefix(&loaded.scope).is_none_or(|name| loaded.stored.contains(name));
        source.model.items.retain(|item| is_loaded(&item.name) || is_inner(&item.name));
    }
}

/// Returns the settings that it had to change.
pub fn write(
    source: &Package,
    mut tensors: Vec<Named>,
    comparer: &Comparer,
    writer: &mut Writer,
) -> Result<Vec<String>> {
    let meter = &comparer.meter;
    let Some(layout) = &source.layout else {
        writer.write_shards("model", true, &tensors, weights::metadata(&source.model, "", &tensors), meter)?;
        return Ok(Vec::new());
    };
    // Without a manifest, a loader looks in no subfolder.
    let components = &layout.components[..if layout.has_manifest { layout.components.len() } else { 1 }];
    let mut changed = Vec::new();
    for component in components.iter().rev() {
        let own = tensors.extract_if(.., |(name, _)| name.starts_with(&component.prefix));
        let mut own = own.map(|(name, tensor)| (name[component.prefix.len()..].to_owned(), tensor)).collect_vec();
        copy_settings(component, writer, meter)?;
        if component.config.is_some() {
            changed.extend(write_config(component, &own, comparer, writer)?);
        }
        if own.is_empty() {
            continue;
        }
        let loader = drop_restored_ties(component, &mut own, writer)?;
        let stem = loader.files().iter().find_map(|file| file.strip_suffix(".safetensors")).unwrap_or("model");
        let may_shard = !loader.is_known() || loader.files().iter().any(|file| file.ends_with(".index.json"));
        let metadata = weights::metadata(&source.model, &component.prefix, &own);
        writer.write_shards(&format!("{}{stem}", component.path), may_shard, &own, metadata, meter)?;
    }
    Ok(changed)
}

/// All but config.json.
fn copy_settings(component: &Component, writer: &mut Writer, meter: &Meter) -> Result<()> {
    let (folder, mut names) = (&component.folder, Vec::new());
    for listed in folder.list()? {
        let is_setting = matches!(Kind::of(&listed.name), Kind::Settings | Kind::Tokenizer | Kind::Code);
        match listed.name.as_str() {
            CHAT_TEMPLATES if listed.is_folder => {
                let templates = files::paths_in(&folder.subfolder(CHAT_TEMPLATES)?)?;
                names.extend(templates.iter().map(|name| format!("{CHAT_TEMPLATES}/{name}")));
            }
            Config::FILE | NO_PART_OF_A_MODEL => {}
            _ => names.extend((is_setting && !listed.is_folder).then_some(listed.name)),
        }
    }
    names.extend(component.side_files.iter().filter(|_| component.loader.is_known()).flat_map(|set| set.files.clone()));
    names.iter().try_for_each(|name| writer.copy(&format!("{}{name}", component.path), &folder.open(name)?, meter))
}

/// Returns the keys that it changed, where the comparison does not expect that by itself.
fn write_config(
    component: &Component,
    tensors: &[Named],
    comparer: &Comparer,
    writer: &mut Writer,
) -> Result<Vec<String>> {
    let (file, path) = (component.folder.open(Config::FILE)?, format!("{}{}", component.path, Config::FILE));
    if writer.dtype.is_some() && component.config.as_ref().is_some_and(Config::is_quantized) {
        return Err(Fault::error(
            Code::Usage,
            "--dtype cannot be used on a quantised model, whose scales it would round.",
        ));
    }
    let original = json::read(&*file)?;
    let (mut config, mut changed) = (original.clone(), Vec::new());
    // A trainer's config names the dtype that it computed in, and its loader would round the master weights to that.
    let floats = tensors.iter().map(|(_, tensor)| tensor).filter(|tensor| tensor.dtype.float().is_some());
    let stored = floats.max_by_key(|tensor| tensor.elements()).filter(|_| !component.loader.is_known());
    if let Some(name) = writer.dtype.or(stored.map(|tensor| tensor.dtype)).and_then(name_in_configs) {
        for key in ["dtype", "torch_dtype"] {
            set_everywhere(&mut config, key, &json!(name));
        }
        changed.extend((writer.dtype.is_none() && config != original).then(|| "dtype".to_owned()));
    }
    let rows = tensors.iter().find(|(name, _)| names::is_embedding(name)).and_then(|(_, it)| it.shape().first());
    for key in &comparer.ignored_settings {
        let value = if key == "vocab_size" { json!(rows) } else { json!(false) };
        set_everywhere(&mut config, key, &value);
        config[key] = value;
    }
    let named = config.as_object_mut().and_then(|fields| fields.shift_remove("transformers_weights"));
    changed.extend(named.map(|_| "transformers_weights".to_owned()));
    match config == original {
        true => writer.copy(&path, &file, &comparer.meter),
        false => writer.write_json(&path, &config, &comparer.meter),
    }
    .map(|()| changed)
}

fn name_in_configs(dtype: Dtype) -> Option<&'static str> {
    ["bfloat16", "float16", "float32", "float64"].into_iter().find(|name| Config::dtype_named(name) == Some(dtype))
}

/// Where the config, or that of one of its models, states `key`.
fn set_everywhere(config: &mut Json, key: &str, value: &Json) {
    for (name, inner) in config.as_object_mut().into_iter().flatten() {
        if name == key && !inner.is_null() {
            inner.clone_from(value);
        } else if name.ends_with("_config") && name != "quantization_config" {
            set_everywhere(inner, key, value);
        }
    }
}

/// Returns the loader of the written folder. Tied names that it does not restore are each written in full.
fn drop_restored_ties(component: &Component, tensors: &mut Vec<Named>, writer: &Writer) -> Result<&'static dyn Loader> {
    let Some(config) = &component.config else { return Ok(component.loader) };
    let folder = bytes::locate_local(&writer.root().join(&component.path))?.folder().clone();
    let config = &Config::read(&folder)?.unwrap_or_else(|| config.clone());
    let by_config = || Clues { files: &[], config: Some(config), is_stage: false }.loader();
    let loader = if component.loader.is_known() { component.loader } else { by_config() };
    let shared = tensors.iter().sorted_by_key(|(name, _)| names::is_head(name));
    let kept = shared.unique_by(|(name, tensor)| tensor.identity().ok_or(name));
    let kept = Model::of(kept.map(|(name, tensor)| Item::new(name.clone(), Value::Tensor(tensor.clone()))).collect());
    if kept.items.len() < tensors.len()
        && let Some(loading) = loader.loading(config, &kept, &folder)?
    {
        let is_dropped = |name: &String| loading.restored.iter().any(|(restored, _)| restored == name);
        tensors.retain(|(name, _)| !is_dropped(name));
    }
    Ok(loader)
}
