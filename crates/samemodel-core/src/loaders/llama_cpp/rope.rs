//! Derives the expected GGUF metadata and tensors for rotary embeddings from a config.

use std::f64::consts::TAU;

use samemodel_base::bytes::Memory;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{self, Adjustment, Dtype, Item, Tensor};
use serde_json::Value;

use super::config::{CONTEXT, Config, FILE};
use super::facts::Fact;
use crate::report::Step;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// Limits the head dimension, so that a config cannot cause unbounded allocation.
const WIDEST_HEAD: u64 = 1 << 16;
/// The error of a Llama 3 factor's reciprocal, when the powers and the blend are worked out in f32.
const RECIPROCAL_ERROR: f64 = 4e-6;

pub struct Rope<'a> {
    config: &'a Config,
    pub kind: Fact,
}

impl<'a> Rope<'a> {
    /// `None` for a model with learned positions.
    pub fn of(config: &'a Config) -> Option<Self> {
        let rope = Self { config, kind: Fact::new(FILE, "rope_parameters.rope_type", "default", false) };
        rope.get("rope_theta")?;
        Some(Self { kind: rope.get("rope_type").unwrap_or(rope.kind), config })
    }

    /// Reads the setting for the full-attention layers.
    fn get(&self, key: &str) -> Option<Fact> {
        self.config.find(&[&format!("rope_parameters.full_attention.{key}"), &format!("rope_parameters.{key}")])
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.get(key)?.value().as_f64()
    }

    /// Phi-3 has it at the top level, and that value wins.
    fn original_context(&self) -> Option<Fact> {
        let both = [self.config.find(&[ORIGINAL_CONTEXT]), self.get(ORIGINAL_CONTEXT)];
        both.into_iter().flatten().min_by_key(|fact| !fact.is_stated)
    }

    /// How many of a head's dimensions are rotated.
    fn dimensions(&self) -> Option<Fact> {
        let width = self.config.head_width()?;
        let share = self.get("partial_rotary_factor").filter(|share| share.value().as_f64() != Some(1.0));
        let Some(share) = share else { return Some(width) };
        let turned = (width.value().as_f64()? * share.value().as_f64()?) as u64;
        Some(Fact { values: vec![share.value().clone(), turned.into()], ..share })
    }

    fn long_attention_factor(&self) -> Option<Fact> {
        let original = self.original_context()?.value().as_f64()?;
        let share = self.number("factor").or(self.config.count(CONTEXT).map(|context| context as f64 / original))?;
        let factor = (1.0 + share.max(1.0).ln() / original.ln()).sqrt();
        Some(Fact::new(FILE, "rope_parameters.attention_factor", factor, true))
    }

    pub fn facts(&self) -> Vec<(&'static str, Fact)> {
        let kind = self.kind.value().as_str().unwrap_or_default();
        let usual = |key: &str, value: f64| Some(Fact::new(FILE, format!("rope_parameters.{key}"), value, false));
        let is_scaled = kind == "yarn" || kind == "linear" && self.number("factor") != Some(1.0);
        // These scaling types are stored as tensors, or need no metadata.
        let is_plain = !is_scaled && ["default", "linear", "llama3", "longrope", "dynamic"].contains(&kind);
        let mut facts = vec![
            ("rope.freq_base", self.get("rope_theta")),
            ("rope.freq_base_swa", self.config.find(&["rope_parameters.sliding_attention.rope_theta"])),
            ("rope.dimension_count", self.dimensions()),
            ("rope.scaling.type", Some(self.kind.clone().or(is_plain.then_some("none")))),
            ("rope.scaling.factor", if is_scaled { self.get("factor") } else { usual("factor", 1.0) }),
        ];
        let attention_factor = match kind {
            "longrope" => self.get("attention_factor").or_else(|| self.long_attention_factor()),
            _ => usual("attention_factor", 1.0),
        };
        facts.push(("rope.scaling.attn_factor", attention_factor));
        if matches!(kind, "yarn" | "longrope") {
            facts.push(("rope.scaling.original_context_length", self.original_context()));
        }
        if kind == "yarn" {
            let truncates = Fact::new(FILE, "rope_parameters.truncate", true, false);
            facts.extend([
                ("rope.scaling.yarn_beta_fast", self.get("beta_fast").or(usual("beta_fast", 32.0))),
                ("rope.scaling.yarn_beta_slow", self.get("beta_slow").or(usual("beta_slow", 1.0))),
                ("rope.scaling.yarn_truncate", self.get("truncate").or(Some(truncates))),
                ("rope.scaling.yarn_attn_factor", self.get("attention_factor").or_else(|| self.get("attn_factor"))),
            ]);
        }
        facts.into_iter().filter_map(|(key, fact)| Some((key, fact?))).collect()
    }

    /// The tensors that a GGUF file must have for this kind of scaling.
    pub fn tensors(&self) -> Result<Vec<Item>> {
        let listed = |key| self.get(key)?.value().as_array()?.iter().map(Value::as_f64).collect();
        match self.kind.value().as_str() {
            Some("llama3") => Ok(vec![derived("rope_freqs.weight", self.llama3_factors(), RECIPROCAL_ERROR)?]),
            Some("longrope") => Ok(vec![
                derived("rope_factors_long.weight", listed("long_factor"), 0.0)?,
                derived("rope_factors_short.weight", listed("short_factor"), 0.0)?,
            ]),
            _ => Ok(Vec::new()),
        }
    }

    /// The divisor of each frequency: 1 for short wavelengths, `factor` for long ones, and interpolated in between.
    fn llama3_factors(&self) -> Option<Vec<f64>> {
        let width = self.dimensions()?.values.last()?.as_u64().filter(|width| *width <= WIDEST_HEAD)?;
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

/// An f32 vector, whose reciprocals may be off by `error`.
fn derived(name: &str, values: Option<Vec<f64>>, error: f64) -> Result<Item> {
    let item = |tensor| Item::new(name.to_owned(), model::Value::Tensor(tensor));
    let Some(values) = values else {
        return Ok(item(Tensor::unread("config.json lacks some of the RoPE parameters that give it")));
    };
    let vector =
        |dtype, bytes| Tensor::contiguous(name, dtype, [values.len() as u64][..].into(), Memory::blob(FILE, bytes), 0);
    let tensor = vector(Dtype::F32, values.iter().flat_map(|value| (*value as f32).to_le_bytes()).collect())?;
    let slack = vector(Dtype::F64, values.iter().flat_map(|value| (value * value * error).to_le_bytes()).collect())?;
    let adjustment = Adjustment { step: Step::Derive, slack, original: tensor.clone() };
    Ok(Item { adjustment: Some(Box::new(adjustment)), ..item(tensor) })
}
