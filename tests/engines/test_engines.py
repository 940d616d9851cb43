"""How `parity` finds its engine, and what it gives that engine."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

CASE = Path(__file__).parents[1] / "cases/parity/side-file"
PACKAGE = importlib.metadata.distribution("onnxruntime")
LIBRARY = next(file.locate() for file in PACKAGE.files if file.name.startswith("libonnxruntime."))
INSTALLED = f"ONNX Runtime {PACKAGE.version}"


@pytest.fixture
def parity(binary, tmp_path):
    """Runs with no environment but the variables given."""

    def run(*options, model=CASE / "whole/model.onnx", **variables):
        command = [binary, "parity", CASE / "recording.safetensors", model, "--json", *options]
        done = subprocess.run(command, env={"HOME": tmp_path, **variables}, cwd=tmp_path, stdout=subprocess.PIPE)
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize(
    "variables",
    [
        {"ORT_DYLIB_PATH": LIBRARY},
        {"VIRTUAL_ENV": sys.prefix},
        {"CONDA_PREFIX": sys.prefix},
        {"PATH": Path(sys.executable).parent},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_onnx_runtime_is_found(parity, variables):
    report = parity(**variables)
    assert (report["engine"], report["passed"]) == (INSTALLED, True)


def test_the_embedded_engine_stands_in(parity):
    """Fails on a machine that has ONNX Runtime among its system libraries."""
    report = parity()
    assert (report["engine"].split()[0], report["passed"]) == ("rten", True)
    report = parity("--engine", "onnxruntime")
    assert report["verdict"] == "error"
    assert "pip install onnxruntime" in report["findings"][0]["message"]


def test_a_named_library_that_does_not_load_is_not_replaced(parity, tmp_path):
    report = parity(ORT_DYLIB_PATH=tmp_path / "absent.so", VIRTUAL_ENV=sys.prefix)
    assert report["verdict"] == "error"
    assert "ORT_DYLIB_PATH" in report["findings"][0]["message"]


@pytest.mark.parametrize("engine", ["onnxruntime", "embedded"])
def test_links_as_in_the_hub_cache_are_followed(parity, tmp_path, engine):
    for file in (CASE / "whole").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert parity("--engine", engine, model="model.onnx", VIRTUAL_ENV=sys.prefix)["passed"]
