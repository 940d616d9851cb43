"""A running `samemodel serve`, and a client of its API."""

import json
import subprocess
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit


class Served:
    def __init__(self, binary, arguments, environment):
        command = [binary, "serve", "--port", "0", *arguments]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().removeprefix("Serving on ").strip()
        self.port = urlsplit(self.url).port
        assert self.url == f"http://127.0.0.1:{self.port}"

    def stop(self):
        self.process.kill()
        self.process.communicate()

    def call(self, method, path, body=None, headers=None):
        """The status and the answer, decoded if it is JSON. A `body` of bytes is sent as it is."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, content, {"Content-Type": "application/json"} | (headers or {}))
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        return response.status, json.loads(text) if response.headers["Content-Type"] == "application/json" else text

    def submit(self, **request):
        status, job = self.call("POST", "/api/jobs", request)
        assert status == 202, job
        return job["id"]

    def wait_for(self, job, state):
        deadline = time.monotonic() + 60
        while (status := self.call("GET", f"/api/jobs/{job}")[1])["state"] != state:
            assert time.monotonic() < deadline, status
            time.sleep(0.02)
        return status

    def report(self, job):
        self.wait_for(job, "finished")
        return self.call("GET", f"/api/jobs/{job}/report")[1]
