"""`reload` and `resume` from Python. Their own tests are those of the command."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import samemodel

PREDICT = "import pathlib, sys; pathlib.Path(sys.argv[2], 'y.csv').write_text('y\\n' + open(sys.argv[1]).read())"
TRAIN = """
import sys, numpy
state = dict(numpy.load(sys.argv[1]))
momentum = state["momentum"] * (sys.argv[4] == "keep")
for _ in range(int(sys.argv[2])):
    momentum = 0.9 * momentum + 1
    state = {"weight": state["weight"] + momentum, "momentum": momentum, "step": state["step"] + 1}
numpy.savez(sys.argv[3] + "/last.npz", **state)
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "model").write_text("0.5\n")
    (tmp_path / "y.csv").write_text("y\n0.51\n")
    return tmp_path / "model", tmp_path / "y.csv"


def test_reload(files, tmp_path):
    command = [sys.executable, "-c", PREDICT, "{model}", "{out}"]
    assert samemodel.reload(*files, command, work_dir=tmp_path / "work").verdict == "different"
    assert samemodel.reload(*files, command, atol=0.02, timeout=600).verdict == "close"
    with pytest.raises(TypeError, match="command must be a list of words"):
        samemodel.reload(*files, " ".join(command))


@pytest.mark.parametrize(("momentum", "verdict"), [("keep", "identical"), ("lose", "different")])
def test_resume(momentum, verdict, tmp_path):
    np.savez(start := tmp_path / "start.npz", weight=np.ones(3), momentum=np.zeros(3), step=0)
    command = [sys.executable, "-c", TRAIN, "{checkpoint}", "{steps}", "{out}", momentum]
    report = samemodel.resume(start, command, steps=4, stop_after=2, assert_="step=4", work_dir=tmp_path / "work")
    assert report.verdict == verdict


def test_ctrl_c_ends_the_command_too(files, tmp_path):
    pid_file = tmp_path / "pid"

    def interrupt():
        while not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    command = ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', pid_file, "{model}", "{out}"]
    with pytest.raises(KeyboardInterrupt):
        samemodel.reload(*files, command, work_dir=tmp_path / "work")
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


def test_signals_stay_with_python(files):
    script = f"""
import signal, sys, samemodel
assert samemodel.reload(*sys.argv[1:], [sys.executable, "-c", {PREDICT!r}, "{{model}}", "{{out}}"], atol=1)
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script, *files], check=False).returncode == -signal.SIGTERM
