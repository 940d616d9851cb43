"""Regions, credentials that are issued, public buckets, and the stores of Google and Azure. All on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from samples import RESHARDED, files_of

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SESSION_TOKEN": ""}
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@contextmanager
def serving(answer):
    """`answer(path, query, headers)` gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, headers, body = answer(unquote(url.path), parse_qs(url.query), self.headers)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def signers(s3):
    """The key and the region of each request."""
    found = (
        re.search(r"Credential=(\w+)/\d+/([\w-]+)", it.headers.get("authorization", "")) for it in s3.proxy.requests
    )
    return [it and it.groups() for it in found]


def test_a_bucket_in_another_region_is_followed(s3):
    def redirect(request):
        if "/eu-west-3/" not in request.headers["authorization"]:
            request.answer, request.more_headers = (301, "PermanentRedirect"), [("x-amz-bucket-region", "eu-west-3")]

    s3.proxy.tamper = redirect
    assert s3("compare", s3.put("model", RESHARDED / "new"), RESHARDED / "new")["verdict"] == "identical"
    assert [region for _, region in signers(s3)].count("us-east-1") == 1


def test_a_public_bucket_needs_no_keys(s3):
    address = s3.put("model", RESHARDED / "new", ACL="public-read")
    assert s3("check", address, **NO_KEYS)["verdict"] == "sound"
    assert set(signers(s3)) == {None}


def test_a_containers_agent_gives_keys(s3, tmp_path):
    def agent(path, _, headers):
        keys = {"AccessKeyId": "OFTASK", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}
        return 200 if (path, headers["Authorization"]) == ("/keys", "proof") else 403, {}, json.dumps(keys).encode()

    address = s3.put("model", RESHARDED / "new")
    with serving(agent) as url:
        variables = NO_KEYS | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/keys"}
        assert "agent gave no AWS credentials" in s3("check", address, **variables)["said"]
        (tmp_path / "token").write_text("proof\n")
        assert s3("check", address, **variables, AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=tmp_path / "token")["passed"]
    assert set(signers(s3)) == {("OFTASK", "us-east-1")}


def test_single_sign_on_gives_keys(s3):
    def portal(path, query, headers):
        asked = path, query, headers["x-amz-sso_bearer_token"]
        assert asked == ("/federation/credentials", {"account_id": ["1"], "role_name": ["Reader"]}, "cached")
        keys = {"accessKeyId": "OFUSER", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4 * 10**12}
        return 200, {}, json.dumps({"roleCredentials": keys}).encode()

    address, cache = s3.put("model", RESHARDED / "new"), s3.home / ".aws/sso/cache"
    cache.mkdir(parents=True)
    profile = "[default]\nsso_session = work\nsso_account_id = 1\nsso_role_name = Reader\n"
    (s3.home / ".aws/config").write_text(f"{profile}[sso-session work]\nsso_region = eu-west-1\n")
    with serving(portal) as url:
        assert "aws sso login" in s3("check", address, **NO_KEYS, AWS_ENDPOINT_URL_SSO=url)["said"]
        (cache / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text('{"accessToken": "cached"}')
        assert s3("check", address, **NO_KEYS, AWS_ENDPOINT_URL_SSO=url)["passed"]
    assert set(signers(s3)) == {("OFUSER", "us-east-1")}


@pytest.mark.parametrize(("export", "verdict"), [("new", "identical"), ("bad", "different")])
def test_google_cloud_storage(s3, export, verdict):
    """Its XML interface is that of S3."""
    address = s3.put("model", RESHARDED / "new", ACL="public-read").replace("s3:", "gs:")
    # moto does not decode a bucket's name.
    s3.proxy.tamper = lambda request: setattr(request, "path", request.path.replace("%2D", "-"))
    variables = {"STORAGE_EMULATOR_HOST": s3.proxy.url, "NO_GCE_CHECK": "true"}
    report = s3("compare", address, RESHARDED / export, **variables)
    assert report["verdict"] == verdict, report["said"]


def blob_storage(path, query, headers):
    blobs = {f"model/{name}": content for name, content in files_of(RESHARDED / "new").items()}
    if query.get("sig") != ["right"]:
        return 403, {}, b"<Error><Code>AuthenticationFailed</Code></Error>"
    if query.get("comp") == ["list"]:
        stated = f"<Last-Modified>{DATE}</Last-Modified><Etag>0x1</Etag><Content-Type>a/b</Content-Type>"
        listed = "".join(
            f"<Blob><Name>{name}</Name><Properties>{stated}<Content-Length>{len(it)}</Content-Length></Properties></Blob>"
            for name, it in blobs.items()
            if name.startswith(query["prefix"][0])
        )
        return 200, {}, f"<EnumerationResults><Blobs>{listed}</Blobs></EnumerationResults>".encode()
    if (blob := blobs.get(path.removeprefix("/account/runs/"))) is None:
        return 404, {}, b""
    # A listing gives the tag without the quotes that the header has.
    stated = {"ETag": '"0x1"', "Last-Modified": DATE}
    if "Range" not in headers:
        return 200, stated, blob
    first, last = map(int, re.findall(r"\d+", headers["Range"]))
    return 206, stated | {"Content-Range": f"bytes {first}-{last}/{len(blob)}"}, blob[first : last + 1]


@pytest.mark.parametrize(
    ("export", "signature", "verdict"),
    [("new", "right", "identical"), ("bad", "right", "different"), ("new", "stale", "error")],
)
def test_azure_blob_storage(s3, export, signature, verdict):
    with serving(blob_storage) as url:
        connection = f"AccountName=account;BlobEndpoint={url}/account;SharedAccessSignature=sv=1&sig={signature}"
        report = s3("compare", "az://runs/model", RESHARDED / export, AZURE_STORAGE_CONNECTION_STRING=connection)
    assert (report["verdict"], signature in report["said"]) == (verdict, False), report["said"]
