"""Time a live model against its file, in turn with a `torch.equal` loop over `safe_open`. Linux only.

Needs a release build of the package in this environment: pip install '.[torch]'
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

import samemodel
from run import print_row, write_missing_workloads
from scenarios import SCENARIOS

TARGET_RATIO, TARGET_MEBIBYTES = 2, 128


def live_model(file: Path) -> torch.nn.Module:
    root = torch.nn.Module()
    for name, tensor in load_file(file).items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = module.get_submodule(part)
        # A copy, since the loaded tensor is a map of the file itself.
        module.register_parameter(leaf, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def equal_loop(model: torch.nn.Module, file: Path) -> bool:
    with safe_open(file, "pt") as saved:
        return all(torch.equal(tensor, saved.get_tensor(name)) for name, tensor in model.state_dict().items())


def peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(contender: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the peak memory above what the process held before."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = peak_mebibytes(), time.perf_counter()
    if not contender():
        raise SystemExit("The model did not pass against its own file.")
    return time.perf_counter() - started, peak_mebibytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; a missing one is written")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each contender (default 5)")
    args = parser.parse_args()
    write_missing_workloads(args.folder, [SCENARIOS["exact"]])
    file = args.folder / "exact.safetensors"
    model = live_model(file)
    contenders: dict[str, Callable[[], object]] = {
        "torch.equal over safe_open": lambda: equal_loop(model, file),
        "samemodel.compare": lambda: samemodel.compare(model, file),
    }
    rounds = [[measure(contender) for contender in contenders.values()] for _ in range(args.runs)]
    medians = [statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True)]
    peaks = [max(mebibytes for _, mebibytes in runs) for runs in zip(*rounds, strict=True)]

    header = ["contender", "median", "times as fast", "memory on top of the model"]
    print_row(header, len(header))
    print_row(["---"] * len(header), len(header))
    for name, seconds, peak in zip(contenders, medians, peaks, strict=True):
        ratio, memory = f"{medians[0] / seconds:.2f}", f"{peak:.0f} MiB"
        if name.startswith("samemodel"):
            ratio += f", **missed** {TARGET_RATIO}" * (medians[0] < TARGET_RATIO * seconds)
            memory += f", **missed** {TARGET_MEBIBYTES}" * (peak >= TARGET_MEBIBYTES)
        print_row([name, f"{seconds:.3f} s", ratio, memory], len(header))


if __name__ == "__main__":
    main()
