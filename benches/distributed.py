"""Time distributed checkpoints against their export, and print a Markdown table. Linux only.

`sharded` reads from the page cache, and `s3` from a loopback bucket. `large` reads a pair that is a quarter larger than
the memory from disk. The files are written first, with the libraries of requirements/models.txt, and removed after.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from run import BENCHES, Contender, build_floor, build_samemodel, evict, print_row

COLUMNS = ("scenario", "read", "samemodel", "reference", "ratio", "target", "peak memory", "target")
MOST_MEBIBYTES = 256
MOST_RATIOS = {"rows": 1.5, "columns": 4}
MOST_RATIO_FROM_DISK = 1.15
MEMORY_GIBIBYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30


@dataclass
class Bench:
    binary: Path
    folder: Path
    runs: int

    def write(self, gibibytes: float, *forms: str) -> None:
        script = BENCHES / "distributed_workloads.py"
        subprocess.run([sys.executable, script, self.folder, str(gibibytes), *forms], check=True)

    def files(self, form: str) -> list[Path]:
        return sorted([*(self.folder / form).iterdir(), *(self.folder / "export").iterdir()])

    def race(
        self, name: str, form: str, root: str, reference: list[str], most: float | None, cold: bool = False
    ) -> None:
        """Compare `form` with the export, both below `root`, in turn with the command `reference`."""
        line: list[str | Path] = [self.binary, "compare", f"{root}{form}/", f"{root}export/", "--require", "identical"]
        ours, theirs, files = Contender(line, 0), Contender(reference, 0), self.files(form)
        for _ in range(self.runs):
            for contender in (ours, theirs):
                if cold:
                    evict(files)
                contender.run(self.folder)
        size, ratio = sum(file.stat().st_size for file in files) / 1e9, ours.median / theirs.median
        cells = [
            f"{size:.1f} GB",
            f"{ours.median:.2f} s, {size / ours.median:.2f} GB/s",
            f"{Path(reference[0]).name} {theirs.median:.2f} s",
            f"{ratio:.2f} x",
            f"{most:g} x" + ", **missed**" * (ratio > most) if most else "none",
            f"{ours.mebibytes:.0f} MiB",
            f"{MOST_MEBIBYTES} MiB" + ", **missed**" * (ours.mebibytes > MOST_MEBIBYTES),
        ]
        print_row([name, *cells], len(COLUMNS))

    def floor(self, form: str) -> list[str]:
        return [str(build_floor()), "read", *map(str, self.files(form))]

    def sharded(self) -> None:
        for form, most in MOST_RATIOS.items():
            self.race(form, form, "", self.floor(form), most)

    def s3(self) -> None:
        with subprocess.Popen([sys.executable, BENCHES / "bucket.py", self.folder], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                url = server.stdout.readline().decode().strip()
                settings = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench"}
                settings |= {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(self.folder), "PATH": os.environ["PATH"]}
                with mock.patch.dict("os.environ", settings, clear=True):
                    for form in MOST_RATIOS:
                        urls = [f"{url}/bench/{file.relative_to(self.folder)}" for file in self.files(form)]
                        curl = ["curl", "--silent", "--fail", "--parallel", "--parallel-immediate", *urls]
                        self.race(f"{form}, both sides on S3", form, "s3://bench/", curl, None)
            finally:
                server.kill()

    def large(self) -> None:
        self.race("rows, from disk", "rows", "", self.floor("rows"), MOST_RATIO_FROM_DISK, cold=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are written, on a real disk")
    parser.add_argument("scenarios", nargs="+", choices=["sharded", "s3", "large"])
    parser.add_argument("--gibibytes", type=float, help="of each model (default 1; for large, 5/8 of the memory)")
    parser.add_argument("--runs", type=int, help="timed runs of each command (default 5; for large, 1)")
    parser.add_argument("--binary", type=Path, help="time this binary instead of building one")
    args = parser.parse_args()
    is_large = "large" in args.scenarios
    if is_large and len(args.scenarios) > 1:
        parser.error("large runs by itself")
    binary = args.binary.resolve() if args.binary else build_samemodel()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        bench = Bench(binary, Path(scratch).resolve(), args.runs or (1 if is_large else 5))
        if is_large:
            bench.write(args.gibibytes or MEMORY_GIBIBYTES * 5 / 8, "rows")
        else:
            bench.write(args.gibibytes or 1, *MOST_RATIOS)
        print_row(COLUMNS, len(COLUMNS))
        print_row(["---"] * len(COLUMNS), len(COLUMNS))
        for scenario in args.scenarios:
            getattr(bench, scenario)()


if __name__ == "__main__":
    main()
