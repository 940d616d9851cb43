//! Answers questions about a tensor's stored bytes without reading them: ranges to prefetch, location and copies.

use samemodel_base::bytes::Prefetch;

use super::{Derived, Recipe, Tensor};
use crate::model::{Region, unravel};

impl Tensor {
    /// Adds the bytes that a read of `region` will touch to `prefetch`.
    pub fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        match &self.recipe {
            _ if region.elements() == 0 => {}
            Recipe::Stored(view) => view.announce(self.dtype, region, prefetch),
            Recipe::Derived(derived) => derived.announce(region, prefetch),
            Recipe::Unread(_) | Recipe::Absent => {}
        }
    }

    /// Whether its first element is in remote storage.
    pub fn is_remote(&self) -> bool {
        self.first_element().is_remote()
    }

    /// Whether its first element is in a stream that cannot be entered in the middle.
    pub fn is_sequential(&self) -> bool {
        self.first_element().is_sequential
    }

    fn first_element(&self) -> Prefetch {
        let mut prefetch = Prefetch::default();
        match self.storage() {
            Some(bytes) => bytes.announce(0..0, &mut prefetch),
            None => {
                let extent = self.shape.iter().map(|&length| length.min(1)).collect();
                self.announce(&Region { start: unravel(0, &self.shape), extent }, &mut prefetch);
            }
        }
        prefetch
    }

    /// Whether the two are the same view of files that have the same published SHA-256.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let (Recipe::Stored(ours), Recipe::Stored(theirs)) = (&self.recipe, &other.recipe) else { return false };
        ours.is_copy_of(theirs) && self.dtype == other.dtype && self.shape == other.shape
    }
}

impl Derived {
    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        match self {
            Self::Computed(compute) => compute.announce(region, prefetch),
            Self::Window(inner, origin) => inner.announce(&region.moved_by(origin), prefetch),
            Self::Permuted(inner, axes) => inner.announce(&region.before_permuting(axes), prefetch),
            Self::Pieces(pieces) => {
                for (place, piece) in pieces {
                    if let Some(shared) = place.intersection(region) {
                        piece.announce(&shared.relative_to(&place.start), prefetch);
                    }
                }
            }
            Self::Flattened(inner) => {
                let (mut position, end) = (region.start[0], region.start[0] + region.extent[0]);
                while position < end {
                    let run = Region::run_at(&inner.shape, position, end - position);
                    inner.announce(&run, prefetch);
                    position += run.elements();
                }
            }
        }
    }
}
