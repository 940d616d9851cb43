"""Holds samemodel to a tiny model of every type that the installed transformers can shrink.

python tests/census/census.py target/release/samemodel [TYPE...]
"""

import json
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import model_types, tiny

WEIGHTS = "model.safetensors"
#: The types on which some verdict is known to be wrong. docs/loaders.md says why.
LEFT = {"inkling2", "inkling2_loop", "inkling2_loop_text", "inkling2_text", "levit", "vision-encoder-decoder"}


class NotBuiltError(Exception):
    """transformers itself cannot shrink, save and load this type."""


def variant(work, name, state):
    shutil.copytree(work / "saved", work / name, ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(state, work / name / WEIGHTS, {"format": "pt"})
    return work / name


def load(cls, folder):
    """As an Auto class does, which matters for a type that is an alias."""
    return cls.from_pretrained(folder, config=transformers.AutoConfig.from_pretrained(folder), output_loading_info=True)


def is_whole(cls, folder):
    try:
        return not load(cls, folder)[1]["missing_keys"]
    except Exception:  # noqa: BLE001 (a loader may refuse in any way)
        return False


def write(model_type, work):
    """The model's state dict, its folder, and that folder loaded and saved again."""
    try:
        model = tiny(model_type)
        torch.save(model.state_dict(), work / "state.pt")
        model.save_pretrained(work / "saved")
        again, info = load(type(model), work / "saved")
        again.save_pretrained(work / "again")
    except Exception as error:
        raise NotBuiltError(repr(error)[:100]) from error
    ours, theirs = model.state_dict(), again.state_dict()
    if info["missing_keys"] or not all(torch.equal(it, theirs[name].to(it.dtype)) for name, it in ours.items()):
        raise NotBuiltError("it does not load what it saved")
    return type(model)


def faults(binary, model_type, work):
    """Each way in which the verdicts on this type are wrong."""
    torch.manual_seed(0)
    rng = random.Random(model_type)
    with warnings.catch_warnings(action="ignore"):
        cls = write(model_type, work)
    state = load_file(work / "saved" / WEIGHTS)
    # Only training reads a count of batches.
    names = [name for name in rng.sample(sorted(state), len(state)) if not name.endswith("num_batches_tracked")]
    alike = ((a, b) for a in names for b in names if state[a].shape == state[b].shape and not state[a].equal(state[b]))
    calls = {
        "state dict": (0, "compare", work / "state.pt", work / "saved"),
        "second save": (0, "compare", work / "saved", work / "again"),
        "check": (0, "check", work / "saved"),
    }
    if pair := next(alike, None):
        exchanged = variant(work, "exchanged", state | {pair[0]: state[pair[1]], pair[1]: state[pair[0]]})
        calls["exchanged"] = 1, "compare", work / "state.pt", exchanged
    lost = variant(work, "lost", {name: it for name, it in state.items() if name != names[0]})
    if not is_whole(cls, lost):
        calls[f"lost {names[0]}"] = 1, "check", lost
    for what, (expected, *words) in calls.items():
        done = subprocess.run([binary, *words, "--json"], capture_output=True, check=False)
        if done.returncode != expected:
            findings = [it["message"] for it in json.loads(done.stdout)["findings"]]
            yield f"{model_type}: {what}: exit {done.returncode}: {findings[:2]}"


def main(binary, *types):
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    for model_type in types or model_types():
        with tempfile.TemporaryDirectory() as work:
            try:
                found = list(faults(binary, model_type, Path(work)))
            except NotBuiltError:
                counts["not shrunk"] += 1
                continue
        counts["wrong" if found else "right"] += 1
        counts["unexpected"] += bool(found) != (model_type in LEFT)
        for fault in found:
            print(fault.replace(f"{work}/", ""), flush=True)
    print(dict(counts))
    return counts["unexpected"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
