"""Count the bytes that the parts of a comparison read, against one run, and print a Markdown table. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from run import build_samemodel, print_row, write_missing_workloads
from scenarios import SCENARIOS, Scenario

MOST_BYTES = 1.1
SHARED = {name: SCENARIOS[name] for name in ("exact", "cast", "drift", "discover", "rules", "huge", "onnx", "many")} | {
    "tied": Scenario("compare tied.pt tied.safetensors", "equivalent"),
    "averaged": Scenario("compare averaged.pt averaged.safetensors", "identical"),
    "flipped": Scenario("compare drift.pt flipped.safetensors", "different"),
}
COLUMNS = ("scenario", "one run", "parts", "all parts and merge", "target", "largest part over an even share")


def bytes_read(command: list[str | Path], folder: Path, report: Path) -> int:
    """All that the process asks of the system, whether or not the page cache holds it."""
    with report.open("w") as output, subprocess.Popen([*command, "--json"], cwd=folder, stdout=output) as process:
        # It is left unreaped, so that its counters stay.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])


def measure(binary: Path, folder: Path, scratch: Path, name: str, counts: list[int]) -> None:
    scenario, single, merged = SHARED[name], scratch / "single.json", scratch / "merged.json"
    # With parts, it is `merge` that writes the rules.
    command: list[str | Path] = [binary, *scenario.line.split(" --write-rules")[0].split()]
    whole = bytes_read(command, folder, single)
    expected = json.loads(single.read_text())
    if expected["verdict"] != scenario.verdict:
        sys.exit(f"`{scenario.line}` gave {expected['verdict']}, not {scenario.verdict}")
    for count in counts:
        files = {f"--part={number}/{count}": scratch / f"{number}.json" for number in range(1, count + 1)}
        parts = [bytes_read([*command, part], folder, file) for part, file in files.items()]
        ratio = (sum(parts) + bytes_read([binary, "merge", *files.values()], folder, merged)) / whole
        if json.loads(merged.read_text()) != expected | {"command": "merge"}:
            sys.exit(f"{count} parts of `{scenario.line}` did not merge into the report of one run")
        target = f"{MOST_BYTES} x" + ("" if ratio <= MOST_BYTES else ", **missed**")
        largest = max(parts) * count / sum(parts)
        print_row(
            [name, f"{whole / 1e9:.2f} GB", str(count), f"{ratio:.3f} x", target, f"{largest:.2f} x"], len(COLUMNS)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; missing ones are written")
    parser.add_argument("scenarios", nargs="*", help=f"some of {', '.join(SHARED)}; default all")
    parser.add_argument("--parts", type=int, action="append", help="how many parts; repeatable (default 4 and 16)")
    parser.add_argument("--binary", type=Path, help="use this binary instead of building one")
    args = parser.parse_intermixed_args()
    if unknown := set(args.scenarios) - set(SHARED):
        parser.error(f"no scenario is named {', '.join(sorted(unknown))}")
    names = args.scenarios or list(SHARED)
    binary = args.binary.resolve() if args.binary else build_samemodel()
    write_missing_workloads(args.folder, [SHARED[name] for name in names])
    print_row(COLUMNS, len(COLUMNS))
    print_row(["---"] * len(COLUMNS), len(COLUMNS))
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            measure(binary, args.folder, Path(scratch), name, args.parts or [4, 16])


if __name__ == "__main__":
    main()
