//! Recognises known layouts from the source's names. Proposed rules follow them, whatever the export did.

use std::sync::LazyLock;

use samemodel_base::glob;
use serde::Deserialize;

use crate::mapping::Op;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownLayout {
    source: String,
    export: String,
    /// Describes what the source holds, phrased to follow "since".
    pub reason: String,
    /// The setting that counts the groups of a fused tensor.
    pub groups: Option<String>,
    #[serde(default)]
    pub steps: Vec<Op>,
    /// The export numbers these layers from the other end.
    #[serde(default)]
    pub is_reversed: bool,
}

#[derive(Deserialize)]
struct Table {
    layout: Vec<KnownLayout>,
}

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("../../../data/layouts.toml")).expect("the built-in table is valid"));

pub fn of(source: &str, export: &str) -> Option<&'static KnownLayout> {
    TABLE.layout.iter().find(|it| glob::matches(&it.source, source) && glob::matches(&it.export, export))
}
