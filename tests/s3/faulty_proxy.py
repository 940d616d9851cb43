"""A loopback proxy before an S3 server, which logs requests and lets a test spoil them."""

import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    """What a test's `tamper` sees before the request is passed on, and may change."""

    method: str
    path: str
    headers: dict
    answer: tuple | None = None
    """A status, an error code and a message to send instead of the server's answer."""
    more_headers: tuple = ()
    """Sent with that answer."""
    hangs_up: bool = False
    share_sent: float = 1
    """Of the body, before the connection is dropped."""
    bytes_sent: int = 0

    @property
    def length(self):
        """Of the range that is asked for."""
        first, _, last = self.headers.get("range", "bytes=1-0").removeprefix("bytes=").partition("-")
        return int(last) - int(first) + 1


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        with self.server.lock:
            self.server.requests.append(request)
            self.server.tamper(request)
        self.close_connection = request.hangs_up or request.share_sent < 1
        if request.hangs_up:
            return
        status, headers, body = self.refusal(*request.answer) if request.answer else self.forward(request)
        self.send_response_only(status)
        for name, value in [*headers, *request.more_headers]:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            request.bytes_sent = int(len(body) * request.share_sent)
            self.wfile.write(body[: request.bytes_sent])

    do_HEAD = do_GET

    def refusal(self, status, code, message=""):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        return status, [("Content-Length", str(len(body)))], body

    def forward(self, request):
        connection = http.client.HTTPConnection(*self.server.upstream)
        connection.request(request.method, request.path, headers=request.headers)
        with connection.getresponse() as answer:
            return answer.status, answer.getheaders(), answer.read()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.lock = [], threading.Lock()
        self.tamper = lambda request: None

    def handle_error(self, *_):
        """A client that has its verdict hangs up on the answers that are left."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
