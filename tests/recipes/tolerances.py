"""Tolerances, and the figures given for a tensor that differs."""

import numpy as np
import torch

from kit import (
    PAIR,
    case,
    differs,
    identical,
    nudged,
    save_deflated,
    save_pair,
    step,
    tensors,
)


def tensors_of(**values):
    return {name: torch.tensor([value]) for name, value in values.items()}


def numpy_stats(source, export, rtol=0.0, atol=0.0):
    source, export = source.double().numpy(), export.double().numpy()
    gap = np.abs(export - source)
    failing = ~np.isclose(export, source, rtol=rtol, atol=atol)
    return {
        "mismatched": int(failing.sum()),
        "first_index": np.argwhere(failing)[0].tolist(),
        "max_abs": gap.max(),
        "mean_abs": gap.mean(),
        "max_rel": (gap / np.abs(source)).max(),
        "cosine": np.vdot(source, export) / np.linalg.norm(source) / np.linalg.norm(export),
    }


@case
def one_bit():
    """The lowest bit of the last element; exact by default, accepted under a tolerance."""
    state = {"w": torch.randn(37, 129)}
    other = state["w"].clone()
    other.view(torch.int32)[-1, -1] ^= 1
    save_pair(state, {"w": other})
    gap = (state["w"].double() - other.double()).abs()
    yield step(
        PAIR,
        1,
        "different",
        entries={
            "w": differs(mismatched=1, first_index=[36, 128], max_abs=gap.max().item(), mean_abs=gap.mean().item())
        },
    )
    yield step(PAIR + " --rtol 1e-5 --atol 1e-5", 0, "close")


@case
def tolerance_formula():
    """|export - source| <= atol + rtol * |source|: the terms add, and the source is the reference."""
    save_pair({"w": torch.tensor([1.0])}, {"w": torch.tensor([2.0])})
    yield step(PAIR + " --rtol 0.625 --atol 0.5", 0, "close")
    yield step(PAIR + " --rtol 0.75", 1, "different", codes=["few-elements"])


@case
def each_tolerance_alone():
    """The tolerance left out is 0, and the bound itself passes."""
    save_pair(tensors_of(large=1024.0, zero=0.0), tensors_of(large=1025.0, zero=0.125))
    yield step(PAIR + " --atol 0.125", 1, "different", entries={"large": differs(), "zero": {"status": "close"}})
    yield step(PAIR + f" --rtol {2**-10}", 1, "different", entries={"large": {"status": "close"}, "zero": differs()})
    yield step(PAIR + " --atol 1", 0, "close")
    yield step(PAIR + " --atol 0.99999999", 1, "different", codes=["few-elements"])
    yield step(PAIR, 1, "different", prints=["--atol|--rtol"])


@case
def tolerance_is_not_needed():
    """A tolerance does not weaken the verdict of equal tensors, and a senseless one is a wrong call."""
    state = tensors()
    save_pair(state, state)
    yield identical(3, PAIR + " --atol 1 --allow-cast --strict --require identical")
    for flag in ("--atol=-1", "--rtol=nan", "--atol=much", "--require=close", "--no-such-flag"):
        yield step(f"{PAIR} {flag}", 2, "error", codes=["usage"])


@case
def nan_never_hides():
    """A NaN or an infinity on one side fails under any tolerance."""
    state = {"nan": torch.randn(70), "inf": torch.full((3,), float("inf"))}
    other = {name: value.clone() for name, value in state.items()}
    other["nan"][33] = float("nan")
    other["inf"][1] = 1.0
    save_pair(state, other)
    yield step(
        PAIR + " --rtol 1 --atol 1000",
        1,
        "different",
        entries={"nan": differs(mismatched=1), "inf": differs(mismatched=1)},
    )


@case
def nan_on_both_sides():
    """A faithful copy of NaN and infinity is identical."""
    state = {"mask": torch.tensor([0.0, float("-inf"), float("nan")])}
    save_pair(state, state)
    yield identical(1)


@case
def infinities_must_match():
    """An infinite source makes the relative bound infinite, which must excuse nothing."""
    source = tensors_of(sign=torch.inf, finite=torch.inf, nan=torch.inf, healed=torch.nan, overflowed=3e38)
    export = tensors_of(sign=-torch.inf, finite=3e38, nan=torch.nan, healed=0.0, overflowed=torch.inf)
    save_pair(source, export)
    yield step(PAIR + " --rtol 10 --atol 1e30", 1, "different", counts={"different": len(source)})


@case
def matching_nan_beside_a_small_change():
    """NaN and infinity on both sides neither fail nor hide the change next to them."""
    values = torch.tensor([torch.nan, -torch.inf, 1.0, 2.0])
    save_pair({"w": values}, {"w": nudged(values, 3)})
    yield step(PAIR + " --atol 1", 0, "close")
    yield step(PAIR + " --atol 0.5", 1, "different", entries={"w": differs(mismatched=1, first_index=[3])})


@case
def shapes_do_not_broadcast():
    """Equal values in another shape are different."""
    save_pair(
        {"a": torch.ones(4, 3), "b": torch.arange(6.0).view(2, 3)},
        {"a": torch.ones(1, 3), "b": torch.arange(6.0).view(3, 2)},
    )
    yield step(PAIR, 1, "different", entries={"a": differs(), "b": differs()})


@case
def figures():
    """Every figure agrees with NumPy's, for several pairs of dtypes, with and without a tolerance."""
    dtypes = {
        "f32": (torch.float32, torch.float32),
        "f64": (torch.float64, torch.float64),
        "bf16": (torch.bfloat16, torch.bfloat16),
        "f16": (torch.float16, torch.float16),
        "f32-bf16": (torch.float32, torch.bfloat16),
        "f16-f64": (torch.float16, torch.float64),
    }
    source, export = {}, {}
    for name, (source_dtype, export_dtype) in dtypes.items():
        source[name] = torch.randn(3, 5, 7).to(source_dtype)
        export[name] = (source[name] + torch.randn(3, 5, 7) * (torch.rand(3, 5, 7) < 0.3)).to(export_dtype)
    save_pair(source, export)
    for rtol, atol in ((0, 0), (0.25, 0.5)):
        entries = {name: differs(**numpy_stats(source[name], export[name], rtol, atol)) for name in source}
        yield step(PAIR + (f" --rtol {rtol} --atol {atol}" if rtol else ""), 1, "different", entries=entries)


@case
def figures_at_the_extremes():
    """Integers, and f32 values whose squares or differences f32 cannot hold."""
    values, others = torch.rand(2, 40) + 1
    source = {"ints": (values * 100).long(), "huge": values * 1e38, "tiny": values * 1e-30}
    export = {"ints": (others * 100).long(), "huge": others * -1.5e38, "tiny": others * 1e-30}
    save_pair(source, export)
    yield step(
        PAIR, 1, "different", entries={name: differs(**numpy_stats(source[name], export[name])) for name in source}
    )


@case
def figures_over_many_chunks():
    """Partial results merge into NumPy's figures for the whole tensor."""
    places = torch.arange(400 * 700).view(400, 700)
    source = (places % 13 + 1).float()
    export = source + (places % 7 - 3) * (places > 150_000)
    save_deflated({"w": source}, "a.pt")
    save_deflated({"w": export}, "b.pt")
    yield step("compare a.pt b.pt", 1, "different", entries={"w": differs(**numpy_stats(source, export))})
