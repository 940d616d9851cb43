import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("lightning_release.py", ["4 compared: 4 identical; 7 ignored", "different: not the same model"]),
        ("from_pretrained.py", ["equivalent: the same numbers", "12 missing"]),
        ("export_pose.py", ["Loaded 10 tensors", "--atol 1e-5 --rtol 0", "14 compared"]),
    ],
)
def test_example(name, lines, tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLES / name], cwd=tmp_path, text=True)
    assert [line for line in lines if line not in printed] == [], printed
    assert not list(tmp_path.iterdir())
