//! Checks element-wise claims about two tensors.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

use super::difference::{Comparison, Tolerance};
use super::steps::CALIBRATED;
use super::sweep::{self, Job, Operands};
use crate::model::decode::{self, BLOCK};
use crate::model::{Dtype, Region, Tensor};

#[derive(Clone, Debug)]
pub enum Relation {
    /// No element fails.
    Agrees(Tolerance),
    /// actual = expected · scale + shift, but for the rounding of that arithmetic.
    Affine { scale: f64, shift: f64 },
    /// actual = expected with the bits that its dtype lacks cut off.
    Truncated,
    /// actual is zero at these row-major positions.
    ZeroOver(RangeInclusive<u64>),
}

#[derive(Clone)]
pub struct Claim {
    pub expected: Tensor,
    pub actual: Tensor,
    pub relation: Relation,
}

impl Claim {
    pub fn agrees(expected: Tensor, actual: Tensor, tolerance: Tolerance) -> Self {
        Self { expected, actual, relation: Relation::Agrees(tolerance) }
    }

    /// The same claim on one region of both tensors, which have one shape. Its relation must not name positions.
    pub(super) fn within(&self, region: &Region) -> Self {
        Self {
            expected: self.expected.window(region),
            actual: self.actual.window(region),
            relation: self.relation.clone(),
        }
    }

    /// Like `within`, on a few elements: true whenever this claim is. A region of a quantised tensor has no error
    /// bounds, so such a claim stays whole.
    pub fn sampled(&self, elements: u64) -> Self {
        if self.actual.quantization.is_some() {
            return self.clone();
        }
        self.within(&Region::middle(self.actual.shape(), elements))
    }

    pub(super) fn is_testable(&self) -> bool {
        let Self { expected, actual, relation } = self;
        let is_real = |tensor: &Tensor| tensor.dtype.component_width() == tensor.dtype.width();
        expected.lines_up_with(actual)
            && (matches!(relation, Relation::Agrees(_)) || is_real(expected) && is_real(actual))
    }

    fn holds_on(&self, tile: &Region, data: &[&[u8]]) -> bool {
        let to = self.actual.dtype;
        match &self.relation {
            Relation::Agrees(tolerance) => {
                let comparison = Comparison::new(&self.expected, &self.actual, *tolerance);
                let found = comparison.of_tile(data, true, f64::INFINITY);
                // The bounds on a calibrated tensor's single values admit nearly anything.
                found.failing(*tolerance).count == 0 && CALIBRATED.admits_on_average(&found.tally.steps)
            }
            Relation::Affine { scale, shift } => {
                let roundoff = |dtype: Dtype| dtype.float().map_or(0.0, |format| format.unit_roundoff());
                // The constant was itself rounded, and is here only estimated.
                let relative = 3.0 * roundoff(to) + 1e-12;
                let floor = to.float().map_or(0.0, |format| format.spacing(0.0));
                self.all(data, |_, expected, actual| {
                    let predicted = expected * scale + shift;
                    let allowed = relative * ((expected * scale).abs() + shift.abs()) + floor;
                    (actual - predicted).abs() <= allowed || !expected.is_finite()
                })
            }
            Relation::Truncated => to.float().is_some_and(|format| {
                self.all(data, |_, expected, actual| actual == format.truncate(expected) || expected.is_nan())
            }),
            Relation::ZeroOver(positions) => {
                let position = |local: usize| tile.position_in(self.actual.shape(), local as u64);
                let is_outside =
                    position(0) > *positions.end() || position(tile.elements() as usize - 1) < *positions.start();
                is_outside || self.all(data, |local, _, actual| actual == 0.0 || !positions.contains(&position(local)))
            }
        }
    }

    fn all(&self, data: &[&[u8]], test: impl Fn(usize, f64, f64) -> bool) -> bool {
        let (from, to) = (self.expected.dtype, self.actual.dtype);
        let (mut expected, mut actual) = ([0.0; BLOCK], [0.0; BLOCK]);
        let mut blocks = data[0].chunks(BLOCK * from.width()).zip(data[1].chunks(BLOCK * to.width())).enumerate();
        blocks.all(|(block, (source, export))| {
            decode::to_f64(from, source, &mut expected);
            decode::to_f64(to, export, &mut actual);
            (0..source.len() / from.width()).all(|at| test(block * BLOCK + at, expected[at], actual[at]))
        })
    }
}

struct Trial<'a> {
    claim: &'a Claim,
    refuted: AtomicBool,
}

impl Job for Trial<'_> {
    type Total = ();

    fn operands(&self) -> Operands<'_> {
        Comparison::new(&self.claim.expected, &self.claim.actual, Tolerance::default()).operands()
    }

    fn visit(&self, tile: &Region, data: &[&[u8]], (): &mut ()) {
        if !self.claim.holds_on(tile, data) {
            self.refuted.store(true, Relaxed);
        }
    }

    fn merge((): &mut (), (): ()) {}

    fn is_settled(&self) -> bool {
        self.refuted.load(Relaxed)
    }
}

/// A claim about tensors that cannot be compared element by element is false.
pub(super) fn prove(claims: &[Claim], progress: &Progress) -> Result<Vec<bool>> {
    let testable = claims.iter().filter(|claim| claim.is_testable());
    let trials: Vec<_> = testable.map(|claim| Trial { claim, refuted: AtomicBool::new(false) }).collect();
    sweep::run(&trials, progress)?;
    let mut outcomes = trials.iter().map(|trial| !trial.is_settled());
    Ok(claims.iter().map(|claim| claim.is_testable() && outcomes.next() == Some(true)).collect())
}
