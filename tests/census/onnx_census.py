"""Compares tiny models of real architectures with their ONNX exports, honest and with a changed weight.

    python tests/census/onnx_census.py target/release/samemodel WORK_FOLDER [MODEL_TYPE...]

The exports take about four minutes, and later runs reuse them. It fails if fewer than 95% of the honest exports pass,
if any is called different, or if a changed weight is not.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file, save_file


def compare(binary, source, export):
    done = subprocess.run([binary, "compare", source, export, "--json"], capture_output=True, check=False)
    return done.returncode, json.loads(done.stdout)


def with_changes(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def trials(binary, source, export, scratch, count):
    """Yields the kind of each trial, its exit and a remark."""
    status, report = compare(binary, source, export)
    yield "honest", status, " ".join(it["message"] for it in report["findings"] if it["severity"] == "error")
    stored = load_file(source / "model.safetensors")
    read = {name for it in report["entries"] if it.get("export") for name in it.get("sources", [it.get("source")])}
    names = sorted(name for name in read & stored.keys() if stored[name].dtype.kind == "f")
    generator = random.Random(export.name)
    for name in generator.sample(names, min(count, len(names))):
        # One value in each row, since a graph of fixed sizes holds only some rows of a table of positions.
        def nudge(tensors, name=name):
            tensors[name][..., -1] += 0.7

        yield "changed", compare(binary, with_changes(source, scratch, nudge), export)[0], name
        alike = [it for it in names if stored[it].shape == stored[name].shape and (stored[it] != stored[name]).any()]
        if alike:
            other = generator.choice(alike)

            def exchange(tensors, name=name, other=other):
                tensors[name], tensors[other] = tensors[other], tensors[name]

            yield "exchanged", compare(binary, with_changes(source, scratch, exchange), export)[0], f"{name} {other}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--changes", type=int, default=2, help="how many weights to change for each export")
    parser.add_argument("--least", type=float, default=0.95, help="the share of honest exports that must pass")
    parser.add_argument("--reuse", action="store_true", help="judge the folder's exports, and write none")
    arguments = parser.parse_args()
    if arguments.reuse:
        model_types = arguments.model_types or sorted(it.parent.name for it in arguments.folder.glob("*/left-out.json"))
    else:
        from onnx_exports import MODEL_TYPES, write

        for model_type in (model_types := arguments.model_types or MODEL_TYPES):
            for file, why in write(model_type, arguments.folder / model_type).items():
                print(f"{model_type}/{file} is left out, since it was not written or is wrong: {why}")
    exits = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (arguments.folder / model_type for model_type in model_types):
            for export in sorted(folder.glob("*.onnx")):
                found = trials(arguments.binary, folder / "source", export, Path(scratch), arguments.changes)
                for kind, status, remark in found:
                    exits[kind, status] += 1
                    if status != (kind != "honest"):
                        print(f"{folder.name}/{export.name}: {kind}, exit {status}: {remark[:300]}")
    print(f"{len(model_types)} architectures")
    for kind in ("honest", "changed", "exchanged"):
        print(f"{kind}: " + ", ".join(f"{exits[kind, status]} exit {status}" for status in range(3)))
    honest = sum(exits["honest", status] for status in range(3))
    wrong = exits["honest", 1] + exits["changed", 0] + exits["changed", 2] + exits["exchanged", 0]
    sys.exit(wrong > 0 or not honest or exits["honest", 0] < arguments.least * honest)


if __name__ == "__main__":
    main()
