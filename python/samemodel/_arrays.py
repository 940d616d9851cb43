"""Where the elements of a torch tensor or a NumPy array are, without copying them."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ._extras import is_instance

if TYPE_CHECKING:
    import numpy
    import torch

    from ._native import _Array

_NO_VALUES = "it is on the meta device and has no values, so load the weights first"


def describe(value: Any) -> tuple[Hashable, _Array] | None:
    """A key that only the same view of the same storage shares, and how to read it.

    None for what is best pickled as `torch.save` would: other objects, and tensors that are stored in parts.
    """
    if is_instance(value, "torch", "Tensor"):
        return _of_torch(value)
    if is_instance(value, "numpy", "ndarray") and not is_instance(value, "numpy.ma", "MaskedArray"):
        return None if value.dtype.kind in "OUS" else _of_numpy(value)
    return None


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _of_numpy(array: numpy.ndarray[Any, Any]) -> tuple[Hashable, _Array]:
    dtype, shape, width = array.dtype, array.shape, array.itemsize
    address = array.__array_interface__["data"][0]
    key = (address, dtype, shape, array.strides)
    if width == 0 or any(stride < 0 or stride % width for stride in array.strides):
        return key, (dtype.name, shape, partial(_fetch_numpy, array))
    strides = [stride // width for stride in array.strides]
    return key, (dtype.name, shape, strides, dtype.byteorder == ">", address, _span(shape, strides) * width, array)


def _fetch_numpy(array: numpy.ndarray[Any, Any], start: list[int], extent: list[int]) -> bytes:
    box = tuple(slice(first, first + length) for first, length in zip(start, extent, strict=True))
    return bytes(array[box].astype(array.dtype.newbyteorder("<")).tobytes())


def _of_torch(tensor: torch.Tensor) -> tuple[Hashable, _Array] | None:
    import torch

    if torch.nn.parameter.is_lazy(tensor):
        return id(tensor), "it belongs to a lazy module that has not run yet"
    if tensor.is_meta:
        return id(tensor), _NO_VALUES
    if tensor.is_nested:
        return id(tensor), "nested tensors are not supported"
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        return id(tensor), "it is a DTensor, of which this process holds one part, so gather the full state dict first"
    if tensor.is_quantized or (tensor.layout != torch.strided and not tensor.is_mkldnn):
        return None

    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if (storage := _storage_of(tensor)) is None:
        return id(tensor), (dtype, shape, partial(_fetch_torch, tensor))
    strides, width = tensor.stride(), tensor.element_size()
    start, size = int(tensor.storage_offset()) * width, _span(shape, strides) * width
    if size > 0 and start + size > storage.nbytes():
        return id(tensor), "its storage has been freed, as FSDP does between steps"
    address, is_lazy_view = storage.data_ptr() + start, (tensor.is_neg(), tensor.is_conj())
    key = (tensor.device, address, dtype, shape, strides, is_lazy_view)
    if not tensor.is_cpu or any(is_lazy_view):
        return key, (dtype, shape, partial(_fetch_torch, tensor))
    return key, (dtype, shape, strides, False, address, size, storage)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None where only the tensor's own code knows its values: a wrapper subclass, or a device without addresses."""
    import torch

    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() or storage.nbytes() == 0 else None
    except RuntimeError:
        return None


def _fetch_torch(tensor: torch.Tensor, start: list[int], extent: list[int]) -> bytes:
    import torch

    part = tensor.detach().to_dense() if tensor.is_mkldnn else tensor.detach()
    for axis, (first, length) in enumerate(zip(start, extent, strict=True)):
        if length < tensor.shape[axis]:
            part = part.narrow(axis, first, length)
    part = part.cpu()
    if type(part).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{type(tensor).__name__} does not turn into a plain tensor. Dequantize or unwrap it first.")
    # Only a tensor made here is known to be plain memory.
    plain = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)
