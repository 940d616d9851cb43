"""A seeded sample of the census."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from census import LEFT, NotBuiltError, faults
from tiny import model_types

#: Between them these have every kind of conversion, an alias, and a tie that is off by default.
ALWAYS = ["exaone", "kimi_k25", "llava", "mixtral", "qwen2", "qwen2_vl", "t5", "vit"]


@pytest.mark.parametrize("model_type", ALWAYS)
def test_the_verdicts_on_a_type_are_right(binary, model_type, tmp_path):
    assert list(faults(binary, model_type, tmp_path)) == []


def test_the_verdicts_on_a_sample_of_types_are_right(binary, tmp_path_factory):
    found = {}
    for model_type in random.Random(0).sample([name for name in model_types() if name not in LEFT], 40):
        try:
            found[model_type] = list(faults(binary, model_type, tmp_path_factory.mktemp("type")))
        except NotBuiltError:
            continue
    assert len(found) >= 20
    assert [fault for some in found.values() for fault in some] == []


def test_a_sample_of_onnx_exports_passes_and_fails_rightly(binary, tmp_path):
    script = Path(__file__).with_name("onnx_census.py")
    command = [sys.executable, script, binary, tmp_path, "bert", "marian", "opt", "--changes", "1", "--least", "0.8"]
    assert subprocess.run(command).returncode == 0
