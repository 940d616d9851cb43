"""Serve a folder on loopback as the S3 bucket `bench`, and print the address: bucket.py FOLDER.

moto copies a whole object for each range, so a timing against it would be one of moto. This only lists and sends.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ROOT = Path(sys.argv[1])
STAMP = "<LastModified>2020-01-01T00:00:00Z</LastModified><ETag>1</ETag>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def begin(self, status: int, length: int, extent: str | None = None) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", "1")
        if extent:
            self.send_header("Content-Range", extent)
        self.end_headers()

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.query:
            files = (ROOT / parse_qs(url.query)["prefix"][0]).iterdir()
            keys = (f"<Key>{file.relative_to(ROOT)}</Key><Size>{file.stat().st_size}</Size>" for file in files)
            contents = "".join(f"<Contents>{key}{STAMP}</Contents>" for key in keys)
            body = f"<ListBucketResult>{contents}</ListBucketResult>".encode()
            self.begin(200, len(body))
            self.wfile.write(body)
            return
        path = ROOT / url.path.removeprefix("/bench/")
        size = path.stat().st_size
        first, last = map(int, self.headers.get("Range", f"bytes=0-{size - 1}").removeprefix("bytes=").split("-"))
        self.begin(206 if "Range" in self.headers else 200, last + 1 - first, f"bytes {first}-{last}/{size}")
        with path.open("rb") as file:
            self.connection.sendfile(file, first, last + 1 - first)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
