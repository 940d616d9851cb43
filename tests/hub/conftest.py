import json
import subprocess
from pathlib import Path

import pytest

import synthetic
from samples import add_samples
from server import STRANGER_TOKEN, TOKEN, Hub

ROOT = Path(__file__).resolve().parents[2]


class Report(dict):
    @property
    def codes(self):
        return [finding["code"] for finding in self["findings"]]

    def message(self, code):
        return " ".join(finding["message"] for finding in self["findings"] if finding["code"] == code)


class Command:
    """Calls the binary against one Hub, with an empty cache."""

    def __init__(self, binary, hub, home):
        self.binary, self.hub, self.home = binary, hub, home

    def text(self, *args, **variables):
        environment = self.hub.environment(self.home, **variables)
        done = subprocess.run([self.binary, *map(str, args)], env=environment, capture_output=True, text=True)
        for token in (TOKEN, STRANGER_TOKEN):
            assert token not in done.stdout + done.stderr
        return done

    def __call__(self, *args, **variables):
        done = self.text(*args, "--json", **variables)
        report = Report(json.loads(done.stdout))
        assert done.returncode == (0 if report["passed"] else 2 if report["verdict"] == "error" else 1)
        return report


@pytest.fixture(scope="session")
def hub_binary():
    build = ["cargo", "build", "--locked", "-p", "samemodel", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


@pytest.fixture
def hub():
    with Hub() as hub:
        add_samples(hub)
        yield hub


@pytest.fixture
def samemodel(hub_binary, hub, tmp_path):
    return Command(hub_binary, hub, tmp_path / "home")


@pytest.fixture(scope="session")
def large_files(tmp_path_factory):
    """300 small tensors and one of 24 MB, as a .bin and as safetensors."""
    folder, shapes = tmp_path_factory.mktemp("large"), synthetic.layers(150, 128) | {"embedding": (6000, 1000)}
    return synthetic.write_bin(folder / "a.bin", shapes), synthetic.write_safetensors(folder / "b.safetensors", shapes)


@pytest.fixture
def large(hub, large_files):
    """The arguments that compare a large .bin on the Hub with its local twin."""
    hub.add("acme/large", {"pytorch_model.bin": large_files[0]})
    return "compare", "hf://acme/large", large_files[1]
