"""Makes a model round its values as a program of less precision would, while it still computes in its own."""

from __future__ import annotations

from typing import Any

import torch


def to_bits(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Keeps `bits` of the mantissa, and all of the range."""
    dropped = 23 - bits
    rounded = (values.float().contiguous().view(torch.int32) + (1 << dropped - 1)).bitwise_and_(-1 << dropped)
    return rounded.view(torch.float32).to(values.dtype)


def to_bytes(values: torch.Tensor, block: int) -> torch.Tensor:
    """Eight bits, with a scale for each block of the last axis, or one for all if `block` is 0."""
    if block == 0:
        step = (values.max().clamp(min=0) - values.min().clamp(max=0)).clamp(min=1e-30) / 255
        return (values / step).round() * step
    width = values.shape[-1]
    blocks = values.float().reshape(-1, next(size for size in (block, 32, width) if width % size == 0))
    step = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).reshape(values.shape).to(values.dtype)


def install(model: torch.nn.Module, value_bits: int, operand_bits: int, block: int | None) -> None:
    def is_float(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0

    def round_operand(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not inputs or not is_float(inputs[0]):
            return inputs
        return (to_bits(inputs[0], operand_bits) if block is None else to_bytes(inputs[0], block), *inputs[1:])

    def round_value(_: Any, __: Any, output: Any) -> Any:
        return to_bits(output, value_bits) if is_float(output) else output

    for module in model.modules():
        module.register_forward_hook(round_value)
        if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            module.register_forward_pre_hook(round_operand)
