"""Time `samemodel parity` on MiniLM in turn with `polygraphy run --onnxrt`, as whole processes. Linux only.

Both run the same inputs through the ONNX Runtime of this Python environment and compare with the same saved outputs.
Needs polygraphy, onnxruntime, onnx and huggingface_hub. Leave PyTorch out of the environment: it slows polygraphy.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from run import Contender, build_samemodel, print_row

SHAPES = [(1, 16), (2, 64)]
TOLERANCE = ["--atol", "1e-4", "--rtol", "1e-4"]
TARGET = 2


def prepare(folder: Path) -> None:
    """The model, and one set of cases in each tool's own format."""
    import huggingface_hub
    import numpy as np
    import onnxruntime
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import save_json

    model = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (folder / "model.onnx").symlink_to(model)
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    names = [output.name for output in session.get_outputs()]
    feeds, results = [], []
    recording: dict[str, Any] = {}
    for case, shape in enumerate(SHAPES):
        ids = random.integers(30522, size=shape)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        outputs = dict(zip(names, session.run(names, feed), strict=True))
        feeds.append(feed)
        results.append(IterationResult(outputs))
        recording |= {f"{case}.input.{name}": value for name, value in feed.items()}
        recording |= {f"{case}.output.{name}": value for name, value in outputs.items()}
    np.savez(folder / "recording.npz", **recording)
    save_json(feeds, str(folder / "inputs.json"))
    RunResults([("saved", results)]).save(str(folder / "outputs.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="timed runs of each command (default 9)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ |= {"VIRTUAL_ENV": sys.prefix, "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ.pop("ORT_DYLIB_PATH", None)
    if args.prepare:
        return prepare(args.prepare)

    binary = args.binary.resolve() if args.binary else build_samemodel()
    ours: list[str | Path] = [binary, "parity", "recording.npz", "model.onnx", *TOLERANCE, "--engine"]
    theirs: list[str | Path] = [Path(sys.executable).with_name("polygraphy"), "run", "model.onnx", "--onnxrt"]
    saved = ["--load-inputs", "inputs.json", "--load-outputs", "outputs.json"]
    contenders = {
        "polygraphy": Contender([*theirs, *saved, *TOLERANCE], 0),
        "samemodel, ONNX Runtime": Contender([*ours, "onnxruntime"], 0),
        "samemodel, embedded": Contender([*ours, "embedded"], 0),
    }
    with tempfile.TemporaryDirectory() as folder:
        # In a child, since the libraries would raise the peak memory that every command inherits.
        subprocess.run([sys.executable, __file__, "--prepare", folder], check=True, stdout=subprocess.DEVNULL)
        for _ in range(args.runs + 1):
            for contender in contenders.values():
                contender.run(Path(folder))
    for contender in contenders.values():
        del contender.seconds[0]  # It warmed the cache.

    header = ["command", "median", "times as fast", "peak memory"]
    print_row(header, len(header))
    print_row(["---"] * len(header), len(header))
    for name, contender in contenders.items():
        ratio = contenders["polygraphy"].median / contender.median
        missed = f", **missed** {TARGET}" if "ONNX Runtime" in name and ratio < TARGET else ""
        figures = [f"{contender.median:.3f} s", f"{ratio:.2f}{missed}", f"{contender.mebibytes:.0f} MiB"]
        print_row([name, *figures], len(header))


if __name__ == "__main__":
    main()
