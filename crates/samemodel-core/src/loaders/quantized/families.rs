//! Reads the table of what quantisers assume about each family of models.

use std::sync::LazyLock;

use samemodel_base::{glob, names};
use serde::Deserialize;

use crate::settings::Config;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    transposed: Vec<String>,
    linear: Vec<String>,
    not_linear: Vec<String>,
    family: Vec<Family>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Family {
    model_types: Vec<String>,
    /// A norm multiplies by its weight plus this.
    #[serde(default)]
    pub norm_offset: f32,
    pub links: Vec<Link>,
}

/// A module whose output channels may be divided by scales, if all that read them multiply their columns by the same.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub from: String,
    /// Patterns for the readers, relative to the parent of `from`.
    pub to: Vec<String>,
    /// `from` is fused from this many equal parts, and the readers read the last.
    pub parts: Option<u64>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../data/quantizers.toml")).expect("the built-in table is valid")
});

/// The type of the language model, and that of the whole.
fn is_among(config: &Config, model_types: &[String]) -> bool {
    let inner = config.value("text_config.model_type");
    let model_type = inner.as_ref().and_then(|it| it.as_str()).or(config.model_type());
    model_types.iter().any(|known| Some(known.as_str()) == model_type)
}

pub fn of(config: &Config) -> Option<&'static Family> {
    TABLE.family.iter().find(|family| is_among(config, &family.model_types))
}

pub(super) fn is_transposed(config: &Config) -> bool {
    is_among(config, &TABLE.transposed)
}

/// Whether a module with a matrix is a linear layer, if its name tells.
pub(super) fn is_linear(module: &str) -> Option<bool> {
    let is_in = |patterns: &[String]| patterns.iter().any(|it| glob::matches(it, names::last_segment(module)));
    if is_in(&TABLE.linear) { Some(true) } else { is_in(&TABLE.not_linear).then_some(false) }
}
