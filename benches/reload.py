"""Time `samemodel reload` on a million predictions, as whole processes. Linux only; needs no library.

The "model" is a file of answers and the command copies it, so nearly all of the time is samemodel's own.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from run import Contender, build_samemodel, print_row

ROWS = 1_000_000
TARGET_SECONDS = 5
# The expected file, the output, flags, and the exit status.
SCENARIOS = {
    "JSON Lines, equal": ("saved.jsonl", "saved-again.jsonl", [], 0),
    "JSON against CSV, equal": ("saved.json", "saved.csv", [], 0),
    "every score within --atol": ("saved.jsonl", "noisy.jsonl", ["--atol", "1e-5", "--ignore", "label"], 0),
    "every score differs": ("saved.jsonl", "noisy.jsonl", [], 1),
}


def rows(noise: float = 0) -> Iterator[dict[str, object]]:
    source = random.Random(0)
    for row in range(ROWS):
        yield {"id": f"q{row}", "label": source.choice(["cat", "dog", "答案"]), "score": source.random() + noise}


def write_workloads(folder: Path) -> None:
    """Row by row, since every command inherits this process's peak memory."""
    with (
        (folder / "saved.jsonl").open("w") as lines,
        (folder / "saved.json").open("w") as document,
        (folder / "saved.csv").open("w", encoding="utf-8") as table,
    ):
        table.write("id,label,score\n")
        for at, row in enumerate(rows()):
            text = json.dumps(row)
            lines.write(f"{text}\n")
            document.write(f"{',' if at else '['}{text}")
            table.write(",".join(map(str, row.values())) + "\n")
        document.write("]")
    (folder / "saved-again.jsonl").hardlink_to(folder / "saved.jsonl")
    with (folder / "noisy.jsonl").open("w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows(1e-6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each scenario (default 3)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_args()
    binary = args.binary.resolve() if args.binary else build_samemodel()

    header = ["a million rows", "median", "target", "peak memory"]
    with tempfile.TemporaryDirectory() as folder:
        write_workloads(Path(folder))
        print_row(header, len(header))
        print_row(["---"] * len(header), len(header))
        for name, (expect, output, flags, exit_code) in SCENARIOS.items():
            call = ["reload", "--json", "--expect", expect, "--model", output, "--work-dir", "work", *flags]
            contender = Contender([str(binary), *call, "--", "cp", "{model}", "{out}"], exit_code)
            for _ in range(args.runs):
                contender.run(Path(folder))
            target = f"{TARGET_SECONDS} s" + (", **missed**" if contender.median > TARGET_SECONDS else "")
            print_row([name, f"{contender.median:.2f} s", target, f"{contender.mebibytes:.0f} MiB"], len(header))


if __name__ == "__main__":
    main()
