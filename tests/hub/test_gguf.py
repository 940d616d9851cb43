"""GGUF files, splits and folders behind a network."""

import pytest

from repository import File
from samples import CASES, files_of

SPLITS = CASES / "gguf-converted/splits"
LLAMA = CASES / "gguf-converted/llama"
LAST = "m-00003-of-00003.gguf"


@pytest.fixture
def quantiser(hub):
    """A repository with one model as splits in a subfolder, and another beside it."""
    hub.add("acme/source", files_of(SPLITS / "hf"))
    splits = {f"BF16/{name}": data for name, data in files_of(SPLITS / "split").items()}
    hub.add("acme/gguf", splits | {"other-F16.gguf": LLAMA / "good.gguf"})


@pytest.mark.parametrize("export", [[f"hf://acme/gguf/BF16/{LAST}"], ["hf://acme/gguf", "--variant", "bf16"]])
def test_splits_on_the_hub_are_one_model(samemodel, quantiser, export):
    report = samemodel("compare", "hf://acme/source", *export)
    assert (report["verdict"], len(report["inputs"][1]["files"])) == ("equivalent", 3)
    assert "tokenizer.model" in report.message("settings-compared")


def test_a_repository_of_several_models_lists_them(samemodel, quantiser):
    assert "other-F16.gguf" in samemodel("inspect", "hf://acme/gguf").message("several-models")


def test_a_lost_split_is_named(samemodel, hub):
    hub.add("acme/lost", files_of(SPLITS / "lost"))
    report = samemodel("check", "hf://acme/lost")
    assert report["verdict"] == "broken"
    assert "m-00002-of-00003.gguf" in report.message("lost-shard")


def test_splits_on_a_web_server_find_each_other(samemodel, hub):
    urls = {name: hub.publish(name, File(name, data)) for name, data in files_of(SPLITS / "split").items()}
    assert samemodel("compare", SPLITS / "hf", urls[LAST])["verdict"] == "equivalent"


def test_a_step_left_out_is_named_from_a_remote_source(samemodel, hub):
    hub.add("acme/llama", files_of(LLAMA / "hf"))
    report = samemodel("compare", "hf://acme/llama", LLAMA / "faulty.gguf")
    assert report["counts"]["different"] == 5
    assert "`permute` step was left out" in report.message("reordered")
