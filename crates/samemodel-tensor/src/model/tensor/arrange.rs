//! Lazily permutes, slices, flattens and concatenates tensors.

use std::sync::Arc;

use samemodel_base::fault::Result;
use smallvec::{SmallVec, smallvec};

use super::{Derived, Recipe, Tensor};
use crate::model::{Dims, Region, View, gather, row_major_strides};

impl Tensor {
    /// The same elements with a new shape and layout. A tensor without values stays without them.
    fn rearranged(
        &self,
        shape: Dims,
        stored: impl FnOnce(&View) -> Option<View>,
        derive: impl FnOnce(Self) -> Derived,
    ) -> Self {
        let view = if let Recipe::Stored(view) = &self.recipe { stored(view) } else { None };
        let recipe = match view {
            Some(view) => Recipe::Stored(view),
            None if self.is_readable() => Recipe::Derived(Arc::new(derive(self.clone()))),
            None => self.recipe.clone(),
        };
        Self { shape, recipe, quantization: None, ..*self }
    }

    /// Axis `i` of the result is axis `axes[i]` of this tensor.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        let pick = |dims: &[u64]| axes.iter().map(|&axis| dims[axis]).collect();
        let stored = |view: &View| Some(View { strides: pick(&view.strides), ..view.clone() });
        self.rearranged(pick(&self.shape), stored, |inner| Derived::Permuted(inner, axes.into()))
    }

    /// The last two axes exchanged; below two dimensions, the same tensor.
    pub fn transposed(&self) -> Self {
        let mut axes: SmallVec<[usize; 4]> = (0..self.shape.len()).collect();
        if let [.., rows, columns] = &mut axes[..] {
            std::mem::swap(rows, columns);
        }
        self.permuted(&axes)
    }

    /// `region` must lie inside the tensor.
    pub fn window(&self, region: &Region) -> Self {
        let stored = |view: &View| {
            let offset = if region.elements() == 0 { 0 } else { view.offset_of(&region.start, self.dtype) };
            Some(View { offset, ..view.clone() })
        };
        self.rearranged(region.extent.clone(), stored, |inner| Derived::Window(inner, region.start.clone()))
    }

    pub fn slice(&self, axis: usize, start: u64, length: u64) -> Self {
        let mut region = Region::whole(&self.shape);
        (region.start[axis], region.extent[axis]) = (start, length);
        self.window(&region)
    }

    pub fn flattened(&self) -> Self {
        let stored = |view: &View| {
            (view.strides == row_major_strides(&self.shape)).then(|| View { strides: smallvec![1], ..view.clone() })
        };
        self.rearranged(smallvec![self.elements()], stored, Derived::Flattened)
    }

    /// `None` unless the parts can be read and agree in dtype and in every other axis.
    pub fn concatenated(parts: &[Self], axis: usize) -> Option<Self> {
        let first = parts.first()?;
        let mut shape = first.shape.clone();
        *shape.get_mut(axis)? = 0;
        let mut pieces = Vec::new();
        for part in parts {
            let same_elsewhere =
                (0..shape.len()).all(|other| other == axis || part.shape.get(other) == shape.get(other));
            if part.dtype != first.dtype || part.shape.len() != shape.len() || !same_elsewhere || !part.is_readable() {
                return None;
            }
            let mut region = Region::whole(&part.shape);
            region.start[axis] = shape[axis];
            shape[axis] = shape[axis].checked_add(part.shape[axis])?;
            pieces.push((region, part.clone()));
        }
        Some(Self::of_pieces(first.dtype, shape, pieces))
    }
}

impl Derived {
    pub(super) fn read(&self, width: usize, region: &Region, mut out: &mut [u8]) -> Result<()> {
        let out_strides = row_major_strides(&region.extent);
        match self {
            Self::Computed(compute) => compute.read(region, out)?,
            Self::Window(inner, origin) => inner.read(&region.moved_by(origin), out)?,
            Self::Permuted(inner, axes) => {
                let wanted = region.before_permuting(axes);
                let strides = row_major_strides(&wanted.extent);
                let strides: Dims = axes.iter().map(|&from| strides[from]).collect();
                let data = inner.read_buffer(&wanted)?;
                gather::copy(&data, out, &gather::axes(&region.extent, &strides, &out_strides), width);
            }
            Self::Pieces(pieces) => {
                for (place, piece) in pieces {
                    let Some(shared) = place.intersection(region) else { continue };
                    let wanted = shared.relative_to(&place.start);
                    if shared == *region {
                        return piece.read(&wanted, out);
                    }
                    let corner = shared.relative_to(&region.start).position_in(&region.extent, 0) as usize;
                    let axes = gather::axes(&shared.extent, &row_major_strides(&shared.extent), &out_strides);
                    gather::copy(&piece.read_buffer(&wanted)?, &mut out[corner * width..], &axes, width);
                }
            }
            Self::Flattened(inner) => {
                let mut position = region.start[0];
                while !out.is_empty() {
                    let run = Region::run_at(&inner.shape, position, (out.len() / width) as u64);
                    let (filled, rest) = out.split_at_mut(run.elements() as usize * width);
                    inner.read(&run, filled)?;
                    (position, out) = (position + run.elements(), rest);
                }
            }
        }
        Ok(())
    }
}
