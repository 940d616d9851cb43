"""What a person reads: the text report of `compare`, and `inspect`."""

import torch

from kit import (
    PAIR,
    Net,
    case,
    cast,
    differs,
    nudged,
    save_pair,
    save_shards,
    save_st,
    step,
    tensors,
    write_json,
)

COLOUR = r"\x1b"


def layers(count):
    return tensors(" ".join(f"layers.{n}.q.weight" for n in range(count)), (2, 3))


@case
def layers_are_folded():
    """Thirty-two layers with one fault take one line, the verdict comes last, and a pipe gets no colour."""
    state = layers(32)
    save_pair(state, {name: value.t() for name, value in state.items()})
    prints = [r"layers\.\{0\.\.31\}\.q\.weight", "transposed", r"different[^\n]*\n$"]
    yield step(PAIR, 1, "different", prints=prints, never_prints=[r"layers\.17\.", COLOUR])


@case
def long_lists_are_cut():
    """The text leaves names out and says how to see them; the JSON has them all."""
    state = tensors()
    lost = tensors(" ".join(f"{a}{b}.weight" for a in "abcdefghij" for b in "klmnopqrst"), (1,))
    save_pair(state | lost, state)
    yield step(PAIR, 1, "different", counts={"missing": 100}, prints=[r"--\w+"], never_prints=[r"ft\.weight"])


@case
def control_characters_are_escaped():
    """A name cannot clear the screen, ring the bell, reverse the text or forge a line of the report."""
    name = "w\x1b[2J\x07\x9b\u202e\r\nforged"
    state = tensors() | {name: torch.randn(3)}
    save_pair(state, state | {name: nudged(state[name])})
    raw = [r"[\x1b\x07\x9b\r]", "\u202e", r"\nforged"]
    yield step(PAIR, 1, "different", entries={name: differs()}, prints=["forged"], never_prints=raw)
    yield step("inspect a.pt", 0, "sound", prints=["forged"], never_prints=raw)


@case
def inspect_lists_everything():
    """Every tensor and plain value of a checkpoint, by path."""
    torch.save({"model": Net().state_dict(), "epoch": 3}, "a.pt")
    yield step("inspect a.pt", 0, counts={"tensors": 11, "elements": 535})


@case
def inspect_folds_and_shows_ties():
    """The tree has folded layers, dtypes, ties and plain values."""
    state = cast(layers(12) | tensors("embed.weight", (7, 3)), torch.bfloat16)
    torch.save({"model": state | {"head.weight": state["embed.weight"]}, "note": "second run"}, "a.pt")
    prints = [r"\{0\.\.11\}", "bf16|bfloat16", r"\btie", "second run"]
    yield step("inspect a.pt", 0, "sound", counts={"tensors": 14}, prints=prints)


@case
def inspect_reads_headers_alone():
    """A folder of shards is listed whole, and its values are not judged."""
    save_shards(tensors() | {"nan.weight": torch.full((2,), torch.nan)}, "model", 2)
    yield step("inspect model", 0, "sound", counts={"tensors": 4, "elements": 38})
    yield step("inspect nowhere", 2, "error", says=["nowhere"])


@case
def a_pass_states_its_scope():
    """A pass says what it proved, and names each option that loosened it. A failure claims nothing."""
    state = tensors()
    save_pair(state, state)
    save_st(state | {"fc1.weight": nudged(state["fc1.weight"])}, "changed.safetensors")
    changed, proved = "compare a.pt changed.safetensors", "Proved: weights"
    yield step(PAIR, 0, "identical", prints=[proved, "Not checked: settings, outputs"], never_prints=["In force"])
    yield step(f"{changed} --atol 1.5", 0, "close", prints=[proved, r"In force: --atol 1\.5"])
    yield step(f"{changed} --ignore fc1.*", 0, "identical", prints=[proved, r"In force: --ignore fc1\.\*"])
    yield step(changed, 1, "different", never_prints=["Proved"], codes=["few-elements"])
    for folder in ("a", "b"):
        save_st(state, f"{folder}/model.safetensors")
        write_json(f"{folder}/config.json", {"width": 4})
    yield step("compare a b", 0, "identical", prints=["Proved: weights, settings"])
    yield step(
        "compare a b --weights-only",
        0,
        "identical",
        prints=[proved, "--weights-only"],
        never_prints=["Proved: weights, settings"],
    )
