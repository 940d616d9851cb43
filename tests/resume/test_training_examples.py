"""The examples of `resume` and `reload`, on the real frameworks."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/resume"
QUIET = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TRAINER_ARGUMENTS = "{out} --checkpoint {checkpoint} --stop {stop} --total {total}"


class Example:
    def __init__(self, binary, folder, script, setup=None):
        self.binary, self.folder, self.script = binary, folder, [sys.executable, EXAMPLES / script]
        if setup:
            self.run(setup)

    def run(self, arguments):
        subprocess.run([*self.script, *arguments.split()], cwd=self.folder, env=QUIET, check=True)

    def judge(self, flags, arguments):
        line = [self.binary, *flags.split(), "--json", "--work-dir", "work", "--", *self.script, *arguments.split()]
        report = json.loads(subprocess.run(line, cwd=self.folder, env=QUIET, capture_output=True).stdout)
        said = defaultdict(str)
        for finding in report["findings"]:
            said[finding["code"]] += finding["message"]
        return report["verdict"], said


@pytest.fixture(scope="module")
def pytorch(binary, tmp_path_factory):
    return Example(binary, tmp_path_factory.mktemp("pytorch"), "plain_pytorch.py", "init start.pt")


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        (None, None),
        ("optimizer", "optimizer state"),
        ("scheduler", "scheduler"),
        ("rng", "random state"),
        ("loader", "data cursor"),
    ],
)
def test_pytorch_resumes_and_each_dropped_state_is_named(pytorch, dropped, named):
    verdict, said = pytorch.judge(
        "resume --steps 12 --stop-after 5 --assert step=12",
        "train {checkpoint} {out} --stop {stop} --total {total}" + (f" --drop {dropped}" if dropped else ""),
    )
    assert verdict == ("different" if dropped else "identical")
    assert not dropped or said["not-restored"].startswith(f"Not restored: the {named} (")


@pytest.mark.parametrize(("fault", "expected"), [("", "identical"), ("--drop eval", "different")])
def test_pytorch_reloads_unless_dropout_stays_on(pytorch, fault, expected):
    pytorch.run("predict start.pt .")
    verdict, _ = pytorch.judge("reload --model start.pt --expect predictions.json", "predict {model} {out} " + fault)
    assert verdict == expected


def test_a_healthy_trainer_passes_and_one_that_skips_no_data_does_not(binary, tmp_path):
    example = Example(binary, tmp_path, "hugging_face_trainer.py", "start --stop 2 --total 10")
    flags = "resume --from start/checkpoint-2 --start-step 2 --steps 8 --stop-after 3 --assert *step=10"
    verdict, said = example.judge(flags, TRAINER_ARGUMENTS)
    assert verdict == "identical", said
    verdict, said = example.judge(flags, TRAINER_ARGUMENTS + " --ignore-data-skip")
    assert verdict == "different"
    assert "data cursor" in said["not-restored"]


def test_stock_lightning_diverges_for_want_of_its_random_state(binary, tmp_path):
    example = Example(binary, tmp_path, "pytorch_lightning_trainer.py")
    flags = "resume --steps 8 --stop-after 4"
    verdict, said = example.judge(flags, TRAINER_ARGUMENTS)
    assert verdict == "different"
    assert "random state, which Lightning does not save" in said["not-restored"]
    verdict, said = example.judge(flags, TRAINER_ARGUMENTS + " --save-rng")
    assert verdict == "identical", said
