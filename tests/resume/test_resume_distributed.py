"""`resume` on distributed checkpoints. The command replays what real ranks saved, so it needs no PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SAVED = Path(__file__).resolve().parents[1] / "cases/distributed/resumed-run"
REPLAY = """
import pathlib, shutil, sys
saved, part, resumed, checkpoint, steps, out = sys.argv[1:]
name = steps if pathlib.Path(checkpoint).name == "start" else resumed
shutil.copytree(pathlib.Path(saved, name, part), out, dirs_exist_ok=True)
"""


@pytest.fixture(params=["ranks", "."], ids=["alone", "inside-a-folder"])
def resume(request, binary, tmp_path):
    def run(resumed):
        (tmp_path / "start").mkdir()
        command = [sys.executable, "-c", REPLAY, SAVED, request.param, resumed, "{checkpoint}", "{steps}", "{out}"]
        options = ["--json", "--from", "start", "--work-dir", "work", "--steps", "3", "--stop-after", "1"]
        done = subprocess.run([binary, "resume", *options, "--", *command], cwd=tmp_path, capture_output=True)
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("resumed", ["3-resumed", "3-on-one-rank"])
def test_a_faithful_run_passes_on_any_number_of_ranks(resume, resumed):
    report = resume(resumed)
    assert report["verdict"] == "identical"
    assert [entry["kind"] for entry in report["entries"]].count("parameters") == 2


def test_lost_optimizer_state_is_named(resume):
    report = resume("3-forgetful")
    assert report["verdict"] == "different"
    assert report["findings"][0]["code"] == "not-restored"
    assert "optimizer" in report["findings"][0]["message"]


def test_a_lost_rank_is_broken(resume):
    report = resume("lost")
    assert report["verdict"] == "broken"
    assert "__1_0.distcp" in report["findings"][0]["message"]
