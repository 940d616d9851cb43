//! Whole tensors in memory, as engines take and give them.

use samemodel_base::bytes::Memory;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Dtype, Region, Tensor};

pub fn tensor(dtype: Dtype, shape: &[u64], bytes: Vec<u8>) -> Result<Tensor> {
    Tensor::contiguous("a value", dtype, shape.into(), Memory::blob("an engine's memory", bytes), 0)
}

/// Row-major and little-endian.
pub fn bytes(name: &str, tensor: &Tensor) -> Result<Vec<u8>> {
    limits::INPUT_BYTES.check(name, tensor.byte_len())?;
    let mut bytes = vec![0; tensor.byte_len() as usize];
    tensor.read(&Region::whole(tensor.shape()), &mut bytes)?;
    Ok(bytes)
}

/// Each element as `convert` reads it from its `N` bytes.
pub fn decode<T, const N: usize>(bytes: &[u8], convert: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(convert).collect()
}

pub fn encode<T: Copy, const N: usize>(elements: &[T], convert: impl Fn(T) -> [u8; N]) -> Vec<u8> {
    elements.iter().copied().map(convert).collect::<Vec<_>>().into_flattened()
}
