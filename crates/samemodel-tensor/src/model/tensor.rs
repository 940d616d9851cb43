//! Defines the lazy tensor: a dtype, a shape and a way to read its elements.

mod arrange;
mod byte_ranges;
mod held;
mod pieces;

use std::sync::Arc;

pub use pieces::StandIn;
use samemodel_base::bytes::{Bytes, Prefetch};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use smallvec::SmallVec;

use super::{Dims, Dtype, Quantization, Region, Storage, View, checked_product, row_major_strides, scratch};

/// Elements that are computed on demand.
pub trait Compute: Send + Sync {
    /// Writes `region` to `out` in row-major order.
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()>;

    /// Adds to the prefetch the regions of other tensors that `read` needs. Without it, remote tensors are read more
    /// slowly.
    fn announce(&self, _region: &Region, _prefetch: &mut Prefetch) {}

    /// As [`Tensor::axes_by_cost`], where that may not be row-major.
    fn axes_by_cost(&self) -> Option<SmallVec<[usize; 4]>> {
        self.stand_in().map(|it| it.likely_axes.into())
    }

    /// The stored bits for each element, if [`Compute::held`] gives a tensor.
    fn held_bits(&self) -> Option<u64> {
        None
    }

    /// As [`Tensor::held`], with the stored tensors that `read` needs in memory. They are smaller than the elements.
    fn held(&self, _region: &Region) -> Result<Option<Box<dyn Compute>>> {
        Ok(None)
    }

    /// Whether it represents one view of a storage, so that the names that share it are tied.
    fn is_storage(&self) -> bool {
        false
    }

    /// Implemented by wrappers that compute nothing, and only defer reading a stored tensor's header.
    fn stand_in(&self) -> Option<StandIn<'_>> {
        None
    }
}

#[derive(Clone)]
enum Recipe {
    Stored(View),
    Derived(Arc<Derived>),
    /// Why the elements cannot be read.
    Unread(Arc<str>),
    /// A placeholder that was saved without values.
    Absent,
}

enum Derived {
    /// Axis `i` is the inner tensor's axis `axes[i]`.
    Permuted(Tensor, SmallVec<[usize; 4]>),
    /// The part of the inner tensor from this index on.
    Window(Tensor, Dims),
    /// Regions that cover the tensor exactly once.
    Pieces(Vec<(Region, Tensor)>),
    Flattened(Tensor),
    Computed(Box<dyn Compute>),
}

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    /// How the values are stored, when not as plain elements of `dtype`.
    pub encoding: Option<&'static str>,
    /// Set for a quantised tensor as stored. Rearranging it invalidates its error bounds, and so clears this.
    pub quantization: Option<Arc<Quantization>>,
    shape: Dims,
    recipe: Recipe,
}

impl Tensor {
    /// Checks that every element lies inside the storage, so that later arithmetic cannot overflow.
    pub fn stored(name: &str, dtype: Dtype, shape: Dims, view: View) -> Result<Self> {
        let (file, available) = (view.storage.bytes.name(), view.storage.bytes.len());
        Self::check_shape(file, name, dtype, &shape)?;
        let fits = || view.end(&shape, dtype).is_some_and(|end| end <= available);
        if view.strides.len() != shape.len() || !(shape.contains(&0) || fits()) {
            let detail = format!("{name} of shape {shape:?} does not fit in the {available} bytes stored for it");
            return Err(Fault::damaged(file, detail));
        }
        Ok(Self::new(dtype, shape, Recipe::Stored(view)))
    }

    /// Row-major and little-endian, from `offset` on.
    pub fn contiguous(name: &str, dtype: Dtype, shape: Dims, bytes: Bytes, offset: u64) -> Result<Self> {
        let view = View { storage: Storage::little_endian(bytes), offset, strides: row_major_strides(&shape) };
        Self::stored(name, dtype, shape, view)
    }

    /// A whole blob, as opaque bytes.
    pub fn of_bytes(bytes: &Bytes) -> Result<Self> {
        Self::contiguous("a record", Dtype::Bits8, [bytes.len()][..].into(), bytes.clone(), 0)
    }

    /// Call this before giving a shape from a file to any constructor but `stored` and `contiguous`.
    pub fn check_shape(file: &str, name: &str, dtype: Dtype, shape: &[u64]) -> Result<()> {
        limits::RANK.check(file, shape.len() as u64)?;
        match checked_product(shape) {
            Some(elements)
                if shape.iter().chain([&elements]).all(|&count| count < (1 << 60) / dtype.width() as u64) =>
            {
                Ok(())
            }
            _ => Err(Fault::damaged(file, format_args!("{name} has the impossible shape {shape:?}"))),
        }
    }

    pub fn computed(dtype: Dtype, shape: Dims, compute: impl Compute + 'static) -> Self {
        Self::derived(dtype, shape, Derived::Computed(Box::new(compute)))
    }

    /// The caller makes sure that `pieces` have this dtype and cover `shape` exactly once.
    pub fn of_pieces(dtype: Dtype, shape: Dims, pieces: Vec<(Region, Self)>) -> Self {
        Self::derived(dtype, shape, Derived::Pieces(pieces))
    }

    pub fn unread(reason: impl Into<Arc<str>>) -> Self {
        Self::new(Dtype::Bits8, Dims::new(), Recipe::Unread(reason.into()))
    }

    pub fn absent(dtype: Dtype, shape: Dims) -> Self {
        Self::new(dtype, shape, Recipe::Absent)
    }

    fn new(dtype: Dtype, shape: Dims, recipe: Recipe) -> Self {
        Self { dtype, encoding: None, quantization: None, shape, recipe }
    }

    fn derived(dtype: Dtype, shape: Dims, derived: Derived) -> Self {
        Self::new(dtype, shape, Recipe::Derived(Arc::new(derived)))
    }

    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn byte_len(&self) -> u64 {
        self.elements() * self.dtype.width() as u64
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.recipe, Recipe::Absent)
    }

    pub fn why_unread(&self) -> Option<&str> {
        match &self.recipe {
            Recipe::Unread(reason) => Some(reason),
            Recipe::Absent => Some("it is a meta tensor, saved without values"),
            _ => None,
        }
    }

    pub fn is_readable(&self) -> bool {
        self.why_unread().is_none()
    }

    /// Whether the two can be compared element by element.
    pub fn lines_up_with(&self, other: &Self) -> bool {
        self.is_readable()
            && other.is_readable()
            && self.shape == other.shape
            && self.dtype.is_comparable_with(other.dtype)
    }

    /// The bytes that a stored tensor views.
    pub fn storage(&self) -> Option<&Bytes> {
        match &self.recipe {
            Recipe::Stored(view) => Some(&view.storage.bytes),
            _ => None,
        }
    }

    /// Whether reading the tensor gives its storage's bytes, all of them and unchanged.
    pub fn is_all_of_its_storage(&self) -> bool {
        let Recipe::Stored(View { storage, strides, .. }) = &self.recipe else { return false };
        let is_as_stored = !storage.big_endian && !storage.negated && !storage.conjugated;
        is_as_stored && *strides == row_major_strides(&self.shape) && self.byte_len() == storage.bytes.len()
    }

    /// Equal exactly for tensors that are the same non-empty view of the same storage.
    pub fn identity(&self) -> Option<Dims> {
        let place = match &self.recipe {
            Recipe::Stored(view) => view.identity(&self.shape),
            Recipe::Derived(derived) if matches!(&**derived, Derived::Computed(it) if it.is_storage()) => {
                Dims::from_slice(&[Arc::as_ptr(derived).addr() as u64])
            }
            _ => return None,
        };
        let layout = self.shape.iter().copied().chain([self.dtype as u64]);
        (self.elements() > 0).then(|| place.into_iter().chain(layout).collect())
    }

    /// The axes from the cheapest to read along to the most expensive.
    pub fn axes_by_cost(&self) -> SmallVec<[usize; 4]> {
        let mut axes: SmallVec<[usize; 4]> = (0..self.shape.len()).rev().collect();
        match &self.recipe {
            Recipe::Stored(view) => axes.sort_by_key(|&axis| view.strides[axis].wrapping_sub(1)),
            Recipe::Derived(derived) => match &**derived {
                Derived::Permuted(inner, from) => {
                    let order = inner.axes_by_cost();
                    axes.sort_by_key(|&axis| order.iter().position(|&inner| inner == from[axis]));
                }
                Derived::Window(inner, _) => return inner.axes_by_cost(),
                Derived::Pieces(pieces) => return pieces.first().map_or(axes, |(_, piece)| piece.axes_by_cost()),
                Derived::Computed(compute) => return compute.axes_by_cost().unwrap_or(axes),
                Derived::Flattened(_) => {}
            },
            Recipe::Unread(_) | Recipe::Absent => {}
        }
        axes
    }

    /// Writes `region` to `out`, row-major and little-endian.
    pub fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        match &self.recipe {
            _ if out.is_empty() => Ok(()),
            Recipe::Stored(view) => view.read(self.dtype, region, out),
            Recipe::Derived(derived) => derived.read(self.dtype.width(), region, out),
            Recipe::Unread(_) | Recipe::Absent => {
                let reason = self.why_unread().unwrap_or_default();
                Err(Fault::error(Code::Unread, format!("A tensor that is needed cannot be read: {reason}.")))
            }
        }
    }

    /// Reads `region`, which the caller keeps small, into a reusable buffer.
    pub fn read_buffer(&self, region: &Region) -> Result<scratch::Buffer> {
        let mut buffer = scratch::buffer(region.elements() as usize * self.dtype.width());
        self.read(region, &mut buffer)?;
        Ok(buffer)
    }
}
