"""Every dtype, and when two dtypes hold the same values."""

import ml_dtypes
import numpy as np
import torch

from kit import (
    PAIR,
    case,
    cast,
    copy_of,
    differs,
    equivalent,
    identical,
    nudged,
    save_pair,
    save_st,
    step,
    weights,
)

FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")


def every_byte(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def count_unequal(left, right):
    return int((~torch.isclose(left, right, rtol=0, atol=0, equal_nan=True)).sum())


def against_widening(narrow):
    """Each tensor equals PyTorch's f32 of it, in both directions, and not that f32 moved along by one."""
    wide = cast(narrow, torch.float32)
    moved = {name: value.roll(1) for name, value in wide.items()}
    save_pair(narrow, wide)
    save_st(moved, "moved.safetensors")
    yield step(PAIR, 0, "equivalent", entries=dict.fromkeys(narrow, equivalent("cast")))
    yield step("compare b.safetensors a.pt", 0, "equivalent", counts={"equivalent": len(narrow)})
    entries = {name: differs(mismatched=count_unequal(wide[name], moved[name])) for name in narrow}
    yield step("compare a.pt moved.safetensors", 1, "different", entries=entries)


@case
def every_dtype():
    """One tensor of each dtype that both formats hold, and a scalar."""
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
    ]
    state = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in names} | {"scalar": torch.tensor(2.5)}
    save_pair(state, state)
    yield identical(17)


@case
def float8_patterns():
    """All 256 bit patterns of each 8-bit float."""
    state = {name: every_byte(getattr(torch, f"float8_{name}")) for name in FLOAT8}
    yield from against_widening(state)
    save_st(state, "narrow.safetensors")
    yield identical(len(state), "compare a.pt narrow.safetensors")


@case
def float8_e5m3_patterns():
    """All 256 bit patterns of the unsigned 8-bit float, which safetensors cannot hold."""
    yield from against_widening({"e5m3fnu": every_byte(torch.float8_e5m3fnu)})


@case
def float16_patterns():
    """Every sign and exponent of f16 and bf16, with subnormals, infinities and NaN."""
    bits = (torch.arange(-32768, 32768, 128)[:, None] + torch.tensor([0, 127])).flatten().short()
    yield from against_widening({"f16": bits.clone().view(torch.float16), "bf16": bits.view(torch.bfloat16)})


@case
def float4():
    """PyTorch packs two values into an element, low half first; safetensors counts them singly."""
    packed = every_byte(torch.uint8).view(16, 16)
    halves = torch.stack([packed & 15, packed >> 4], -1).view(16, 32)
    wide = torch.from_numpy(halves.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    state = {"w": packed.view(torch.float4_e2m1fn_x2)}
    save_pair(state, state)
    save_st({"w": wide}, "wide.safetensors")
    save_st({"w": nudged(packed, 17).view(torch.float4_e2m1fn_x2)}, "changed.safetensors")
    yield identical(1)
    yield step("compare b.safetensors wide.safetensors", 0, "equivalent")
    yield step("compare a.pt changed.safetensors", 1, "different", entries={"w": differs(mismatched=1)})


@case
def complex_widths():
    """Complex numbers widen as their parts do, and the imaginary part counts."""
    parts = torch.randint(-100, 100, (5, 2)) / 8
    values = torch.view_as_complex(parts)
    for name, dtype in {"c32": torch.complex32, "bc32": torch.bcomplex32, "c128": torch.complex128}.items():
        torch.save({"z": values.to(dtype)}, f"{name}.pt")
        yield identical(1, f"compare {name}.pt {copy_of(f'{name}.pt')}")
        yield step(f"compare {name}.pt b.safetensors", 0, "equivalent", entries={"z": equivalent("cast")})
        entries = {"z": differs(mismatched=1, first_index=[3])}
        yield step(f"compare {name}.pt imaginary.safetensors", 1, "different", entries=entries)
    save_st({"z": values})
    save_st({"z": torch.view_as_complex(nudged(parts, 7))}, "imaginary.safetensors")
    save_st({"z": values.real}, "real.safetensors")
    yield step("compare b.safetensors real.safetensors --allow-cast", 1, "different", codes=["different"])


@case
def opaque_bits():
    """The dtypes that give their bits no meaning are compared as bits."""
    names = ("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2")
    data = torch.arange(4, dtype=torch.uint8)
    for file, values in {"a": data, "same": data, "changed": nudged(data)}.items():
        torch.save({name: values.clone().view(getattr(torch, name)) for name in names}, f"{file}.pt")
    yield identical(len(names), "compare a.pt same.pt")
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": len(names)})


@case
def negative_zero():
    """-0 is the same number as 0, but not the same bits."""
    dtypes = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "complex64")
    source, export = ({n: torch.tensor([1, zero]).to(getattr(torch, n)) for n in dtypes} for zero in (0.0, -0.0))
    save_pair(source, export)
    yield step(PAIR, 0, "equivalent", counts={"equivalent": len(dtypes)})
    yield step(PAIR + " --require identical", 1, "equivalent", passed=False, codes=["require"])


@case
def widened():
    """bf16 to f32 is lossless; a change too small for bf16 to hold still counts."""
    state = cast(weights(), torch.bfloat16)
    wide = cast(state, torch.float32)
    save_pair(state, wide)
    wide["out.weight"] *= 1 + 2**-12
    save_st(wide, "c.safetensors")
    yield step(PAIR, 0, "equivalent")
    yield step("compare a.pt c.safetensors --allow-cast", 1, "different", entries={"out.weight": differs()})


@case
def large_integers():
    """Integers are compared as integers: no rounding through floats, no tolerance."""
    save_pair({"ids": torch.tensor([2**62 + 1, 5])}, {"ids": torch.tensor([2**62, 5])})
    yield step(PAIR + " --rtol 1e-5", 1, "different", entries={"ids": differs(mismatched=1)})


@case
def integers_in_other_dtypes():
    """Another width, a bool or a float that holds the same values loses nothing."""
    values = torch.tensor([0, 1, 100])
    export = {name: values.to(getattr(torch, name)) for name in ("uint8", "int32", "uint64", "bfloat16", "float64")}
    source = dict.fromkeys(export, values)
    source |= {"negative": -values, "mask": values > 0, "large": torch.tensor([2**62, -(2**63)])}
    export |= {"negative": (-values).char(), "mask": (values > 0).byte(), "large": source["large"].float()}
    save_pair({name: value.clone() for name, value in source.items()}, export)
    for line in (PAIR, "compare b.safetensors a.pt"):
        yield step(line, 0, "equivalent", entries=dict.fromkeys(source, equivalent("cast")))


@case
def integers_that_do_not_fit():
    """Wrapping, truncating or rounding an integer fails, whatever is allowed for floats."""
    conversions = {
        "wrapped": (torch.tensor([1, 2**32 + 5]), torch.int32),
        "sign": (torch.tensor([1, -1], dtype=torch.int8), torch.uint8),
        "sign64": (torch.tensor([1, -1]), torch.uint64),
        "past-f32": (torch.tensor([1, 2**24 + 1]), torch.float32),
        "past-f64": (torch.tensor([1, 2**53 + 1]), torch.float64),
        "largest": (torch.tensor([1, 2**63 - 1]), torch.float64),
        "fraction": (torch.tensor([1, 2.5]), torch.int64),
        "truth": (torch.tensor([1, 2]), torch.bool),
    }
    save_pair({n: v for n, (v, _) in conversions.items()}, {n: v.to(dtype) for n, (v, dtype) in conversions.items()})
    entries = dict.fromkeys(conversions, differs(mismatched=1, first_index=[1]))
    for flags in ("", "--allow-cast", "--rtol 1e-3"):
        yield step(f"{PAIR} {flags}", 1, "different", entries=entries)


@case
def same_bits_other_dtype():
    """Equal bytes under another dtype are other numbers."""
    source = {"half": torch.randn(6).half(), "word": torch.randn(6), "byte": torch.randn(6).to(torch.float8_e4m3fn)}
    dtypes = {"half": torch.bfloat16, "word": torch.int32, "byte": torch.float8_e4m3fnuz}
    save_pair(source, {name: value.view(dtypes[name]) for name, value in source.items()})
    yield step(PAIR + " --allow-cast", 1, "different", counts={"different": 3})
