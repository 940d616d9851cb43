//! PyTorch's `_rebuild_…` functions, as descriptions of tensors.

use std::cell::RefCell;

use foldhash::HashMap;
use samemodel_base::bytes::{Bytes, Memory};
use samemodel_base::fault::{Fault, Result};
use samemodel_tensor::model::{Dims, Dtype, Groups, Scaled, SparseLayout, Storage, Tensor, View, densified};
use smallvec::smallvec;

use super::legacy;
use super::storage::{StorageId, Storages};
use crate::dtype_names::dtype_named;
use crate::pickle::{Heap, Node, Object};

/// Parameters wrap subclasses, which wrap sparse tensors, which wrap plain ones; no real chain is longer.
const MOST_WRAPPING: u32 = 8;

/// Why a call did not become a tensor.
pub enum Obstacle {
    /// This one tensor is reported as `unread`.
    Unread(String),
    Fault(Fault),
}

impl From<Fault> for Obstacle {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

pub type Attempt<T> = std::result::Result<T, Obstacle>;

pub fn known<T>(part: Option<T>) -> Attempt<T> {
    part.ok_or_else(|| Obstacle::Unread("it is stored in a form that is not known".into()))
}

pub struct Rebuilder<'a> {
    pub file: &'a str,
    pub heap: &'a Heap,
    storages: &'a Storages<'a>,
    /// Bytes objects by their node, so that two uses of one are seen to be tied.
    blobs: RefCell<HashMap<u32, Bytes>>,
    embedded: RefCell<HashMap<u32, Typed>>,
}

#[derive(Clone)]
struct Typed {
    storage: Storage,
    dtype: Dtype,
    /// In bytes.
    start: u64,
}

impl<'a> Rebuilder<'a> {
    pub fn new(file: &'a str, heap: &'a Heap, storages: &'a Storages<'a>) -> Self {
        Self { file, heap, storages, blobs: RefCell::default(), embedded: RefCell::default() }
    }

    /// The tensor that `object` stands for, if it stands for one.
    pub fn tensor(&self, name: &str, object: Object) -> Result<Option<Tensor>> {
        match self.attempt(name, object, 0) {
            Ok(tensor) => Ok(tensor),
            Err(Obstacle::Unread(reason)) => Ok(Some(Tensor::unread(reason))),
            Err(Obstacle::Fault(fault)) => Err(fault),
        }
    }

    /// The Python attributes that were saved with a tensor.
    pub fn attributes(&self, object: Object) -> Option<Object> {
        match self.heap.call(object)? {
            ("torch._utils._rebuild_parameter_with_state", &[.., state])
            | ("torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2", &[.., state]) => Some(state),
            _ => None,
        }
    }

    pub fn bytes(&self, object: Object) -> Result<Option<Bytes>> {
        let Object::Node(node) = object else { return Ok(None) };
        if let Some(bytes) = self.blobs.borrow().get(&node) {
            return Ok(Some(bytes.clone()));
        }
        let bytes = self.heap.bytes(self.file, object)?;
        self.blobs.borrow_mut().extend(bytes.clone().map(|bytes| (node, bytes)));
        Ok(bytes)
    }

    fn attempt(&self, name: &str, object: Object, depth: u32) -> Attempt<Option<Tensor>> {
        if let (Storages::Live(tensors), Some(Node::Persistent(id))) = (self.storages, self.heap.node(object)) {
            return known(self.heap.count(*id).and_then(|at| tensors.get(at as usize)).cloned()).map(Some);
        }
        if let Some(Typed { storage, dtype, start }) = self.storage(name, object)? {
            let elements = storage.bytes.len().saturating_sub(start) / dtype.width() as u64;
            let view = View { storage, offset: start, strides: smallvec![1] };
            return Ok(Some(Tensor::stored(name, dtype, smallvec![elements], view)?));
        }
        let Some((function, arguments)) = self.heap.call(object) else { return Ok(None) };
        let Some(kind) = rebuild_kind(function) else { return self.numpy_array(name, object) };
        // Such a step could replace the data, and PyTorch never writes one.
        known(
            self.heap
                .instance(object)
                .filter(|it| it.state.is_none() && it.entries.is_empty() && it.appended.is_empty()),
        )?;
        self.rebuild(name, kind, arguments, depth).map(Some)
    }

    fn inner(&self, name: &str, object: Object, depth: u32) -> Attempt<Tensor> {
        known((depth < MOST_WRAPPING).then_some(()))?;
        known(self.attempt(name, object, depth + 1)?)
    }

    fn rebuild(&self, name: &str, kind: &str, arguments: &[Object], depth: u32) -> Attempt<Tensor> {
        let heap = self.heap;
        match (kind, arguments) {
            ("tensor", [_, _, _, _]) => self.strided(name, arguments, None, None),
            ("tensor_v2", [_, _, _, _, _, _, flags @ ..]) => self.strided(name, arguments, None, flags.first()),
            ("tensor_v3", [_, _, _, _, _, _, dtype, flags @ ..]) => {
                self.strided(name, arguments, Some(self.dtype(*dtype)?), flags.first())
            }
            ("parameter" | "parameter_v2" | "parameter_with_state", [data, ..]) => self.inner(name, *data, depth),
            ("from_type" | "from_type_v2", &[function, _class, arguments, _state]) if depth < MOST_WRAPPING => {
                let kind = known(heap.global(function).and_then(rebuild_kind))?;
                self.rebuild(name, kind, known(heap.sequence(arguments))?, depth + 1)
            }
            ("device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor", &[data, dtype, ..]) => {
                let (tensor, dtype) = (self.inner(name, data, depth)?, self.dtype(dtype)?);
                tensor.cast(dtype).ok_or_else(|| Obstacle::Unread(format!("loading would cast it to {dtype}")))
            }
            ("meta_tensor_no_storage", &[dtype, shape, ..]) => {
                let (dtype, shape) = (self.dtype(dtype)?, known(heap.dims(shape))?);
                Tensor::check_shape(self.file, name, dtype, &shape)?;
                Ok(Tensor::absent(dtype, shape))
            }
            ("qtensor", [_, _, _, _, scheme, ..]) => {
                self.quantized(name, self.strided(name, arguments, None, None)?, known(heap.sequence(*scheme))?, depth)
            }
            ("sparse_tensor", &[layout, parts]) => self.sparse(name, layout, known(heap.sequence(parts))?, depth),
            ("wrapper_subclass", &[class, ..]) => {
                let class = heap.global(class).unwrap_or("unknown");
                Err(Obstacle::Unread(format!("only the code of its class, {class}, can work out its values")))
            }
            _ => Err(Obstacle::Unread(format!("PyTorch's {} encoding is not supported", kind.replace('_', " ")))),
        }
    }

    fn dtype(&self, object: Object) -> Attempt<Dtype> {
        let name = known(self.heap.global(object))?;
        dtype_named(name).ok_or_else(|| Obstacle::Unread(format!("its dtype {name} is not supported")))
    }

    /// `arguments` start with the storage, the offset, the shape and the strides.
    fn strided(
        &self,
        name: &str,
        arguments: &[Object],
        dtype: Option<Dtype>,
        flags: Option<&Object>,
    ) -> Attempt<Tensor> {
        let heap = self.heap;
        let Typed { mut storage, dtype: stored_dtype, start } = known(self.storage(name, arguments[0])?)?;
        let dtype = dtype.unwrap_or(stored_dtype);
        if let Some(flags) = flags.and_then(|&flags| heap.mapping(flags)) {
            let is_set = |flag| heap.field(&flags, flag) == Some(Object::Bool(true));
            (storage.negated, storage.conjugated) = (is_set("neg"), is_set("conj"));
        }
        let (Some(first), Some(shape), Some(strides)) =
            (heap.count(arguments[1]), heap.dims(arguments[2]), heap.dims(arguments[3]))
        else {
            return Err(
                Fault::damaged(self.file, format_args!("{name} has an impossible offset, shape or stride")).into()
            );
        };
        let offset = first.saturating_mul(dtype.width() as u64).saturating_add(start);
        Ok(Tensor::stored(name, dtype, shape, View { storage, offset, strides })?)
    }

    fn storage(&self, name: &str, object: Object) -> Attempt<Option<Typed>> {
        if let Some(Node::Persistent(id)) = self.heap.node(object) {
            return StorageId::parse(self.heap, *id).map(|id| self.resolve(name, &id, self.storages)).transpose();
        }
        // Plain `pickle.dump` puts each storage in a legacy file of its own.
        let (Some(("torch.storage._load_from_bytes", &[data])), Object::Node(node)) = (self.heap.call(object), object)
        else {
            return Ok(None);
        };
        if let Some(typed) = self.embedded.borrow().get(&node) {
            return Ok(Some(typed.clone()));
        }
        let contents = legacy::read(&known(self.bytes(data)?)?)?;
        let id = known(contents.heap.persistent_ids().find_map(|id| StorageId::parse(&contents.heap, id)))?;
        let typed = self.resolve(name, &id, &contents.storages)?;
        self.embedded.borrow_mut().insert(node, typed.clone());
        Ok(Some(typed))
    }

    fn resolve(&self, name: &str, id: &StorageId, storages: &Storages) -> Attempt<Typed> {
        let (key, needed) = (id.key, id.byte_len());
        let damaged =
            |detail: &str| Fault::damaged(self.file, format_args!("the storage {key}, which holds {name}, {detail}"));
        let storage = storages.get(key).ok_or_else(|| damaged("is missing"))?;
        let dtype =
            id.dtype().ok_or_else(|| Obstacle::Unread(format!("its storage type {} is not supported", id.class)))?;
        if storage.bytes.len() < needed {
            return Err(damaged(&format!("is truncated to {} of {needed} bytes", storage.bytes.len())).into());
        }
        Ok(Typed { storage, dtype, start: id.first.saturating_mul(dtype.width() as u64) })
    }

    fn quantized(&self, name: &str, integers: Tensor, scheme: &[Object], depth: u32) -> Attempt<Tensor> {
        let dequantized = |scales, zeros, axis: Option<usize>| {
            let (groups, is_axis) = (Groups::along(integers.shape(), axis), axis < Some(integers.shape().len()));
            Scaled { codes: integers.clone(), scales, zeros: Some(zeros), groups }.into_tensor().filter(|_| is_axis)
        };
        let tensor = match (scheme.first().and_then(|&kind| self.heap.global(kind)), scheme) {
            (Some("torch.per_tensor_affine"), &[_, Object::Float(scale), zero]) => {
                // PyTorch multiplies by a single scale in f32.
                let scale = self.numbers(name, &[Object::Float((scale as f32).into())])?;
                dequantized(scale, self.numbers(name, &[zero])?, None)
            }
            (
                Some("torch.per_channel_affine" | "torch.per_channel_affine_float_qparams"),
                &[_, scales, zeros, axis],
            ) => {
                let vector = |object| match self.heap.sequence(object) {
                    Some(list) => self.numbers(name, list),
                    None => self.inner(name, object, depth),
                };
                dequantized(vector(scales)?, vector(zeros)?, Some(known(self.heap.count(axis))? as usize))
            }
            _ => None,
        };
        known(tensor)
    }

    fn numbers(&self, name: &str, list: &[Object]) -> Attempt<Tensor> {
        let bytes = |object: &Object| match *object {
            Object::Int(value) => Some((value as f64).to_le_bytes()),
            Object::Float(value) => Some(value.to_le_bytes()),
            _ => None,
        };
        let data: Vec<_> = known(list.iter().map(bytes).collect())?;
        let blob = Memory::blob(self.file, data.into_flattened());
        Ok(Tensor::contiguous(name, Dtype::F64, smallvec![list.len() as u64], blob, 0)?)
    }

    fn sparse(&self, name: &str, layout: Object, parts: &[Object], depth: u32) -> Attempt<Tensor> {
        let heap = self.heap;
        let spelling = heap.global(layout).or_else(|| heap.text(*heap.call(layout)?.1.first()?));
        let part = |object| self.inner(name, object, depth);
        let (layout, values, shape) = match (known(spelling)?, parts) {
            ("torch.sparse_coo", &[indices, values, shape, ..]) => {
                (SparseLayout::Coordinates(part(indices)?), values, shape)
            }
            (
                kind @ ("torch.sparse_csr" | "torch.sparse_csc" | "torch.sparse_bsr" | "torch.sparse_bsc"),
                &[starts, others, values, shape],
            ) => {
                let (by_column, blocked) = (kind.ends_with('c'), kind.contains("_bs"));
                (
                    SparseLayout::Compressed { starts: part(starts)?, others: part(others)?, by_column, blocked },
                    values,
                    shape,
                )
            }
            _ => return known(None),
        };
        let (values, shape): (_, Dims) = (part(values)?, known(heap.dims(shape))?);
        Tensor::check_shape(self.file, name, values.dtype, &shape)?;
        densified(format!("{name} in {}", self.file), layout, values, shape)
            .map_err(|reason| Obstacle::Unread(reason.into()))
    }
}

fn rebuild_kind(function: &str) -> Option<&str> {
    ["torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.tensor._rebuild_"]
        .iter()
        .find_map(|prefix| function.strip_prefix(prefix))
}
