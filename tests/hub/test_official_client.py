"""The loopback Hub is worth testing against only if the official client takes it for the real one."""

import socket
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import HfApi, close_session, errors

from samples import BOTH, RESHARDED, files_of
from server import STRANGER_TOKEN


@pytest.fixture(autouse=True)
def online(monkeypatch):
    """The censuses, once imported, keep this process offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@pytest.fixture
def api(hub, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    hub.page_size = 2
    return HfApi(endpoint=hub.url, token=False)


def test_it_reads_a_pull_request(api, hub, tmp_path):
    details = api.get_discussion_details("acme/sharded", 1)
    assert (details.is_pull_request, details.target_branch) == (True, "refs/heads/main")
    commits = [commit.commit_id for commit in api.list_repo_commits("acme/sharded", revision=details.git_reference)]
    assert commits == [details.events[0].oid, api.model_info("acme/sharded").sha]
    assert len(api.list_repo_files("acme/sharded", revision="refs/pr/1")) == 9
    folder = api.snapshot_download("acme/sharded", revision="refs/pr/1", cache_dir=tmp_path)
    assert files_of(Path(folder)).items() >= files_of(RESHARDED / "new").items()


def test_it_understands_the_refusals(api, hub, tmp_path):
    hub.add("acme/gated", {"config.json": "{}"}, "gated")
    with pytest.raises(errors.GatedRepoError):
        api.hf_hub_download("acme/gated", "config.json", cache_dir=tmp_path, token=STRANGER_TOKEN)
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info("acme/absent", token=STRANGER_TOKEN)
    with pytest.raises(errors.RevisionNotFoundError):
        api.model_info("acme/single", revision="absent")


@pytest.mark.parametrize("keeps_listing", [True, False])
def test_its_cache_is_read_online_and_offline(api, hub, samemodel, keeps_listing):
    cache = samemodel.home / "hub"
    api.snapshot_download("acme/sharded", cache_dir=cache)
    for listing in [] if keeps_listing else list(cache.glob("*/trees/*")):
        listing.unlink()
    args = "compare", "hf://acme/sharded", RESHARDED / "new", "--weights-only"
    hub.requests.clear()
    assert samemodel(*args)["verdict"] == "identical"
    assert all("/api/models/" in request.url for request in hub.requests)

    hub.requests.clear()
    report = samemodel(*args, HF_HUB_OFFLINE="yes", HF_HOME="elsewhere", HF_HUB_CACHE=str(cache))
    assert report["verdict"] == "identical"
    assert report["inputs"][0]["commit"] == hub.repositories["acme/sharded"].refs["main"].id
    assert ("partial-cache" in report.codes) != keeps_listing
    assert samemodel("inspect", "hf://acme/single", HF_HUB_OFFLINE="1").codes == ["offline"]
    assert samemodel("pr", "acme/sharded", 1, HF_HUB_OFFLINE="1").codes[0] == "offline"
    assert hub.requests == []


def test_a_cached_file_that_is_cut_short_is_fetched_instead(api, samemodel):
    cached = api.hf_hub_download("acme/single", "pytorch_model.bin", cache_dir=samemodel.home / "hub")
    Path(cached).write_bytes(b"PK")
    assert samemodel("check", "hf://acme/single")["verdict"] == "sound"


@pytest.mark.parametrize(
    ("name", "old", "new"), [("pytorch_model.bin", b"weight", b"wieght"), ("config.json", b"8", b"9")]
)
def test_a_cached_file_is_used_only_if_it_has_the_hubs_hash(api, hub, samemodel, tmp_path, name, old, new):
    true = api.snapshot_download("acme/single", local_dir=tmp_path / "true")
    cached = Path(api.snapshot_download("acme/single", cache_dir=samemodel.home / "hub"), name)
    cached.write_bytes(cached.read_bytes().replace(old, new))
    assert samemodel("compare", "hf://acme/single", true)["verdict"] == "identical"
    assert samemodel("compare", "hf://acme/single", true, HF_HUB_OFFLINE="1").codes == ["cache"]


def test_a_bucket_is_read_as_it_lists_it(api, hub, samemodel):
    files = {f"run/{name}": content for name, content in files_of(RESHARDED / "new").items()}
    hub.add_bucket("acme/runs", files | {"run-2/model.safetensors": (BOTH / "model.safetensors").read_bytes()[:-8]})
    assert {it.path for it in api.list_bucket_tree("acme/runs", "run/", recursive=True)} == set(files)
    assert samemodel("compare", "hf://buckets/acme/runs/run", RESHARDED / "new")["verdict"] == "identical"
    assert samemodel("compare", "hf://buckets/acme/runs/run", RESHARDED / "bad")["verdict"] == "different"
    assert samemodel("check", "hf://buckets/acme/runs/run-2/model.safetensors")["verdict"] == "broken"
    assert samemodel("check", "hf://buckets/acme/absent")["verdict"] == "error"


@pytest.mark.parametrize(
    "variables",
    [
        {"HTTP_PROXY": "{proxy}"},
        {"HTTPS_PROXY": "{proxy}"},
        {"ALL_PROXY": "{proxy}"},
        {"http_proxy": "", "HTTP_PROXY": "{proxy}"},
        *({"HTTP_PROXY": "{proxy}", "NO_PROXY": it} for it in ("*", "a.example, 127.0.0.1", "localhost", "127.0.0.2")),
        *({"ALL_PROXY": "{proxy}", "no_proxy": it} for it in ("127.0.0.1:1", "http://127.0.0.1", "https://127.0.0.1")),
    ],
    ids=str,
)
def test_a_proxy_is_used_where_it_uses_one(hub, samemodel, variables):
    """The proxy is a closed port, so a client that goes through it fails."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {
            name: it.format(proxy=f"http://127.0.0.1:{closed.getsockname()[1]}") for name, it in variables.items()
        }
        with mock.patch.dict("os.environ", hub.environment(samemodel.home, **variables), clear=True):
            close_session()
            try:
                is_direct = HfApi(endpoint=hub.url, token=False).repo_exists("acme/single")
            except Exception as error:  # noqa: BLE001 (its HTTP library's own)
                is_direct = type(error).__name__ != "ConnectError" and pytest.fail(repr(error))
            close_session()
        assert samemodel("inspect", "hf://acme/single", **variables)["passed"] == is_direct
