"""moto's S3 server on loopback. Every call names its endpoint and has credentials, so none leaves this machine."""

import json
import subprocess
import uuid
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

import synthetic
from faulty_proxy import Proxy

KEY, SECRET, TOKEN = "AKIASAMEMODELTESTKEY", "secret-of-the-tests", "session-of-the-tests"


class Store:
    """One bucket, the proxy before it, and the command that reads through the proxy."""

    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": TOKEN}  # noqa: RUF012

    def __init__(self, binary, client, proxy, home):
        self.binary, self.client, self.proxy, self.home = binary, client, proxy, home
        self.bucket = f"test-{uuid.uuid4().hex}"
        client.create_bucket(Bucket=self.bucket)

    def put(self, key, path, **options):
        """Upload a file or a folder, and return its address."""
        for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
            name = Path(key, file.relative_to(path)).as_posix()
            self.client.put_object(Bucket=self.bucket, Key=name, Body=file.read_bytes(), **options)
        return f"s3://{self.bucket}/{key}"

    def environment(self, **variables):
        return {
            "HOME": str(self.home),
            "AWS_ENDPOINT_URL": self.proxy.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.proxy.url,
            **self.keys,
            **variables,
        }

    def __call__(self, *args, **variables):
        command = [self.binary, *map(str, args), "--json"]
        done = subprocess.run(command, env=self.environment(**variables), capture_output=True, text=True, timeout=300)
        assert not [secret for secret in self.keys.values() if secret in done.stdout + done.stderr]
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["passed"] else 2 if report["verdict"] == "error" else 1)
        return report | {"said": " ".join(finding["message"] for finding in report["findings"])}


@pytest.fixture(scope="session")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = server.get_host_and_port()
    session = boto3.Session(KEY, SECRET, region_name="us-east-1")
    yield address, session.client("s3", endpoint_url=f"http://{address[0]}:{address[1]}")
    server.stop()


@pytest.fixture
def s3(binary, moto, tmp_path):
    address, client = moto
    with Proxy(address) as proxy:
        yield Store(binary, client, proxy, tmp_path)


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).resolve().parents[1] / "cases" / "distributed"


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """A .bin and a safetensors file of 20 MB with the same tensors."""
    folder, shapes = tmp_path_factory.mktemp("twins"), synthetic.layers(20, 64) | {"embedding": (5000, 1000)}
    return synthetic.write_bin(folder / "a.bin", shapes), synthetic.write_safetensors(folder / "b.safetensors", shapes)
