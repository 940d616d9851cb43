//! Defines the report's description of each input model and its contents.

use samemodel_base::names::counted;
use serde::{Deserialize, Serialize};

/// One model that was read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Input {
    /// `source`, `export` or `model`.
    pub role: String,
    /// As the user gave it.
    pub location: String,
    /// The commit that was read, for a model on the Hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The formats of its files.
    pub format: String,
    /// The weight files that were read.
    pub files: Vec<String>,
    /// The part of a nested checkpoint that was used.
    pub key: Option<String>,
    /// Tensors in those files.
    pub tensors: u64,
    /// Rows in a file of predictions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<u64>,
    /// The size of those files.
    pub bytes: u64,
}

impl Input {
    /// The format of an input that has no files.
    pub(crate) const SERVER: &str = "server";

    /// Its format, then its amount and size.
    pub(crate) fn facts(&self, size: String) -> Vec<String> {
        let stored = [self.amount(), size].into_iter().filter(|_| self.format != Self::SERVER);
        [self.format.clone()].into_iter().chain(stored).collect()
    }

    /// Such as "11 tensors".
    pub(crate) fn amount(&self) -> String {
        self.rows.map_or_else(|| counted(self.tensors, "tensor"), |rows| counted(rows, "row"))
    }
}

/// One tensor or plain value of an inspected model.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Content {
    /// Its dotted path.
    pub name: String,
    /// A tensor's dtype.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
    /// A tensor's shape.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<u64>>,
    /// The size of a tensor's elements.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The earlier name of the same tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tied_to: Option<String>,
    /// A plain value, as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Why a tensor cannot be decoded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unread: Option<String>,
    /// Statistics of a tensor's values, if requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<ValueStats>,
}

/// Statistics of one tensor's values. The first four cover its finite values.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ValueStats {
    /// The smallest.
    pub min: Option<f64>,
    /// The largest.
    pub max: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
    /// The population standard deviation.
    pub std: Option<f64>,
    /// How many are zero.
    pub zeros: u64,
    /// How many are NaN.
    pub nans: u64,
    /// How many are infinite.
    pub infinities: u64,
}
