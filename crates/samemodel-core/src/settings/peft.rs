//! Compares the adapter_config.json of PEFT.

use itertools::Itertools;
use samemodel_base::fault::Result;
use serde_json::Value;

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Package, both};
use super::tables::LIBRARIES;
use super::value::{self, Fields};

const FILE: &str = "adapter_config.json";
const BASE: &str = "base_model_name_or_path";

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    let documents = both(packages, |package| Ok(package.object(FILE)?.map(document)))?;
    comparison.decisive(FILE, &documents);
    if let [Some(source), Some(export)] = documents.each_ref().map(|it| base_name(it.as_ref()?))
        && source != export
    {
        let problem = format!("the base model is {source:.80} in the source and {export:.80} in the export");
        comparison.unproved([FILE; 2], &[BASE], &problem);
    }
    Ok(())
}

/// The Auto classes load the base model that an adapter names. Its folder may move, so only the last segment counts.
fn base_name(config: &Document) -> Option<&str> {
    config.fields.get(BASE)?.as_str()?.rsplit(['/', '\\']).find(|it| !it.is_empty())
}

fn document(mut fields: Fields) -> Document {
    for key in ["target_modules", "exclude_modules", "modules_to_save", "target_parameters"] {
        value::sort_set(&mut fields, key);
    }
    // The first pattern that fits a module counts. PEFT writes them sorted.
    for key in ["rank_pattern", "alpha_pattern"] {
        if let Some(Value::Object(patterns)) = fields.get(key)
            && !patterns.keys().is_sorted()
            && !patterns.values().all_equal()
        {
            fields[key] = patterns.iter().map(|(pattern, value)| serde_json::json!([pattern, value])).collect();
        }
    }
    Document::new(FILE, fields, |fields, path| {
        Unset::from_closed_row(fields.get("peft_type").and_then(|name| LIBRARIES.row(name.as_str()?)), path)
    })
}
