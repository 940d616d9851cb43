"""A fault is either overcome or reported as `error`. It never becomes a verdict on the model."""

import contextlib
import select
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest

from repository import File
from samples import BOTH, CARD_AND_CONFIG, RESHARDED, add_samples, files_of
from server import STRANGER_TOKEN, TOKEN, Hub

AT_ONCE = {"Retry-After": "0"}
WEIGHTS = {"model.safetensors": BOTH / "model.safetensors"}


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
@pytest.mark.parametrize("path", ["/api/", "/files/"])
def test_a_busy_server_is_asked_five_more_times(samemodel, hub, status, path):
    hub.fail(status, times=5, path=path, headers=AT_ONCE)
    assert samemodel("check", "hf://acme/single")["verdict"] == "sound"
    hub.fail(status, times=6, path=path, headers=AT_ONCE)
    report = samemodel("check", "hf://acme/single")
    assert report["verdict"] == "error"
    assert str(status) in report.message("network")


def test_an_exhausted_quota_is_waited_out(samemodel, hub):
    hub.fail(429, times=1, headers={"RateLimit": '"api";r=0;t=1', **AT_ONCE})
    assert samemodel("inspect", "hf://acme/single")["verdict"] == "sound"
    assert hub.requests[1].started - hub.requests[0].started >= 2


@pytest.mark.parametrize(
    ("kind", "times"),
    [("drop", 6), ("hang-up", 1), ("stall", 1), ("expire", 1), ("ignore-range", 10**6), ("short-range", 10**6)],
)
@pytest.mark.parametrize("after", [1, 5])
def test_a_download_overcomes(samemodel, hub, large, kind, times, after):
    hub.fail(kind, times, "/files/", after)
    assert samemodel(*large, HF_HUB_DOWNLOAD_TIMEOUT="1")["verdict"] == "identical"
    assert hub.faults[0].times < times


def test_a_dropped_connection_resumes_at_its_offset(samemodel, hub, large, large_files):
    hub.fail("drop", times=6, path="/files/", after=3)
    assert samemodel(*large)["verdict"] == "identical"
    assert hub.downloaded() < 1.1 * large_files[0].stat().st_size


def test_a_dropped_listing_is_fetched_again(samemodel, hub):
    hub.fail("drop", times=1, path="/tree/")
    assert samemodel("pr", "acme/sharded", 1)["verdict"] == "identical"


@pytest.mark.parametrize("kind", ["wrong-range", "wrong-size", 403, 404, 503])
def test_failing_at_any_request_is_an_error(samemodel, hub, large, kind):
    samemodel(*large)
    count = sum("/files/" in request.url for request in hub.requests)
    for after in (0, 1, 2, count // 2, count - 2):
        hub.faults.clear()
        hub.fail(kind, path="/files/", after=after, headers=AT_ONCE)
        assert samemodel(*large)["verdict"] == "error", after


@pytest.mark.parametrize("kind", [404, 503])
@pytest.mark.parametrize("line", ["pr acme/sharded 1", "compare hf://acme/sharded hf://acme/twin"])
def test_no_failed_request_becomes_a_verdict(samemodel, hub, kind, line):
    hub.add("acme/twin", CARD_AND_CONFIG | files_of(RESHARDED / "new"))
    assert samemodel(*line.split())["passed"]
    for after in range(len(hub.requests)):
        hub.faults.clear()
        hub.fail(kind, after=after, headers=AT_ONCE)
        assert samemodel(*line.split())["verdict"] == "error", after


def test_a_file_that_changes_on_a_web_server(samemodel, hub):
    hub.fail("new-etag", after=1)
    url = hub.publish("model", File("model.safetensors", BOTH / "model.safetensors"))
    assert samemodel("inspect", url).codes == ["changed"]


def test_a_server_that_never_answers_times_out(samemodel, hub):
    hub.latency = 3
    assert "timed out" in samemodel("inspect", "hf://acme/single", HF_HUB_DOWNLOAD_TIMEOUT="1").message("network")


def test_a_sign_in_page_in_place_of_the_api(samemodel, hub):
    hub.fail("not-json")
    assert "proxy" in samemodel("inspect", "hf://acme/single").message("network")


def test_a_redirect_loop_ends(samemodel, hub):
    hub.fail(302, headers={"Location": "/again"})
    assert "too many" in samemodel("inspect", "hf://acme/single").message("network")


@pytest.mark.parametrize(
    ("args", "token", "code", "says"),
    [
        ("inspect hf://acme/absent", TOKEN, "no-repository", "no such repository"),
        ("inspect hf://acme/private", "", "no-repository", "private"),
        ("inspect hf://acme/gated", "", "gated", "Accept its terms"),
        ("inspect hf://acme/gated", STRANGER_TOKEN, "gated", "no access"),
        ("inspect hf://acme/single", "hf_Revoked", "bad-token", "rejects your token"),
        ("inspect hf://acme/single", f"{TOKEN}\nx", "bad-token", "character"),
        ("inspect hf://acme/single@absent", "", "no-revision", "no such branch"),
        ("inspect hf://acme/single/absent.bin", "", "not-found", "does not exist"),
        ("inspect hf://gpt2", "", "usage", "owner/name"),
        ("pr acme/single 9", "", "no-pull-request", "no pull request 9"),
        ("pr acme/single 3", "", "no-pull-request", "is a discussion"),
        ("pr acme/absent 1", TOKEN, "no-repository", "no such repository"),
        ("pr acme/single", "", "usage", "number"),
    ],
)
def test_each_refusal_has_its_own_message(samemodel, hub, args, token, code, says):
    hub.add("acme/private", WEIGHTS, "private")
    hub.add("acme/gated", WEIGHTS, "gated")
    hub.repositories["acme/single"].discuss("A question")
    report = samemodel(*args.split(), HF_TOKEN=token)
    assert report["verdict"] == "error"
    assert says in report.message(code)


@pytest.mark.parametrize("saved_as", [None, TOKEN + "\n", f"\ufeff{TOKEN}\r\n"])
def test_the_token_goes_to_the_hub_alone(samemodel, hub, saved_as):
    hub.add("acme/private", WEIGHTS, "private")
    samemodel.home.mkdir()
    (samemodel.home / "token").write_bytes((saved_as or STRANGER_TOKEN).encode())
    assert samemodel("check", "hf://acme/private", HF_TOKEN="" if saved_as else TOKEN)["verdict"] == "sound"
    seen = {(request.url.startswith(hub.url + "/"), request.headers.get("authorization")) for request in hub.requests}
    assert seen == {(True, f"Bearer {TOKEN}"), (False, None)}


def test_a_token_that_the_server_quotes_is_not_printed(samemodel, hub):
    hub.fail(400, headers={"X-Error-Message": f"Cannot parse Bearer {TOKEN}"})
    assert "Cannot parse" in samemodel("inspect", "hf://acme/single", HF_TOKEN=TOKEN).message("refused")


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        port = int(self.rfile.readline().split()[1].rpartition(b":")[2])
        while self.rfile.readline().strip():
            pass
        self.server.ports.add(port)
        with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.connection: far, far: self.connection}
            while data := (ready := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[ready].sendall(data)


def test_a_proxy_is_used_unless_the_host_is_exempt(samemodel, hub):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.ports = set()
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        assert samemodel("check", "hf://acme/single", HTTP_PROXY=address, NO_PROXY="127.0.0.1")["passed"]
        assert proxy.ports == set()
        assert samemodel("check", "hf://acme/single", HTTP_PROXY=address)["passed"]
        assert proxy.ports == {server.server_port for server in hub.servers}
        proxy.shutdown()


def test_https_needs_a_trusted_certificate_and_is_never_left(samemodel, hub, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    make += " -addext basicConstraints=CA:FALSE"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Hub(tls=context) as secure:
        add_samples(secure)
        args, trusting = ("check", "hf://acme/single"), {"HF_ENDPOINT": secure.url, "SSL_CERT_FILE": str(certificate)}
        assert "certificate" in samemodel(*args, HF_ENDPOINT=secure.url).message("network")
        assert samemodel(*args, **trusting)["verdict"] == "sound"
        secure.fail(302, headers={"Location": hub.url})
        assert "not HTTPS" in samemodel(*args, **trusting).message("network")
    assert hub.requests == []
