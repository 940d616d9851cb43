"""`resume` on a trainer whose faults are known."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trainer


class Resume:
    def __init__(self, binary, folder):
        self.binary, self.folder = binary, folder
        trainer.save(trainer.START, folder / "start")

    def line(self, faults="", flags="", count="{steps}", steps="3 --stop-after 1", out="{out}", start="--from start"):
        command = [sys.executable, trainer.__file__, "{checkpoint}", count, out, *faults.split()]
        options = f"{start} --work-dir work --steps {steps} {flags}".split()
        return [self.binary, "resume", *options, "--", *command]

    def __call__(self, faults="", flags="", **more):
        done = subprocess.run(self.line(faults, f"--json {flags}", **more), cwd=self.folder, capture_output=True)
        report = json.loads(done.stdout)
        assert done.returncode == {"error": 2}.get(report["verdict"], 0 if report["passed"] else 1)
        return report

    def kept(self):
        return list((self.folder / "work").glob("*"))


@pytest.fixture
def resume(binary, tmp_path):
    folder = tmp_path / "a b;$(c)"
    return Resume(binary, folder)


def said(report, code):
    return " ".join(finding["message"] for finding in report["findings"] if finding["code"] == code)


@pytest.mark.parametrize("form", ["", "json", "pickle"])
@pytest.mark.parametrize("faults", ["", "paths", "touches", "logs", "arguments", "no-best-yet", "gzips"])
def test_a_faithful_trainer_passes_and_leaves_nothing(resume, faults, form):
    report = resume(f"{faults} {form}", "--strict")
    assert (report["verdict"], report["passed"]) == ("identical", True)
    assert {"parameters", "optimizer", "random", "step", "data"} <= {entry["kind"] for entry in report["entries"]}
    assert resume.kept() == []


@pytest.mark.parametrize("form", ["", "json", "pickle", "numbered-file logs"])
@pytest.mark.parametrize(
    ("lost", "named"), [("momentum", "optimizer state"), ("cursor", "data cursor"), ("rng", "random state")]
)
def test_lost_state_is_named_apart_from_the_drift(resume, form, lost, named):
    report = resume(f"drops-{lost} {form}")
    assert report["verdict"] == "different"
    assert re.findall("optimizer state|data cursor|random state|parameters", said(report, "not-restored")) == [named]
    assert "parameters" in said(report, "drifted")
    [kept] = resume.kept()
    assert str(kept) in said(report, "work-folder")


@pytest.mark.parametrize("start", ["", "--from start"])
def test_a_fault_of_loading_that_every_load_repeats_is_caught(resume, start):
    assert resume(start=start)["verdict"] == "identical"
    report = resume("misloads", start=start)
    assert report["verdict"] == "different"
    assert "lr" in said(report, "not-restored")


def test_from_nothing_a_trainer_that_never_resumes_does_not_pass(resume):
    steps = {"count": "{stop}", "steps": "203 --stop-after 201", "start": ""}
    assert resume("absolute", **steps)["verdict"] == "identical"
    assert said(resume("absolute from-scratch", **steps), "checkpoint-unused")


def test_a_lost_average_is_a_cause_although_it_is_a_weight(resume):
    assert "parameters (ema)" in said(resume("drops-ema"), "not-restored")


def test_state_in_a_text_file_counts(resume):
    assert "the step (step.txt)" in said(resume("counts-afresh"), "not-restored")


def test_only_the_folder_is_normalised_in_a_path(resume):
    report = resume("path-and-count")
    assert [it["source"] for it in report["entries"] if it["status"] == "different"] == ["config.json.saved_to"]


@pytest.mark.parametrize(
    ("faults", "flags", "code", "words"),
    [
        ("noisy", "", "not-deterministic", r"weights: .*by up to \d.*use_deterministic_algorithms"),
        ("timed", "", "not-deterministic", r"config.json.seconds.*--ignore"),
        ("idle", "", "no-training", "did not change"),
        ("idle numbered-file logs", "", "no-training", "did not change"),
        ("every-step", "", "several-checkpoints", "--saved"),
        ("drops-momentum", "--atol 100", "no-training", "more than the tolerance"),
        ("drops-momentum", "--ignore weight --ignore ema --ignore momentum", "no-training", "--ignore"),
        ("diverges", "", "non-finite", "NaN"),
        ("diverges json", "", "non-finite", "NaN"),
        ("diverges pickle", "", "non-finite", "NaN"),
        ("crashes", "", "command-failed", "uninterrupted run.*\n.*\nout of memory\nin step 3"),
        ("alters", "", "input-altered", "changed .*optimizer.safetensors"),
        ("saves-nothing", "", "nothing-saved", "saved nothing"),
        ("", "--saved *.ckpt", "nothing-saved", "model.safetensors"),
        ("", "--assert nothing=1", "assert", "matches nothing"),
        ("", "--assert step", "usage", "GLOB=VALUE"),
    ],
)
def test_a_run_that_proves_nothing_gets_no_verdict(resume, faults, flags, code, words):
    report = resume(faults, flags)
    assert report["verdict"] == "error"
    assert re.search(words, said(report, code))


@pytest.mark.parametrize("pattern", ["seconds", "*seconds", "config.json.seconds"])
def test_a_name_is_matched_with_or_without_its_file(resume, pattern):
    report = resume("timed", f"--strict --ignore {pattern}")
    assert (report["passed"], report["counts"]["ignored"]) == (True, 1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"steps": "3 --stop-after 0"}, "between 0 and"),
        ({"steps": "3 --stop-after 3"}, "between 0 and"),
        ({"count": "3"}, "{steps}"),
        ({"count": "{total}"}, "{stop}"),
        ({"out": "out"}, "{out}"),
    ],
)
def test_a_wrong_call_runs_nothing(resume, call, words):
    report = resume(**call)
    assert report["verdict"] == "error"
    assert words in report["findings"][0]["message"]
    assert resume.kept() == []


@pytest.mark.parametrize(
    ("faults", "final", "verdict"),
    [
        ("", 203, "identical"),
        ("", 204, "different"),
        ("may-start-afresh", 203, "identical"),
        ("from-scratch", 203, "error"),
        ("from-scratch paths", 203, "error"),
        ("reads-only-the-config", 203, "error"),
    ],
)
def test_a_trainer_that_is_told_where_to_stop_must_read_its_checkpoint(resume, faults, final, verdict):
    report = resume(f"absolute {faults}", f"--start-step 200 --assert *step={final}", count="{stop}")
    assert report["verdict"] == verdict
    assert bool(said(report, "checkpoint-unused")) == (verdict == "error")


def test_a_trainer_that_saves_nothing_at_the_break_is_not_resumed(resume):
    report = resume("absolute saves-on-starting drops-momentum", "--start-step 200", count="{stop}")
    assert "nothing to resume" in said(report, "no-training")


def test_saved_takes_the_highest_number(resume):
    report = resume("every-step", "--saved step-* --assert step=203", steps="3 --stop-after 2")
    assert report["passed"]
    assert all(side["location"].endswith("step-11") for side in report["inputs"])


def test_a_log_is_shown_as_lines_of_text(resume):
    text = subprocess.run(resume.line("crashes"), cwd=resume.folder, capture_output=True, text=True).stdout
    assert "| out of memory\n" in text
    assert "\x1b" not in text


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("ending", ["timeout", signal.SIGINT, signal.SIGTERM])
def test_the_whole_process_group_ends(resume, ending):
    flags = "--json --timeout 4" if ending == "timeout" else "--json"
    with subprocess.Popen(resume.line("hangs", flags), cwd=resume.folder, stdout=subprocess.PIPE) as process:
        wait_until(Path(resume.folder, "pids").exists)
        if ending != "timeout":
            process.send_signal(ending)
        report = json.loads(process.communicate(timeout=30)[0])
    assert process.returncode == 2
    assert said(report, "timeout" if ending == "timeout" else "cancelled")
    wait_until(lambda: not any(map(is_running, Path(resume.folder, "pids").read_text().split())))


def test_a_receipt_vouches_for_the_starting_checkpoint(resume):
    def verify():
        return subprocess.run([resume.binary, "verify", "--strict", "receipt.json"], cwd=resume.folder).returncode

    assert resume("", "--receipt receipt.json")["passed"]
    text = (resume.folder / "receipt.json").read_text()
    start, whole, resumed = json.loads(text)["predicate"]["models"]
    assert whole["fingerprint"] == resumed["fingerprint"] != start["fingerprint"]
    assert [len(it["files"]) for it in (start, whole, resumed)] == [4, 4, 4]
    assert "samemodel-" not in text
    assert verify() == 0
    trainer.write_tensors(resume.folder / "start/optimizer.safetensors", momentum=[0.0] * 4)
    assert verify() == 1
