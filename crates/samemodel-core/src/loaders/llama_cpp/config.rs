//! Puts config.json in GGUF's terms, and finds what it says that GGUF cannot.

use std::collections::BTreeSet;

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::glob;
use serde_json::Value;

use super::facts::{self, Fact, Facts};
use super::rope::Rope;
use super::{Architecture, windows};
use crate::loaders::formula::Formula;
use crate::report::Severity;
use crate::settings::comparison::Comparison;
use crate::settings::document::{Document, Unset};
use crate::settings::package::Package;
use crate::settings::value::Fields;
use crate::settings::{TYPES, config, value};

pub const FILE: &str = "config.json";
const TEXT: &str = "text_config";
const VISION: &str = "vision_config";

/// config.json, and the key of its part that a GGUF file is of.
pub struct Config(pub Document, &'static str);

impl Config {
    pub fn read(package: &Package, is_projector: bool) -> Result<Option<Self>> {
        Ok(package.object(FILE)?.map(|mut fields| {
            // Like the converter, this takes transformers' own class where there is one.
            if fields.get("model_type").and_then(Value::as_str).is_some_and(|name| TYPES.row(name).is_some()) {
                fields.shift_remove("auto_map");
            }
            Self(config::document(fields), if is_projector { VISION } else { TEXT })
        }))
    }

    fn paths<'a>(&self, names: &[&'a str]) -> Vec<(Vec<&'a str>, &'a str)> {
        let parts = [self.0.fields.contains_key(self.1).then_some(Some(self.1)), Some(None)];
        let paths = parts.into_iter().flatten().cartesian_product(names);
        paths.map(|(part, name)| (part.into_iter().chain(name.split('.')).collect(), *name)).collect()
    }

    /// The first of these dotted paths that is stated, or else the first that has a default.
    pub fn find(&self, names: &[&str]) -> Option<Fact> {
        let found = self.paths(names).into_iter().filter_map(|(path, name)| {
            Some(Fact::new(FILE, name, self.0.effective(&path)?, value::at(&self.0.fields, &path).is_some()))
        });
        found.min_by_key(|fact| !fact.is_stated).filter(|fact| !fact.value().is_null())
    }

    /// Like `find` for the spellings in `a|b`, without the keys that transformers never reads for this type. In
    /// `a.*.b`, the star is the first key of `a`.
    fn setting(&self, spellings: &str) -> Option<Fact> {
        if let Some((table, key)) = spellings.split_once(".*.") {
            let first = self.find(&[table])?.value().as_object()?.keys().next()?.clone();
            return self.find(&[&format!("{table}.{first}.{key}")]);
        }
        let is_read = |name: &&str| {
            self.1 == VISION
                || name.ends_with("_token_id")
                || !matches!(self.0.unset(&self.paths(&[*name])[0].0), Unset::Harmless)
        };
        self.find(&spellings.split('|').filter(is_read).collect_vec())
    }

    pub fn model_type(&self) -> Option<String> {
        if self.1 == VISION {
            return Some(self.0.fields.get("model_type")?.as_str()?.to_owned());
        }
        Some(self.find(&["model_type"])?.value().as_str()?.to_owned())
    }

    pub fn count(&self, names: &[&str]) -> Option<u64> {
        self.find(names)?.value().as_u64()
    }

    /// A stated token id, or any one of a list.
    pub fn token_id(&self, name: &str) -> Option<Fact> {
        let fact = self.find(&[name]).filter(|fact| fact.is_stated)?;
        let listed = fact.value().as_array().cloned().unwrap_or_default();
        Some(fact.or(listed))
    }

    /// For a package without a tokenizer.
    pub fn token_ids(&self) -> impl Iterator<Item = (String, Fact)> {
        let keyed = |name| Some((format!("tokenizer.ggml.{name}"), self.token_id(name)?));
        ["bos_token_id", "eos_token_id"].into_iter().filter_map(keyed)
    }

    /// A class without a head, such as an embedding model's, may set the same flag to no effect.
    pub fn is_untied(&self) -> bool {
        let has_head =
            |class: &Value| class.as_str().is_some_and(|it| it.contains("CausalLM") || it.contains("LMHead"));
        let classes = self.0.fields.get("architectures").and_then(Value::as_array);
        self.find(&["tie_word_embeddings"]).is_some_and(|fact| fact.is_stated && *fact.value() == false)
            && classes.is_none_or(|classes| classes.iter().any(has_head))
    }

    pub fn facts(&self, package: &Package, architecture: &Architecture) -> Result<Facts> {
        let own = |key: &str| self.fact(key, architecture.settings.get(key)?, architecture);
        let mut facts: Facts = architecture.settings.keys().filter_map(|key| Some((key.clone(), own(key)?))).collect();
        if architecture.is_projector {
            facts.extend(of_images(package)?);
            return Ok(facts);
        }
        let of_rope = Rope::of(self, &facts).map(|rope| rope.facts()).unwrap_or_default();
        for (key, fact) in of_rope.into_iter().chain(pooling(package)?.map(|fact| ("pooling_type", fact))) {
            facts.entry(key.to_owned()).or_insert(fact);
        }
        windows::simplify(&mut facts);
        Ok(facts)
    }

    /// It is named after the first setting that the formula finds.
    fn fact(&self, key: &str, formula: &Formula, architecture: &Architecture) -> Option<Fact> {
        let used = formula.settings().unique().map(|name| (name, self.setting(name))).collect_vec();
        let setting = |name: &str| Some(used.iter().find(|(own, _)| *own == name)?.1.as_ref()?.value().clone());
        let layers = || Some(self.fact(key, architecture.settings.get("block_count")?, architecture)?.value().clone());
        let value = facts::evaluate(formula, &setting, layers)?;
        Some(match used.iter().find_map(|(_, fact)| fact.clone()) {
            Some(first) => Fact { is_derived: !value::same(first.value(), &value), values: vec![value], ..first },
            None => Fact::new(FILE, formula.settings().next().map_or(key, first_spelling), value, false),
        })
    }

    /// Reports the settings for which llama.cpp has other behaviour built in, and those whose effect is not known.
    pub fn check_what_is_built_in(&self, comparison: &mut Comparison, name: &str, architecture: &Architecture) {
        for (key, built_in) in architecture.requires.iter().filter(|(_, values)| !values.is_empty()) {
            if let Some(fact) =
                self.setting(key).filter(|fact| !built_in.iter().any(|it| value::same(it, fact.value())))
            {
                let (key, stated, usual) = (&fact.name, value::show(fact.value()), value::show(&built_in[0]));
                let problem = format!("{key} is {stated}, but llama.cpp runs this {name} GGUF as if it were {usual}");
                comparison.report(Severity::Error, [FILE; 2], &fact.path(), &problem);
            }
        }
        let in_formulas = architecture.settings.values().flat_map(Formula::settings);
        let known = in_formulas.chain(architecture.requires.keys().map(String::as_str)).flat_map(|it| it.split('|'));
        let known: BTreeSet<_> = known.collect();
        let is_known = |key: &str| known.contains(key) || architecture.harmless.iter().any(|it| glob::matches(it, key));
        let text = self.0.fields.get(self.1).and_then(Value::as_object);
        let part = Vec::from_iter(text.map(|_| self.1));
        for (key, stated) in self.unusual(text.unwrap_or(&self.0.fields), &part, part.len(), &is_known) {
            let problem =
                format!("{key} is {stated}, and it is not known whether llama.cpp runs a {name} GGUF that way");
            comparison.unproved([FILE; 2], &key.split('.').collect_vec(), &problem);
        }
    }

    /// The keys below `path` that are not known and not at their defaults, with which the architecture was proved.
    fn unusual(
        &self,
        fields: &Fields,
        path: &[&str],
        skipped: usize,
        is_known: &dyn Fn(&str) -> bool,
    ) -> Vec<(String, String)> {
        let of_field = |(key, stated): (&String, &Value)| {
            let path = [path, &[key]].concat();
            let name = path[skipped..].join(".");
            match (self.0.unset(&path), stated) {
                _ if is_known(&name) => Vec::new(),
                (Unset::Harmless, _) => Vec::new(),
                (_, Value::Object(nested)) => self.unusual(nested, &path, skipped, is_known),
                (Unset::Is(usual), _)
                    if value::same(&usual, stated) || value::is_blank(&usual) && value::is_blank(stated) =>
                {
                    Vec::new()
                }
                (Unset::Matters | Unset::Unknown | Unset::Counts, _) if value::is_blank(stated) => Vec::new(),
                _ => vec![(name, value::show(stated))],
            }
        };
        fields.iter().flat_map(of_field).collect()
    }
}

fn first_spelling(spellings: &str) -> &str {
    spellings.split('|').next().unwrap_or(spellings)
}

/// What a projector's file states of the image processor.
fn of_images(package: &Package) -> Result<Facts> {
    const KEYS: [(&str, &str); 3] =
        [("image_mean", "/image_mean"), ("image_std", "/image_std"), ("preproc_image_size", "/size/longest_edge")];
    let mut facts = Facts::new();
    for (file, part) in [("preprocessor_config.json", ""), ("processor_config.json", "/image_processor")] {
        let fields = package.json(file)?.unwrap_or_default();
        facts.extend(KEYS.iter().filter_map(|(key, pointer)| {
            let value = fields.pointer(part)?.pointer(pointer)?.clone();
            Some((format!("vision.{key}"), Fact::new(file, pointer[1..].replace('/', "."), value, true)))
        }));
    }
    Ok(facts)
}

/// The pooling mode of a sentence-transformers model, in llama.cpp's numbering.
fn pooling(package: &Package) -> Result<Option<Fact>> {
    const MODES: [(u64, &str, &str); 3] =
        [(1, "mean", "mean_tokens"), (2, "cls", "cls_token"), (3, "lasttoken", "lasttoken")];
    let modules = package.json("modules.json")?.unwrap_or_default();
    let is_pooling = |module: &&Value| module["type"].as_str().is_some_and(|class| class.ends_with("Pooling"));
    let Some(path) = modules.as_array().into_iter().flatten().find(is_pooling).and_then(|it| it["path"].as_str())
    else {
        return Ok(None);
    };
    let Some(fields) = package.component(path)?.object(FILE)?.map(Value::Object) else { return Ok(None) };
    let mode = MODES
        .iter()
        .find(|(_, name, flag)| fields["pooling_mode"] == *name || fields[format!("pooling_mode_{flag}")] == true);
    let fact = Fact::new(&format!("{path}/{FILE}"), "pooling_mode", mode.map_or("another", |mode| mode.1), true);
    Ok(Some(fact.or(mode.map(|mode| mode.0))))
}
