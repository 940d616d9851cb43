//! Keras: weights in HDF5, alone or in a `.keras` archive, and the config from which it builds the layers.

use foldhash::HashMap;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Model, Settings};
use serde_json::Value as Json;

use crate::zip::Archive;
use crate::{ArchiveFormat, Format, Parsed, Signature, hdf5, json, settings};

pub(crate) const HDF5: Format = Format {
    signature: Signature::Other("hdf5"),
    recognises: |head| head.starts_with(b"\x89HDF\r\n\x1a\n"),
    read: |file, _| Ok(Parsed::new("hdf5", read_weights(file)?)),
};

pub(crate) const ARCHIVE: ArchiveFormat =
    ArchiveFormat { recognises: |archive| archive.get(&[WEIGHTS]).is_some(), read: read_archive };

const WEIGHTS: &str = "model.weights.h5";
const CONFIG: &str = "Keras config";
/// The endings of keys that only training reads, or that differ between any two saves.
const UNREAD: [&str; 9] = [
    "_initializer",
    "_regularizer",
    "_constraint",
    "compile_config",
    "build_config",
    "shared_object_id",
    "trainable",
    "seed",
    "module",
];
/// The keys under which a layer is referred to by its name.
const REFERENCES: [&str; 5] = ["name", "keras_history", "inbound_nodes", "input_layers", "output_layers"];

fn read_archive(archive: &Archive) -> Result<Parsed> {
    let (mut model, mut config) = (Model::default(), Settings::new());
    for (path, record) in archive.records() {
        match path.rsplit('/').next() {
            Some(WEIGHTS) => model = read_weights(record)?,
            Some("config.json") => config.extend(layers(record.name(), json::read(&**record)?)?),
            Some("metadata.json") => {}
            // Such as a vocabulary.
            _ => drop(config.insert(path.to_owned(), settings::digest(record)?)),
        }
    }
    model.framework_settings.insert(CONFIG.to_owned(), config);
    Ok(Parsed::new("keras", model))
}

fn read_weights(file: &Bytes) -> Result<Model> {
    let (mut model, attributes) = hdf5::read(file)?;
    let mut order = Settings::new();
    for ((group, name), strings) in attributes {
        match (name.as_str(), &strings[..]) {
            ("model_config", [text]) if group.is_empty() => {
                let config = layers(file.name(), json::parse(file.name(), text)?)?;
                model.framework_settings.insert(CONFIG.to_owned(), config);
            }
            // Keras 2 loads weights in this order, whatever their names.
            ("layer_names" | "weight_names", [_, _, ..]) if !group.starts_with("optimizer") => {
                order.insert(format!("{group}/{name}"), strings.join(", "));
            }
            _ => {}
        }
    }
    model.framework_settings.extend((!order.is_empty()).then(|| ("order of loading".to_owned(), order)));
    Ok(model)
}

fn layers(file: &str, mut config: Json) -> Result<Settings> {
    let mut numbers = HashMap::default();
    number_layers(&config, &mut numbers);
    limits::ENTRIES.check(file, numbers.len() as u64)?;
    normalise(&mut config, false, &numbers);
    settings::flatten(file, &config)
}

/// Keras counts default names through a process, so `dense` is `dense_1` in the next model.
fn number_layers(json: &Json, numbers: &mut HashMap<String, usize>) {
    // A dtype policy has a name too.
    if let Some(name) = json["config"]["name"].as_str().filter(|_| !is_policy(json)) {
        let next = numbers.len();
        numbers.entry(name.to_owned()).or_insert(next);
    }
    let children = json.as_array().into_iter().flatten().chain(json.as_object().into_iter().flat_map(|it| it.values()));
    children.for_each(|child| number_layers(child, numbers));
}

fn is_policy(json: &Json) -> bool {
    json["class_name"].as_str().is_some_and(|class| class.ends_with("Policy"))
}

fn normalise(json: &mut Json, is_reference: bool, numbers: &HashMap<String, usize>) {
    match json {
        Json::String(name) if is_reference && numbers.contains_key(name) => *name = format!("#{}", numbers[name]),
        Json::Array(items) => items.iter_mut().for_each(|item| normalise(item, is_reference, numbers)),
        Json::Object(fields) => {
            fields.retain(|key, _| !UNREAD.iter().any(|ending| key.ends_with(ending)));
            fields.iter_mut().for_each(|(key, value)| normalise(value, REFERENCES.contains(&key.as_str()), numbers));
        }
        _ => {}
    }
}
