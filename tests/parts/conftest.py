import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest


class Cluster:
    """Runs a comparison whole or in parts, in one folder."""

    def __init__(self, binary, folder):
        self.binary, self.folder, self.environment = binary, folder, None

    def run(self, *args):
        """The report, and how many bytes were read for it."""
        with tempfile.TemporaryFile() as output:
            command = [self.binary, *map(str, args), "--json"]
            with subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output) as process:
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                read = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
            output.seek(0)
            report = json.load(output)
        assert process.returncode == (0 if report["passed"] else 2 if report["verdict"] == "error" else 1)
        return report, read

    def __call__(self, *args):
        return self.run(*args)[0]

    def part(self, number, count, *args):
        """The file in which the part's report is stored."""
        report, self.last_read = self.run("compare", *args, "--part", f"{number}/{count}")
        path = self.folder / f"part-{number}-of-{count}.json"
        path.write_text(json.dumps(report))
        return path

    def agreed(self, count, *args):
        """The report that one run and `count` parts both give, and what each part reads as a fraction of one run."""
        single, whole = self.run("compare", *args)
        parts = {self.part(number, count, *args): self.last_read / whole for number in range(1, count + 1)}
        assert self("merge", *parts) == single | {"command": "merge"}
        return single, list(parts.values())

    def refusal(self, *parts):
        report = self("merge", *parts)
        assert (report["verdict"], report["entries"]) == ("error", [])
        return " ".join(f"{finding['code']}: {finding['message']}" for finding in report["findings"])


@pytest.fixture
def cluster(binary, tmp_path):
    return Cluster(binary, tmp_path)
