"""Inputs like an example, at other batch sizes. They are the same on every run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ._calls import Call

if TYPE_CHECKING:
    import torch

BATCH_SIZES = (1, 2, 5)
#: A larger batch might not fit in memory.
LARGEST_LIMIT = 256


def batch_size(example: Call) -> int:
    """The length of the first axis of the first input that has one. Other inputs of that length are batched too."""
    size = next((len(tensor) for tensor in example.tensors().values() if tensor.ndim), 0)
    if size == 0:
        raise ValueError("The example has no batch to vary. Give it a first axis, or pass dynamic_batch=False.")
    return size


def is_batched(tensor: torch.Tensor, size: int) -> bool:
    return tensor.ndim > 0 and len(tensor) == size


def for_tracing(example: Call) -> Call:
    """torch.export takes a length of 1 for a constant, so one row is doubled."""
    import torch

    return (
        example.map(lambda it: torch.cat([it, it]) if is_batched(it, 1) else it)
        if batch_size(example) == 1
        else example
    )


def cases(example: Call, *, dynamic_batch: bool) -> dict[str, Call]:
    import torch

    if dynamic_batch:
        return batches(example, BATCH_SIZES)
    generator = torch.Generator().manual_seed(0)
    return {f"seed={seed}": example.map(partial(_like, generator=generator)) for seed in range(len(BATCH_SIZES))}


def batches(example: Call, sizes: Iterable[int]) -> dict[str, Call]:
    import torch

    generator, size = torch.Generator().manual_seed(0), batch_size(example)

    def resized(tensor: torch.Tensor, rows: int) -> torch.Tensor:
        return _like(tensor[torch.arange(rows) % size], generator) if is_batched(tensor, size) else tensor

    return {f"batch={rows}": example.map(partial(resized, rows=rows)) for rows in sizes}


def along(module: torch.nn.Module, example: Call, axes: Sequence[Mapping[int, str]]) -> dict[str, Call]:
    """Cases at other sizes of each named axis, where the module can run them. `axes` has an entry for each tensor."""
    import torch

    generator, found = torch.Generator().manual_seed(0), {}
    sizes = {
        name: it.shape[axis]
        for it, own in zip(example.tensors().values(), axes, strict=True)
        for axis, name in own.items()
    }

    def resized(tensor: torch.Tensor, name: str, old: int, new: int, each: Iterator[Mapping[int, str]]) -> torch.Tensor:
        # Unnamed axes of one length are most often one axis, as in `{"ids": [0, 1], "mask": [0, 1]}`.
        for axis, own in next(each).items():
            if own == name or (tensor.shape[axis] == old and own.endswith(f"_{axis}") and name.endswith(f"_{axis}")):
                tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) * tensor.shape[axis] // new)
        return _like(tensor, generator)

    for name, size in sizes.items():
        for new in sorted({size // 2, size + 1, 2 * size} - {0}):
            call = example.map(partial(resized, name=name, old=size, new=new, each=iter(axes)))
            # A model may have no position for a longer input, or need sizes that its strides divide.
            with suppress(RuntimeError, IndexError, ValueError, AssertionError):
                call.outputs(module)
                found[f"{name}={new}"] = call
    return found


def _like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """New values of the same kind, since a module may accept only some: positive numbers, ids, a mask."""
    import torch

    values = tensor.detach().cpu()
    if tensor.ndim == 0 or tensor.numel() == 0 or tensor.is_complex():
        return tensor
    if not tensor.is_floating_point():
        # Masks, lengths and positions have a structure that a shuffle would break. Ids have none.
        if values.ndim < 2 or len(torch.unique(values)) <= 2 or bool((values[..., 1:] >= values[..., :-1]).all()):
            return tensor
        return values.flatten()[torch.randint(values.numel(), values.shape, generator=generator)].to(tensor.device)
    values = values.double()
    if not values.isfinite().all():
        return tensor
    low, high = values.min(), values.max()
    uniform, normal = (draw(values.shape, generator=generator, device="cpu") for draw in (torch.rand, torch.randn))
    if low == high:
        fresh = uniform + 0.5 if low > 0 else normal
    else:
        fresh = low + uniform * (high - low) if low >= 0 else values.mean() + normal * values.std()
    return fresh.to(tensor)
