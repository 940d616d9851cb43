//! Which pairs are whose: the plan's bytes are laid in a line and cut into equal lengths.

use super::Part;
use crate::judge::{self, Task};
use crate::measure::{Stretch, Tolerance};
use crate::pairing::Pair;

/// What a pair costs besides its values, as the bytes that could be read in that time.
const PAIR_OVERHEAD_BYTES: u128 = 1024;
/// A pair is cut only if it is more than this fraction of a share, so shares differ by no more than that.
const CUT_ABOVE_ONE_IN: u128 = 32;

impl Part {
    /// This part's tasks, in the order of the plan.
    pub fn tasks(self, pairs: &[Pair], tolerance: Tolerance) -> Vec<Task> {
        if self == Self::ONLY {
            return (0..pairs.len()).map(Task::whole).collect();
        }
        let weight = |pair: &Pair| {
            let compared = judge::comparison(pair, tolerance).filter(|it| !it.actual.is_copy_of(it.expected));
            let bytes = compared.map_or(0, |it| it.expected.byte_len() + it.actual.byte_len());
            u128::from(bytes) + PAIR_OVERHEAD_BYTES
        };
        let (total, count) = (pairs.iter().map(weight).sum::<u128>(), u128::from(self.count));
        let share = total * u128::from(self.number - 1) / count..total * u128::from(self.number) / count;
        let mut end = 0;
        let task = |(at, pair): (usize, &Pair)| {
            let (start, weight) = (end, weight(pair));
            end += weight;
            // The part that proposes rules needs the causes of these, and the headers alone call it to do so.
            if judge::fails_on_headers(pair) {
                return self.is_first().then(|| Task::whole(at));
            }
            let Some(comparison) =
                judge::comparison(pair, tolerance).filter(|_| weight > total / count / CUT_ABOVE_ONE_IN)
            else {
                return share.contains(&(start + weight / 2)).then(|| Task::whole(at));
            };
            let all = Stretch::all_of(&comparison);
            if all.of <= 1 {
                return share.contains(&(start + weight / 2)).then(|| Task::whole(at));
            }
            let tile_at =
                |byte: u128| (((byte.clamp(start, end) - start) * u128::from(all.of) + weight / 2) / weight) as u64;
            let stretch = Stretch { start: tile_at(share.start), end: tile_at(share.end), ..all.clone() };
            (stretch.start < stretch.end)
                .then(|| Task { pair: at, stretch: (stretch != all).then(|| Box::new(stretch)) })
        };
        pairs.iter().enumerate().filter_map(task).collect()
    }
}
