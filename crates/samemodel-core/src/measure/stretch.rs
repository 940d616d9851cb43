//! One comparison that several machines share, none of which hears from the others.
//!
//! Tiles that plainly pass say all there is to say by themselves. Any other tile calls for figures and a cause, which
//! need the whole tensor, so the machine that has the first such tile reads all of it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::difference::{Comparison, Difference, Pass};
use super::sweep::{self, Job, Operands};
use super::tiling::Tiling;
use crate::fault::Result;
use crate::model::{Dims, Region};
use crate::progress::Progress;

/// The tiles `start..end`, of `of` in all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub start: u64,
    pub end: u64,
    pub of: u64,
    /// The shape of a tile, without which the numbers mean nothing on another machine.
    pub tile: Dims,
}

impl Stretch {
    pub fn all_of(comparison: &Comparison) -> Self {
        let tiling = Tiling::new(&comparison.operands());
        Self { start: 0, end: tiling.count(), of: tiling.count(), tile: tiling.tile(0).extent }
    }

    /// Whether `stretches`, in this order, hold every tile of one comparison.
    pub fn cover(stretches: &[&Self]) -> bool {
        let follows =
            |pair: &[&Self]| (pair[0].end, pair[0].of, &pair[0].tile) == (pair[1].start, pair[1].of, &pair[1].tile);
        stretches.first().is_some_and(|first| first.start == 0)
            && stretches.windows(2).all(follows)
            && stretches.last().is_some_and(|last| last.end == last.of)
    }
}

/// What came of one machine's stretch.
pub enum Reading {
    /// It plainly passes.
    OfStretch(Difference),
    OfWhole(Difference),
    /// The machine with an earlier stretch reads the whole.
    LeftToAnother,
}

pub(super) fn measure(comparison: &Comparison, stretch: &Stretch, progress: &Progress) -> Result<Reading> {
    if let Some(difference) = Watch::run(Pass::new(comparison, true), Some(stretch), stretch.end, progress)? {
        return Ok(Reading::OfStretch(difference));
    }
    let whole = Watch::run(Pass::new(comparison, false), None, stretch.start, progress)?;
    Ok(whole.map_or(Reading::LeftToAnother, Reading::OfWhole))
}

/// A pass that gives up if a tile before number `watched` calls for figures.
struct Watch<'a> {
    pass: Pass<'a>,
    stretch: Option<&'a Stretch>,
    tiling: Tiling,
    watched: u64,
    has_given_up: AtomicBool,
}

impl<'a> Watch<'a> {
    fn run(
        pass: Pass<'a>,
        stretch: Option<&'a Stretch>,
        watched: u64,
        progress: &Progress,
    ) -> Result<Option<Difference>> {
        let tiling = Tiling::new(&pass.operands());
        let jobs = [Self { pass, stretch, tiling, watched, has_given_up: AtomicBool::new(false) }];
        let total = sweep::run(&jobs, progress)?.pop().filter(|_| !jobs[0].has_given_up.load(Relaxed));
        Ok(total.map(|total| jobs[0].pass.conclude(total)))
    }
}

impl Job for Watch<'_> {
    type Total = Difference;

    fn operands(&self) -> Operands<'_> {
        self.pass.operands()
    }

    fn stretch(&self) -> Option<&Stretch> {
        self.stretch
    }

    fn visit(&self, tile: &Region, data: &[&[u8]], total: &mut Difference) {
        self.pass.visit(tile, data, total);
        // The total answers first, as it is at hand. A pass that skips nothing also counts errors that plainly pass.
        if total.calls_for_figures()
            && self.tiling.index_of(tile) < self.watched
            && self.pass.comparison.of_tile(data, true).calls_for_figures()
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
