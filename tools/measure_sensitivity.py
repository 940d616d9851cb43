"""Find the smallest faults that --allow-quantized detects in each ggml type, and print them as a Markdown table.

The weights are of models that took no part in setting the bounds. Exits 1 if an honest tensor fails.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ggml
from ggml import Array, Ggml, Sample

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small", "sentence-transformers/all-mpnet-base-v2"]
HONEST_ROWS, HONEST_CODEBOOK_ROWS = 128, 16
TRIALS, TRIAL_SHAPE = 20, (8, 512)
SIZES = [0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2, 4]
# NVFP4 relies on a scale for the whole tensor to bring its weights into range.
FACTORS = {"NVFP4": 16}
RANDOM = np.random.default_rng(0)

# Each changes the weights, or their last block, in place before they are quantised.
Fault = Callable[[Array, Array, float], object]
OUTRIGHT: dict[str, Fault] = {
    "Wiped block": lambda _, block, __: block.fill(0),
    "Shuffled block": lambda _, block, __: RANDOM.shuffle(block),
}
GRADED: dict[str, Fault] = {
    "Block up": lambda _, block, size: np.multiply(block, 1 + size, out=block),
    "Block down": lambda _, block, size: np.divide(block, 1 + size, out=block),
    "Tensor up": lambda rows, _, size: np.multiply(rows, 1 + size, out=rows),
    "Tensor down": lambda rows, _, size: np.divide(rows, 1 + size, out=rows),
    "Noise": lambda rows, _, size: np.add(rows, RANDOM.normal(0, size * rows.std(), rows.shape), out=rows),
    "One weight": lambda _, block, size: np.add.at(block, 5, -size * abs(block).max() * np.copysign(1, block[5])),
}


@dataclass
class Judge:
    binary: Path
    library: Ggml
    kind: str
    is_weighted: bool

    def entries(self, trials: list[tuple[Sample, Array]]) -> list[dict[str, Array]]:
        """For each source and the weights that are quantised in its place."""
        factor, source, export = FACTORS.get(self.kind, 1), {}, {}
        for number, (sample, rows) in enumerate(trials):
            importance = sample.importance if self.is_weighted else None
            source[f"t{number}"] = sample.rows * factor
            export[f"t{number}"] = self.kind, self.library.quantize(self.kind, rows * factor, importance)
        with tempfile.TemporaryDirectory() as folder:
            save_file(source, Path(folder, "a.safetensors"))
            ggml.write_gguf(Path(folder, "b.gguf"), export, self.is_weighted)
            command = [str(self.binary), "compare", "a.safetensors", "b.gguf", "--allow-quantized", "--json"]
            report = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)
        by_name = {entry["export"]: entry for entry in report["entries"]}
        return [by_name[name] for name in export]

    def detected(self, samples: list[Sample], fault: Fault, size: float) -> int:
        trials = [(sample, sample.rows.copy()) for sample in samples]
        for _, rows in trials:
            fault(rows, rows[-1, -ggml.block_length(self.kind) :], size)
        return sum(entry["status"] == "different" for entry in self.entries(trials))

    def smallest(self, samples: list[Sample], fault: Fault) -> str:
        """The size that is detected in every trial, as is each larger one."""
        found = "none"
        for size in reversed(SIZES):
            if self.detected(samples, fault, size) < len(samples):
                break
            found = f"{size * 100:g}%"
        return found


def judges(binary: Path, library: Ggml, kinds: list[str]) -> Iterator[Judge]:
    for kind in kinds:
        if kind not in ggml.NEEDS_IMPORTANCE:
            yield Judge(binary, library, kind, False)
        if kind not in ggml.IGNORES_IMPORTANCE:
            yield Judge(binary, library, kind, True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("library", type=Path, help="llama.cpp's libggml-base.so")
    parser.add_argument("types", nargs="*", help="default all")
    args = parser.parse_args()
    real = [sample for repo in MODELS for sample in ggml.published(repo, HONEST_ROWS)]
    height, width = TRIAL_SHAPE
    wide = [sample for sample in real if sample.rows.shape[1] >= width]
    chosen = [wide[at] for at in RANDOM.choice(len(wide), TRIALS, replace=False)]
    small = [Sample(it.rows[-height:, :width].copy(), it.importance[:width]) for it in chosen]

    header = ["Type", "Own noise", *OUTRIGHT, *GRADED]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    false_alarms = 0
    for judge in judges(args.binary.resolve(), Ggml(args.library), args.types or ggml.TYPES):
        most = HONEST_CODEBOOK_ROWS if judge.kind in ggml.CODEBOOKS else HONEST_ROWS
        honest = judge.entries([(Sample(it.rows[:most], it.importance), it.rows[:most]) for it in real + small])
        for entry in (entry for entry in honest if entry["status"] != "close"):
            false_alarms += 1
            print(f"False alarm: {entry}", file=sys.stderr)
        noise = 10 ** (-np.median([entry["quantized"]["snr_db"] for entry in honest]) / 20)
        cells = [f"{judge.kind}{' with importance' * judge.is_weighted}", f"{noise * 100:.2g}%"]
        cells += [f"{judge.detected(small, fault, 0)} of {TRIALS}" for fault in OUTRIGHT.values()]
        print("|", " | ".join(cells + [judge.smallest(small, fault) for fault in GRADED.values()]), "|", flush=True)
    print(f"\n{false_alarms} false alarms in {len(real)} tensors of {sum(it.rows.size for it in real)} weights.")
    return int(false_alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
