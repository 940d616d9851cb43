//! The settings that a framework keeps with its weights, as text under dotted keys.

use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::Settings;
use serde_json::Value as Json;

use crate::shards;
use crate::tree::Tree;

/// A null is left out, since releases add keys that are null by default.
pub fn flatten(file: &str, json: &Json) -> Result<Settings> {
    let (mut settings, mut paths, mut waiting) = (Settings::new(), Tree::new(file), vec![(String::new(), json)]);
    while let Some((path, json)) = waiting.pop() {
        let mut wait_for = |key: &str, json| paths.path(&path, key, 0).map(|path| waiting.push((path, json)));
        match json {
            Json::Null => {}
            Json::Object(fields) => fields.iter().try_for_each(|(key, json)| wait_for(key, json))?,
            Json::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
                items.iter().enumerate().try_for_each(|(at, json)| wait_for(&at.to_string(), json))?;
            }
            _ => drop(settings.insert(path, json.to_string())),
        }
        limits::ENTRIES.check(file, settings.len() as u64)?;
    }
    Ok(settings)
}

/// Stands for a file that is compared by its bytes.
pub fn digest(file: &Bytes) -> Result<String> {
    limits::DOCUMENT_BYTES.check(file.name(), file.len())?;
    Ok(format!("{} bytes with CRC {:08x}", file.len(), shards::checksum(file)?))
}
