//! Defines how far two runs of a model are apart.

use serde::Serialize;

/// Which two runs a distance lies between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DistancePart {
    /// The source and the export.
    Total,
    /// The source, and the source with the export's weights: the cost of quantisation.
    Weights,
    /// The source with the export's weights, and the export: any fault of conversion.
    Rest,
    /// One model with and without rounding at the export's precision.
    Noise,
}

/// The KL divergence of predictions, or the relative error of other outputs. In JSON, infinity is `null`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Distance {
    /// The sequence or output.
    pub case: String,
    /// The two runs.
    pub part: DistancePart,
    /// How many positions or vectors were compared.
    pub samples: u64,
    /// The mean over those.
    pub mean: f64,
    /// The largest.
    pub worst: f64,
    /// The share of positions with the same likeliest token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub same_top: Option<f64>,
}

impl Distance {
    pub(crate) fn new(case: &str) -> Self {
        Self { case: case.to_owned(), part: DistancePart::Total, samples: 0, mean: 0.0, worst: 0.0, same_top: None }
    }

    pub(crate) fn of_all(distances: &[Self]) -> Self {
        let mut whole = Self::new("");
        distances.iter().filter(|it| it.samples > 0).for_each(|it| whole.absorb(it));
        whole
    }

    pub(crate) fn add(&mut self, distance: f64, has_same_top: Option<bool>) {
        let distance = if distance.is_nan() { f64::INFINITY } else { distance };
        let same_top = has_same_top.map(f64::from);
        self.absorb(&Self { samples: 1, mean: distance, worst: distance, same_top, ..Self::new("") });
    }

    fn absorb(&mut self, other: &Self) {
        let (ours, theirs) = (self.samples as f64, other.samples as f64);
        let mean = |a: f64, b: f64| (a * ours + b * theirs) / (ours + theirs);
        self.mean = mean(self.mean, other.mean);
        self.same_top = other.same_top.map(|it| mean(self.same_top.unwrap_or_default(), it));
        self.worst = self.worst.max(other.worst);
        self.samples += other.samples;
    }
}
