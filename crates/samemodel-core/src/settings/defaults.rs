//! Supplies the defaults of transformers and diffusers for keys that config.json omits.

use serde_json::{Value, json};

use super::document::Unset;
use super::tables::{DIFFUSERS, LIBRARIES, MODELS, Row, TYPES};
use super::value::{self, Fields};
use super::{config, generation};

/// Parts whose keys older versions kept at the top of the file.
const ONCE_FLAT: [&str; 2] = ["text_config", "backbone_config"];
/// The keys that stayed at the top.
const OF_THE_WHOLE: [&str; 5] = ["model_type", "architectures", "id2label", "label2id", "is_encoder_decoder"];
/// Limits computed lists of layers or stages, so that a file cannot cause unbounded allocation.
const MOST_LAYERS: u64 = 10_000;

pub fn unset(config: &Fields, path: &[&str]) -> Unset {
    if let Some(class) = config.get("_class_name").and_then(Value::as_str) {
        let row = DIFFUSERS.row(class).filter(|_| path.first() != Some(&"quantization_config"));
        return Unset::from_closed_row(row, path);
    }
    match path {
        _ if !config.contains_key("model_type") => Unset::Counts,
        // The generation settings are compared on their own.
        [key] if generation::is_option(key) => Unset::Harmless,
        // A model type's defaults do not apply to a class defined by custom code.
        _ if config::has_own_code(config) => match for_any_type(path) {
            Unset::Is(_) if matches!(path, ["tie_word_embeddings"]) => Unset::Counts,
            found => found.or_else(|| Unset::Counts),
        },
        _ => Level::new(config, None)
            .unset(path)
            .or_else(|| if is_never_read(config, path) { Unset::Harmless } else { Unset::Unknown }),
    }
}

/// Whether no code of transformers mentions the key, for this type or for those nested in it on the way.
fn is_never_read(config: &Fields, path: &[&str]) -> bool {
    let (mut level, mut types) = (Level::new(config, None), vec![Some("*"), config["model_type"].as_str()]);
    for key in path {
        let usual = level.default(key).and_then(|usual| usual.get("model_type"));
        let nested = level.fields.get(*key).and_then(Value::as_object);
        let Some((nested, name)) = nested.and_then(|nested| Some((nested, nested.get("model_type").or(usual)?))) else {
            let is_unread =
                |name: &Option<&str>| TYPES.row((*name)?).map(|row| row.reads.iter().all(|read| read != key));
            return types.iter().all(|name| is_unread(name) == Some(true));
        };
        types.push(name.as_str());
        level = Level::new(nested, usual);
    }
    false
}

/// The whole config, or one nested in it.
struct Level<'a> {
    fields: &'a Fields,
    row: Option<&'static Row>,
}

impl<'a> Level<'a> {
    fn new(fields: &'a Fields, usual_type: Option<&Value>) -> Self {
        Self { fields, row: fields.get("model_type").or(usual_type).and_then(|name| MODELS.row(name.as_str()?)) }
    }

    fn unset(&self, path: &[&str]) -> Unset {
        if let ["label2id", ..] = path {
            // It only mirrors `id2label`, so a file may omit it entirely.
            return if self.fields.get("label2id").is_none_or(value::is_blank) {
                Unset::Harmless
            } else {
                Unset::Matters
            };
        }
        self.in_nested(path)
            .or_else(|| self.worked_out(path).map_or(Unset::Unknown, Unset::Is))
            .or_else(|| self.by_type(path))
            .or_else(|| self.moved_down(path))
            .or_else(|| for_any_type(path))
    }

    fn default(&self, key: &str) -> Option<&'static Value> {
        self.row?.defaults.get(key)
    }

    /// A key's value under either of its names, or else its type's default.
    fn get(&self, key: &str) -> Option<&Value> {
        let other = self.other_name(key).unwrap_or(key);
        self.fields.get(key).or(self.fields.get(other)).or(self.default(key)).or(self.default(other))
    }

    fn other_name(&self, key: &str) -> Option<&'static str> {
        let aliases = &self.row?.aliases;
        let alias = || aliases.iter().find(|(_, name)| *name == key).map(|(alias, _)| alias);
        aliases.get(key).or_else(alias).map(String::as_str)
    }

    fn in_nested(&self, path: &[&str]) -> Unset {
        let [key, rest @ ..] = path else { return Unset::Unknown };
        let usual = self.default(key).and_then(Value::as_object).filter(|usual| usual.contains_key("model_type"));
        let usual_type = usual.map(|usual| &usual["model_type"]);
        match (self.fields.get(*key).and_then(Value::as_object), usual) {
            _ if rest.is_empty() => Unset::Unknown,
            (_, Some(usual)) if rest == ["model_type"] => Unset::Is(usual["model_type"].clone()),
            (Some(nested), _) if usual.is_some() || nested.contains_key("model_type") || *key == "text_config" => {
                match (Level::new(nested, usual_type).unset(rest), usual.and_then(|usual| value::at(usual, rest))) {
                    // The outer config fills in some switches that the nested type leaves open.
                    (Unset::Is(Value::Null), Some(switch @ Value::Bool(_))) => Unset::Is(switch.clone()),
                    (found, _) => found,
                }
            }
            (None, Some(usual)) => {
                let mut nested = usual.clone();
                if ONCE_FLAT.contains(key) {
                    let flat = self.fields.iter().filter(|(key, _)| !OF_THE_WHOLE.contains(&key.as_str()));
                    nested.extend(flat.map(|(key, value)| (key.clone(), value.clone())));
                }
                value::at(&nested, rest).cloned().map_or_else(|| Level::new(&nested, None).unset(rest), Unset::Is)
            }
            _ => Unset::Unknown,
        }
    }

    fn moved_down(&self, path: &[&str]) -> Unset {
        let nested = ONCE_FLAT.iter().find_map(|part| value::at(self.fields.get(*part)?.as_object()?, path));
        nested.filter(|_| !is_optional(path)).cloned().map_or(Unset::Unknown, Unset::Is)
    }

    /// The defaults that are computed from other keys by a known formula.
    fn worked_out(&self, path: &[&str]) -> Option<Value> {
        let stages = || {
            let listed = || Some(self.get("depths")?.as_array()?.len() as u64);
            listed().or_else(|| self.get("num_hidden_layers")?.as_u64()).filter(|count| *count <= MOST_LAYERS)
        };
        let activation = || self.get("feed_forward_proj")?.as_str();
        match *path {
            ["head_dim"] if self.divides_into_heads() => {
                Some(self.get("hidden_size")?.as_u64()?.checked_div(self.get("num_attention_heads")?.as_u64()?)?.into())
            }
            ["is_gated_act"] => Some(activation()?.starts_with("gated-").into()),
            ["dense_act_fn"] if activation()? == "gated-gelu" => Some("gelu_new".into()),
            ["dense_act_fn"] => Some(activation()?.rsplit('-').next()?.into()),
            ["stage_names"] if self.default("stage_names")?[0] == "stem" => {
                Some(["stem".to_owned()].into_iter().chain((1..=stages()?).map(|n| format!("stage{n}"))).collect())
            }
            ["out_features"] if self.default("stage_names").is_some() => Some(json!([format!("stage{}", stages()?)])),
            ["out_indices"] if self.default("stage_names").is_some() => Some(json!([stages()?])),
            ["tie_word_embeddings"] if config::never_ties(self.fields) => Some(false.into()),
            ["layer_types"] => self.layer_types(),
            ["rope_parameters", .., key @ "original_max_position_embeddings"] => {
                self.get(key).or(self.get("max_position_embeddings")).cloned()
            }
            _ => None,
        }
    }

    /// Whether `head_dim` defaults to the width over the number of heads, as opposed to a constant or another key.
    fn divides_into_heads(&self) -> bool {
        self.row.is_none_or(|row| match row.computed.get("head_dim") {
            Some(inputs) => inputs.iter().any(|input| input == "hidden_size"),
            None => self.default("head_dim").is_none_or(Value::is_null) && !row.aliases.contains_key("head_dim"),
        })
    }

    /// Repeats the type's usual pattern of layers, unless the file sets something else that decides it.
    fn layer_types(&self) -> Option<Value> {
        let usual = self.default("layer_types")?.as_array()?;
        let count = self.get("num_hidden_layers")?.as_u64().filter(|count| *count <= MOST_LAYERS)? as usize;
        let period = (1..=usual.len() / 2).find(|period| usual.iter().skip(*period).zip(usual).all(|(a, b)| a == b))?;
        let stated = ["sliding_window_pattern", "global_attn_every_n_layers", "full_attention_interval"];
        let keeps_period = stated.iter().filter_map(|key| self.fields.get(*key)).all(|stated| *stated == period);
        let inputs = self.row?.computed.get("layer_types")?;
        let keeps_rest = inputs.iter().all(|key| key == "num_hidden_layers" || self.is_usual(key));
        (keeps_period && keeps_rest).then(|| usual[..period].iter().cycle().take(count).cloned().collect())
    }

    fn is_usual(&self, key: &str) -> bool {
        self.fields.get(key).is_none_or(|value| self.default(key).is_some_and(|default| value::same(value, default)))
    }

    fn by_type(&self, path: &[&str]) -> Unset {
        let Some(row) = self.row else { return Unset::Unknown };
        if let [key] = *path {
            let original = row.copies.get(key).map(String::as_str).or(self.other_name(key).map(|_| key));
            if let Some(value) = original.and_then(|original| self.get(original)) {
                return Unset::Is(value.clone());
            }
            if row.computed.get(key).is_some_and(|inputs| !inputs.iter().all(|input| self.is_usual(input))) {
                return Unset::Computed;
            }
        }
        match (Unset::from_row(self.row, path), path) {
            (Unset::Matters, ["rope_parameters", ..]) => self.for_every_layer(path).or_else(|| for_any_type(path)),
            (found, ["rope_parameters", ..]) => self.for_every_layer(path).or_else(|| found),
            (found, _) => found,
        }
    }

    /// One set of RoPE parameters means the same as that set repeated for each type of layer.
    fn for_every_layer(&self, path: &[&str]) -> Unset {
        let found = match *path {
            [rope, "sliding_attention", key] if key != "rope_theta" => {
                return value::at(self.fields, &[rope, key]).map_or(Unset::Unknown, |_| Unset::Harmless);
            }
            [rope, "full_attention" | "sliding_attention", key] => value::at(self.fields, &[rope, key]),
            [rope, key] => value::at(self.fields, &[rope, "full_attention", key]),
            _ => None,
        };
        found.cloned().map_or(Unset::Unknown, Unset::Is)
    }
}

/// Keys that only some ways of saving write.
fn is_optional(path: &[&str]) -> bool {
    matches!(path, ["dtype" | "architectures" | "tokenizer_class" | "transformers_weights" | "_sliding_window_pattern"])
}

/// The defaults that all model types share, or shared before transformers 5.
fn for_any_type(path: &[&str]) -> Unset {
    let is = Unset::Is;
    match *path {
        _ if is_optional(path) => Unset::Harmless,
        ["model_type"] | ["auto_map" | "quantization_config" | "task_specific_params", ..] => Unset::Matters,
        ["is_causal"] => Unset::Counts,
        ["rope_parameters", .., "rope_type"] => is("default".into()),
        ["rope_parameters", .., "partial_rotary_factor"] => is(1.into()),
        ["rope_parameters", ..] => Unset::Matters,
        ["tie_word_embeddings"] => is(true.into()),
        [
            "is_decoder"
            | "add_cross_attention"
            | "tie_encoder_decoder"
            | "torchscript"
            | "use_bfloat16"
            | "tf_legacy_loss",
        ] => is(false.into()),
        ["position_embedding_type"] => is("absolute".into()),
        ["bos_token_id" | "eos_token_id" | "pad_token_id" | "decoder_start_token_id"] => is(Value::Null),
        [key] if generation::is_option(key) => Unset::from_row(LIBRARIES.row("generation"), path),
        _ => Unset::from_row(LIBRARIES.row("config"), path),
    }
}
