"""Lets transformers rearrange a model's tensors without copying them. Importing this imports torch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class Views(TorchFunctionMode):
    """While it is on, a split or transposed tensor stays a view, and each result remembers what it was made from."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._origins: Any = WeakIdKeyDictionary()
        for name, tensor in tensors.items():
            self._origins[tensor] = self.origins(tensor) | {name}

    def origins(self, tensor: torch.Tensor) -> frozenset[str]:
        return frozenset(self._origins.get(tensor, ()))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype) and not kwargs:
            func = torch.Tensor.reshape  # The caller may have counted on `contiguous`.
        result = func(*args, **(kwargs or {}))
        origins = frozenset().union(*map(self.origins, _tensors_in([args, list((kwargs or {}).values())])))
        for tensor in _tensors_in(result):
            self._origins[tensor] = self.origins(tensor) | origins
        return result


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member)
