"""Naming what happened to a tensor that differs."""

import torch

from kit import (
    PAIR,
    case,
    cast,
    differs,
    nudged,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
    without,
)


def zero_run(values):
    changed = values.clone()
    changed.view(-1)[100:230] = 0
    return changed


# How each cause comes about, for a matrix of 12 by 20.
FAULTS = {
    "zeroed": torch.zeros_like,
    "scaled": lambda values: values * 0.3,
    "shifted": lambda values: values + 1,
    "transposed": torch.t,
    "reordered": lambda values: values[torch.randperm(12)],
    "reshaped": lambda values: values.view(8, 30),
    "padded": lambda values: torch.cat([values, torch.randn(4, 20)]),
    "non-finite": lambda values: values.index_fill(0, torch.tensor(5), torch.inf),
    "drift": lambda values: values + 0.03 * torch.randn_like(values),
    "unrelated": torch.randn_like,
    "few-elements": lambda values: nudged(values, 77),
}


@case
def causes():
    """One tensor for each way that values go wrong."""
    state = {
        name: torch.randn(16, 16)
        for name in ["zeroed", "scaled", "shifted", "square", "unrelated", "drift", "few", "nan"]
    }
    state |= {name: torch.randn(10, 24) for name in ["transposed", "reordered", "padded", "reshaped", "truncated"]}
    few, nan = state["few"].clone(), state["nan"].clone()
    few[3, 4] += 2
    nan[5] = float("nan")
    export = {
        "zeroed": torch.zeros(16, 16),
        "scaled": state["scaled"] * 0.3,
        "shifted": state["shifted"] + 1,
        "square": state["square"].t(),
        "unrelated": torch.randn(16, 16),
        "few": few,
        "nan": nan,
        "drift": state["drift"] + 1e-3 * torch.randn(16, 16),
        "transposed": state["transposed"].t(),
        "reordered": state["reordered"][torch.randperm(10)],
        "reshaped": state["reshaped"].view(20, 12),
        "padded": torch.cat([state["padded"], torch.zeros(6, 24)]),
        "truncated": (state["truncated"].view(torch.int32) & -65536).view(torch.float32).bfloat16(),
    }
    save_pair(state, export)
    named = {"square": "transposed", "few": "few-elements", "nan": "non-finite", "truncated": "rounded-toward-zero"}
    yield step(PAIR, 1, "different", entries={name: differs(named.get(name, name)) for name in state})


@case
def swapped_layers():
    """Two layers changed places: never excused as a rename."""
    state = weights()
    save_pair(state, state | {"layers.0.weight": state["layers.1.weight"], "layers.1.weight": state["layers.0.weight"]})
    yield step(PAIR, 1, "different", entries={"layers.0.weight": differs("swapped")}, says=["layers.1.weight"])


@case
def causes_under_a_cast():
    """Each cause is still named when the export was rounded to a half type as well."""
    source = tensors(" ".join([*FAULTS, "run", "left", "right"]), (12, 20))
    export = {cause: fault(source[cause]) for cause, fault in FAULTS.items()}
    export |= {"run": zero_run(source["run"]), "left": source["right"], "right": source["left"]}
    causes = {cause: cause for cause in FAULTS} | {"run": "zeroed", "left": "swapped", "right": "swapped"}
    entries = {name: differs(cause) for name, cause in causes.items()}
    torch.save(source, "a.pt")
    for dtype in ("bfloat16", "float16"):
        save_st(cast(export, getattr(torch, dtype)), f"{dtype}.safetensors")
        yield step(f"compare a.pt {dtype}.safetensors --allow-cast", 1, "different", entries=entries)
    # Without the flag every element fails, so "a few" is no longer the whole truth.
    yield step("compare a.pt bfloat16.safetensors", 1, "different", entries=without(entries, "few-elements"))


@case
def causes_within_a_half_type():
    """Both sides are bf16, so a product or a sum carries bf16's own rounding."""
    source = cast(tensors(" ".join(FAULTS), (12, 20)), torch.bfloat16)
    save_pair(source, {cause: fault(source[cause]).bfloat16() for cause, fault in FAULTS.items()})
    yield step(PAIR, 1, "different", entries={cause: differs(cause) for cause in FAULTS})


@case
def particulars():
    """Findings give the factor, the constant, the zeroed range and the added rows."""
    values = torch.randn(12, 20)
    torch.save({"w": values}, "a.pt")
    exports = {
        "scaled": (values * 0.125, r"0\.125|1\.25e-0?1"),
        "shifted": (values + 2.5, r"2\.5"),
        "zeroed": (zero_run(values), r"\b100\b|\[5, 0\]"),
        "padded": (torch.cat([values, torch.zeros(7, 20)]), r"\b7\b"),
    }
    for cause, (export, particular) in exports.items():
        save_st({"w": export}, f"{cause}.safetensors")
        yield step(
            f"compare a.pt {cause}.safetensors", 1, "different", entries={"w": differs(cause)}, says=[particular]
        )


@case
def causes_are_proved():
    """With one more value changed, a cause is no longer true of the tensor and is not claimed."""
    exact = ("scaled", "shifted", "transposed", "reordered", "reshaped", "padded")
    source = tensors(" ".join([*exact, "swapped", "other", "rounded"]), (12, 20))
    export = {cause: FAULTS[cause](source[cause]) for cause in exact}
    export |= {"swapped": source["other"], "rounded": source["rounded"].bfloat16()}
    export = {name: nudged(value, 131) for name, value in export.items()}
    entries = {cause: differs() | {"never_cause": cause} for cause in export}
    save_pair(source, source | export)
    yield step(PAIR, 1, "different", entries=entries)


@case
def other_layouts():
    """A negated tensor, shuffled columns, interleaved rotary halves and a kernel with its channels last."""
    source = tensors("negated columns rotary", (16, 12)) | tensors("kernel", (4, 3, 2, 5))
    export = {
        "negated": -source["negated"],
        "columns": source["columns"][:, torch.randperm(12)],
        "rotary": source["rotary"].view(2, 2, 4, 12).transpose(1, 2).reshape(16, 12),
        "kernel": source["kernel"].permute(0, 2, 3, 1),
    }
    save_pair(source, export)
    causes = {"negated": "scaled", "columns": "reordered", "rotary": "reordered", "kernel": ["transposed", "reordered"]}
    yield step(PAIR, 1, "different", entries={name: differs(cause) for name, cause in causes.items()})


@case
def truncation_is_not_rounding():
    """Cutting the extra bits off is named, and --allow-cast does not accept it."""
    values = torch.randn(12, 20)
    nearest = values.half()
    toward_zero = torch.where(nearest.float().abs() > values.abs(), nearest.nextafter(torch.zeros(1).half()), nearest)
    save_pair({"w": values}, {"w": toward_zero})
    yield step(PAIR + " --allow-cast", 1, "different", entries={"w": differs("rounded-toward-zero")})


@case
def one_layer_copied_over_another():
    """A loop that exported layer 0 twice: only the second copy is at fault."""
    state = tensors("layers.0.weight layers.1.weight layers.2.weight", (6, 6))
    save_pair(state, state | {"layers.2.weight": state["layers.0.weight"]})
    entries = {"layers.2.weight": differs("swapped")}
    yield step(PAIR, 1, "different", counts={"different": 1}, entries=entries, says=["layers.0.weight"])
