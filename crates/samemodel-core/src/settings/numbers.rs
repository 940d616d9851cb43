//! Finds numbers of the wrong JSON type: transformers distinguishes 1 from 1.0, but tools that rewrite JSON often do
//! not.

use samemodel_base::fault::{Code, Fault, Result};
use serde_json::Value;

use super::config;
use super::package::Package;
use super::tables::MODELS;
use super::value::Fields;

/// The first number whose JSON type transformers rejects.
pub fn misspelt(package: &Package) -> Result<Option<Fault>> {
    let config = package.object("config.json")?.filter(|config| !config::has_own_code(config)).unwrap_or_default();
    let generation = package.object("generation_config.json")?.unwrap_or_default();
    let is_used = |key: &str| {
        key == "repetition_penalty" || key == "temperature" && generation.get("do_sample") == Some(&true.into())
    };
    let of_generation = generation.iter().find(|(key, value)| is_used(key) && value.is_u64() && **value != 1);
    let found =
        in_config(&config).map(|it| ("config.json", it)).or(of_generation.map(|it| ("generation_config.json", it)));
    Ok(found.map(|(file, (key, value))| {
        let due = if value.is_f64() { "a whole number" } else { "a number with a decimal point" };
        Fault::broken(
            Code::Setting,
            format!("{key} in {}/{file} is {value}, and transformers takes only {due}.", package.name()),
        )
    }))
}

fn in_config(config: &Fields) -> Option<(&String, &Value)> {
    let row = MODELS.row(config.get("model_type")?.as_str()?)?;
    config.iter().find_map(|(key, value)| match (value, row.defaults.get(key)) {
        (Value::Object(nested), _) => in_config(nested),
        (Value::Number(stated), Some(Value::Number(usual))) => {
            (stated.is_f64() != usual.is_f64() && !row.any_number.contains(key)).then_some((key, value))
        }
        _ => None,
    })
}
