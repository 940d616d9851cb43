"""Time --allow-quantized against the gguf package's dequantize plus NumPy, and print a Markdown table. Linux only.

The first run writes 1.9 GB, and needs llama.cpp's libggml-base.so for that.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from run import BENCHES, Contender, build_samemodel, print_row

MIXES = ("Q8_0", "Q4_K_M")
LEAST_SPEEDUP, MOST_MEBIBYTES = 10, 256
COLUMNS = ("scenario", "samemodel", "gguf and NumPy", "speed-up", "target", "peak memory", "target")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; missing ones are written")
    parser.add_argument("mixes", nargs="*", help=f"some of {', '.join(MIXES)}; default all")
    parser.add_argument("--library", default="libggml-base.so", help="the path of libggml-base.so")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each command (default 3)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_intermixed_args()
    binary, helper = args.binary.resolve() if args.binary else build_samemodel(), BENCHES / "quantized_workload.py"
    if not all((args.folder / f"quantized-{mix}.gguf").exists() for mix in MIXES):
        subprocess.run([sys.executable, helper, "write", args.folder, args.library], check=True)

    print_row(COLUMNS, len(COLUMNS))
    print_row(["---"] * len(COLUMNS), len(COLUMNS))
    for mix in args.mixes or MIXES:
        models = "quantized", f"quantized-{mix}.gguf"
        ours = Contender([binary, "compare", *models, "--allow-quantized", "--weights-only"], 0)
        script = Contender([sys.executable, helper, "baseline", *models], 0)
        ours.run(args.folder)  # Warms the cache.
        ours.seconds.clear()
        for contender in [ours, script] * args.runs:
            contender.run(args.folder)
        speedup = script.median / ours.median
        figures = [f"{ours.median:.2f} s", f"{script.median:.1f} s, {script.mebibytes / 1024:.1f} GiB"]
        figures += [f"{speedup:.1f} x", f"{LEAST_SPEEDUP} x" + ", **missed**" * (speedup < LEAST_SPEEDUP)]
        figures += [
            f"{ours.mebibytes:.0f} MiB",
            f"{MOST_MEBIBYTES} MiB" + ", **missed**" * (ours.mebibytes > MOST_MEBIBYTES),
        ]
        print_row([mix, *figures], len(COLUMNS))


if __name__ == "__main__":
    main()
