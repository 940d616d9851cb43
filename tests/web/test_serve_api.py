"""The JSON API of `serve`, and what it refuses."""

import subprocess

import pytest

from models import safetensors
from samples import GOOD, TAMPERED
from server import TOKEN

JOB = {"command": "pr", "repository": "acme/single", "number": GOOD}


def test_a_job_gives_the_commands_report(serve):
    served = serve()
    job = served.submit(**JOB | {"number": TAMPERED})
    report = served.report(job)
    assert (report["command"], report["verdict"], report["counts"]["different"]) == ("pr", "different", 1)
    status, finished = served.call("DELETE", f"/api/jobs/{job}")
    assert (status, finished["id"], finished["state"], finished["verdict"]) == (200, job, "finished", "different")
    assert served.report(job) == report


def test_a_missing_repository_is_an_error_and_the_next_job_runs(serve):
    served = serve()
    jobs = [served.submit(**JOB | {"repository": "acme/absent"}), served.submit(**JOB)]
    assert [served.report(job)["verdict"] for job in jobs] == ["error", "identical"]


def test_cancelling_a_waiting_job_frees_its_place(hub, serve):
    hub.latency = 20
    served = serve()
    running = served.submit(**JOB)
    assert served.wait_for(running, "running").items() >= {"id": running, "done": 0, "total": 0}.items()
    first, second, *_ = [served.submit(**JOB) for _ in range(16)]
    assert served.call("POST", "/api/jobs", JOB)[0] == 503
    assert served.call("GET", f"/api/jobs/{first}/report")[0] == 409

    assert served.call("DELETE", f"/api/jobs/{first}")[1]["state"] == "finished"
    assert [finding["code"] for finding in served.report(first)["findings"]] == ["cancelled"]
    assert served.call("GET", f"/api/jobs/{second}")[1].items() >= {"state": "queued", "ahead": 1}.items()
    assert served.call("POST", "/api/jobs", JOB)[0] == 202


def test_only_hub_repositories_are_taken(hub, serve, tmp_path):
    local = tmp_path / "model.safetensors"
    local.write_bytes(safetensors({"weight": [1]}))
    served = serve()
    for text in [str(local), local.as_uri(), "../model", f"{hub.files_url}/acme/single", "hf://acme/single/../../x"]:
        for request in [
            JOB | {"repository": text},
            {"command": "compare", "source": text, "export": "acme/single"},
            {"command": "compare", "source": "acme/single", "export": text},
        ]:
            status, answer = served.call("POST", "/api/jobs", request)
            assert status == 400
            assert "is not a repository on the Hugging Face Hub" in answer["error"]
    assert hub.requests == []


def test_an_id_that_is_also_a_local_path_means_the_hub(hub, serve, tmp_path, monkeypatch):
    (tmp_path / "acme/local").mkdir(parents=True)
    (tmp_path / "acme/local/model.safetensors").write_bytes(safetensors({"weight": [1]}))
    monkeypatch.chdir(tmp_path)
    served = serve()
    assert (
        served.report(served.submit(command="compare", source="acme/local", export="acme/local"))["verdict"] == "error"
    )
    assert "acme/local" in hub.requests[0].url


def test_a_faulty_request_is_told_why(hub, serve):
    served = serve()
    address = "https://huggingface.co/acme/single/discussions/2"
    for body, status, reason in [
        (b"{", 400, "JSON"),
        (JOB | {"command": "inspect"}, 400, "inspect"),
        (JOB | {"rules": "rules.toml"}, 400, "unknown field `rules`"),
        (JOB | {"source": "acme/single"}, 400, "pr takes"),
        ({"command": "compare", "source": "acme/single"}, 400, "compare takes"),
        (JOB | {"number": None}, 400, "number"),
        (JOB | {"repository": address}, 400, "pull request 2"),
        (JOB | {"atol": -1}, 400, "negative"),
        (JOB | {"ignore": ["x" * 17_000]}, 413, "limit"),
    ]:
        answer = served.call("POST", "/api/jobs", body)
        assert answer[0] == status and reason in answer[1]["error"], answer
    assert served.call("POST", "/api/jobs", JOB, {"Content-Type": "text/plain"})[0] == 415
    assert hub.requests == []


def test_host_is_checked(serve):
    served = serve("--allow-host", "Checks.Example")
    for host in [f"localhost:{served.port}", "127.0.0.1:9000", "[::1]", "checks.example"]:
        assert served.call("GET", "/", headers={"Host": host})[0] == 200, host
    for host in ["elsewhere.example", "localhost.example", "127.0.0.1.example", "x@localhost", "192.0.2.7", ""]:
        for path in ["/", "/api/jobs/0", "/absent"]:
            assert served.call("GET", path, headers={"Host": host})[0] == 403, host


def test_origin_is_checked(hub, serve):
    served = serve()
    for origin in ["https://elsewhere.example", "null", "http://127.0.0.1", f"{served.url}.example"]:
        assert served.call("POST", "/api/jobs", JOB, {"Origin": origin})[0] == 403, origin
        assert served.call("DELETE", "/api/jobs/0", headers={"Origin": origin})[0] == 403, origin
    assert hub.requests == []
    assert served.call("POST", "/api/jobs", JOB, {"Origin": served.url})[0] == 202


@pytest.mark.parametrize(
    ("arguments", "is_used"),
    [
        ([], True),
        (["--allow-host", "checks.example"], False),
        (["--allow-host", "checks.example", "--share-token"], True),
    ],
)
def test_a_page_that_others_can_reach_uses_the_token_only_if_told_to(hub, serve, arguments, is_used):
    hub.repositories["acme/single"].access = "private"
    served = serve(*arguments, HF_TOKEN=TOKEN)
    for request in [JOB, {"command": "compare", "source": "acme/single", "export": "acme/single@refs/pr/1"}]:
        report = served.report(served.submit(**request))
        assert report["verdict"] == ("identical" if is_used else "error")
        assert TOKEN not in str(report)
    assert any("authorization" in request.headers for request in hub.requests) == is_used


def test_a_port_in_use_is_named(binary, hub, serve, tmp_path):
    port = serve().port
    command = [binary, "serve", "--port", str(port)]
    done = subprocess.run(command, env=hub.environment(tmp_path), capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    assert f"Cannot listen on 127.0.0.1:{port}" in done.stderr
