//! Splits the comparison of one tensor across machines that do not communicate.
//!
//! Tiles that clearly pass need no further work. Any other tile needs statistics and a cause, which require the whole
//! tensor, so the machine with the first such tile reads all of it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use serde::{Deserialize, Serialize};

use super::difference::{Comparison, Difference, Pass};
use super::sweep::{self, Job, Operands};
use super::tiling::Tiling;
use crate::model::{Dims, Region};

/// The tiles `start..end`, of `of` in all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub start: u64,
    pub end: u64,
    pub of: u64,
    /// The shape of a tile, which another machine needs to interpret the tile numbers.
    pub tile: Dims,
}

impl Share {
    pub fn all_of(comparison: &Comparison) -> Self {
        let tiling = Tiling::new(&comparison.operands());
        Self { start: 0, end: tiling.count(), of: tiling.count(), tile: tiling.tile(0).extent }
    }

    /// Whether `shares`, in this order, hold every tile of one comparison.
    pub fn cover(shares: &[&Self]) -> bool {
        let follows =
            |pair: &[&Self]| (pair[0].end, pair[0].of, &pair[0].tile) == (pair[1].start, pair[1].of, &pair[1].tile);
        shares.first().is_some_and(|first| first.start == 0)
            && shares.windows(2).all(follows)
            && shares.last().is_some_and(|last| last.end == last.of)
    }
}

/// The result of one machine's share.
pub enum Reading {
    /// The share clearly passes.
    OfShare(Difference),
    OfWhole(Difference),
    /// A machine with an earlier share reads the whole tensor.
    LeftToAnother,
}

pub(super) fn measure(comparison: &Comparison, share: &Share, progress: &Progress) -> Result<Reading> {
    if let Some(difference) = Watch::run(Pass::new(comparison, true), Some(share), share.end, progress)? {
        return Ok(Reading::OfShare(difference));
    }
    let whole = Watch::run(Pass::new(comparison, false), None, share.start, progress)?;
    Ok(whole.map_or(Reading::LeftToAnother, Reading::OfWhole))
}

/// A pass that stops if a tile before index `watched` needs whole-tensor statistics.
struct Watch<'a> {
    pass: Pass<'a>,
    share: Option<&'a Share>,
    tiling: Tiling,
    watched: u64,
    has_given_up: AtomicBool,
}

impl<'a> Watch<'a> {
    fn run(pass: Pass<'a>, share: Option<&'a Share>, watched: u64, progress: &Progress) -> Result<Option<Difference>> {
        let tiling = Tiling::new(&pass.operands());
        let jobs = [Self { pass, share, tiling, watched, has_given_up: AtomicBool::new(false) }];
        let total = sweep::run(&jobs, progress)?.pop().filter(|_| !jobs[0].has_given_up.load(Relaxed));
        Ok(total.map(|total| jobs[0].pass.conclude(total)))
    }
}

impl Job for Watch<'_> {
    type Total = Difference;

    fn operands(&self) -> Operands<'_> {
        self.pass.operands()
    }

    fn share(&self) -> Option<&Share> {
        self.share
    }

    fn visit(&self, tile: &Region, data: &[&[u8]], total: &mut Difference) {
        self.pass.visit(tile, data, total);
        // Check the total first, since it is already computed. A pass that skips nothing also counts errors that
        // clearly pass.
        if total.calls_for_figures()
            && self.tiling.index_of(tile) < self.watched
            && self.pass.comparison.of_tile(data, true, f64::INFINITY).calls_for_figures()
        {
            self.has_given_up.store(true, Relaxed);
        }
    }

    fn merge(total: &mut Difference, later: Difference) {
        total.merge(&later);
    }

    fn is_settled(&self) -> bool {
        self.pass.is_settled() || self.has_given_up.load(Relaxed)
    }
}
