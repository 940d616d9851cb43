//! What PEFT does with an adapter. It leaves tensors that it does not find as initialised, with at most a warning.

use fancy_regex::Regex;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_formats::json;
use samemodel_tensor::model::{Model, Tensor};
use serde_json::Value;

use super::class::Place;
use super::{Class, Clues, Group, Loader, Names};
use crate::report::Finding;

const PREFIX: &str = "base_model.model.";

pub const CONFIG: &str = "adapter_config.json";

pub struct Peft;

impl Loader for Peft {
    fn name(&self) -> &'static str {
        "PEFT"
    }

    fn is_adapter(&self) -> bool {
        true
    }

    fn claims(&self, Clues { files, config, .. }: &Clues) -> bool {
        let has_base = files.iter().any(|name| name.starts_with("model") || name.starts_with("pytorch_model"));
        files.contains(&CONFIG) && !(has_base && config.is_some())
    }

    fn files(&self) -> &'static [&'static str] {
        &["adapter_model.safetensors", "adapter_model.bin"]
    }

    fn names(&self) -> Names {
        Names::Prefixed
    }

    fn why_unchecked(&self) -> Option<&'static str> {
        Some("it is an adapter, and its base is elsewhere")
    }

    fn faults(&self, model: &Model, folder: &Folder) -> Result<Vec<Finding>> {
        faults(model, None, folder)
    }
}

/// Why a LoRA does not load whole. `base` is the class and the weights that it is applied to, where those are at hand.
pub fn faults(model: &Model, base: Option<(&Class, &Model)>, folder: &Folder) -> Result<Vec<Finding>> {
    let config = json::read(&*folder.open(CONFIG)?)?;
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
    let has_one_rank =
        config["rank_pattern"].as_object().is_none_or(|ranks| ranks.is_empty()) && !targets.has_parameters();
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
    let mut found = found.map(|(name, why)| (name.to_owned(), why)).collect_vec();
    if let Some((class, base)) = base.filter(|_| found.is_empty() && !targets.has_parameters()) {
        found = misfits(model, class, base, &targets);
    }
    let finding = |group: Vec<(String, &str)>| {
        let (names, why) = (names::summary(&group.iter().map(|(name, _)| &**name).collect_vec()), group[0].1);
        let advice = "Save the adapter with save_pretrained";
        Finding::broken(Code::NotLoaded, format!("PEFT cannot load {names} in {}: {why}. {advice}.", folder.name()))
    };
    Ok(names::group_by(found, |(_, why)| *why).into_iter().map(finding).collect())
}

/// The modules on which an adapter and its base disagree, each with how.
fn misfits(adapter: &Model, class: &Class, base: &Model, targets: &Targets) -> Vec<(String, &'static str)> {
    let factors: HashMap<_, _> = adapter.tensors().map(|(name, tensor)| (name, tensor.shape())).collect();
    let weight = |(name, a): (&str, &Tensor)| {
        let (module, factor) = name.strip_prefix(PREFIX)?.rsplit_once(".lora_")?;
        let other = factor.contains('A').then(|| format!("{PREFIX}{module}.lora_{}", factor.replace('A', "B")))?;
        Some((format!("{module}.weight"), [*factors.get(&*other)?.first()?, *a.shape().get(1)?]))
    };
    let updates = adapter.tensors().filter_map(weight).collect_vec();
    let adapted = class.convert(&updates.iter().map(|(name, shape)| (&**name, &shape[..])).collect_vec());
    let mut found =
        adapted.unused.iter().map(|(at, _)| (updates[*at].0.clone(), "the model has no such module")).collect_vec();
    for group in adapted.groups.iter().filter(|group| group.is_plain()) {
        let (name, update) = &updates[group.stored[0][0]];
        // An embedding and a Conv1D are stored transposed.
        if let Place::Tensor(sizes) = class.place(&group.targets[0])
            && let [Some(rows), Some(columns)] = sizes.iter().map(|size| size.length).collect_vec()[..]
            && ![[rows, columns], [columns, rows]].contains(update)
        {
            found.push((name.clone(), "its factors do not have the module's shape"));
        }
    }
    let adapted: HashSet<_> = adapted.groups.iter().flat_map(|group| &group.targets).collect();
    let matrices =
        base.tensors().map(|(name, it)| (name, it.shape())).filter(|(_, shape)| shape.len() == 2).collect_vec();
    let left_out = class.convert(&matrices).groups.into_iter().filter(Group::is_plain).flat_map(|group| group.targets);
    let left_out = left_out.filter(|name| {
        !adapted.contains(name) && name.strip_suffix(".weight").is_some_and(|module| targets.include_by_name(module))
    });
    found.extend(left_out.map(|name| (name, "the config adapts this module, and the adapter has no factors for it")));
    found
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

    fn has_parameters(&self) -> bool {
        self.config["target_parameters"].as_array().is_some_and(|it| !it.is_empty())
    }

    /// Like `include`, but false where the config leaves the choice of modules to PEFT.
    fn include_by_name(&self, module: &str) -> bool {
        let is_saved_whole = self.config["modules_to_save"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .any(|it| module.contains(it));
        (self.config[Self::KEYS[0]].is_array() || self.patterns[0].is_some()) && !is_saved_whole && self.include(module)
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
        self.has_parameters()
            || is_named != Some(false) && is_excluded != Some(true) && (is_in_a_layer || is_listed_whole)
    }
}
