//! Derives the expected GGUF metadata and tensors for rotary embeddings from a config.

use std::f64::consts::TAU;

use samemodel_base::bytes::Memory;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{self, Adjustment, Dtype, Item, Tensor};
use serde_json::Value;

use super::config::{Config, FILE};
use super::facts::{Fact, Facts};
use crate::report::Step;

const SLIDING: &str = "sliding_attention";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// Limits the head dimension, so that a config cannot cause unbounded allocation.
const WIDEST_HEAD: u64 = 1 << 16;
/// The error of a Llama 3 factor's reciprocal, when the powers and the blend are worked out in f32.
const RECIPROCAL_ERROR: f64 = 4e-6;
/// The divisor that stops a frequency from turning.
const STILL: f64 = 1e30;

pub struct Rope<'a> {
    config: &'a Config,
    /// The config's other facts.
    sizes: &'a Facts,
    /// The type of layer whose parameters are read.
    layers: &'static str,
}

impl<'a> Rope<'a> {
    /// Of the layers with full attention, or else of the sliding ones. `None` for a model with learned positions.
    pub fn of(config: &'a Config, sizes: &'a Facts) -> Option<Self> {
        let both = ["full_attention", SLIDING].map(|layers| Self { config, sizes, layers });
        both.into_iter().find(|rope| rope.get("rope_theta").is_some())
    }

    fn get(&self, key: &str) -> Option<Fact> {
        self.config.find(&[&format!("rope_parameters.{}.{key}", self.layers), &format!("rope_parameters.{key}")])
    }

    fn get_or(&self, key: &str, usual: impl Into<Value>) -> Fact {
        self.get(key).unwrap_or_else(|| assumed(key, usual))
    }

    fn kind(&self) -> String {
        self.get_or("rope_type", "default").value().as_str().unwrap_or_default().to_owned()
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.get(key)?.value().as_f64()
    }

    /// Phi-3 has it at the top level, and that value wins.
    fn original_context(&self) -> Option<Fact> {
        let both = [self.config.find(&[ORIGINAL_CONTEXT]), self.get(ORIGINAL_CONTEXT)];
        both.into_iter().flatten().min_by_key(|fact| !fact.is_stated)
    }

    /// How many of a head's dimensions are rotated. `key` is the fact with the head's width.
    fn dimensions(&self, key: &str) -> Option<Fact> {
        let width = self.sizes.get(key).or(self.sizes.get("attention.key_length"))?.clone();
        let share = self.get("partial_rotary_factor").filter(|share| share.value().as_f64() != Some(1.0));
        let Some(share) = share.filter(|_| self.kind() != "proportional") else { return Some(width) };
        let turned = (width.value().as_f64()? * share.value().as_f64()?) as u64;
        Some(Fact { values: vec![turned.into()], is_derived: true, ..share })
    }

    /// What positions are divided by. The other kinds of scaling are stored as tensors.
    fn factor(&self) -> Fact {
        match &*self.kind() {
            "yarn" | "linear" | "proportional" => self.get_or("factor", 1.0),
            _ => assumed("factor", 1.0),
        }
    }

    /// The factor on the rotated values, beyond what llama.cpp works out by itself.
    fn magnitude(&self) -> Option<Fact> {
        let stated = self.get("attention_factor");
        let value = match (&*self.kind(), stated.as_ref().and_then(|it| it.value().as_f64())) {
            ("longrope", Some(stated)) => stated,
            ("longrope", None) => {
                let (original, context) = (self.original_context()?, self.sizes.get("context_length")?);
                let (original, context) = (original.value().as_f64()?, context.value().as_f64()?);
                (1.0 + self.number("factor").unwrap_or(context / original).max(1.0).ln() / original.ln()).sqrt()
            }
            ("yarn", Some(stated)) => {
                let growth = self.number("factor")?.max(1.0).ln();
                let scale = |multiplier: f64| 0.1 * multiplier * growth + 1.0;
                stated / self.multipliers().map_or(scale(1.0), |[own, all]| scale(own) / scale(all))
            }
            _ => return Some(assumed("attention_factor", 1.0)),
        };
        let is_derived = stated.is_none_or(|stated| *stated.value() != value);
        Some(Fact { is_derived, ..Fact::new(FILE, "rope_parameters.attention_factor", value, true) })
    }

    /// transformers heeds `mscale` and `mscale_all_dim` only together.
    fn multipliers(&self) -> Option<[f64; 2]> {
        Some([self.number("mscale")?, self.number("mscale_all_dim")?]).filter(|both| !both.contains(&0.0))
    }

    pub fn facts(&self) -> Vec<(&'static str, Fact)> {
        let (kind, sliding) = (self.kind(), Self { layers: SLIDING, ..*self });
        let is_scaled = self.factor().value().as_f64() != Some(1.0);
        let in_gguf: &[&str] = match &*kind {
            "default" | "linear" | "llama3" | "longrope" | "proportional" | "yarn" if !is_scaled => {
                &["none", "linear", "longrope", "yarn"]
            }
            "proportional" => &["linear"],
            _ => &[],
        };
        let mut facts = vec![
            ("rope.freq_base", self.get("rope_theta")),
            ("rope.dimension_count", self.dimensions("attention.key_length")),
            ("rope.scaling.type", Some(self.get_or("rope_type", "default").or(in_gguf.iter().copied()))),
            ("rope.scaling.factor", Some(self.factor())),
            ("rope.scaling.attn_factor", self.magnitude()),
            ("rope.freq_base_swa", sliding.get("rope_theta")),
            ("rope.dimension_count_swa", sliding.dimensions("attention.key_length_swa")),
            ("rope.scaling.factor_swa", Some(sliding.factor())),
        ];
        if matches!(&*kind, "yarn" | "longrope") {
            facts.push(("rope.scaling.original_context_length", self.original_context()));
        }
        if kind == "yarn" {
            let multiplier = |key, usual| Some(self.multipliers().and(self.get(key)).unwrap_or(assumed(key, usual)));
            facts.extend([
                ("rope.scaling.yarn_beta_fast", Some(self.get_or("beta_fast", 32.0))),
                ("rope.scaling.yarn_beta_slow", Some(self.get_or("beta_slow", 1.0))),
                ("rope.scaling.yarn_truncate", Some(self.get_or("truncate", true))),
                ("rope.scaling.yarn_mscale", multiplier("mscale", 1.0)),
                ("rope.scaling.yarn_log_multiplier", multiplier("mscale_all_dim", 0.0)),
            ]);
        }
        facts.into_iter().filter_map(|(key, fact)| Some((key, fact?))).collect()
    }

    /// The tensors that a GGUF file must have for this kind of scaling.
    pub fn tensors(&self) -> Result<Vec<Item>> {
        let listed = |key| self.get(key)?.value().as_array()?.iter().map(Value::as_f64).collect();
        match &*self.kind() {
            "proportional" => Ok(vec![derived("rope_freqs.weight", self.proportional_factors(), 0.0)?]),
            "llama3" => Ok(vec![derived("rope_freqs.weight", self.llama3_factors(), RECIPROCAL_ERROR)?]),
            "longrope" => Ok(vec![
                derived("rope_factors_long.weight", listed("long_factor"), 0.0)?,
                derived("rope_factors_short.weight", listed("short_factor"), 0.0)?,
            ]),
            _ => Ok(Vec::new()),
        }
    }

    fn width(&self) -> Option<u64> {
        self.dimensions("attention.key_length")?.value().as_u64().filter(|width| *width <= WIDEST_HEAD)
    }

    /// Only the first share of the frequencies turns.
    fn proportional_factors(&self) -> Option<Vec<f64>> {
        let width = self.width()?;
        let turning = (self.number("partial_rotary_factor").unwrap_or(1.0) * width as f64 / 2.0) as u64;
        Some((0..width / 2).map(|pair| if pair < turning { 1.0 } else { STILL }).collect())
    }

    /// The divisor of each frequency: 1 for short wavelengths, `factor` for long ones, and interpolated in between.
    fn llama3_factors(&self) -> Option<Vec<f64>> {
        let width = self.width()?;
        let (base, factor, context) =
            (self.number("rope_theta")?, self.number("factor")?, self.number(ORIGINAL_CONTEXT)?);
        let (low, high) = (self.number("low_freq_factor")?, self.number("high_freq_factor")?);
        let divisor = |dimension: u64| {
            let turns = context / (TAU * base.powf(dimension as f64 / width as f64));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            1.0 / ((1.0 - kept) / factor + kept)
        };
        Some((0..width).step_by(2).map(divisor).collect())
    }
}

fn assumed(key: &str, value: impl Into<Value>) -> Fact {
    Fact::new(FILE, format!("rope_parameters.{key}"), value, false)
}

/// An f32 vector, whose reciprocals may be off by `error`.
pub fn derived(name: &str, values: Option<Vec<f64>>, error: f64) -> Result<Item> {
    let item = |tensor| Item::new(name.to_owned(), model::Value::Tensor(tensor));
    let Some(values) = values else {
        return Ok(item(Tensor::unread("config.json lacks some of the settings that give it")));
    };
    let vector =
        |dtype, bytes| Tensor::contiguous(name, dtype, [values.len() as u64][..].into(), Memory::blob(FILE, bytes), 0);
    let tensor = vector(Dtype::F32, values.iter().flat_map(|value| (*value as f32).to_le_bytes()).collect())?;
    let slack = vector(Dtype::F64, values.iter().flat_map(|value| (value * value * error).to_le_bytes()).collect())?;
    let adjustment = Adjustment { step: Step::Derive, slack, original: tensor.clone() };
    Ok(Item { adjustment: Some(Box::new(adjustment)), ..item(tensor) })
}
