"""Receipts of models on the Hub and on the web."""

import hashlib
import json

import pytest

from repository import File
from samples import BOTH, CARD_AND_CONFIG, CASES, GOOD, TAMPERED, files_of, tampered

WEIGHTS = BOTH / "model.safetensors"


@pytest.fixture
def receipt(tmp_path):
    return tmp_path / "receipt.json"


def models(receipt):
    return json.loads(receipt.read_text())["predicate"]["models"]


def test_large_files_are_not_downloaded_for_their_sha256(samemodel, hub, receipt, large_files):
    repository = hub.add("acme/both", {"model.safetensors": WEIGHTS, "pytorch_model.bin": large_files[0]})
    assert samemodel("compare", WEIGHTS, "hf://acme/both", "--receipt", receipt)["passed"]
    export = models(receipt)[1]
    assert export["commit"] == repository.refs["main"].id
    assert export["files"][1]["sha256"] == hashlib.sha256(large_files[0].read_bytes()).hexdigest()
    assert samemodel("verify", receipt, "--strict")["passed"]
    assert not any("pytorch_model.bin" in request.url for request in hub.requests)
    repository.commit({"README.md": "New"})
    assert "commit" in samemodel("verify", receipt, "--strict").codes
    repository.commit({"model.safetensors": tampered(WEIGHTS.read_bytes())})
    assert "model.safetensors has changed" in samemodel("verify", receipt).message("changed-file")


@pytest.mark.parametrize("name", ["acme/single", "acme/sharded"])
def test_a_pull_request_before_and_after_its_merge(samemodel, hub, receipt, name):
    assert samemodel("pr", name, GOOD, "--receipt", receipt)["passed"]
    assert samemodel("verify", receipt, "--strict")["passed"]
    hub.repositories[name].merge(GOOD)
    assert samemodel("verify", receipt, f"hf://{name}", "--strict")["passed"]
    assert "fingerprint" in samemodel("verify", receipt, f"hf://{name}@refs/pr/{TAMPERED}").codes
    assert not samemodel("pr", name, TAMPERED, "--receipt", receipt)["passed"]
    assert samemodel("verify", receipt).codes == ["failed-receipt"]


def test_a_pull_request_of_several_conversions(samemodel, hub, receipt):
    parts = ("unet", "vae")
    repository = hub.add("acme/parts", {f"{it}/pytorch_model.bin": BOTH / "pytorch_model.bin" for it in parts})
    number = repository.pull_request({f"{it}/model.safetensors": WEIGHTS for it in parts})
    assert samemodel("pr", "acme/parts", number, "--receipt", receipt)["passed"]
    assert samemodel("verify", receipt, "hf://acme/parts")["verdict"] == "different"
    repository.merge(number)
    assert samemodel("verify", receipt, "hf://acme/parts", "--strict")["passed"]
    repository.commit({"vae/modeling.py": "pass"})
    assert "vae/modeling.py was added" in samemodel("verify", receipt, "hf://acme/parts").message("added-file")


def test_a_receipt_that_was_uploaded_with_its_release(samemodel, hub):
    repository = hub.add("acme/release", files_of(CASES.parent / "receipts/v1"))
    assert samemodel("verify", "hf://acme/release/receipt.json", "--strict")["passed"]
    repository.commit({"release/config.json": CARD_AND_CONFIG["config.json"] + " "})
    assert "changed-file" in samemodel("verify", "hf://acme/release/receipt.json").codes


def test_a_web_address_loses_its_secret(samemodel, hub, receipt, large_files):
    url = hub.publish("b.safetensors", File("b.safetensors", large_files[1]))
    assert samemodel("compare", large_files[0], url + "?key=hush", "--receipt", receipt)["passed"]
    source, export = models(receipt)
    assert "hush" not in receipt.read_text()
    assert export["files"][0]["sha256"] == hashlib.sha256(large_files[1].read_bytes()).hexdigest()
    assert source["fingerprint"] == export["fingerprint"]
    assert samemodel("verify", receipt)["passed"]
