"""The command in a terminal and in a pipeline."""

import json
import os
import pty
import statistics
import struct
import subprocess
from pathlib import Path

import pytest

QUICKSTART = Path(__file__).resolve().parents[1] / "examples/quickstart"
FAULTY = ["compare", QUICKSTART / "checkpoint.pt", QUICKSTART / "faulty.safetensors"]
PLAIN = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        header[name] = {
            "dtype": "F64",
            "shape": [len(values)],
            "data_offsets": [len(data), len(data) + 8 * len(values)],
        }
        data += struct.pack(f"<{len(values)}d", *values)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def run(binary, *args, **options):
    return subprocess.run([binary, *args], capture_output=True, text=True, env=PLAIN, check=False, **options)


def on_a_terminal(binary, environment):
    reader, writer = pty.openpty()
    subprocess.run([binary, *FAULTY], stdout=writer, env=PLAIN | environment, check=False)
    text = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)
    return text


def test_colour_is_for_terminals_that_want_it(binary):
    assert b"\x1b[" in on_a_terminal(binary, {})
    assert b"\x1b[" not in on_a_terminal(binary, {"NO_COLOR": "1"})
    assert "\x1b[" not in run(binary, *FAULTY).stdout


def test_layers_fold_and_the_verdict_comes_last(binary):
    text = run(binary, *FAULTY).stdout
    assert "layers.{0..3}.q_proj.weight (4): transposed" in text
    assert text.splitlines()[-1].startswith("different")


def test_a_closed_pipe_keeps_the_status(binary):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([binary, *FAULTY], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_long_lists_are_cut_until_asked_for(binary, tmp_path):
    names = [f"{letter}.weight" for letter in "abcdefghijklmnopqrst"]
    source = write_safetensors(tmp_path / "a", {name: [1.0] for name in ["kept", *names]})
    export = write_safetensors(tmp_path / "b", {"kept": [1.0]})
    cut = run(binary, "compare", source, export).stdout
    assert "t.weight" not in cut
    assert "12 more" in cut
    assert "t.weight" in run(binary, "compare", source, export, "--all").stdout


def test_statistics_are_those_of_the_finite_values(binary, tmp_path):
    finite = [1e9 + (index * 37 % 101) for index in range(40_000)] + [0.0]
    model = write_safetensors(tmp_path / "a", {"w": [*finite, float("nan"), float("-inf")]})
    stats = json.loads(run(binary, "inspect", model, "--stats", "--json").stdout)["contents"][0]["stats"]
    assert stats == pytest.approx(
        {"min": 0, "max": max(finite), "mean": statistics.fmean(finite), "std": statistics.pstdev(finite)}
        | {"zeros": 1, "nans": 1, "infinities": 1}
    )


def test_rules_never_replace_a_model(binary, tmp_path):
    model = write_safetensors(tmp_path / "a", {"w": [1.0]})
    before = model.read_bytes()
    assert run(binary, "compare", model, model, "--write-rules", model).returncode == 2
    assert model.read_bytes() == before


def test_a_named_pipe_does_not_hang(binary, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run(binary, "check", tmp_path / "pipe", timeout=60).stdout


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_the_flags(binary, shell):
    assert "allow-cast" in run(binary, "completions", shell).stdout
