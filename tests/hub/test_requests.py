"""How much is asked of the Hub, and with which token."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from samples import BOTH
from server import TOKEN


def test_a_file_is_resolved_once_and_without_a_range(samemodel, hub, large):
    assert samemodel(*large)["verdict"] == "identical"
    (resolved,) = (it for it in hub.requests if "/resolve/" in it.url)
    assert "range" not in resolved.headers
    assert sum("/files/" in it.url for it in hub.requests) > 2


def test_the_token_is_withheld_on_request(samemodel, hub):
    hub.add("acme/private", {"model.safetensors": BOTH / "model.safetensors"}, "private")
    assert samemodel("check", "hf://acme/private", HF_TOKEN=TOKEN)["passed"]
    hub.requests.clear()
    assert not samemodel("check", "hf://acme/private", HF_TOKEN=TOKEN, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")["passed"]
    assert [it.headers.get("authorization") for it in hub.requests] == [None]


@pytest.mark.parametrize("remote", [[0], [1], [0, 1]], ids=["source", "export", "both"])
def test_a_transposed_tensor_is_downloaded_once(samemodel, hub, tmp_path, remote):
    values = np.random.default_rng(0).random((64, 100_000), np.float32)
    sides = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    save_file({"weight": values}, sides[0])
    values[63, 77_777] += 1
    save_file({"weight": values.T.copy()}, sides[1])
    (tmp_path / "rules.toml").write_text(
        'version = 1\n[[rule]]\nsource = "weight"\nexport = "weight"\ntranspose = true\n'
    )
    for side in remote:
        hub.add(f"acme/{side}", {"model.safetensors": sides[side]})
        sides[side] = f"hf://acme/{side}/model.safetensors"
    line = "compare", *sides, "--rules", tmp_path / "rules.toml"
    assert samemodel(*line)["entries"][0]["stats"]["first_index"] == [77_777, 63]
    values[63, 77_777] -= 1
    save_file({"weight": values}, tmp_path / "a.safetensors")
    save_file({"weight": values.T.copy()}, tmp_path / "b.safetensors")
    hub.requests.clear()
    assert samemodel(*line)["verdict"] == "equivalent"
    assert hub.downloaded() < 1.2 * len(remote) * values.nbytes
