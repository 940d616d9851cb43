"""Time `samemodel pr` against a loopback Hub, in turn with parallel curl, and print a Markdown table. Linux only."""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest import mock

from run import Contender, build_samemodel, print_row

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "hub"))
import synthetic
from server import Hub

LATENCY = 0.05
MOST_MEBIBYTES = 256
LEAST_SHARE_OF_CURL = 0.8
MOST_ROUND_TRIPS = 99


def add_conversion(hub: Hub, folder: Path, name: str, layers: int, width: int) -> list[str]:
    """Add a repository with one pull request, and return the addresses of its two files."""
    shapes = synthetic.layers(layers, width)
    source = synthetic.write_bin(folder / f"{name}.bin", shapes)
    export = synthetic.write_safetensors(folder / f"{name}.safetensors", shapes)
    hub.add(f"bench/{name}", {"pytorch_model.bin": source}).pull_request({"model.safetensors": export})
    files = "pytorch_model.bin", "model.safetensors"
    return [f"{hub.url}/bench/{name}/resolve/refs%2Fpr%2F1/{file}" for file in files]


def round_trips(starts: list[float]) -> int:
    """The longest run of requests of which each could have waited for the last: an upper bound."""
    count, free_at = 0, 0.0
    for start in sorted(starts):
        if start >= free_at:
            count, free_at = count + 1, start + LATENCY
    return count


def print_result(what: str, found: str, target: str = "", is_met: bool = True) -> None:
    print_row([what, found, target if is_met else f"{target}, **missed**"], 3)


def measure(hub: Hub, binary: Path, folder: Path, runs: int) -> None:
    urls = add_conversion(hub, folder, "large", 16, 4096)
    ours = Contender([binary, "pr", "bench/large", "1"], 0)
    curl = Contender(["curl", "--silent", "--fail", "--location", "--parallel", "--parallel-immediate", *urls], 0)
    Contender(ours.command, 0).run(folder)  # The server hashes each file once.
    for _ in range(runs):
        ours.run(folder)
        curl.run(folder)
    share = curl.median / ours.median
    print_result("2 x 1 GiB", f"{ours.median:.2f} s; curl {curl.median:.2f} s")
    print_result(
        "share of curl's throughput", f"{share:.0%}", f"{LEAST_SHARE_OF_CURL:.0%}", share >= LEAST_SHARE_OF_CURL
    )

    add_conversion(hub, folder, "many", 150, 512)
    slow = Contender([binary, "pr", "bench/many", "1"], 0)
    Contender(slow.command, 0).run(folder)
    hub.latency = LATENCY
    hub.requests.clear()
    slow.run(folder)
    trips = round_trips([request.started for request in hub.requests])
    print_result("300 tensors, 2 x 150 MiB, 50 ms latency", f"{slow.median:.2f} s; {len(hub.requests)} requests")
    print_result("sequential round trips", str(trips), "tens", trips <= MOST_ROUND_TRIPS)
    peak = max(ours.mebibytes, slow.mebibytes)
    print_result("peak memory", f"{peak:.0f} MiB", f"{MOST_MEBIBYTES} MiB", peak <= MOST_MEBIBYTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each command (default 5)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_args()
    binary = args.binary.resolve() if args.binary else build_samemodel()
    print_row(["measure", "found", "target"], 3)
    print_row(["---"] * 3, 3)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Hub() as hub,
        mock.patch.dict("os.environ", hub.environment(scratch), clear=True),
    ):
        measure(hub, binary, Path(scratch), args.runs)


if __name__ == "__main__":
    main()
