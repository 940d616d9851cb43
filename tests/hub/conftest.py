import json
import subprocess

import pytest

import synthetic
from server import STRANGER_TOKEN, TOKEN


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


@pytest.fixture
def samemodel(binary, hub, tmp_path):
    return Command(binary, hub, tmp_path / "home")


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
