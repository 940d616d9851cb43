//! NumPy arrays and scalars inside a pickle.

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Memory};
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Plain, Region, Tensor};

use super::rebuild::{Attempt, Obstacle, Rebuilder, known};
use crate::npy::ElementType;
use crate::pickle::{Node, Object};

impl Rebuilder<'_> {
    /// An array of numbers. One of objects or text is left to be walked as ordinary data.
    pub(super) fn numpy_array(&self, name: &str, object: Object) -> Attempt<Option<Tensor>> {
        let heap = self.heap;
        let (data, dtype, shape, is_fortran, axes) = match heap.call(object) {
            Some(("numpy._core.multiarray._reconstruct", _)) => {
                let state = known(heap.instance(object).and_then(|array| heap.sequence(array.state?)))?;
                let &[_version, shape, dtype, is_fortran, data] = state else { return known(None) };
                (data, dtype, shape, matches!(is_fortran, Object::Bool(true) | Object::Int(1)), None)
            }
            Some(("numpy._core.numeric._frombuffer", &[data, dtype, shape, order, ref axes @ ..])) => {
                (data, dtype, shape, heap.text(order) == Some("F"), axes.first().and_then(|&axes| heap.dims(axes)))
            }
            _ => return Ok(None),
        };
        let descriptor = known(self.descriptor(dtype))?;
        if descriptor.trim_start_matches(['<', '>', '|', '=']).starts_with(['O', 'U', 'S']) {
            return Ok(None);
        }
        let element = ElementType::parse(&descriptor);
        let element =
            element.ok_or_else(|| Obstacle::Unread(format!("its NumPy dtype {descriptor} is not supported")))?;
        let array = element.array(name, known(heap.dims(shape))?, is_fortran, known(self.raw(data)?)?, 0)?;
        let Some(axes) = axes else { return Ok(Some(array)) };
        known(axes.iter().copied().sorted().eq(0..array.shape().len() as u64).then_some(()))?;
        Ok(Some(array.permuted(&axes.iter().map(|&axis| axis as usize).collect_vec())))
    }

    pub(super) fn numpy_scalar(&self, name: &str, object: Object) -> Result<Option<Plain>> {
        let Some(("numpy._core.multiarray.scalar", &[dtype, data])) = self.heap.call(object) else { return Ok(None) };
        let element = self.descriptor(dtype).and_then(|descriptor| ElementType::parse(&descriptor));
        let Some((element, data)) = element.zip(self.raw(data)?) else { return Ok(None) };
        let scalar = element.array(name, Default::default(), false, data, 0)?;
        let bytes = scalar.read_buffer(&Region::whole(&[]))?;
        Ok(Some(match scalar.dtype {
            Dtype::Bool => Plain::Bool(bytes[0] != 0),
            dtype => Plain::Number(dtype.number(&bytes)),
        }))
    }

    /// Such as `<f4`.
    fn descriptor(&self, dtype: Object) -> Option<String> {
        let heap = self.heap;
        let ("numpy.dtype", &[code, ..]) = heap.call(dtype)? else { return None };
        let byte_order = heap.text(*heap.sequence(heap.instance(dtype)?.state?)?.get(1)?)?;
        Some(format!("{byte_order}{}", heap.text(code).or(heap.global(code))?))
    }

    /// Python 2 wrote an array's bytes as a string.
    fn raw(&self, data: Object) -> Result<Option<Bytes>> {
        match (self.heap.node(data), self.heap.text(data)) {
            (Some(Node::LongText(bytes)), _) => Ok(Some(bytes.clone())),
            (_, Some(text)) => Ok(Some(Memory::blob(self.file, text.into()))),
            _ => self.bytes(data),
        }
    }
}
