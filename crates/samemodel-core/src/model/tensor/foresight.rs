//! What is known of a tensor's bytes before any is read.

use super::{Derived, Recipe, Tensor};
use crate::bytes::Wants;
use crate::model::{Region, unravel};

impl Tensor {
    /// Says which bytes a read of `region` will touch.
    pub fn announce(&self, region: &Region, wants: &mut Wants) {
        match &self.recipe {
            _ if region.elements() == 0 => {}
            Recipe::Stored(view) => view.announce(self.dtype, region, wants),
            Recipe::Derived(derived) => derived.announce(region, wants),
            Recipe::Unread(_) | Recipe::Absent => {}
        }
    }

    /// Whether its first element lies behind a network.
    pub fn is_remote(&self) -> bool {
        let mut wants = Wants::default();
        match self.storage() {
            Some(bytes) => bytes.announce(0..0, &mut wants),
            None => {
                let extent = self.shape.iter().map(|&length| length.min(1)).collect();
                self.announce(&Region { start: unravel(0, &self.shape), extent }, &mut wants);
            }
        }
        wants.is_remote()
    }

    /// Whether the two are the same view of files that have the same published SHA-256.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let (Recipe::Stored(ours), Recipe::Stored(theirs)) = (&self.recipe, &other.recipe) else { return false };
        ours.is_copy_of(theirs) && self.dtype == other.dtype && self.shape == other.shape
    }
}

impl Derived {
    fn announce(&self, region: &Region, wants: &mut Wants) {
        match self {
            Self::Computed(compute) => compute.announce(region, wants),
            Self::Window(inner, origin) => inner.announce(&region.moved_by(origin), wants),
            Self::Permuted(inner, axes) => inner.announce(&region.before_permuting(axes), wants),
            Self::Pieces(pieces) => {
                for (place, piece) in pieces {
                    if let Some(shared) = place.intersection(region) {
                        piece.announce(&shared.relative_to(&place.start), wants);
                    }
                }
            }
            Self::Flattened(inner) => {
                let (mut position, end) = (region.start[0], region.start[0] + region.extent[0]);
                while position < end {
                    let run = Region::run_at(&inner.shape, position, end - position);
                    inner.announce(&run, wants);
                    position += run.elements();
                }
            }
        }
    }
}
