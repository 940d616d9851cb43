//! Compares the settings that weights files hold in their own metadata.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value;

use super::document::{self, Document};
use super::{Allowances, value};
use crate::report::Finding;

const LORA: &str = "lora_adapter_metadata";

/// What diffusers assumes for a LoRA that has lost the `stated` metadata: ranks come from its tensors, and each alpha
/// equals its rank. A key may start with the name of a component.
fn lora_without_metadata(stated: &value::Fields) -> value::Fields {
    let assumed = |(key, value): (&String, &Value)| {
        let name = samemodel_base::names::last_segment(key);
        let sibling = |other: &str| stated.get(&format!("{}{other}", &key[..key.len() - name.len()])).cloned();
        let assumed = match name {
            "lora_alpha" => sibling("r").unwrap_or_default(),
            "alpha_pattern" => sibling("rank_pattern").unwrap_or_default(),
            "use_rslora" | "fan_in_fan_out" => false.into(),
            _ => value.clone(),
        };
        (key.clone(), assumed)
    };
    stated.iter().map(assumed).collect()
}

/// Compares what the weights files say in their own metadata. Each value may itself be JSON.
pub fn compare_stored(stored: [&BTreeMap<String, String>; 2], allowances: &Allowances) -> Vec<Finding> {
    let mut comparison = allowances.comparison();
    let documents = stored.map(|stored| {
        let fields = stored.iter().map(|(key, text)| {
            let mut value = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text.as_str()));
            // These are sets, written in any order.
            if let Value::Object(fields) = &mut value {
                let sets = fields.keys().filter(|key| key.ends_with("_modules")).cloned().collect_vec();
                sets.iter().for_each(|key| value::sort_set(fields, key));
            }
            (key.clone(), value)
        });
        Document::new("safetensors metadata", fields.collect(), |_, _| document::Unset::Matters)
    });
    let documents = [0, 1].map(|side| match documents[1 - side].fields.get(LORA) {
        Some(Value::Object(stated)) if !documents[side].fields.contains_key(LORA) => {
            let mut document = documents[side].clone();
            document.fields.insert(LORA.to_owned(), lora_without_metadata(stated).into());
            document
        }
        _ => documents[side].clone(),
    });
    comparison.documents(documents.each_ref());
    comparison.finish().into_iter().filter(|finding| finding.verdict.is_some()).collect()
}
