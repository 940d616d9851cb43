//! Whether chunks cover their tensor exactly once.

use std::collections::BTreeMap;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Dims, Dtype, Region, Tensor};

use super::contradiction;

pub fn check_inside(file: &str, name: &str, shape: &[u64], Region { start, extent }: &Region) -> Result<()> {
    let fits = |axis: usize| start[axis].checked_add(extent[axis]).is_some_and(|end| end <= shape[axis]);
    if start.len() == shape.len() && extent.len() == shape.len() && (0..shape.len()).all(fits) {
        return Ok(());
    }
    Err(contradiction(file, format_args!("the chunk {extent:?} at {start:?} lies outside {name} of shape {shape:?}")))
}

/// `pieces` are inside `shape`, and none is empty.
pub fn assemble(folder: &str, name: &str, dtype: Dtype, shape: &Dims, pieces: Vec<(Region, Tensor)>) -> Result<Tensor> {
    let places = || pieces.iter().map(|(place, _)| place);
    let cuts = places().map(|place| inner_ends(shape, place).count()).max().unwrap_or(0);
    limits::SHARDED_AXES.check(folder, cuts as u64)?;
    match first_flaw(shape, places()) {
        None => Ok(Tensor::of_pieces(dtype, shape.clone(), pieces)),
        Some((index, 0)) => Err(Fault::broken(
            Code::Chunks,
            format!(
                "{folder} has a gap: no chunk holds {name} at {index:?}. A rank's share was lost or never saved; \
                 copy or save the checkpoint again."
            ),
        )),
        Some((index, count)) => {
            Err(contradiction(folder, format_args!("{count} chunks of {name} overlap at {index:?}")))
        }
    }
}

/// The axes along which `place` ends before the tensor does.
fn inner_ends<'a>(shape: &'a [u64], place: &'a Region) -> impl Iterator<Item = usize> + 'a {
    (0..shape.len()).filter(|&axis| place.start[axis] + place.extent[axis] < shape[axis])
}

/// The first index that is not covered exactly once, and how often it is.
///
/// A box is a sum of "everything from this corner on", with alternating signs. Boxes tile the shape exactly when all
/// corners cancel but the origin, so no two boxes need be compared.
fn first_flaw<'a>(shape: &[u64], places: impl Iterator<Item = &'a Region>) -> Option<(Dims, i64)> {
    if shape.contains(&0) {
        return None;
    }
    let mut surplus = BTreeMap::from([(Region::whole(shape).start, -1)]);
    for place in places {
        for axes in inner_ends(shape, place).powerset() {
            let mut corner = place.start.clone();
            axes.iter().for_each(|&axis| corner[axis] += place.extent[axis]);
            *surplus.entry(corner).or_insert(0) += if axes.len() % 2 == 0 { 1 } else { -1 };
        }
    }
    surplus.into_iter().find(|(_, surplus)| *surplus != 0).map(|(index, surplus)| (index, 1 + surplus))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use samemodel_tensor::model::unravel;

    const SHAPE: [u64; 3] = [2, 3, 2];

    fn place() -> impl Strategy<Value = Region> {
        SHAPE.map(|length| prop_oneof![Just((0, length)), (0..length, 1..=length)]).prop_map(|spans| Region {
            start: spans.iter().map(|(start, _)| *start).collect(),
            extent: spans.iter().zip(SHAPE).map(|(&(start, extent), length)| extent.min(length - start)).collect(),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]
        #[test]
        fn the_flaw_is_the_one_that_counting_finds(mut places in prop::collection::vec(place(), 0..4), fills: bool) {
            let cells = || (0..12).map(|at| Region { start: unravel(at, &SHAPE), extent: [1; 3][..].into() });
            let count = |places: &[Region], cell: &Region| places.iter().filter(|it| it.overlaps(cell)).count() as i64;
            places.extend(cells().filter(|cell| fills && count(&places, cell) == 0).collect_vec());
            let counted = cells().map(|cell| (cell.start.clone(), count(&places, &cell))).find(|(_, it)| *it != 1);
            prop_assert_eq!(first_flaw(&SHAPE, places.iter()), counted);
        }
    }
}
