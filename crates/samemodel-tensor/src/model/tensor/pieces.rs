//! Gives access to the stored chunks of a chunked tensor.

use samemodel_base::fault::Result;

use super::{Derived, Recipe, Tensor};
use crate::model::Region;

/// What is known of a tensor whose own header is read on first use.
pub struct StandIn<'a> {
    /// A guess at [`Tensor::axes_by_cost`], which never changes.
    pub likely_axes: &'a [usize],
    /// Set once an element has been read.
    pub stored: Option<&'a Tensor>,
}

impl Tensor {
    fn derivation(&self) -> Option<&Derived> {
        if let Recipe::Derived(derived) = &self.recipe { Some(derived) } else { None }
    }

    /// Tensors that together hold each element once. An unchunked tensor is its own only piece.
    pub fn pieces(&self) -> impl Iterator<Item = &Self> {
        let (whole, pieces) = match self.derivation() {
            Some(Derived::Pieces(pieces)) => (None, &pieces[..]),
            _ => (Some(self), &[][..]),
        };
        whole.into_iter().chain(pieces.iter().map(|(_, piece)| piece))
    }

    pub fn stand_in(&self) -> Option<StandIn<'_>> {
        if let Derived::Computed(compute) = self.derivation()? { compute.stand_in() } else { None }
    }

    /// The tensor that this one stands in for, if that is known by now, or else itself.
    pub fn resolved(&self) -> &Self {
        self.stand_in().and_then(|stand_in| stand_in.stored).unwrap_or(self)
    }

    /// Like `resolved`, but reads the header first if needed.
    pub fn resolve(&self) -> Result<&Self> {
        if self.stand_in().is_some_and(|stand_in| stand_in.stored.is_none()) {
            self.read_buffer(&Region::run_at(&self.shape, 0, 1))?;
        }
        Ok(self.resolved())
    }
}
