//! Checks that PEFT would find an adapter's tensors. It leaves missing ones as initialised, with at most a warning.

use fancy_regex::Regex;
use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_formats::json;
use samemodel_tensor::model::Model;
use serde_json::Value;

use crate::report::Finding;

const PREFIX: &str = "base_model.model.";

pub fn faults(model: &Model, folder: &Folder) -> Result<Vec<Finding>> {
    let config = json::read(&*folder.open("adapter_config.json")?)?;
    if config["peft_type"] != "LORA" {
        return Ok(Vec::new());
    }
    if let Some(key) =
        ["rank_pattern", "alpha_pattern"].into_iter().find(|key| config.get(key).is_some_and(|it| !it.is_object()))
    {
        let message =
            format!("PEFT cannot load {}: {key} is not an object. Correct adapter_config.json.", folder.name());
        return Ok(vec![Finding::broken(Code::NotLoaded, message)]);
    }
    let targets = Targets::of(&config);
    let stored: HashSet<_> = model.tensors().map(|(name, _)| name).collect();
    let has_one_rank = config["rank_pattern"].as_object().is_none_or(|ranks| ranks.is_empty())
        && config["target_parameters"].as_array().is_none_or(Vec::is_empty);
    let fault = |name: &str, shape: &[u64]| {
        let (module, factor) = name.rsplit_once(".lora_")?;
        let Some(module) = module.strip_prefix(PREFIX) else {
            return Some("the name does not start with base_model.model");
        };
        let other = match factor {
            "A.weight" | "embedding_A" => factor.replace('A', "B"),
            "B.weight" | "embedding_B" => factor.replace('B', "A"),
            _ => {
                return (factor.matches('.').count() > 1)
                    .then_some("the name keeps that of the adapter, such as `default`");
            }
        };
        if !stored.contains(&*format!("{PREFIX}{module}.lora_{other}")) {
            Some("its other factor is lost")
        } else if !targets.include(module) {
            Some("the config's targets leave its module out")
        } else {
            let rank = shape.first().filter(|_| has_one_rank && other.contains('B'));
            rank.zip(config["r"].as_u64()).filter(|(rank, r)| *rank != r).map(|_| "its rank is not the config's r")
        }
    };
    let found = model.tensors().filter_map(|(name, tensor)| Some((name, fault(name, tensor.shape())?)));
    let finding = |group: Vec<(&str, &str)>| {
        let (names, why) = (names::summary(&group.iter().map(|(name, _)| *name).collect_vec()), group[0].1);
        let advice = "Save the adapter with save_pretrained";
        Finding::broken(Code::NotLoaded, format!("PEFT cannot load {names} in {}: {why}. {advice}.", folder.name()))
    };
    Ok(names::group_by(found, |(_, why)| *why).into_iter().map(finding).collect())
}

/// The modules that a config has PEFT adapt.
struct Targets<'a> {
    config: &'a Value,
    /// `target_modules` and `exclude_modules`, where each is a regular expression.
    patterns: [Option<Regex>; 2],
}

impl<'a> Targets<'a> {
    const KEYS: [&'static str; 2] = ["target_modules", "exclude_modules"];

    fn of(config: &'a Value) -> Self {
        let pattern = |key| config[key].as_str().filter(|text| *text != "all-linear");
        Self { config, patterns: Self::KEYS.map(|key| Regex::new(&format!("^(?:{})$", pattern(key)?)).ok()) }
    }

    fn include(&self, module: &str) -> bool {
        let [is_named, is_excluded] = [0, 1].map(|at| match (&self.config[Self::KEYS[at]], &self.patterns[at]) {
            (Value::Array(ends), _) => {
                Some(ends.iter().filter_map(Value::as_str).any(|end| names::ends_with(module, end)))
            }
            (_, pattern) => pattern.as_ref()?.is_match(module).ok(),
        });
        let layers = &self.config["layers_to_transform"];
        let layers = layers
            .as_array()
            .map_or(std::slice::from_ref(layers), Vec::as_slice)
            .iter()
            .filter_map(Value::as_u64)
            .collect_vec();
        let is_in_a_layer =
            layers.is_empty() || names::layer_numbers(module).any(|it| it.parse().is_ok_and(|it| layers.contains(&it)));
        let is_listed_whole = self.config["target_modules"].as_array().is_some_and(|it| it.contains(&module.into()));
        self.config["target_parameters"].as_array().is_some_and(|it| !it.is_empty())
            || is_named != Some(false) && is_excluded != Some(true) && (is_in_a_layer || is_listed_whole)
    }
}
