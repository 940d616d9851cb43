"""Pairing by name: wrappers, prefixes, known spellings, and the options that rename or leave out."""

from pathlib import Path

import torch

from kit import (
    EXTRA,
    IGNORED,
    MISSING,
    PAIR,
    case,
    copy_of,
    equivalent,
    identical,
    prefixed,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
    without,
    write_json,
)


def renamed(state, names):
    """The same tensors, in order, under other names."""
    return dict(zip(names.split(), state.values(), strict=True))


@case
def extra_tensor():
    """The export holds a tensor that the source lacks."""
    state = weights()
    save_pair(state, state | {"pooler.weight": torch.randn(8, 8)})
    yield step(PAIR, 1, "different", entries={"pooler.weight": {"status": "extra"}})


@case
def wrappers_inside_names():
    """torch.compile and activation-checkpoint wrappers, nested and in mid-name."""
    state = weights()
    save_pair(
        {
            "module._orig_mod." + name.replace("layers.0.", "layers.0._checkpoint_wrapped_module."): value
            for name, value in state.items()
        },
        state,
    )
    yield step(PAIR, 0, "equivalent", counts={"compared": 11})


@case
def export_keeps_a_wrapper():
    """Equal values, but a loader will not find them: say so."""
    state = weights()
    save_pair(state, prefixed(state, "_orig_mod."))
    yield step(PAIR, 0, "equivalent", says=["_orig_mod"])
    yield step(PAIR + " --strict", 1, "equivalent", codes=["strict", "wrapper"])


@case
def wrappers_are_whole_parts():
    """FSDP's wrapper is dropped in mid-name; a part that merely contains `module` is not."""
    state = tensors("a._fsdp_wrapped_module.fc.weight b.fc.weight c.fc.weight")
    save_pair(state, renamed(state, "a.fc.weight b.fc.weight c.fc.weight"))
    save_st(renamed(state, "a.fc.weight b.submodule.fc.weight c.modules.fc.weight"), "lookalike.safetensors")
    yield step(PAIR + " --strict", 0, "equivalent", entries={"a.fc.weight": equivalent("prefix")})
    yield step("compare a.pt lookalike.safetensors", 1, "different", counts={"missing": 2, "extra": 2})


@case
def names_that_collapse():
    """Two names become one once the wrapper is dropped: neither tensor is lost."""
    state = tensors("fc.weight module.fc.weight")
    save_pair(state, without(state, "module.fc.weight"))
    save_st(state, "both.safetensors")
    yield step(PAIR, 1, "different", entries={"module.fc.weight": MISSING})
    yield step("compare b.safetensors a.pt", 1, "different", entries={"module.fc.weight": EXTRA})
    yield identical(2, "compare a.pt both.safetensors")


@case
def prefix_with_repeated_names():
    """Top-level names recur inside the blocks, as in ResNet; a name cut to its last part is no prefix change."""
    state = {
        f"{block}{name}.weight": torch.randn(4) for block in ("", "layer1.0.", "layer1.1.") for name in ("conv1", "bn1")
    }
    save_pair(state, prefixed(state, "model."))
    save_st(without(state, "bn1.weight") | {"weight": state["bn1.weight"]}, "c.safetensors")
    yield step(PAIR, 0, "equivalent", counts={"compared": 6})
    yield step(PAIR + " --require identical", 1, "equivalent", codes=["require"])
    yield step("compare a.pt c.safetensors", 1, "different", codes=["missing", "extra"])


@case
def prefix_of_several_parts():
    """A prefix of any length may come or go."""
    state = tensors()
    save_pair(prefixed(state, "base_model.model."), state)
    for line in (PAIR, "compare b.safetensors a.pt"):
        yield step(line, 0, "equivalent", entries=dict.fromkeys(state, equivalent("prefix")))


@case
def prefix_of_one_group():
    """The body loses its prefix and the head keeps its name, as between GPT-2's two classes."""
    state = tensors("transformer.wte.weight transformer.h.0.weight lm_head.weight")
    save_pair(state, renamed(state, "wte.weight h.0.weight lm_head.weight"))
    for line in (PAIR, "compare b.safetensors a.pt"):
        yield step(line, 0, "equivalent", counts={"identical": 1, "equivalent": 2})


@case
def prefix_traps():
    """A prefix is whole parts, and is added or removed, never exchanged for another."""
    state = tensors()
    save_pair(prefixed(state, "encoder."), prefixed(state, "decoder."))
    save_st(prefixed(state, "coder."), "part-of-a-word.safetensors")
    for export in ("b.safetensors", "part-of-a-word.safetensors"):
        yield step(f"compare a.pt {export}", 1, "different", counts={"missing": 3, "extra": 3})


@case
def each_tensor_pairs_once():
    """One exported group cannot stand for two of the source, though they share their inner names."""
    encoder, decoder = tensors("fc.weight norm.weight"), tensors("fc.weight out.weight")
    save_pair(
        prefixed(encoder, "enc.") | prefixed(decoder | {"fc.weight": encoder["fc.weight"].clone()}, "dec."),
        decoder | encoder,
    )
    yield step(PAIR, 1, "different", codes=["missing"])
    yield step("compare b.safetensors a.pt", 1, "different", codes=["extra"])


@case
def equal_names_come_first():
    """A prefix would make these values agree, but the names already pair."""
    state = tensors("fc.weight model.fc.weight")
    save_pair(state, renamed(state, "model.fc.weight fc.weight"))
    yield step(PAIR, 1, "different", counts={"different": 2})


@case
def well_known_renames():
    """LayerNorm gamma/beta, and the two spellings of weight_norm."""
    g, b, norm, direction = torch.randn(8), torch.randn(8), torch.rand(4, 1, 1), torch.randn(4, 2, 3)
    save_pair(
        {"LayerNorm.gamma": g, "LayerNorm.beta": b, "conv.weight_g": norm, "conv.weight_v": direction},
        {
            "LayerNorm.weight": g,
            "LayerNorm.bias": b,
            "conv.parametrizations.weight.original0": norm,
            "conv.parametrizations.weight.original1": direction,
        },
    )
    yield step(PAIR, 0, "equivalent", counts={"compared": 4})


@case
def spellings_still_compare_values():
    """A known spelling pairs under a prefix too, and does not excuse a swap."""
    state = tensors("bert.LayerNorm.gamma bert.LayerNorm.beta", (8,))
    save_pair(state, renamed(state, "LayerNorm.weight LayerNorm.bias"))
    save_st(renamed(state, "LayerNorm.bias LayerNorm.weight"), "swapped.safetensors")
    yield step(PAIR, 0, "equivalent", entries={"LayerNorm.weight": equivalent("prefix", "rename")})
    yield step("compare b.safetensors a.pt", 0, "equivalent")
    yield step("compare a.pt swapped.safetensors", 1, "different", counts={"different": 2})


@case
def renames_given():
    """Unrelated names pass only with a rule, as flags or as a JSON table."""
    state = weights()
    table = {name: name.replace("layers.", "blocks.") for name in state}
    save_pair(state, {table[name]: value for name, value in state.items()})
    write_json("names.json", table)
    yield step(PAIR, 1, "different", codes=["missing", "extra"])
    yield step(PAIR + " --rename layers.*=blocks.*", 0, "equivalent", counts={"compared": 11})
    yield step(PAIR + " --rules names.json", 0, "equivalent", counts={"compared": 11})


@case
def rename_flags():
    """Each star carries over, the flag repeats, and two tensors cannot take one name."""
    state = tensors("h.0.attn.w h.1.mlp.w final.w")
    save_pair(state, renamed(state, "blocks.0.attn.kernel blocks.1.mlp.kernel norm.w"))
    body = PAIR + " --rename h.*.*.w=blocks.*.*.kernel"
    yield step(body + " --rename final.w=norm.w", 0, "equivalent", entries=dict.fromkeys(state, equivalent("rename")))
    yield step(body, 1, "different", entries={"final.w": MISSING, "norm.w": EXTRA})
    yield step(body + " --rename final.w=blocks.0.attn.kernel", 2, "error", says=["blocks.0.attn.kernel"])
    yield step(PAIR + " --rename final.w", 2, "error", codes=["bad-rule"])


@case
def ignore_patterns():
    """A star spans dots, wrappers are optional, a name on both sides counts once, and a dead pattern warns."""
    state = tensors("fc.weight aux.0.head.weight aux.1.head.weight")
    save_pair(prefixed(state, "module."), state | tensors("aux.0.head.weight aux.1.head.weight"))
    for flags in ("aux.*", "*.head.weight", "aux.0.* --ignore aux.1.*"):
        yield step(f"{PAIR} --strict --ignore {flags}", 0, "equivalent", counts={"compared": 1, "ignored": 2})
    yield step(PAIR + " --ignore module.aux.*", 0, "equivalent", counts={"compared": 1})
    yield step(PAIR + " --ignore aux", 1, "different", counts={"different": 2})
    yield step(PAIR + " --ignore aux.* --ignore typo.*", 0, "equivalent", says=["typo"])
    yield step(
        PAIR + " --ignore aux.* --ignore typo.* --strict",
        1,
        "equivalent",
        passed=False,
        codes=["strict", "unused-pattern"],
    )


@case
def allow_missing_is_one_way():
    """--allow-missing excuses absence from the export, not an extra tensor."""
    state = tensors()
    save_pair(state, without(state, "fc3.weight"))
    yield step(PAIR + " --allow-missing fc3.*", 0, "identical", entries={"fc3.weight": IGNORED})
    yield step("compare b.safetensors a.pt --allow-missing fc3.*", 1, "different", entries={"fc3.weight": EXTRA})


@case
def no_empty_pass():
    """Comparing nothing never passes."""
    state = weights()
    save_pair(state, state)
    save_st({}, "empty.safetensors")
    Path("folder").mkdir()
    write_json("folder/config.json", {})
    yield step(PAIR + " --ignore *", [1, 2], codes=["nothing-compared"])
    yield step(f"compare empty.safetensors {copy_of('empty.safetensors')}", [1, 2], codes=["nothing-compared"])
    yield step("compare a.pt folder", [1, 2], codes=["no-weights"])
    yield step("compare a.pt nowhere.safetensors", 2, "error", says=["nowhere.safetensors"])
