"""Time the fingerprint in turn with b3sum, and SHA-256 in turn with sha256sum. Linux only; both must be on PATH.

`verify RECEIPT MODEL` takes the fingerprint and nothing else, and `verify RECEIPT` only SHA-256.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from run import Contender, build_samemodel, print_row, write_missing_workloads
from scenarios import SCENARIOS

SOURCE, EXPORT = SCENARIOS["exact"].models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; missing ones are written")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each command (default 5)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    parser.add_argument("--only", choices=["b3sum", "sha256sum"], help="time only what is held against this tool")
    args = parser.parse_args()
    binary = args.binary.resolve() if args.binary else build_samemodel()
    write_missing_workloads(args.folder, [SCENARIOS["exact"]])

    header = ["scenario", "samemodel", "other tool", "ratio", "target", "peak memory"]
    print_row(header, len(header))
    print_row(["---"] * len(header), len(header))
    with tempfile.TemporaryDirectory() as scratch:
        receipt = Path(scratch) / "receipt.json"
        # This also warms the cache.
        write: list[str | Path] = [binary, "compare", SOURCE, EXPORT, "--receipt", receipt]
        subprocess.run(write, cwd=args.folder, check=True, stdout=subprocess.DEVNULL)
        scenarios = [
            ("fingerprint", [EXPORT], ["b3sum", EXPORT], 1.25),
            ("SHA-256 of two files", [], ["sha256sum", SOURCE, EXPORT], 1),
        ]
        for name, copy, tool, target in scenarios:
            if args.only not in (None, tool[0]):
                continue
            ours, theirs = Contender([binary, "verify", receipt, *copy], 0), Contender(tool, 0)
            for contender in [ours, theirs] * args.runs:
                contender.run(args.folder)
            ratio = ours.median / theirs.median
            times = [f"{ours.median:.3f} s", f"{theirs.median:.3f} s", f"{ratio:.2f} x {tool[0]}"]
            met = f"{target:g} x" + ("" if ratio <= target else ", **missed**")
            print_row([name, *times, met, f"{ours.mebibytes:.0f} MiB"], len(header))


if __name__ == "__main__":
    main()
