"""A Hugging Face Hub on loopback, with a second origin for large files and faults that can be switched on.

with Hub() as hub:
    repository = hub.add("acme/model", {"pytorch_model.bin": Path(...), "README.md": "# Model"})
    number = repository.pull_request({"model.safetensors": Path(...)})
    hub.fail("drop", times=2, path="/files/")
    subprocess.run([...], env=hub.environment(home))
"""

import contextlib
import json
import os
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from repository import File, Repository

TOKEN = "hf_MayReadEverything"
STRANGER_TOKEN = "hf_MayReadPublicOnly"
DATE = "2024-01-01T00:00:00.000Z"


@dataclass
class Request:
    method: str
    url: str
    headers: dict
    connection: int
    started: float
    sent: int = 0


@dataclass
class Fault:
    kind: str | int
    times: float
    path: str
    after: int
    headers: dict


class Refusal(Exception):
    def __init__(self, status, code=None, message=""):
        self.status = status
        self.headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


class Hub:
    """`latency` is added to each request, in seconds. `tls` is a server's SSL context."""

    def __init__(self, latency=0.0, page_size=50, tls=None):
        self.latency, self.page_size = latency, page_size
        self.repositories, self.buckets, self.signed, self.faults, self.requests = {}, {}, {}, [], []
        self.signature = 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.servers = [Server(self, tls), Server(self, tls)]
        self.url, self.files_url = (server.url for server in self.servers)

    def __enter__(self):
        for server in self.servers:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def add(self, name, files, access="public"):
        self.repositories[name] = Repository(name, files, access)
        return self.repositories[name]

    def add_bucket(self, name, files):
        self.buckets[name] = {path: File(path, content) for path, content in files.items()}

    def publish(self, name, file):
        """The address of a file on the second origin, which needs no signature."""
        self.signed[name] = file
        return f"{self.files_url}/files/{name}"

    def fail(self, kind, times=float("inf"), path="", after=0, headers=None):
        """Spoil requests whose path holds `path`, once `after` of them have passed.

        `kind` is a status, or: drop, stall (both half way through the body), hang-up, expire (every signed
        address), ignore-range, wrong-range, short-range, wrong-size, new-etag, not-json.
        """
        self.faults.append(Fault(kind, times, path, after, headers or {}))

    def next_fault(self, path):
        with self.lock:
            for fault in self.faults:
                if fault.path in path and fault.times > 0:
                    fault.after -= 1
                    if fault.after < 0:
                        fault.times -= 1
                        return fault
        return Fault("", 0, "", 0, {})

    def environment(self, home, **more):
        """This process's environment, with every Hub and proxy setting replaced."""
        foreign = re.compile(r"HF_|HUGGING|TRANSFORMERS_|.*_PROXY$", re.IGNORECASE)
        kept = {name: value for name, value in os.environ.items() if not foreign.match(name)}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        return kept | quiet | {"HF_ENDPOINT": self.url, "HF_HOME": str(home)} | more

    def downloaded(self):
        """Bytes of large files sent so far."""
        return sum(request.sent for request in self.requests if "/files/" in request.url)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, hub, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):  # A client may hang up once it has seen enough.
            super().handle()

    def do_GET(self):
        self.hub = self.server.hub
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.record = Request(self.command, self.server.url + self.path, headers, self.client_address[1], time.time())
        self.hub.requests.append(self.record)
        time.sleep(self.hub.latency)
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        fault = self.hub.next_fault(url.path)
        self.fault = fault.kind
        try:
            if isinstance(fault.kind, int):
                self.reply(fault.kind, fault.headers)
            elif fault.kind == "hang-up":
                self.close_connection = True
            else:
                self.route(url.path)
        except Refusal as refusal:
            self.reply(refusal.status, refusal.headers)

    do_HEAD = do_GET

    def route(self, path):
        if match := re.fullmatch(r"/files/(.+)", path):
            return self.signed_file(unquote(match[1]))
        if match := re.fullmatch(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)", path):
            return self.send_file(*self.find_file(*map(unquote, match.groups())))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+))?)?", path):
            answer = getattr(self, f"api_{match[2] or 'revision'}", None)
            if answer:
                return answer(self.repository(match[1]), unquote(match[3] or "main"))
        if match := re.fullmatch(r"/api/buckets/([^/]+/[^/]+)/tree(?:/(.+))?", path):
            files, prefix = self.bucket(match[1]), unquote(match[2] or "")
            listed = ({"type": "file", "path": at, "size": it.size, "xetHash": it.sha256} for at, it in files.items())
            return self.send_page([entry for entry in listed if entry["path"].startswith(prefix)])
        if match := re.fullmatch(r"/buckets/([^/]+/[^/]+)/resolve/(.+)", path):
            file = self.bucket(match[1])[unquote(match[2])]
            return self.redirect(file, {"X-Xet-Hash": file.sha256})
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.resolve(*map(unquote, match.groups()))
        raise Refusal(404)

    def repository(self, name, for_content=False):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN, STRANGER_TOKEN):
            raise Refusal(401, message="Invalid credentials in Authorization header")
        repository = self.hub.repositories.get(name)
        if not repository or (repository.access == "private" and token != TOKEN):
            raise Refusal(404, "RepoNotFound") if token else Refusal(401, message="Invalid username or password.")
        if for_content and repository.access == "gated" and token != TOKEN:
            raise Refusal(403 if token else 401, "GatedRepo", f"Access to model {name} is restricted.")
        return repository

    def bucket(self, name):
        if name not in self.hub.buckets:
            raise Refusal(404, "RepoNotFound")
        return self.hub.buckets[name]

    def commit(self, repository, revision):
        if commit := repository.find(revision):
            return commit
        raise Refusal(404, "RevisionNotFound", "Invalid rev id")

    def api_revision(self, repository, revision):
        commit = self.commit(repository, revision)
        siblings = [{"rfilename": path} for path in commit.files]
        self.send_json({"id": repository.name, "sha": commit.id, "siblings": siblings})

    def api_tree(self, repository, revision):
        files = self.commit(repository, revision).files
        folders = {str(parent) for path in files for parent in Path(path).parents[:-1]}
        entries = [{"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in sorted(folders)]
        for path, file in sorted(files.items()):
            lfs = {"lfs": {"oid": file.sha256, "size": file.size, "pointerSize": 134}} if file.is_lfs else {}
            entries.append({"type": "file", "path": path, "size": file.size, "oid": file.oid, **lfs})
        is_recursive = self.query.get("recursive", "").lower() == "true"
        self.send_page([entry for entry in entries if is_recursive or "/" not in entry["path"]])

    def api_commits(self, repository, revision):
        history = self.commit(repository, revision).history()
        self.send_page([{"id": it.id, "title": "Upload", "message": "", "authors": [], "date": DATE} for it in history])

    def api_discussions(self, repository, number):
        discussion = repository.discussions.get(int(number)) if number.isdigit() else None
        if not discussion:
            raise Refusal(404, message=f"No discussion found matching num #{number}")
        merged = {"mergeCommitId": discussion.merge_commit} if discussion.merge_commit else {}
        event = {"type": "commit", "createdAt": DATE}
        self.send_json(
            {
                "num": int(number),
                "title": discussion.title,
                "status": discussion.status,
                "createdAt": DATE,
                "repo": {"name": repository.name, "type": "model"},
                "isPullRequest": discussion.base is not None,
                "events": [event | {"id": it, "data": {"oid": it, "subject": "Upload"}} for it in discussion.commits],
                "filesWithConflicts": [],
            }
            | ({"changes": {"base": f"refs/heads/{discussion.base}", **merged}} if discussion.base else {})
        )

    def find_file(self, name, revision, path):
        commit = self.commit(self.repository(name, for_content=True), revision)
        if path not in commit.files:
            raise Refusal(404, "EntryNotFound", "Entry not found")
        return commit.files[path], {"X-Repo-Commit": commit.id}

    def resolve(self, name, revision, path):
        file, headers = self.find_file(name, revision, path)
        if not file.is_lfs:
            location = f"/api/resolve-cache/models/{name}/{headers['X-Repo-Commit']}/{quote(path)}"
            return self.reply(307, headers | {"Location": location})
        self.redirect(file, headers)

    def redirect(self, file, headers):
        """The address is signed for the range that was asked, if one was."""
        only = f"&range={self.headers['Range']}" if "Range" in self.headers else ""
        location = f"{self.hub.publish(file.sha256, file)}?signature={self.hub.signature}{only}"
        linked = {"Location": location, "X-Linked-Etag": f'"{file.etag}"', "X-Linked-Size": file.size}
        self.reply(302, headers | linked)

    def signed_file(self, name):
        self.hub.signature += self.fault == "expire"
        if int(self.query.get("signature", self.hub.signature)) != self.hub.signature:
            raise Refusal(403, message="Request has expired")
        if self.query.get("range") not in (None, self.headers.get("Range")):
            raise Refusal(403, message="Signed for another range")
        if name not in self.hub.signed:
            raise Refusal(404)
        self.send_file(self.hub.signed[name], {})

    def send_file(self, file, headers):
        status, start, end = 200, 0, file.size
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if match and self.fault != "ignore-range":
            status, start, end = 206, int(match[1]), min(int(match[2] or end) + 1, end)
            if start >= file.size:
                return self.reply(416, {"Content-Range": f"bytes */{file.size}"})
            start += self.fault == "wrong-range"
            end -= (end - start) // 2 if self.fault == "short-range" else 0
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size + (self.fault == 'wrong-size')}"
        headers["ETag"] = '"another"' if self.fault == "new-etag" else f'"{file.etag}"'
        self.reply(status, headers, file.content, start, end)

    def send_page(self, items):
        start = int(self.query.get("cursor", 0))
        end = start + self.hub.page_size
        following = f"{self.server.url}{urlsplit(self.path).path}?recursive={self.query.get('recursive')}&cursor={end}"
        self.send_json(items[start:end], {"Link": f'<{following}>; rel="next"'} if end < len(items) else {})

    def send_json(self, value, headers=None):
        body = b"<html>Sign in</html>" if self.fault == "not-json" else json.dumps(value).encode()
        self.reply(200, {"Content-Type": "application/json", **(headers or {})}, body, 0, len(body))

    def reply(self, status, headers, content=b"", start=0, end=0):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": end - start}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        is_cut = self.fault in ("drop", "stall")
        count = (end - start) // 2 if is_cut else end - start
        self.record.sent = count
        if not isinstance(content, Path):
            self.wfile.write(memoryview(content)[start : start + count])
        elif count:
            with content.open("rb") as file:
                self.connection.sendfile(file, start, count)
        if self.fault == "stall":
            self.hub.closing.wait()
        self.close_connection |= is_cut
