"""The step of action.yml that compares, run as GitHub's runner runs it."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[1]
STEP = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]


@pytest.mark.parametrize(
    ("export", "options", "status", "verdict", "heading"),
    [
        ("model.safetensors", "", 0, "equivalent", "### Passed"),
        ("faulty.safetensors", "", 1, "different", "### Not passed"),
        ("faulty.safetensors", "--ignore *\n--strict", 2, "error", "### No verdict"),
        ("--help; $(exit 0)", "", 2, "error", "### No verdict"),
    ],
)
def test_the_summary_holds_the_report(binary, tmp_path, export, options, status, verdict, heading):
    summary, output = tmp_path / "summary", tmp_path / "output"
    variables = {"SOURCE": "checkpoint.pt", "EXPORT": export, "OPTIONS": options}
    assert variables.keys() == STEP["env"].keys()
    variables |= {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_OUTPUT": str(output)}
    variables["PATH"] = f"{Path(binary).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-eo", "pipefail", "-c", STEP["run"]]
    assert subprocess.run(command, cwd=ROOT / "examples/quickstart", env=variables).returncode == status
    assert summary.read_text().startswith(heading)
    assert output.read_text() == f"verdict={verdict}\n"
