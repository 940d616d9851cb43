"""--allow-cast accepts the source rounded to nearest even, and nothing else."""

import numpy as np
import torch

from kit import (
    PAIR,
    case,
    cast,
    differs,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
)

NAMES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
NARROW = {name: getattr(torch, name) for name in NAMES}


def neighbours(dtype):
    """Adjacent values of a narrow type, in f32: from zero through the subnormals, around one, and at the top."""
    bits = torch.arange(2 ** (8 * dtype.itemsize - 1)).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    values = bits.view(dtype).float()
    values = values[values.isfinite()]
    landmarks = torch.tensor([0, torch.finfo(dtype).smallest_normal, 1, values[-1]])
    near = torch.searchsorted(values, landmarks)[:, None] + torch.arange(-3, 3)
    places = near.clamp(0, len(values) - 2).unique()
    return values[places], values[places + 1]


def probes(dtype):
    """Each tie and the f32 on either side of it, with both signs; and the neighbour that each does not round to."""
    low, high = neighbours(dtype)
    ties = low + (high - low) / 2
    values = torch.stack([ties.nextafter(low), ties, ties.nextafter(high)])
    wrong = torch.where(values.to(dtype).float() == low, high, low)
    return torch.cat([values, -values]), torch.cat([wrong, -wrong]).to(dtype)


@case
def narrowed():
    """--allow-cast accepts exactly the correctly rounded value, and not its neighbour."""
    state = weights()
    torch.save(state, "a.pt")
    for name in ("bfloat16", "float16", "float8_e4m3fn"):
        save_st(cast(state, getattr(torch, name)), f"{name}.safetensors")
        yield step(f"compare a.pt {name}.safetensors", 1, "different", entries={"out.weight": differs("rounded")})
        yield step(f"compare a.pt {name}.safetensors --allow-cast", 0, "close")
    off = cast(state, torch.bfloat16)
    off["out.weight"].view(torch.int16)[2, 3] += 1
    save_st(off)
    yield step(PAIR + " --allow-cast", 1, "different", counts={"different": 1})


@case
def ties_and_subnormals():
    """From f32 and f64 to each narrow type: every right neighbour passes, and every wrong one fails."""
    source, wrong = {}, {}
    for name, dtype in NARROW.items():
        source[name], wrong[name] = probes(dtype)
    save_st(source, "f32.safetensors")
    save_st(cast(source, torch.float64), "f64.safetensors")
    save_st({name: value.to(NARROW[name]) for name, value in source.items()}, "right.safetensors")
    save_st(wrong, "wrong.safetensors")
    all_wrong = {name: differs(mismatched=value.numel()) for name, value in source.items()}
    for wide in ("f32", "f64"):
        line = f"compare {wide}.safetensors {{}}.safetensors"
        yield step(line.format("right"), 1, "different", entries=dict.fromkeys(source, differs("rounded")))
        yield step(line.format("right") + " --allow-cast", 0, "close", counts={"close": len(source)})
        yield step(line.format("wrong") + " --allow-cast", 1, "different", entries=all_wrong)


@case
def rounded_once_from_f64():
    """An f64 just past a tie of f16 or f32 rounds away from it, as NumPy has it. Through f32 it would not."""
    source, right = {}, {}
    for dtype in (np.float16, np.float32):
        spacing, smallest = float(np.finfo(dtype).eps), float(np.finfo(dtype).smallest_subnormal)
        ties = np.concatenate([1 + spacing * (np.arange(4) + 0.5), smallest * (np.arange(4) + 0.5)])
        values = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, 2)])
        source[dtype.__name__], right[dtype.__name__] = torch.from_numpy(values), torch.from_numpy(values.astype(dtype))
    save_pair(source, right)
    save_st(right | {"float32": right["float32"].nextafter(torch.tensor(2.0))}, "wrong.safetensors")
    yield step(PAIR + " --allow-cast", 0, "close")
    entries = {"float32": differs(mismatched=24)}
    yield step("compare a.pt wrong.safetensors --allow-cast", 1, "different", entries=entries)


@case
def between_half_types():
    """bf16 to f16 loses range, and f16 to bf16 loses precision."""
    source = {"to-f16": (torch.randn(40) * 1e-6).bfloat16(), "to-bf16": torch.randn(40).half()}
    save_pair(source, {"to-f16": source["to-f16"].half(), "to-bf16": source["to-bf16"].bfloat16()})
    yield step(PAIR, 1, "different", entries=dict.fromkeys(source, differs("rounded")), prints=["--allow-cast"])
    yield step(PAIR + " --allow-cast", 0, "close", counts={"close": 2})
    yield step(PAIR + " --allow-cast --require equivalent", 1, "close", passed=False, codes=["require"])


@case
def overflow_is_not_rounding():
    """A finite value that became infinite in f16 fails even with --allow-cast."""
    state = {"w": torch.tensor([0.5, 1e30, -2.0])}
    save_pair(state, cast(state, torch.float16))
    yield step(PAIR + " --allow-cast", 1, "different", entries={"w": differs("overflow")})


@case
def edge_of_overflow():
    """Just short of the last tie rounds to the largest value. Past it nothing passes: no infinity, NaN or clamp."""
    short, past, largest, special = {}, {}, {}, {}
    for name, dtype in NARROW.items():
        low, high = (values[-1:] for values in neighbours(dtype))
        tie = high + (high - low) / 2
        short[name], past[name] = tie.nextafter(high), tie.nextafter(torch.tensor(torch.inf))
        largest[name] = high.to(dtype)
        assert short[name].to(dtype).float() == high
        special[name] = torch.tensor([torch.nan if "fn" in name else torch.inf]).to(dtype)
    save_st(largest, "largest.safetensors")
    save_st(special, "special.safetensors")
    causes = {name: differs(["overflow", "non-finite"] if "fn" in name else "overflow") for name in NARROW}
    for wide, dtype in {"f32": torch.float32, "f64": torch.float64}.items():
        save_st(cast(short, dtype), f"short-{wide}.safetensors")
        save_st(cast(past, dtype), f"past-{wide}.safetensors")
        line = f"compare {{}}-{wide}.safetensors {{}}.safetensors --allow-cast"
        yield step(line.format("short", "largest"), 0, "close")
        yield step(line.format("past", "largest"), 1, "different", counts={"different": len(NARROW)})
        yield step(line.format("past", "special"), 1, "different", entries=causes)


@case
def masks_survive_a_cast():
    """Infinity and NaN that the source already held are no overflow."""
    state = {"mask": torch.tensor([0.1, -torch.inf, torch.inf, torch.nan])}
    save_pair(state, cast(state, torch.float16))
    yield step(PAIR + " --allow-cast", 0, "close")


@case
def rounded_and_widened_again():
    """--allow-cast is for another dtype: f32 that went through bf16 and back is still different."""
    state = tensors()
    save_pair(state, cast(cast(state, torch.bfloat16), torch.float32))
    yield step(PAIR + " --allow-cast", 1, "different", counts={"different": 3})
