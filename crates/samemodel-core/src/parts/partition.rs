//! Splits the plan into parts of equal byte size.

use samemodel_tensor::measure::{Share, Tolerance};

use super::Part;
use crate::judge::{self, Task};
use crate::pairing::Pair;

/// What a pair costs besides its values, as the bytes that could be read in that time.
const PAIR_OVERHEAD_BYTES: u128 = 1024;
/// A pair is split only if it exceeds this fraction of a share, which bounds the imbalance between shares.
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
            // The part that proposes rules needs the causes of these failures, which are visible from the headers
            // alone.
            if judge::fails_on_headers(pair) {
                return self.is_first().then(|| Task::whole(at));
            }
            let Some(comparison) =
                judge::comparison(pair, tolerance).filter(|_| weight > total / count / CUT_ABOVE_ONE_IN)
            else {
                return share.contains(&(start + weight / 2)).then(|| Task::whole(at));
            };
            let all = Share::all_of(&comparison);
            if all.of <= 1 {
                return share.contains(&(start + weight / 2)).then(|| Task::whole(at));
            }
            let tile_at =
                |byte: u128| (((byte.clamp(start, end) - start) * u128::from(all.of) + weight / 2) / weight) as u64;
            let share = Share { start: tile_at(share.start), end: tile_at(share.end), ..all.clone() };
            (share.start < share.end).then(|| Task { pair: at, share: (share != all).then(|| Box::new(share)) })
        };
        pairs.iter().enumerate().filter_map(task).collect()
    }
}
