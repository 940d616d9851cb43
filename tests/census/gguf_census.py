"""Converts a tiny model of each type with llama.cpp's converter, and holds samemodel's verdict to llama.cpp's outputs.

    LLAMA_CPP=path/to/llama.cpp LIBLLAMA=path/to/libllama.so \\
        python tests/census/gguf_census.py target/release/samemodel WORK_FOLDER [MODEL_TYPE...]

Later runs reuse the conversions. It fails on a wrong verdict, or if fewer than 90% of the faithful files pass.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import traceback
import warnings
from collections import defaultdict
from itertools import combinations
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.append(str(Path(__file__).resolve().parents[1] / "recipes"))

import llama_cpp
from gguf_kit import File

# isort: split
import torch
import transformers
from gguf_models import classes, converted

LEAST_SHARE = 0.9
IDS = [(5 * n * n + 3 * n) % 250 + 8 for n in range(40)]
#: llama.cpp looks GELU up in a table of f16 values, which is most of an honest gap.
SAME, OTHER = 5e-3, 2e-2


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def in_llama_cpp(model, path):
    ids = torch.tensor([IDS])
    with torch.no_grad():
        outputs = model(
            input_ids=ids, use_cache=False, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        )
    found = llama_cpp.run(path, IDS, embeddings="logits" not in outputs)
    if isinstance(found, str):
        return "refused", found
    gap = distance(torch.tensor(found["outputs"]), outputs.get("logits", outputs[0])[0])
    return "same" if gap < SAME else "unclear" if gap < OTHER else "other", f"relative distance {gap:.1e}"


def write(model_type, class_name, work):
    """What llama.cpp makes of the file, and a remark."""
    record = work / "llama.cpp.json"
    if not record.exists():
        work.mkdir(parents=True, exist_ok=True)
        stage = "not converted"
        try:
            with warnings.catch_warnings(action="ignore"):
                model = converted(model_type, class_name, work)
                stage = "not run by transformers"
                outcome = in_llama_cpp(model, work / "model.gguf")
        except (Exception, SystemExit) as error:  # noqa: BLE001 (either library may refuse in any way)
            outcome = stage, f"{str(error)[-110:]!r} at {traceback.extract_tb(error.__traceback__)[-1].line}"
        record.write_text(json.dumps(outcome))
    return json.loads(record.read_text())


def compare(binary, work, export, *flags):
    done = subprocess.run([binary, "compare", "hf", export, "--json", *flags], cwd=work, capture_output=True)
    return done.returncode, json.loads(done.stdout)


def verdicts(binary, work):
    """The exits for the file and for one with two tensors exchanged, the flags for both, and the first's errors."""
    status, report = compare(binary, work, "model.gguf")
    # A text model's file lacks the vision tower or the pooler, and the report gives the flags that accept that.
    advice = next((it["message"] for it in report["findings"] if "leaves some weights out" in it["message"]), "")
    flags = [f"--allow-missing={pattern}" for pattern in advice.split("'")[2::2]]
    if flags:
        status, report = compare(binary, work, "model.gguf", *flags)
    file = File(work / "model.gguf")
    pairs = combinations(file.tensors.items(), 2)
    pairs = [(a, b) for a, b in pairs if a[1].shape == b[1].shape and (a[1] != b[1]).any()]
    (one, ours), (other, theirs) = random.Random(work.name).choice(pairs)
    file.save(work / "exchanged.gguf", tensors={one: theirs, other: ours})
    errors = [it["message"][:230] for it in report["findings"] if it["severity"] == "error"]
    return status, flags, compare(binary, work, "exchanged.gguf", *flags)[0], errors


def other_values(value):
    """None drops a key."""
    if isinstance(value, list):
        return [None, *([[other_values(value[0])[1], *value[1:]]] if value else [])]
    return [None, not value if isinstance(value, bool) else "none" if isinstance(value, str) else value * 2 or 1]


def unseen_changes(binary, work, flags):
    """The changes of one of the architecture's keys that pass, though llama.cpp then refuses or computes otherwise."""
    file = File(work / "model.gguf")
    is_encoder = json.loads((work / "hf/config.json").read_text())["architectures"][0].endswith("Model")
    honest = torch.tensor(llama_cpp.run(work / "model.gguf", IDS, embeddings=is_encoder)["outputs"])
    keys = [key for key in file.metadata if key.startswith(f"{file.metadata['general.architecture']}.")]
    for key, value in [(name, it) for name in keys for it in other_values(file.metadata[name])]:
        file.save(work / "changed.gguf", {key: value})
        if compare(binary, work, "changed.gguf", *flags)[0] != 0:
            continue
        if isinstance(found := llama_cpp.run(work / "changed.gguf", IDS, embeddings=is_encoder), str):
            yield f"{key} = {value}: {found[:150]}"
        elif (gap := distance(torch.tensor(found["outputs"]), honest)) > SAME:
            yield f"{key} = {value}: relative distance {gap:.1e}"


def kind_of(truth, status, has_flags, exchanged):
    if status == 2:
        return "no verdict"
    if truth == "same":
        passes = "passes without the weights that the converter leaves out" if has_flags else "passes"
        return "FALSE ALARM" if status else passes if exchanged == 1 else "FALSE PASS of an exchange"
    if truth in ("other", "refused"):
        return "rightly fails" if status else "FALSE PASS"
    return f"{truth}, exit {status}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model_types", nargs="*")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    kinds, known = defaultdict(list), classes()
    for model_type in arguments.model_types or known:
        work = arguments.folder.resolve() / model_type
        (truth, remark), errors = write(model_type, known[model_type], work), []
        kind = truth
        if truth != "not converted":
            *found, errors = verdicts(arguments.binary.resolve(), work)
            kind = kind_of(truth, *found)
            if kind.startswith("passes") and (errors := [*unseen_changes(arguments.binary.resolve(), work, found[1])]):
                kind = "FALSE PASS of a changed key"
        kinds[kind].append(model_type)
        if not kind.startswith("passes"):
            print(f"{model_type}: {kind}; llama.cpp: {truth}, {remark[:220]}", *errors[:6], sep="\n    ", flush=True)
    for kind, model_types in sorted(kinds.items()):
        print(f"\n{kind} ({len(model_types)}): {', '.join(model_types)}")
    passed = sum(len(them) for kind, them in kinds.items() if kind.startswith("passes"))
    is_wrong = any(kind.startswith("FALSE") for kind in kinds)
    sys.exit(is_wrong or not passed or passed < LEAST_SHARE * (passed + len(kinds["no verdict"])))


if __name__ == "__main__":
    main()
