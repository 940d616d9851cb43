"""Time samemodel in turn with the floor, and print a Markdown table. Linux only.

Writing workloads and running the baselines need the libraries of requirements/models.txt.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scenarios import SCENARIOS, Scenario

BENCHES = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", BENCHES.parent / "target")).resolve()
BASELINES = ("usual", "tuned")
COLUMNS = ("scenario", "samemodel", "floor", "ratio", "target", "peak memory", "target")


@dataclass
class Contender:
    """One command, and the figures of its runs."""

    command: Sequence[str | Path]
    exit_code: int
    seconds: list[float] = field(default_factory=list)
    mebibytes: float = 0

    def run(self, folder: Path) -> None:
        with tempfile.TemporaryFile("w+") as errors:
            started = time.perf_counter()
            process = subprocess.Popen(self.command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
            _, status, usage = os.wait4(process.pid, 0)
            self.seconds.append(time.perf_counter() - started)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != self.exit_code:
                errors.seek(0)
                sys.exit(f"{self.command} exited {process.returncode}, not {self.exit_code}\n{errors.read()}")
        # A child inherits this process's peak, so no figure is below it: keep heavy imports out of this file.
        self.mebibytes = max(self.mebibytes, usage.ru_maxrss / 1024)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Bench:
    binary: Path
    floor: Path
    folder: Path
    scratch: str
    runs: int
    cold: bool
    baselines: bool

    def samemodel(self, scenario: Scenario) -> Contender:
        """The scenario's command, once an untimed run has given the right verdict and warmed the cache."""
        command = [str(self.binary), *(word.format(out=self.scratch) for word in scenario.line.split())]
        report = subprocess.Popen([*command, "--json"], cwd=self.folder, stdout=subprocess.PIPE)
        # Parsed in a child, since a long report would raise this process's peak memory.
        read_verdict = [sys.executable, "-c", "import json, sys; print(json.load(sys.stdin)['verdict'])"]
        with report:
            verdict = subprocess.check_output(read_verdict, stdin=report.stdout, text=True).strip()
        if verdict != scenario.verdict:
            sys.exit(f"`{scenario.line}` gave {verdict}, not {scenario.verdict}")
        return Contender(command, scenario.exit_code)

    def measure(self, scenario: Scenario) -> dict[str, Contender]:
        contenders = {
            "samemodel": self.samemodel(scenario),
            "floor": Contender([self.floor, "read", *scenario.models], 0),
        }
        if scenario.against:
            contenders[scenario.against] = self.samemodel(SCENARIOS[scenario.against])
        if self.baselines and scenario.has_baselines:
            for style in BASELINES:
                command = [sys.executable, str(BENCHES / "baseline.py"), style, *scenario.models]
                contenders[style] = Contender(command, scenario.exit_code)
        for _ in range(self.runs):
            for contender in contenders.values():
                if self.cold:
                    evict([self.folder / name for name in models_of(scenario)])
                contender.run(self.folder)
        return contenders


def models_of(scenario: Scenario) -> list[str]:
    return scenario.models + (SCENARIOS[scenario.against].models if scenario.against else [])


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def build_floor() -> Path:
    floor = TARGET / "floor"
    TARGET.mkdir(exist_ok=True)
    subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", BENCHES / "floor.c", "-o", floor], check=True)
    return floor


def build_samemodel() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked", "-p", "samemodel"], cwd=BENCHES, check=True)
    return TARGET / "release" / "samemodel"


def write_missing_workloads(folder: Path, scenarios: list[Scenario]) -> None:
    files = [folder / name for scenario in scenarios for name in models_of(scenario)]
    if missing := sorted({file.relative_to(folder).parts[0].partition(".")[0] for file in files if not file.exists()}):
        subprocess.run([sys.executable, BENCHES / "workloads.py", folder, *missing], check=True)


def cells(scenario: Scenario, contenders: dict[str, Contender]) -> list[str]:
    def target(text: str, found: float, most: float) -> str:
        return text if found <= most else f"{text}, **missed**"

    ours, reference = contenders["samemodel"], scenario.against or "floor"
    ratio = ours.median / contenders[reference].median
    baselines = [contenders[style] for style in BASELINES if style in contenders]
    return [
        f"{ours.median:.3f} s",
        f"{contenders['floor'].median:.3f} s",
        f"{ratio:.2f} x {reference}",
        target(f"{scenario.ratio:g} x", ratio, scenario.ratio) if scenario.ratio else "none",
        f"{ours.mebibytes:.0f} MiB",
        target(f"{scenario.mebibytes} MiB", ours.mebibytes, scenario.mebibytes) if scenario.mebibytes else "none",
        *(f"{baseline.median:.1f} s, {baseline.mebibytes / 1024:.1f} GiB" for baseline in baselines),
    ]


def print_row(row: Sequence[str], width: int) -> None:
    print("|", " | ".join([*row, *[""] * (width - len(row))]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the workloads are kept; missing ones are written")
    parser.add_argument("scenarios", nargs="*", help=f"some of {', '.join(SCENARIOS)}; default all")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each command (default 5)")
    parser.add_argument("--cold", action="store_true", help="evict the files from the page cache before each run")
    parser.add_argument("--baselines", action="store_true", help="also time both Python scripts")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_intermixed_args()
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is named {', '.join(sorted(unknown))}")
    chosen = {name: SCENARIOS[name] for name in args.scenarios or SCENARIOS}

    binary = args.binary.resolve() if args.binary else build_samemodel()
    write_missing_workloads(args.folder, list(chosen.values()))
    header = [*COLUMNS, *(f"{style} script" for style in BASELINES if args.baselines)]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(binary, build_floor(), args.folder, scratch, args.runs, args.cold, args.baselines)
        print_row(header, len(header))
        print_row(["---"] * len(header), len(header))
        for name, scenario in chosen.items():
            print_row([name, *cells(scenario, bench.measure(scenario))], len(header))


if __name__ == "__main__":
    main()
