"""Time `convert`, and a checkpoint of thousands of ranks, and print a Markdown table. Linux only.

`copy` sets it beside `cp` and one `compare`, and `zero` beside zero_to_fp32.py, which needs deepspeed. `ranks` compares
the checkpoint of 4,096 ranks with its export; writing that takes 7 GB of disk, and as much memory.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from run import BENCHES, Contender, build_samemodel, print_row

COLUMNS = ("scenario", "command", "time", "peak memory", "ratio to the reference")


def race(name: str, contenders: dict[str, Contender], folder: Path, runs: int) -> None:
    """The last contender is the reference. Each may write `out`."""
    for _ in range(runs):
        for contender in contenders.values():
            shutil.rmtree(folder / "out", ignore_errors=True)
            subprocess.run(["sync"], check=True)
            contender.run(folder)
    *_, reference = contenders.values()
    for label, it in contenders.items():
        cells = [f"{it.median:.2f} s", f"{it.mebibytes:.0f} MiB", f"{it.median / reference.median:.2f} x"]
        print_row([name, label, *cells], len(COLUMNS))


def write(script: str, folder: Path, *arguments: object) -> None:
    subprocess.run([sys.executable, BENCHES / script, folder, *map(str, arguments)], check=True, stdout=sys.stderr)


def copy(binary: Path, folder: Path, scale: float, runs: int) -> None:
    write("distributed_workloads.py", folder, 2.33 * scale)
    contenders = {"convert": Contender([binary, "convert", "export", "out"], 0)}
    # `convert` waits for the disk, which `cp` does not.
    for label, flush in (("cp, sync and compare", "sync out/* &&"), ("cp and compare", "")):
        contenders[label] = Contender(["sh", "-c", f'cp -r export out && {flush} "$0" compare export out', binary], 0)
    race("safetensors", contenders, folder, runs)


def zero(binary: Path, folder: Path, scale: float, runs: int) -> None:
    write("distributed_zero.py", folder, scale)
    script: list[str | Path] = ["env", "DS_ACCELERATOR=cpu", sys.executable, "run/zero_to_fp32.py", "run", "out"]
    contenders = {
        "convert": Contender([binary, "convert", "run", "out"], 0),
        "zero_to_fp32.py": Contender([*script, "--safe_serialization"], 0),
    }
    race("ZeRO-3", contenders, folder, runs)
    subprocess.run([binary, "compare", "run", "out"], cwd=folder, check=True, stdout=sys.stderr)


def ranks(binary: Path, folder: Path, scale: float, runs: int) -> None:
    count = round(4096 * scale)
    write("distributed_ranks.py", folder, count, 873)
    contender = Contender([binary, "compare", "ranks", "export.safetensors"], 0)
    race(f"{count} ranks, 873 tensors", {"compare": contender}, folder, min(runs, 1))


def main() -> None:
    scenarios = {"copy": copy, "zero": zero, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are written, on a real disk")
    parser.add_argument("scenarios", nargs="+", choices=scenarios)
    parser.add_argument("--scale", type=float, default=1, help="of the sizes: 2.5 GB, 1 GB of weights, 4,096 ranks")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each command")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_args()
    binary = args.binary.resolve() if args.binary else build_samemodel()
    args.folder.mkdir(parents=True, exist_ok=True)
    print_row(COLUMNS, len(COLUMNS))
    print_row(["---"] * len(COLUMNS), len(COLUMNS))
    for scenario in args.scenarios:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            scenarios[scenario](binary, Path(scratch).resolve(), args.scale, args.runs)


if __name__ == "__main__":
    main()
