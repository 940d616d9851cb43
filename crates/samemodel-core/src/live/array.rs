//! Reads tensors whose data another program holds in memory.

use std::sync::Arc;

use samemodel_base::bytes::Blob;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats::dtype_names::dtype_named;
use samemodel_tensor::model::{Compute, Region, Storage, Tensor, View};

/// Bytes in this process, from a tensor's first element to its last.
pub trait Memory: Send + Sync {
    /// The number of bytes.
    fn size(&self) -> u64;

    /// Fills `out` from `offset` on. The range lies within [`Memory::size`].
    fn copy_to(&self, offset: u64, out: &mut [u8]);
}

/// Elements that must be copied on request, such as those on another device.
pub trait Fetch: Send + Sync {
    /// Writes one region to `out`, row-major and little-endian, or says why it cannot.
    fn fetch(&self, start: &[u64], extent: &[u64], out: &mut [u8]) -> std::result::Result<(), String>;
}

/// Where a tensor's elements are.
pub enum Elements {
    /// They are read in place.
    InPlace {
        /// What the tensor views.
        memory: Box<dyn Memory>,
        /// In elements.
        strides: Vec<u64>,
        /// The byte order.
        big_endian: bool,
    },
    /// They are fetched one region at a time.
    Fetched(Box<dyn Fetch>),
    /// They cannot be read, for this reason.
    Unread(String),
}

/// One tensor of a live model.
pub struct Array {
    /// As PyTorch and NumPy name it, such as `bfloat16`.
    pub dtype: String,
    /// Its length along each axis.
    pub shape: Vec<u64>,
    /// Its values.
    pub elements: Elements,
}

impl Array {
    pub(super) fn into_tensor(self, owner: &str) -> Result<Tensor> {
        let (shape, owner) = (self.shape.into(), owner.to_owned());
        match (self.elements, dtype_named(&format!("torch.{}", self.dtype))) {
            (Elements::Unread(reason), _) => Ok(Tensor::unread(reason)),
            (_, None) => Ok(Tensor::unread(format!("its dtype {} is not supported", self.dtype))),
            (Elements::InPlace { memory, strides, big_endian }, Some(dtype)) => {
                let storage = Storage { big_endian, ..Storage::little_endian(Arc::new(Borrowed { owner, memory })) };
                Tensor::stored("a tensor", dtype, shape, View { storage, offset: 0, strides: strides.into() })
            }
            (Elements::Fetched(source), Some(dtype)) => {
                Tensor::check_shape(&owner, "a tensor", dtype, &shape)?;
                Ok(Tensor::computed(dtype, shape, Fetched { owner, source }))
            }
        }
    }
}

struct Borrowed {
    owner: String,
    memory: Box<dyn Memory>,
}

impl Blob for Borrowed {
    fn name(&self) -> &str {
        &self.owner
    }

    fn len(&self) -> u64 {
        self.memory.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        self.memory.copy_to(offset, buffer);
        Ok(())
    }
}

struct Fetched {
    owner: String,
    source: Box<dyn Fetch>,
}

impl Compute for Fetched {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let refusal =
            |why| Fault::error(Code::Unread, format!("A tensor of {} cannot be copied to the CPU: {why}", self.owner));
        self.source.fetch(&region.start, &region.extent, out).map_err(refusal)
    }

    fn is_storage(&self) -> bool {
        true
    }
}
