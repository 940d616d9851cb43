"""Time --allow-quantized on 4-bit releases against the floor and compressed-tensors, and print a table. Linux only.

The first run writes 1.5 GB. Needs compressed-tensors, from tests/recipes/quantizers.txt.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from run import BENCHES, Contender, build_floor, build_samemodel, print_row

LAYOUTS = ("compressed-tensors", "gptq")
MOST_FLOORS, MOST_MEBIBYTES = 4, 64
COLUMNS = ("layout", "samemodel", "floor", "ratio", "target", "peak memory", "target", "its library")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; missing ones are written")
    parser.add_argument("--layers", type=int, default=8, help="layers of 61 million weights (default 8)")
    parser.add_argument("--runs", type=int, default=15, help="timed runs of samemodel and the floor (default 15)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_args()
    binary, helper = args.binary.resolve() if args.binary else build_samemodel(), BENCHES / "packed_workload.py"
    folder, floor = args.folder / f"packed-{args.layers}", build_floor()
    if not (folder / LAYOUTS[-1] / "config.json").exists():
        subprocess.run([sys.executable, helper, "write", folder, str(args.layers)], check=True)

    print_row(COLUMNS, len(COLUMNS))
    print_row(["---"] * len(COLUMNS), len(COLUMNS))
    for layout in LAYOUTS:
        ours = Contender([binary, "compare", "source", layout, "--allow-quantized"], 0)
        reading = Contender([floor, "read", *(f"{name}/model.safetensors" for name in ("source", layout))], 0)
        scripts = [Contender([sys.executable, helper, "baseline", "source", layout], 0)] * (layout == LAYOUTS[0])
        reading.run(folder)  # Warms the cache.
        reading.seconds.clear()
        # The script goes last, since whatever follows its gigabytes finds cold memory.
        for contender in [ours, reading] * args.runs + scripts:
            contender.run(folder)
        ratio = ours.median / reading.median
        figures = [
            f"{ours.median:.2f} s",
            f"{reading.median:.2f} s",
            f"{ratio:.1f} x",
            f"{MOST_FLOORS} x" + ", **missed**" * (ratio > MOST_FLOORS),
            f"{ours.mebibytes:.0f} MiB",
            f"{MOST_MEBIBYTES} MiB" + ", **missed**" * (ours.mebibytes > MOST_MEBIBYTES),
            *(f"{script.median:.1f} s, {script.mebibytes / 1024:.1f} GiB" for script in scripts),
        ]
        print_row([layout, *figures], len(COLUMNS))


if __name__ == "__main__":
    main()
