"""More files, chunks and objects than a process could hold at once."""

import json
import resource
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

MANY_RANKS = Path(__file__).resolve().parents[1] / "benches/distributed_ranks.py"


def run(binary, *words, limit, most):
    done = subprocess.run(
        [binary, *words, "--json"], capture_output=True, preexec_fn=lambda: resource.setrlimit(limit, (most, most))
    )
    report = json.loads(done.stdout)
    return report["verdict"], {finding["code"] for finding in report["findings"]}


def test_more_shards_than_open_files(binary, tmp_path):
    for side in "ab":
        (tmp_path / side).mkdir()
        for number in range(1, 201):
            save_file({f"w{number}": torch.full((2,), number)}, tmp_path / f"{side}/m-{number:05}-of-00200.safetensors")
    verdict, _ = run(binary, "compare", tmp_path / "a", tmp_path / "b", limit=resource.RLIMIT_NOFILE, most=64)
    assert verdict == "identical"


@pytest.mark.parametrize(
    ("name", "start", "unit", "count"),
    [("a.pkl", b"\x80\x02", b"]", 39_000_000), ("a.json", b'{"a":[', b"0,", 9_000_000)],
)
def test_too_many_objects_are_refused_before_they_fill_the_memory(binary, tmp_path, name, start, unit, count):
    (tmp_path / name).write_bytes(start + unit * count)
    assert run(binary, "check", tmp_path / name, limit=resource.RLIMIT_DATA, most=2 << 30) == ("error", {"limit"})


def test_chunks_that_are_set_up_late_are_still_checked(binary, tmp_path):
    runpy.run_path(str(MANY_RANKS))["write"](tmp_path, ranks=128, tensors=400)
    within = {"limit": resource.RLIMIT_NOFILE, "most": 64}
    assert run(binary, "compare", tmp_path / "ranks", tmp_path / "export.safetensors", **within)[0] == "identical"
    file = tmp_path / "ranks/__127_0.distcp"
    file.write_bytes(file.read_bytes().replace(torch.full((4,), 127.0).numpy().tobytes(), bytes(16), 1))
    assert run(binary, "check", tmp_path / "ranks", **within) == ("broken", {"checksum"})
