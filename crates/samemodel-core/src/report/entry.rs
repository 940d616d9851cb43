//! Defines the report's entry for each tensor or plain value.

use samemodel_base::fault::Code;
use samemodel_tensor::model::Step;
use serde::{Deserialize, Serialize};

/// The outcome for one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Same name, dtype, shape and bits.
    Identical,
    /// The same numbers after the steps in `via`.
    Equivalent,
    /// Differs only by what the options allow.
    Close,
    /// Differs.
    Different,
    /// In the source only.
    Missing,
    /// In the export only.
    Extra,
    /// Left out by an option.
    Ignored,
    /// In an encoding that is not supported.
    Unread,
}

impl Status {
    /// The finding code for an entry that failed with no known cause.
    pub(crate) fn code(self) -> Code {
        match self {
            Self::Missing => Code::Missing,
            Self::Extra => Code::Extra,
            Self::Unread => Code::Unread,
            _ => Code::Different,
        }
    }
}

impl Cause {
    pub(crate) fn code(self) -> Code {
        match self {
            Self::Swapped => Code::Swapped,
            Self::Transposed => Code::Transposed,
            Self::Reordered => Code::Reordered,
            Self::Reshaped => Code::Reshaped,
            Self::Padded => Code::Padded,
            Self::Cropped => Code::Cropped,
            Self::Zeroed => Code::Zeroed,
            Self::Overflow => Code::Overflow,
            Self::NonFinite => Code::NonFinite,
            Self::Scaled => Code::Scaled,
            Self::Shifted => Code::Shifted,
            Self::Unrelated => Code::Unrelated,
            Self::FewElements => Code::FewElements,
            Self::RoundedTowardZero => Code::RoundedTowardZero,
            Self::Rounded => Code::Rounded,
            Self::Quantized => Code::Quantized,
            Self::Drift => Code::Drift,
        }
    }
}

/// Why a tensor differs, the most informative first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// It is another tensor of the source.
    Swapped,
    /// Its axes were exchanged.
    Transposed,
    /// The same values in another order.
    Reordered,
    /// The same values in another shape.
    Reshaped,
    /// The source with rows added.
    Padded,
    /// The source with rows cut off.
    Cropped,
    /// All zeros, or zero over one long run.
    Zeroed,
    /// Values too large for the narrower type.
    Overflow,
    /// NaN or infinite where the source is not.
    NonFinite,
    /// The source times one constant.
    Scaled,
    /// The source plus one constant.
    Shifted,
    /// Uncorrelated, as if initialised again.
    Unrelated,
    /// Changed in a few places.
    FewElements,
    /// The source in a narrower type, with the extra bits cut off.
    RoundedTowardZero,
    /// The source in a narrower type, correctly rounded.
    Rounded,
    /// The source in a quantised type, as near as that type can be expected to get.
    Quantized,
    /// Changed slightly everywhere, as by training.
    Drift,
}

/// Error statistics of one tensor. A value that is not finite is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Elements that fail under the options in force.
    pub mismatched: u64,
    /// Where the first of them is.
    pub first_index: Option<Vec<u64>>,
    /// The largest |export − source|.
    pub max_abs: Option<f64>,
    /// The mean of |export − source| over all elements.
    pub mean_abs: Option<f64>,
    /// The largest |export − source| / |source|.
    pub max_rel: Option<f64>,
    /// Cosine similarity of the two tensors.
    pub cosine: Option<f64>,
}

/// How an export tensor is quantised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quantized {
    /// Such as `Q4_K`, `i8` or `f8_e4m3fn`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The power of the source over that of the error, in decibels. `None` if that is not finite.
    pub snr_db: Option<f64>,
    /// The export's scales and zero points that belong to this entry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scales: Vec<String>,
}

/// One export tensor, or one source tensor that no export tensor accounts for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The name in the source, or the first of `sources`.
    pub source: Option<String>,
    /// Every source name, when there are several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
    /// The name in the export.
    pub export: Option<String>,
    /// The outcome.
    pub status: Status,
    /// The steps from source to export.
    pub via: Vec<Step>,
    /// Why it differs, when that could be proved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// How much it differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<Box<Stats>>,
    /// Its type and its noise, if it is quantised in the export.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantized: Option<Box<Quantized>>,
    /// The flag or smallest tolerance under which it would pass, for display.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes_with: Option<String>,
    /// For a failure in a model of several files: the export's file that holds it or, if it is missing, the source's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Box<str>>,
    /// The kind of state, when two training checkpoints are compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<super::StateKind>,
}

impl Entry {
    pub(crate) fn new(source: Option<String>, export: Option<String>, status: Status) -> Self {
        let (sources, via) = (Vec::new(), Vec::new());
        Self {
            source,
            sources,
            export,
            status,
            via,
            cause: None,
            stats: None,
            quantized: None,
            passes_with: None,
            shard: None,
            kind: None,
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.status, Status::Different | Status::Missing | Status::Extra)
    }

    /// The name by which findings call this entry.
    pub(crate) fn name(&self) -> &str {
        self.export.as_deref().or(self.source.as_deref()).unwrap_or_default()
    }
}
