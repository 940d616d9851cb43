//! Checks that the modules which a config leaves unquantised are those that are stored as floats.

use fancy_regex::Regex;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::Model;

use super::{QuantScheme, contradiction, families};
use crate::loaders::{Class, Loading};

/// What the loader expects of one linear layer.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Quantized,
    LeftOut,
    /// Codes, if it is in the same list of layers as some quantised module.
    WithItsLayers,
    /// Whichever the checkpoint holds.
    AsStored,
}

/// A Python pattern, as `re.match` applies it.
pub fn from_start(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})"))
        .map_err(|_| contradiction(format!("`{pattern:.80}` is no regular expression")))
}

pub fn is_head(module: &str) -> bool {
    names::is_head(&format!("{module}.weight"))
}

pub fn module_of(weight: &str) -> &str {
    weight.rsplit_once('.').map_or("", |(module, _)| module)
}

/// A list such as `modules_to_not_convert`, as transformers reads it.
pub struct SkipList(Option<Vec<(String, Option<Regex>)>>);

impl SkipList {
    pub fn new(patterns: Option<Vec<String>>) -> Result<Self> {
        // Long lists hold whole names, for which no expression need be compiled.
        let is_a_name = |it: &str| it.chars().all(|it| it.is_alphanumeric() || "._".contains(it));
        let compile = |it: String| {
            let regex = (!is_a_name(&it)).then(|| from_start(&format!(r"(?:{it})(?:(?<=\.)|(?=\.|$))")));
            Ok((it, regex.transpose()?))
        };
        Ok(Self(patterns.map(|patterns| patterns.into_iter().map(compile).collect::<Result<_>>()).transpose()?))
    }

    /// Without a list, transformers leaves out the head, or whichever module comes last.
    pub fn coverage(&self, module: &str) -> Coverage {
        let is_listed = |(text, regex): &(String, Option<Regex>)| match regex {
            Some(regex) => regex.is_match(module).unwrap_or(false),
            None => module.ends_with(text) || names::below(module, text.trim_end_matches('.')).is_some(),
        };
        match &self.0 {
            Some(list) if list.iter().any(is_listed) => Coverage::LeftOut,
            None if is_head(module) => Coverage::LeftOut,
            None if !names::is_in_a_layer(module) => Coverage::AsStored,
            _ => Coverage::Quantized,
        }
    }
}

/// The name in memory of each stored module that has another. A config may use either.
pub fn renamed_modules(class: &Class, model: &Model) -> HashMap<String, String> {
    let modules = model.tensors().map(|(name, _)| module_of(name)).unique().collect_vec();
    let weights = modules.iter().map(|module| format!("{module}.weight")).collect_vec();
    let groups = class.convert(&weights.iter().map(|name| (name.as_str(), &[][..])).collect_vec()).groups;
    let renamed = groups.iter().filter(|group| group.ops.as_deref() == Some(&[]));
    let names = renamed.map(|group| (modules[group.stored[0][0]], module_of(&group.targets[0])));
    names.filter(|(stored, loaded)| stored != loaded).map(|(stored, loaded)| (stored.into(), loaded.into())).collect()
}

/// The weights that `decoded` holds as floats, or ties to such, although the loader expects codes.
pub fn floats_for_codes(
    scheme: &dyn QuantScheme,
    decoded: &Model,
    class: Option<&Class>,
    in_memory: &dyn Fn(&str) -> Option<String>,
) -> Vec<(String, Fault)> {
    let (coded, floats): (Vec<_>, Vec<_>) = decoded.tensors().partition(|(_, it)| it.quantization.is_some());
    let roles: HashSet<_> = coded.iter().map(|(name, _)| names::template(name)).collect();
    let layers: HashSet<_> = coded.iter().filter_map(|(name, _)| list_of_layers(name)).collect();
    let kept = class.iter().flat_map(|class| &class.parts).flat_map(|part| &part.row.own_dtype).collect_vec();
    let restored = class.map(|class| Loading::new(class.clone(), decoded).restored).unwrap_or_default();
    let tied_heads = restored.iter().map(|(name, _)| name.as_str()).filter(|name| names::is_head(name));
    let matrices = floats.iter().filter(|(name, it)| it.shape().len() == 2 && name.ends_with(".weight"));
    let stacks = floats.iter().filter(|(name, it)| it.shape().len() == 3 && roles.contains(&names::template(name)));
    let judge = |name: &str| {
        let module = module_of(name);
        let wants_codes = |spelling: &str| match scheme.coverage(spelling) {
            Coverage::Quantized => true,
            Coverage::WithItsLayers => coded.is_empty() || list_of_layers(name).is_some_and(|it| layers.contains(it)),
            Coverage::LeftOut | Coverage::AsStored => false,
        };
        let is_wanted = wants_codes(module) && in_memory(module).is_none_or(|it| wants_codes(&it));
        let is_linear = match roles.contains(&names::template(name)) || names::is_head(name) {
            _ if !is_wanted || kept.iter().any(|it| module.split('.').contains(&it.as_str())) => Some(false),
            true => Some(true),
            false => families::is_linear(module),
        };
        let fault = match is_linear {
            Some(false) => return None,
            Some(true) => Fault::broken(Code::Setting, "not stored as codes, which the config makes the loader expect"),
            None => Fault::error(
                Code::Quantization,
                "stored as floats, where the loader expects codes if this is a linear layer",
            ),
        };
        Some((name.to_owned(), fault))
    };
    matrices.chain(stacks).map(|(name, _)| *name).chain(tied_heads).filter_map(judge).collect()
}

/// What comes before the first index in `name`.
fn list_of_layers(name: &str) -> Option<&str> {
    let index = names::layer_numbers(name).next()?;
    name.split_once(&format!(".{index}.")).map(|(list, _)| list)
}
