//! Derives the expected GGUF metadata from config.json.

use itertools::Itertools;
use samemodel_base::fault::Result;
use serde_json::Value;

use super::Architecture;
use super::facts::{Fact, Facts};
use super::metadata::ARCHITECTURE;
use super::rope::Rope;
use crate::report::Severity;
use crate::settings::comparison::Comparison;
use crate::settings::document::Document;
use crate::settings::package::Package;
use crate::settings::{config, value};

pub const FILE: &str = "config.json";
pub const CONTEXT: &[&str] = &["max_position_embeddings", "n_positions"];
pub const HEADS: &[&str] = &["num_attention_heads", "n_head"];
const WIDTH: &[&str] = &["hidden_size", "n_embd"];
const LAYERS: &[&str] = &["num_hidden_layers", "n_layer"];

/// The keys that carry over as they are, each with its spellings in config.json.
const COPIED: [(&str, &[&str]); 14] = [
    ("block_count", LAYERS),
    ("context_length", CONTEXT),
    ("embedding_length", WIDTH),
    ("feed_forward_length", &["intermediate_size", "n_inner"]),
    ("vocab_size", &["vocab_size"]),
    ("attention.head_count", HEADS),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]),
    ("attention.layer_norm_epsilon", &["layer_norm_eps", "layer_norm_epsilon"]),
    ("expert_count", &["num_local_experts", "num_experts"]),
    ("expert_used_count", &["num_experts_per_tok"]),
    ("expert_feed_forward_length", &["moe_intermediate_size"]),
    ("expert_shared_feed_forward_length", &["shared_expert_intermediate_size"]),
    ("tokenizer.ggml.token_type_count", &["type_vocab_size"]),
];
/// The keys whose absence from config.json turns something off.
const SWITCHES: [(&str, &str); 4] = [
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
];

/// The language model's part of config.json.
pub struct Config(pub Document);

impl Config {
    pub fn read(package: &Package) -> Result<Option<Self>> {
        Ok(config::read(package)?.map(Self))
    }

    /// The first of these dotted paths that is stated, or else the first that has a default.
    pub fn find(&self, names: &[&str]) -> Option<Fact> {
        let parts = [self.0.fields.contains_key("text_config").then_some("text_config."), Some("")];
        let paths =
            parts.into_iter().flatten().cartesian_product(names).map(|(part, name)| (format!("{part}{name}"), *name));
        let found = paths.filter_map(|(path, name)| {
            let path = path.split('.').collect_vec();
            Some(Fact::new(FILE, name, self.0.effective(&path)?, value::at(&self.0.fields, &path).is_some()))
        });
        found.min_by_key(|fact| !fact.is_stated).filter(|fact| !fact.value().is_null())
    }

    pub fn model_type(&self) -> Option<String> {
        Some(self.find(&["model_type"])?.value().as_str()?.to_owned())
    }

    pub fn count(&self, names: &[&str]) -> Option<u64> {
        self.find(names)?.value().as_u64()
    }

    pub fn head_width(&self) -> Option<Fact> {
        let divided = || Some(Fact::new(FILE, "head_dim", self.count(WIDTH)?.checked_div(self.count(HEADS)?)?, false));
        self.find(&["head_dim"]).or_else(divided)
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

    fn is(&self, name: &str, flag: bool) -> bool {
        self.find(&[name]).is_some_and(|fact| *fact.value() == flag)
    }

    /// A class without a head, such as an embedding model's, may set the same flag to no effect.
    pub fn is_untied(&self) -> bool {
        let has_head =
            |class: &Value| class.as_str().is_some_and(|it| it.contains("CausalLM") || it.contains("LMHead"));
        let classes = self.0.fields.get("architectures").and_then(Value::as_array);
        self.find(&["tie_word_embeddings"]).is_some_and(|fact| fact.is_stated && *fact.value() == false)
            && classes.is_none_or(|classes| classes.iter().any(has_head))
    }

    /// A sliding window that is shorter than the context.
    fn window(&self) -> Option<Fact> {
        let is_short = |window: &Fact| window.value().as_u64() < self.count(CONTEXT);
        let is_unused = self.sliding_layers().is_some_and(|layers| !layers.contains(&true));
        self.find(&["sliding_window"])
            .filter(|window| is_short(window) && !is_unused && !self.is("use_sliding_window", false))
    }

    fn sliding_layers(&self) -> Option<Vec<bool>> {
        Some(self.find(&["layer_types"])?.value().as_array()?.iter().map(|kind| kind == "sliding_attention").collect())
    }

    pub fn facts(&self, package: &Package, architecture: Option<&Architecture>) -> Result<Facts> {
        let mut facts: Facts =
            COPIED.iter().filter_map(|(key, names)| Some((key.to_string(), self.find(names)?))).collect();
        let mut add = |key: &str, fact: Option<Fact>| {
            if let Some(fact) = fact {
                facts.entry(key.to_owned()).or_insert(fact);
            }
        };
        add("attention.key_length", self.head_width());
        add("attention.value_length", self.head_width());
        add("pooling_type", pooling(package)?);
        Rope::of(self).iter().flat_map(Rope::facts).for_each(|(key, fact)| add(key, Some(fact)));
        let Some(architecture) = architecture else { return Ok(facts) };

        let model_type = self.find(&["model_type"]);
        add(
            ARCHITECTURE,
            model_type.map(|fact| {
                let names = Architecture::names_for(fact.value().as_str().unwrap_or_default()).collect_vec();
                fact.or(names)
            }),
        );
        let assumed = |name, value: Option<u64>| value.map(|value| Fact::new(FILE, name, value, false));
        add("attention.head_count_kv", assumed("num_key_value_heads", self.count(HEADS)));
        add("feed_forward_length", assumed("n_inner", self.count(&["n_embd"]).and_then(|width| width.checked_mul(4))));
        for (key, name) in SWITCHES {
            add(key, self.find(&[name]).or(assumed(name, Some(0))));
        }
        let is_bidirectional = self.is("is_decoder", false) && self.find(&["type_vocab_size"]).is_some()
            || self.is("use_bidirectional_attention", true)
            || self.is("is_causal", false);
        add("attention.causal", Some(Fact::new(FILE, "is_causal", !is_bidirectional, false)));
        let unused = self.find(&["sliding_window"]).map(|stated| stated.or([0]));
        add("attention.sliding_window", self.window().or(unused));
        if let Some(period) = architecture.window_period {
            add("attention.sliding_window", assumed("sliding_window", Some(0)));
            add("attention.sliding_window_pattern", self.window_pattern().filter(|_| period > 1));
        }
        Ok(facts)
    }

    /// GGUF gives it as a list, or as the period of the full-attention layers.
    fn window_pattern(&self) -> Option<Fact> {
        const LONGEST_PERIOD: usize = 64;
        self.window()?;
        let Some(layers) = self.sliding_layers() else {
            return self.find(&["sliding_window_pattern"]).map(Fact::minor);
        };
        let fits = |period: &usize| layers.iter().zip(1..).all(|(slides, number)| *slides == (number % period != 0));
        let periods = (1..=LONGEST_PERIOD).filter(fits).collect_vec();
        Some(Fact::new(FILE, "layer_types", layers, true).or(periods).minor())
    }

    /// Reports settings that GGUF metadata cannot express, and for which llama.cpp has different hard-coded behaviour.
    pub fn check_what_is_built_in(&self, comparison: &mut Comparison, name: &str, architecture: &Architecture) {
        let mut report = |severity, fact: Option<Fact>, built_in: &[Value]| {
            if let Some(fact) = fact.filter(|fact| !built_in.iter().any(|it| value::same(it, fact.value()))) {
                let (key, stated, usual) = (&fact.name, value::show(fact.value()), value::show(&built_in[0]));
                let problem = format!("{key} is {stated}, but llama.cpp runs this {name} GGUF as if it were {usual}");
                comparison.report(severity, [FILE; 2], &fact.path(), &problem);
            }
        };
        for (severity, table) in [(Severity::Error, &architecture.requires), (Severity::Warning, &architecture.assumes)]
        {
            table.iter().for_each(|(key, values)| report(severity, self.find(&[key]), values));
        }
        if architecture.window_period.is_none() {
            report(Severity::Warning, self.window(), &[Value::Null]);
        }
        // Gemma scales attention by the head dimension, except in its models of 46 and 62 layers.
        let scalar = match self.count(LAYERS) {
            Some(46 | 62) => {
                self.count(WIDTH).zip(self.count(HEADS)).and_then(|(width, heads)| width.checked_div(heads))
            }
            _ => self.head_width().and_then(|width| width.value().as_u64()),
        };
        report(Severity::Warning, self.find(&["query_pre_attn_scalar"]), &[scalar.into()]);
        let dynamic = Rope::of(self).map(|rope| rope.kind).filter(|kind| kind.value() == "dynamic");
        report(Severity::Warning, dynamic, &["default".into()]);
    }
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
