"""hf:// and web addresses, and how much is fetched for them."""

import json
import zipfile

import pytest

import synthetic
from repository import File
from samples import BOTH, CASES, RESHARDED, files_of, tampered

WEIGHTS = BOTH / "model.safetensors"


@pytest.mark.parametrize(
    "location",
    [
        "hf://acme/single",
        "hf://models/acme/single@main/pytorch_model.bin",
        "hf://acme/single@refs/pr/1",
        "hf://acme/single@refs%2Fpr%2F1/model.safetensors",
        "{hub}/acme/single",
        "{hub}/acme/single/blob/refs%2Fpr%2F1/model.safetensors",
        "{hub}/acme/single/resolve/main/pytorch_model.bin?download=true",
    ],
)
def test_each_spelling_is_read_at_one_commit(samemodel, hub, location):
    report = samemodel("compare", location.format(hub=hub.url), WEIGHTS)
    commit = hub.repositories["acme/single"].refs["refs/pr/1" if "refs" in location else "main"].id
    assert (report["verdict"], report["inputs"][0]["commit"]) == ("identical", commit)
    assert all(commit in request.url for request in hub.requests if "/resolve/" in request.url)
    assert not samemodel.home.exists()


def test_the_text_report_names_the_commit(samemodel, hub):
    commit = hub.repositories["acme/single"].refs["main"].id
    assert commit[:12] in samemodel.text("compare", "hf://acme/single", WEIGHTS).stdout


def test_folders_with_odd_names_in_a_paged_listing(samemodel, hub):
    hub.page_size = 2
    hub.add("acme/odd", {f"ü 100% #1?/{name}": data for name, data in files_of(RESHARDED / "old").items()})
    assert samemodel("compare", "hf://acme/odd/ü 100% #1?", RESHARDED / "new")["verdict"] == "identical"


def test_an_index_on_a_web_server_finds_its_shards(samemodel, hub):
    urls = {name: hub.publish(name, File(name, data)) for name, data in files_of(RESHARDED / "bad").items()}
    report = samemodel("compare", RESHARDED / "old", urls["model.safetensors.index.json"] + "?key=secret")
    assert (report["verdict"], report["counts"]["different"]) == ("different", 1)
    assert "secret" not in json.dumps(report)


def test_remote_files_give_the_entries_that_local_ones_do(samemodel, hub):
    pairs = [path.parent for path in sorted(CASES.glob("*/*/a.pt")) if path.with_name("b.safetensors").exists()]
    assert len(pairs) > 50
    for number, folder in enumerate(pairs):
        names = "a.pt", "b.safetensors"
        hub.add(f"cases/{number}", {name: folder / name for name in names})
        local = samemodel("compare", *(folder / name for name in names))
        remote = samemodel("compare", *(f"hf://cases/{number}/{name}" for name in names))
        assert (remote["verdict"], remote["entries"]) == (local["verdict"], local["entries"]), folder


def test_many_tensors_take_few_requests_and_connections(samemodel, hub, large, large_files):
    report = samemodel(*large)
    assert (report["verdict"], report["counts"]["compared"]) == ("identical", 301)
    assert len(hub.requests) < 30
    assert len({request.connection for request in hub.requests}) < len(hub.requests) - 3
    assert hub.downloaded() < 1.1 * large_files[0].stat().st_size


def test_inspect_fetches_headers_only(samemodel, hub, large):
    assert samemodel("inspect", "hf://acme/large")["counts"]["tensors"] == 301
    assert hub.downloaded() < 500_000


@pytest.mark.parametrize("layout", [{"column_major": True}, {"compression": zipfile.ZIP_DEFLATED}])
@pytest.mark.parametrize("both_remote", [False, True])
def test_other_layouts_take_few_requests(samemodel, hub, tmp_path, layout, both_remote):
    shapes = {"weight": (1500, 1500)}
    files = [synthetic.write_bin(tmp_path / "a.bin", shapes, **layout)]
    files.append(synthetic.write_safetensors(tmp_path / "b.safetensors", shapes))
    hub.add("acme/layout", {file.name: file for file in files})
    remote = samemodel(
        "compare", "hf://acme/layout/a.bin", "hf://acme/layout/b.safetensors" if both_remote else files[1]
    )
    local = samemodel("compare", *files)
    assert remote["counts"] == local["counts"]
    assert remote["entries"][0].get("cause") == local["entries"][0].get("cause")
    assert len(hub.requests) < 80


def test_remote_tensors_that_cross_are_not_fetched_over_and_over(samemodel, hub, tmp_path):
    shapes = {"weight": (512, 12_000)}
    files = {"a": synthetic.write_bin(tmp_path / "a", shapes, column_major=True)}
    hub.add("acme/wide", files | {"b": synthetic.write_safetensors(tmp_path / "b", shapes)})
    assert samemodel("compare", "hf://acme/wide/a", "hf://acme/wide/b", "--atol", "1")["verdict"] == "close"
    assert sum(request.sent for request in hub.requests) < 2.1 * files["a"].stat().st_size
    assert len(hub.requests) < 20


@pytest.mark.parametrize("which", [0, 1])
def test_files_with_one_sha256_are_not_downloaded(samemodel, hub, large_files, which):
    for name in ("acme/one", "acme/two"):
        hub.add(name, {"model.bin": large_files[which]})
    report = samemodel("compare", "hf://acme/one/model.bin", "hf://acme/two/model.bin")
    assert report["verdict"] == "identical"
    assert "301 tensors" in report.message("same-sha256")
    assert hub.downloaded() < 1_000_000


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_one_sha256_does_not_vouch_for_other_tensors_of_the_file(samemodel, hub, name):
    hub.add("acme/copy", {name: BOTH / name})
    location = f"hf://acme/single@refs/pr/1/{name}"
    swap = ["--rename", "layers.0.*=layers.1.*", "--rename", "layers.1.*=layers.0.*"]
    report = samemodel("compare", location, f"hf://acme/copy/{name}", *swap)
    assert (report["verdict"], report["counts"]["different"]) == ("different", 4)


def test_a_web_server_is_not_believed_about_content(samemodel, hub):
    files = [File("a.safetensors", WEIGHTS.read_bytes()), File("b.safetensors", tampered(WEIGHTS.read_bytes()))]
    files[1].sha256 = files[0].sha256
    assert samemodel("compare", hub.publish("a", files[0]), hub.publish("b", files[1]))["verdict"] == "different"
